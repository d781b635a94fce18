//! AMQP 0-9-1 framing for both peers, without I/O.
//!
//! The methods and content frames that accompany every message have a borrowed codec, which does
//! not allocate or require UTF-8. All other methods use [`amq_protocol`].

mod error;
mod frame;
mod method;
mod outgoing;
mod properties;
mod properties_buf;
mod reader;
mod table;
mod text;
mod value;
mod write_value;

pub use amq_protocol::{self, protocol, types};
pub use error::{DecodeError, EncodeError};
pub use frame::{ContentHeader, FRAME_OVERHEAD, Frame, FrameKind, PROTOCOL_HEADER};
pub use method::{Deliver, GetOk, Method, Publish, Return};
pub use outgoing::{Body, CHAIN_FROM, Outgoing};
pub use properties::{Properties, Property};
pub use properties_buf::PropertiesBuf;
pub use table::{Array, MAX_NESTING, Table};
pub use text::Text;
pub use value::Value;
pub use write_value::{ValueBuf, WriteValue};
