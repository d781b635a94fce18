//! Assigns ids to the tasks and `Channel` handles that publish, so that a flush can report its
//! caller's publish errors.

use std::{
    hash::{Hash, Hasher},
    sync::atomic::{AtomicU64, Ordering},
};

use crate::proto::PublisherId;

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static THREAD_ID: u64 = NEXT_ID.fetch_add(1, Ordering::Relaxed);
}

/// The unique id of one `Channel` value. A clone receives a new id.
pub(crate) struct HandleId(u64);

impl HandleId {
    pub(crate) fn new() -> Self {
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }

    /// Returns the id of this handle together with the id of the current task, or of the current
    /// thread outside a task.
    #[inline]
    pub(crate) fn identify_caller(&self) -> PublisherId {
        let task = match tokio::task::try_id() {
            Some(id) => {
                let mut hasher = TaskIdHasher(0);
                id.hash(&mut hasher);
                hasher.finish() << 1
            }
            None => THREAD_ID.with(|id| id << 1 | 1),
        };
        PublisherId { task, handle: self.0 }
    }
}

impl Clone for HandleId {
    fn clone(&self) -> Self {
        Self::new()
    }
}

/// Extracts the integer in a tokio task id, which only its `Hash` and `Display` implementations
/// expose.
struct TaskIdHasher(u64);

impl Hasher for TaskIdHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |number, byte| number.rotate_left(8) ^ u64::from(*byte));
    }

    #[inline]
    fn write_u64(&mut self, number: u64) {
        self.0 ^= number;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
