//! The guard of a locked queue, and the rules for dispatch, expiry and length limits.

use std::sync::Arc;

use parking_lot::MutexGuard;

use super::{
    Backlog, ConsumerRegistration, DeadLetter, Queue, QueueEntry, QueueState,
    dead_letter::DeathReason, settings::Overflow,
};
use crate::{
    model::{
        clock::{Millis, NEVER},
        definition::QueueKind,
    },
    storage::{AckRecord, CommitSequence},
};

/// The maximum number of messages that expire per lock acquisition. The timer expires the rest.
const MAX_EXPIRIES_PER_LOCK: usize = 4096;
/// The maximum number of expiries and dead-letter retries after which the timer task yields. In
/// both limits, a message counts as its [`QueueEntry::get_discard_cost`].
const MAX_EXPIRIES_PER_TIMER: usize = 512;

/// Exclusive access to a queue's state. Dropping the guard updates the timer and the memory usage,
/// submits the ack records and wakes consumers.
#[derive(Debug)]
pub(crate) struct LockedQueue<'a> {
    pub(super) queue: &'a Arc<Queue>,
    pub(super) state: MutexGuard<'a, QueueState>,
    pub(super) now: Millis,
    pub(super) dead_letters: &'a mut Vec<DeadLetter>,
    pub(super) ack_records: Vec<AckRecord>,
    /// The commit sequence that must be synced before `ack_records` are stored.
    ack_record_dependency: CommitSequence,
    pub(super) consumers_to_wake: Vec<Arc<ConsumerRegistration>>,
    pub(super) has_dead_letters: bool,
    pub(super) remaining_expiry_count: usize,
    initial_memory_usage: usize,
}

impl Queue {
    /// Locks the queue. Dead letters are appended to `dead_letters`, which the caller must route
    /// once it holds no lock.
    #[inline]
    pub(crate) fn lock<'a>(
        self: &'a Arc<Self>,
        dead_letters: &'a mut Vec<DeadLetter>,
    ) -> LockedQueue<'a> {
        let now = self.context.clock.now();
        let state = self.state.lock();
        LockedQueue {
            queue: self,
            initial_memory_usage: state.memory_usage,
            state,
            now,
            dead_letters,
            ack_records: Vec::new(),
            ack_record_dependency: 0,
            consumers_to_wake: Vec::new(),
            has_dead_letters: false,
            remaining_expiry_count: MAX_EXPIRIES_PER_LOCK,
        }
    }
}

