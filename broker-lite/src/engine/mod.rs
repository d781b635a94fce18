//! The broker's core: vhosts, routing, queues, access control, the publish path, consumer mailboxes
//! and fault state.
//!
//! Invariant: the engine uses neither frames nor sockets, so AMQP connections, the HTTP API and the
//! admin handles all share the same behaviour.

pub(crate) mod access;
pub(crate) mod batch;
pub(crate) mod change_notifier;
pub(crate) mod channel_handle;
pub(crate) mod connection_handle;
pub(crate) mod context;
pub(crate) mod fault_state;
pub(crate) mod limits;
pub(crate) mod message_conversion;
pub(crate) mod node;
pub(crate) mod policy;
pub(crate) mod publish;
pub(crate) mod queue;
pub(crate) mod recorder;
mod restart;
pub(crate) mod route_trace;
pub(crate) mod routing;
pub(crate) mod sync_waiters;
pub(crate) mod timers;
pub(crate) mod vhost;
