//! Enqueuing of published messages.

use super::{LockedQueue, QueueEntry, dead_letter::DeathReason, settings::Overflow};
use crate::{
    engine::batch::StagedMessage,
    model::{clock::Millis, definition::QueueKind, message::Message},
    storage::{Appender, QueuePosition},
};

/// Once a queue has this many message bytes in memory, it keeps further stored messages only on
/// disk.
const MAX_RESIDENT_BYTES: usize = 16 << 20;
/// Replaces [`MAX_RESIDENT_BYTES`] once the broker's message memory reaches
/// [`MEMORY_PRESSURE_THRESHOLD`].
const MAX_RESIDENT_BYTES_UNDER_PRESSURE: usize = 64 << 10;
const MEMORY_PRESSURE_THRESHOLD: u64 = 64 << 20;

impl LockedQueue<'_> {
    /// Enqueues the messages of `batch` at `message_indexes`, and updates their outcomes.
    pub(crate) fn enqueue_messages(
        &mut self,
        batch: &mut [StagedMessage],
        message_indexes: &[u32],
    ) {
        if self.state.is_deleted {
            return;
        }
        let queue = self.queue;
        let is_stream = queue.settings.kind == QueueKind::Stream;
        let monitor = &queue.context.resource_monitor;
        let memory_used = monitor.memory_used();
        // Messages that are also on disk never take the usage above half of the memory limit.
        let mut available_bytes = (monitor.memory_limit() / 2).saturating_sub(memory_used);
        let resident_limit = match memory_used {
            _ if is_stream => 0,
            ..MEMORY_PRESSURE_THRESHOLD => MAX_RESIDENT_BYTES,
            _ => MAX_RESIDENT_BYTES_UNDER_PRESSURE,
        };
        // Records are appended under the queue's lock, so their order in the log is the queue's
        // order.
        let mut appender: Option<Appender<'_>> = None;
        self.state.stream_log.last_chunk_offset = self.state.next_sequence;

        for message_index in message_indexes {
            let staged_message = &mut batch[*message_index as usize];
            let Some(message) = staged_message.take_message_copy() else { continue };
            if !is_stream && self.should_refuse_message(&message) {
                staged_message.outcome.is_refused = true;
                if self.state.settings.overflow == Overflow::RejectAndDeadLetter {
                    let entry = self.create_entry(message);
                    self.state.memory_usage += entry.memory_size();
                    self.discard_entry(entry, DeathReason::MaxLength);
                }
                continue;
            }

            let delivery_time = self.find_delivery_time(&message);
            let mut entry = self.create_entry(message);
            if let (Some(store), Some(message)) = (&queue.context.store, &entry.message)
                && queue.should_persist_message(message)
            {
                let appender = appender.get_or_insert_with(|| store.lock_appender());
                let QueueEntry { sequence, time, priority_index, .. } = entry;
                let queue_position =
                    QueuePosition { queue_id: queue.id, sequence, time, priority_index };
                entry.location = appender.append_message(
                    queue_position,
                    message,
                    &mut staged_message.stored_location,
                );
                if entry.location.is_none() {
                    staged_message.outcome.is_refused = true;
                    continue;
                }
                staged_message.outcome.commit_sequence = appender.commit_sequence();
                if is_stream {
                    self.state
                        .stream_log
                        .record_unsynced(staged_message.outcome.commit_sequence, sequence);
                } else {
                    // A message that this message evicts must survive a crash that loses this
                    // message.
                    self.store_ack_records_after(staged_message.outcome.commit_sequence);
                }
                match available_bytes.checked_sub(entry.memory_size() as u64) {
                    Some(remaining_bytes)
                        if self.state.backlog.resident_bytes() < resident_limit
                            && delivery_time.is_none() =>
                    {
                        available_bytes = remaining_bytes;
                    }
                    _ => entry.message = None,
                }
            }
            self.admit_entry(entry, delivery_time);
        }
        drop(appender);
        if is_stream {
            self.dispatch_stream_messages();
        }
    }

    #[inline]
    fn should_refuse_message(&self, message: &Message) -> bool {
        let (settings, backlog) = (&self.state.settings, &self.state.backlog);
        match (settings.overflow, self.queue.settings.kind) {
            (Overflow::DropHead, _) => false,
            // A quorum queue accepts the message that makes it exceed its limit.
            (_, QueueKind::Quorum) => self.state.is_full,
            _ => settings.exceeds_length_limits(
                backlog.len() + 1,
                backlog.body_bytes() + message.body().len() as u64,
            ),
        }
    }

    #[inline]
    fn create_entry(&self, message: Message) -> QueueEntry {
        let (settings, ttl) = (&self.queue.settings, self.state.settings.ttl);
        let time = match settings.kind {
            QueueKind::Stream => self.now,
            QueueKind::Classic => self.now.saturating_add(ttl.min(message.ttl())),
            QueueKind::Quorum => self.now.saturating_add(ttl.min(message.ttl()).max(1)),
        };
        QueueEntry {
            sequence: self.state.next_sequence,
            time,
            location: None,
            body_size: message.body().len() as u32,
            redelivery_count: if self.queue.counts_only_failed_deliveries() {
                message.delivery_count()
            } else {
                0
            },
            uncounted_requeues: 0,
            priority_index: settings.get_priority_index(&message, self.queue.behavior()),
            message: Some(message),
        }
    }

    /// Counts `entry`, and assigns it to a waiting consumer or appends it to the backlog. With a
    /// `delivery_time`, the entry is withheld until then.
    #[inline]
    fn admit_entry(&mut self, entry: QueueEntry, delivery_time: Option<Millis>) {
        let (state, settings) = (&mut *self.state, &self.queue.settings);
        state.next_sequence += 1;
        state.counts.published += 1;
        state.memory_usage += entry.memory_size();
        if settings.kind == QueueKind::Stream {
            state.stream_log.record_entry(&entry, &state.settings);
            return state.backlog.push(entry);
        }
        if let Some(delivery_time) = delivery_time {
            state.delayed.insert_entry(delivery_time, entry);
            return self.enforce_length_limits();
        }
        // A waiting consumer receives the message regardless of its TTL and the queue's length
        // limits.
        if state.backlog.len() == 0
            && let Some(consumer) = state.consumers.select_next_consumer()
        {
            state.unacked_count += 1;
            state.backlog.advance_priority_cycle();
            return consumer.assign_entry(entry, &mut self.consumers_to_wake);
        }
        state.backlog.push(entry);
        self.enforce_length_limits();
        self.expire_head_and_check_ready();
    }
}
