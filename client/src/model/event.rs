//! The status of a connection, and the events that change it.

use crate::error::Error;

/// The current state of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// The connection is open, and the broker accepts publishes.
    Connected,
    /// The broker has a memory or disk alarm, and blocks publishes until the alarm clears.
    Blocked,
    /// The network connection was lost, and the client is reconnecting.
    Recovering,
    /// The connection is permanently closed.
    Closed,
}

/// A change in the state of a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The connection is open. This is the first event of a stream that is created while the
    /// connection is open.
    Connected,
    /// The network connection was lost.
    Lost(Error),
    /// The client has reconnected, and has restored the topology and the consumers.
    Recovered,
    /// The broker blocked publishes. The value is the reason that the broker sent.
    Blocked(String),
    /// The broker accepts publishes again.
    Unblocked,
    /// The broker closed a channel.
    ChannelClosed(Error),
    /// The broker rejected a declaration that was replayed during recovery.
    RestoreFailed(Error),
    /// The connection is permanently closed. This is the last event.
    Closed(Error),
}