impl LockedQueue<'_> {
    pub(crate) fn ready_count(&self) -> usize {
        self.state.backlog.len()
    }

    pub(crate) fn consumer_count(&self) -> usize {
        self.state.consumers.len()
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.state.is_deleted
    }

    /// Keeps the messages that are released under this lock on disk until `commit_sequence` is
    /// synced.
    #[inline]
    pub(crate) fn store_ack_records_after(&mut self, commit_sequence: CommitSequence) {
        self.ack_record_dependency = self.ack_record_dependency.max(commit_sequence);
    }

    /// Records a use of the queue, which restarts the `x-expires` timeout.
    pub(super) fn record_use(&mut self) {
        self.state.last_used_at = self.now;
    }

    /// Records a use and dispatches messages. Returns the ready message count and the consumer
    /// count for `queue.declare-ok`.
    pub(crate) fn refresh_and_get_counts(&mut self) -> (usize, usize) {
        self.record_use();
        self.dispatch_messages();
        (self.ready_count(), self.state.consumers.get_reported_count())
    }

    /// Marks the queue as deleted and cancels its consumers. The caller must route the entries that
    /// this appends to `dead_letters`.
    pub(crate) fn mark_deleted(&mut self) {
        self.state.is_deleted = true;
        self.flush_dead_letters_before_removal();
        self.state.consumers.iter().for_each(|consumer| consumer.registration.notify_cancelled());
    }

    pub(crate) fn purge_messages(&mut self) -> usize {
        let (count, _) = self.get_length_and_bytes();
        while let Some(entry) = self.pop_ready_or_delayed() {
            self.release_entry(entry);
            // Prevents the ack records of a long backlog from doubling its memory usage.
            if self.ack_records.len() >= 65_536 {
                self.submit_ack_records();
            }
        }
        self.state.backlog = Backlog::new(self.queue.settings.kind, self.queue.behavior());
        self.enforce_length_limits();
        count
    }

    /// Expires the messages whose TTL elapsed while the broker was stopped, and restarts the
    /// `x-expires` timeout.
    pub(crate) fn resume_after_restart(&mut self) {
        self.record_use();
        self.dispatch_messages();
    }

    /// Drops the messages that would not survive a restart.
    pub(crate) fn drop_transient_messages(&mut self) {
        if self.queue.settings.kind != QueueKind::Classic {
            return;
        }
        let entries: Vec<_> = std::iter::from_fn(|| self.state.backlog.pop()).collect();
        for entry in entries {
            match &entry.message {
                Some(message) if !message.is_persistent() => self.release_entry(entry),
                _ => self.state.backlog.reinsert_entry(entry),
            }
        }
    }

    /// Expires, dispatches and evicts messages until no further progress is possible.
    #[inline]
    pub(crate) fn dispatch_messages(&mut self) {
        if self.state.is_deleted {
            return;
        }
        if self.queue.settings.kind == QueueKind::Stream {
            return self.dispatch_stream_messages();
        }
        while self.expire_head_and_check_ready() {
            let state = &mut *self.state;
            let Some(consumer) = state.consumers.select_next_consumer() else { break };
            let Some(entry) = state.backlog.pop() else { break };
            state.unacked_count += 1;
            consumer.assign_entry(entry, &mut self.consumers_to_wake);
        }
        self.enforce_length_limits();
    }

    /// Expires messages at the head of the backlog. Returns whether the head is now a deliverable
    /// message.
    #[inline]
    pub(super) fn expire_head_and_check_ready(&mut self) -> bool {
        while let Some((_, expiry_time)) = self.state.backlog.front() {
            if expiry_time > self.now {
                return true;
            }
            if self.remaining_expiry_count == 0 {
                break;
            }
            let cost = self.discard_head(DeathReason::Expired);
            self.remaining_expiry_count = self.remaining_expiry_count.saturating_sub(cost);
        }
        false
    }

    /// Evicts messages in `drop-head` mode, or updates `is_full` for a quorum queue in
    /// `reject-publish` mode.
    #[inline]
    pub(super) fn enforce_length_limits(&mut self) {
        match self.state.settings.overflow {
            Overflow::DropHead => {
                while let (length, bytes) = self.get_length_and_bytes()
                    && self.state.settings.exceeds_length_limits(length, bytes)
                {
                    self.discard_head(DeathReason::MaxLength);
                }
                self.expire_head_and_check_ready();
            }
            Overflow::Reject if self.queue.settings.kind == QueueKind::Quorum => {
                let (mut length, mut bytes) = self.get_length_and_bytes();
                let QueueState { settings, pending_dead_letters, is_full, .. } = &mut *self.state;
                if settings.is_at_least_once() {
                    length += pending_dead_letters.count;
                    bytes += pending_dead_letters.body_bytes;
                }
                let is_near_limit =
                    |value: u64, limit: u64| u128::from(value) * 5 > u128::from(limit) * 4;
                *is_full = settings.exceeds_length_limits(length, bytes)
                    || *is_full
                        && (is_near_limit(length as u64, settings.max_length)
                            || is_near_limit(bytes, settings.max_bytes));
            }
            _ => {}
        }
    }

    /// Discards the first ready message for `reason`. Returns the cost of doing so.
    fn discard_head(&mut self, reason: DeathReason) -> usize {
        let Some(entry) = self.pop_ready_or_delayed() else { return 0 };
        let cost = entry.get_discard_cost();
        self.discard_entry(entry, reason);
        cost
    }

    /// Releases the memory of `entry`, and marks its record in the log as settled.
    #[inline]
    pub(super) fn release_entry(&mut self, entry: QueueEntry) {
        self.state.memory_usage -= entry.memory_size();
        self.ack_records.extend(entry.location.map(AckRecord::settled));
    }

    /// Handles the queue's timer: retries dead letters and expires messages. Returns whether the
    /// queue itself has expired.
    pub(super) fn handle_timer(&mut self) -> bool {
        let timer_deadline = std::mem::replace(&mut self.state.timer_deadline, NEVER);
        self.queue.context.timers.reschedule_queue(self.queue, timer_deadline, NEVER);
        self.remaining_expiry_count = MAX_EXPIRIES_PER_TIMER;
        self.retry_waiting_dead_letters(self.now);
        self.promote_delayed_entries();
        self.dispatch_messages();
        self.has_expired()
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expiry_time() <= self.now
    }

    fn expiry_time(&self) -> Millis {
        if !self.state.consumers.is_unused() {
            return NEVER;
        }
        self.state.last_used_at.saturating_add(self.state.settings.expires)
    }

    fn next_deadline(&self) -> Millis {
        let head_deadline = match self.queue.settings.kind {
            QueueKind::Stream => self.state.stream_log.next_expiry(&self.state.settings),
            _ => self.state.backlog.front().map_or(NEVER, |(_, expiry_time)| expiry_time),
        };
        head_deadline
            .min(self.state.delayed.next_ready_time())
            .min(self.expiry_time())
            .min(self.state.pending_dead_letters.next_retry_time())
    }

    /// Submits the collected `ack_records` to the store, with the current `ack_record_dependency`.
    #[inline]
    pub(super) fn submit_ack_records(&mut self) {
        if let Some(store) =
            self.queue.context.store.as_ref().filter(|_| !self.ack_records.is_empty())
        {
            store.submit_ack_records(
                &mut self.ack_records,
                self.ack_record_dependency,
                self.state.is_deleted,
            );
        }
    }
}

impl Drop for LockedQueue<'_> {
    fn drop(&mut self) {
        let context = &self.queue.context;
        // A timer that fires early is harmless, so the deadline is only ever moved earlier. It is
        // never in the past, so that a queue with overdue work does not starve the other timers.
        let deadline =
            if self.state.is_deleted { NEVER } else { self.next_deadline().max(self.now) };
        if deadline < self.state.timer_deadline
            || self.state.is_deleted && self.state.timer_deadline != NEVER
        {
            context.timers.reschedule_queue(self.queue, self.state.timer_deadline, deadline);
            self.state.timer_deadline = deadline;
        }
        self.queue.report_memory_usage(self.initial_memory_usage, self.state.memory_usage);
        context.change_notifier.notify_waiters();
        self.submit_ack_records();
        self.consumers_to_wake.iter().for_each(|registration| registration.notify_deliveries());
    }
}
