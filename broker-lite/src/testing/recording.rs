//! Records published messages and their routes.

use std::sync::Arc;

use crate::{
    admin::VhostAdmin,
    engine::recorder::{Recorded, RecordingBuffer},
    testing::Wait,
};

/// All messages published in a vhost since [`VhostAdmin::record`]. The recording grows until its
/// last clone is dropped.
#[derive(Clone, Debug)]
pub struct Recording {
    buffer: Arc<RecordingBuffer>,
    vhost: VhostAdmin,
}

impl Recording {
    /// Returns the messages recorded so far, oldest first.
    pub fn published(&self) -> Vec<Recorded> {
        self.buffer.messages.lock().clone()
    }

    /// Waits until at least `count` messages have been published.
    pub fn until_published(&self, count: usize) -> Wait<'_> {
        let has_reached_count = move || self.buffer.messages.lock().len() >= count;
        self.vhost.until(format!("{count} messages are published"), has_reached_count)
    }
}

impl VhostAdmin {
    /// Starts recording a copy of each published message, with its route.
    pub fn record(&self) -> Recording {
        let buffer = self.node.context.recorder.start_recording(&self.vhost.name);
        Recording { buffer, vhost: self.clone() }
    }
}
