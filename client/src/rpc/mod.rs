//! Remote procedure calls over RabbitMQ's direct reply-to.
//!
//! Invariant: a reply is passed only to the call that registered its correlation id.

mod client;
mod reply;
mod request;

pub(crate) use self::reply::{Reply, publish_reply};
pub use self::{
    client::{Call, Rpc},
    request::Request,
};
