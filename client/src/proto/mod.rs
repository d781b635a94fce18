//! The AMQP 0-9-1 protocol as a state machine. Its inputs are requests, bytes and the current time,
//! and its outputs are bytes and effects.
//!
//! This module uses no runtime, clock, lock or logger. The state that the user requested lasts as
//! long as the connection; only a `ChannelSession` and the `RecoveryState` belong to one TCP
//! connection.

mod acks;
mod buffer_pool;
mod channel;
mod channel_group;
mod connection;
mod consumers;
mod context;
mod decoder;
mod effects;
mod handshake;
mod heartbeat;
mod operations;
mod publishes;
mod read_buffer;
mod receive;
mod recovery;
mod registry;
mod replies;
mod request;
mod stream_cursor;
#[cfg(test)]
mod tests;
mod time;
mod write_coalescer;

pub use self::acks::Settled;
pub(crate) use self::{
    acks::{DeliveryId, DeliveryOrigin, Settlement},
    channel::{ChannelAtomics, ChannelMode},
    channel_group::ResponseReceiver,
    connection::{CONTROL_CHANNEL, ChannelKey, ConnectionState},
    consumers::{BufferedDelivery, ConsumeOptions, ConsumerKey},
    decoder::Decoder,
    effects::{Notification, PendingEffects},
    handshake::{Handshake, Tuning},
    heartbeat::HeartbeatMonitor,
    publishes::{PublishRequest, errors::PublisherId},
    request::{MethodRequest, MethodResponse},
    time::Now,
};
