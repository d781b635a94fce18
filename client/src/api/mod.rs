//! The public handles and builders (connection, channel, publish, consumer and delivery), topology
//! declaration and verification, and the retrying and parking of failed messages.
//!
//! Invariant: protocol state is accessed only through `SharedConnection`, and its lock is never
//! held across an `await`.

mod channel;
mod confirm;
mod connection;
mod consume;
mod consumer;
mod declare;
mod delivery;
pub(crate) mod derive_support;
mod encode;
mod events;
mod failure;
mod pending_reply;
mod publish;
mod publisher_id;
mod topology_methods;
mod verify;

pub use self::{
    channel::{Channel, OpenChannel, Returns},
    confirm::{Confirm, Pipelined, Publishing},
    connection::Connection,
    consume::{Consume, Get},
    consumer::Consumer,
    delivery::Delivery,
    encode::Encode,
    events::Events,
    publish::Publish,
    topology_methods::{DeleteExchange, DeleteQueue},
};
pub(crate) use self::{
    consume::start_consumer,
    declare::{declare_all, declare_retry_route},
    delivery::create_redelivery_text,
    failure::{
        handler::{FailureHandler, FailureReason},
        policy::{Attempt, FailurePolicy},
        publisher::RetryPublisher,
    },
    pending_reply::PendingReply,
};
