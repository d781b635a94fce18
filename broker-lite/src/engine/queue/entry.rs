//! The record of one message in one queue.

use super::{Queue, disk_entry::DiskEntry};
use crate::{
    model::{clock::Millis, error::Refusal, message::Message},
    storage::{RecordLocation, SegmentReader},
};

#[derive(Clone, Debug)]
pub(crate) struct QueueEntry {
    /// The sequence number in order of arrival. In a stream, this is the offset.
    pub(crate) sequence: u64,
    /// The expiry time or, in a stream, the arrival time.
    pub(crate) time: Millis,
    /// The message, or `None` while it is stored only on disk.
    pub(crate) message: Option<Message>,
    pub(crate) location: Option<RecordLocation>,
    pub(crate) body_size: u32,
    /// The number of times that the message was requeued after a delivery.
    pub(crate) redelivery_count: u32,
    /// The part of `redelivery_count` that does not count towards the delivery limit.
    pub(crate) uncounted_requeues: u16,
    pub(crate) priority_index: u8,
}

impl QueueEntry {
    /// Returns the value of `x-delivery-count`, which the delivery limit applies to.
    pub(crate) fn delivery_count(&self) -> u32 {
        self.redelivery_count - u32::from(self.uncounted_requeues)
    }

    /// Records the end of a delivery that was not acked. It adds to `delivery_count` only if
    /// `is_counted` is true.
    pub(super) fn record_unacked_delivery(&mut self, is_counted: bool) {
        if is_counted || self.uncounted_requeues < u16::MAX {
            self.redelivery_count = self.redelivery_count.saturating_add(1);
            self.uncounted_requeues += u16::from(!is_counted);
        }
    }

    /// Returns the approximate size of the message with its properties, in memory or on disk.
    #[inline]
    pub(super) fn size(&self) -> usize {
        match &self.message {
            Some(message) => message.as_bytes().len(),
            None => self.location.map_or(0, RecordLocation::size),
        }
    }

    /// Returns the relative cost of expiring or dead-lettering this entry, which is at least 1.
    #[inline]
    pub(super) fn get_discard_cost(&self) -> usize {
        const BYTES_PER_COST_UNIT: usize = 4096;
        1 + self.size() / BYTES_PER_COST_UNIT
    }

    /// Returns the number of bytes that this entry counts towards the memory limit. The value must
    /// not change between the entry's admission and its release.
    #[inline]
    pub(crate) fn memory_size(&self) -> usize {
        const ALLOCATOR_OVERHEAD: usize = 16;
        match &self.message {
            Some(message) => size_of::<Self>() + ALLOCATOR_OVERHEAD + message.as_bytes().len(),
            None => DiskEntry::MEMORY_SIZE,
        }
    }
}

impl Queue {
    /// Returns the message of `entry`, read from disk if necessary, or `None` if its record is
    /// damaged. After an error a retry may succeed, so the caller must keep the entry.
    pub(crate) fn load_message(
        &self,
        entry: &QueueEntry,
        reader: &mut SegmentReader,
    ) -> Result<Option<Message>, Refusal> {
        match (&entry.message, &self.context.store, entry.location) {
            (None, Some(store), Some(location)) => store.load_message(location, reader),
            (message, ..) => Ok(message.clone()),
        }
    }
}
