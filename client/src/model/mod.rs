//! Values that need no connection: message and topology traits, codecs, specs and exports.
//!
//! Invariant: nothing in this module performs I/O or depends on the state of a connection's socket.

mod body;
mod envelope;
mod event;
mod failure_headers;
mod message;
mod message_id;
mod names;
mod sealed;
mod time;
mod to_text;
mod topology;

pub use self::{
    body::Body,
    event::{Event, Status},
    message::{
        Carries, Content, Message, Raw, codec,
        codec::Codec,
        descriptor::MessageDescriptor,
        json::{JSON, from_json, to_json},
        selection::{check_message_type, decode_variant},
    },
    to_text::ToText,
    topology::{
        Topology,
        binding::Selector,
        declare::{Declare, Declared},
        declared_queue::DeclaredQueue,
        difference::{Difference, Entity},
        exchange::{Exchange, ExchangeDescriptor, ExchangeKind, ExchangeSpec, Routing},
        names::{AsExchange, AsQueue},
        queue::{Overflow, Queue, QueueKind, QueueSpec},
    },
};
pub(crate) use self::{
    failure_headers::{
        ERROR_HEADER, SAVED_CC_HEADER, add_failure_headers, restore_dead_letter_route,
        restore_route, strip_broker_properties, truncate_error_text,
    },
    message::codec::Binary,
    message_id::MessageIdGenerator,
    names::{REPLY_TO, STREAM_OFFSET},
    time::{to_millis, to_unix_seconds},
    topology::{
        arguments::Arguments,
        binding::{Binding, Destination, Sources},
        declared_queue::{DeclareResult, QueueNames},
        retry::{create_delay_queue_spec, create_due_exchange_spec, create_parked_queue_spec},
        safeguard::Safeguard,
    },
};
