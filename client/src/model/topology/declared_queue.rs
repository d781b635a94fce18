//! The handle of a declared queue, which stays valid when a recovery renames the queue.

use std::{
    collections::HashMap,
    fmt,
    marker::PhantomData,
    sync::{Arc, PoisonError, RwLock},
};

use crate::model::message::Raw;

/// The current names of a connection's server-named queues that a recovery has renamed, by key.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueueNames(Arc<RwLock<HashMap<String, String>>>);

impl QueueNames {
    /// Records the current `name` of the queue `key`, or removes the entry if `name` is `None`.
    pub(crate) fn set(&self, key: String, name: Option<String>) {
        let mut names = self.0.write().unwrap_or_else(PoisonError::into_inner);
        match name {
            Some(name) => names.insert(key, name),
            None => names.remove(&key),
        };
    }

    /// Returns the current name of the queue `key`.
    pub(crate) fn get(&self, key: &str) -> String {
        let names = self.0.read().unwrap_or_else(PoisonError::into_inner);
        names.get(key).map_or(key, String::as_str).to_owned()
    }
}

/// The broker's response to the declaration or check of a queue.
#[derive(Clone, Debug)]
pub struct DeclareResult {
    /// The name that the queue had when it was first declared.
    pub(crate) key: String,
    pub(crate) names: QueueNames,
    pub(crate) messages: u32,
    pub(crate) consumers: u32,
}

/// A handle of an existing queue. Pass it to `consume`, `bind` and similar methods: the handle
/// refers to the same queue after a recovery has assigned a new name to a server-named queue.
pub struct DeclaredQueue<M = Raw> {
    pub(super) result: DeclareResult,
    pub(super) message: PhantomData<fn() -> M>,
}

impl<M> DeclaredQueue<M> {
    /// The queue's current name on the broker.
    pub fn name(&self) -> String {
        self.result.names.get(&self.result.key)
    }

    /// The number of ready messages when the queue was declared or checked.
    pub fn message_count(&self) -> u32 {
        self.result.messages
    }

    /// The number of consumers when the queue was declared or checked.
    pub fn consumer_count(&self) -> u32 {
        self.result.consumers
    }
}

impl<M> Clone for DeclaredQueue<M> {
    fn clone(&self) -> Self {
        Self { result: self.result.clone(), message: PhantomData }
    }
}

impl<M> fmt::Debug for DeclaredQueue<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeclaredQueue")
            .field("name", &self.name())
            .field("message_count", &self.message_count())
            .field("consumer_count", &self.consumer_count())
            .finish()
    }
}
