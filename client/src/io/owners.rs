//! The owners of a connection and of a channel, which close it when the last handle is dropped.

use std::sync::{Arc, Mutex, OnceLock};

use super::{clock::read_monotonic_clock, shared::SharedConnection};
use crate::proto::{ChannelAtomics, ChannelKey, ChannelMode};

/// Keeps the connection open. Every handle holds a reference to this owner; the driver does not.
pub(crate) struct ConnectionOwner(pub(crate) Arc<SharedConnection>);

impl Drop for ConnectionOwner {
    fn drop(&mut self) {
        self.0.with_locked_state(|state| state.begin_close(None, read_monotonic_clock()));
    }
}

/// Keeps a channel open, for its handles, consumers, deliveries and confirms.
pub(crate) struct ChannelOwner {
    pub(crate) shared: Arc<SharedConnection>,
    pub(crate) connection: Arc<ConnectionOwner>,
    pub(crate) key: ChannelKey,
    pub(crate) mode: ChannelMode,
    pub(crate) atomics: ChannelAtomics,
    /// The child channel for the consumers that share a global prefetch.
    pub(crate) shared_child: OnceLock<Arc<ChannelOwner>>,
    /// The child channels for `get`, each with the name of the queue that it last fetched from.
    pub(crate) get_children: Mutex<Vec<(String, Arc<ChannelOwner>)>>,
}

impl Drop for ChannelOwner {
    fn drop(&mut self) {
        self.shared.with_locked_state(|state| state.release_channel(self.key));
    }
}
