//! Delivery of messages to clients, and settlement of those deliveries.

use std::sync::Arc;

use super::{
    ConsumerRegistration, LockedQueue, Queue, QueueEntry, dead_letter::DeathReason,
    settings::DynamicSettings,
};
use crate::{
    model::{definition::QueueKind, error::Refusal},
    storage::AckRecord,
};

/// The outcome of a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Settlement {
    Ack,
    /// The message was sent to a client in automatic acknowledgement mode.
    AutoAck,
    /// `basic.nack` with `requeue`, `basic.recover`, or an ack timeout.
    Requeue,
    /// `basic.reject` with `requeue`.
    RequeueFailed,
    /// The channel closed before the delivery was settled.
    RequeueOnClose,
    /// `basic.nack` without `requeue`.
    Reject,
    /// `basic.reject` without `requeue`.
    RejectFailed,
    /// The message was never sent, and is requeued without being marked as redelivered.
    Unsent,
    /// The message's record is damaged. The record stays on disk, but no longer blocks the queue.
    Unreadable,
}

impl Settlement {
    /// Returns the settlement for the `requeue` flag of a `basic.nack`.
    pub(crate) fn from_nack(should_requeue: bool) -> Self {
        if should_requeue { Self::Requeue } else { Self::Reject }
    }

    /// Returns the settlement for the `requeue` flag of a `basic.reject`.
    pub(crate) fn from_reject(should_requeue: bool) -> Self {
        if should_requeue { Self::RequeueFailed } else { Self::RejectFailed }
    }
}

impl Queue {
    pub(crate) fn add_consumer(
        self: &Arc<Self>,
        registration: &Arc<ConsumerRegistration>,
    ) -> Result<(), Refusal> {
        self.check_consumer(registration)?;
        self.with_locked_state(|queue| {
            if queue.is_deleted() {
                return Err(self.resource().not_found_error());
            }
            let start_offset = queue.find_start_offset(&registration.arguments);
            if !queue.state.consumers.add_consumer(registration.clone(), start_offset) {
                let reason = format!("{} in exclusive use", self.resource());
                return Err(Refusal::access_refused(reason));
            }
            queue.dispatch_messages();
            Ok(())
        })
    }

    /// Removes the next entry, and returns it with the number of remaining ready messages. The
    /// caller must settle the entry later.
    pub(crate) fn get_message(
        self: &Arc<Self>,
        no_ack: bool,
    ) -> Result<Option<(QueueEntry, usize)>, Refusal> {
        let resource = self.resource();
        match self.settings.kind {
            QueueKind::Stream => {
                let reason = format!("basic.get not supported by stream queues {resource}");
                return Err(Refusal::not_implemented(reason));
            }
            QueueKind::Quorum if self.settings.has_single_active_consumer => {
                return Err(Refusal::locked(format!(
                    "cannot obtain access to locked {resource}. basic.get operations are not \
                     supported by <<\"quorum\">> queues with single active consumer"
                )));
            }
            _ => {}
        }
        // A limited number of messages expires per lock acquisition, so reaching an unexpired
        // message may take several iterations.
        loop {
            match self
                .with_locked_state(|queue| (queue.take_next_entry(no_ack), queue.ready_count()))
            {
                (Some(entry_and_count), _) => return Ok(Some(entry_and_count)),
                (None, 0) => return Ok(None),
                (None, _) => {}
            }
        }
    }

    pub(crate) fn purge_messages(self: &Arc<Self>) -> Result<usize, Refusal> {
        if self.settings.kind == QueueKind::Stream {
            let reason = format!("queue.purge not supported by stream queues {}", self.resource());
            return Err(Refusal::not_implemented(reason));
        }
        Ok(self.with_locked_state(|queue| queue.purge_messages()))
    }

    /// Returns whether this queue distinguishes failed deliveries from other requeues.
    #[inline]
    pub(super) fn counts_only_failed_deliveries(&self) -> bool {
        self.settings.kind == QueueKind::Quorum && self.behavior().counts_only_failed_deliveries
    }

    pub(crate) fn is_redelivery(&self, entry: &QueueEntry) -> bool {
        let may_have_been_delivered = || match (&self.context.store, entry.location) {
            (Some(store), Some(location)) => store.may_have_been_delivered(location),
            _ => false,
        };
        entry.redelivery_count > 0
            || self.settings.kind != QueueKind::Stream && may_have_been_delivered()
    }
}

impl LockedQueue<'_> {
    fn take_next_entry(&mut self, no_ack: bool) -> Option<(QueueEntry, usize)> {
        self.record_use();
        let entry = self.expire_head_and_check_ready().then(|| self.state.backlog.pop())??;
        self.state.unacked_count += 1;
        self.state.consumers.add_detached_deliveries(None, 1);
        self.count_deliveries(std::slice::from_ref(&entry));
        let count_before_expiry = self.ready_count();
        self.dispatch_messages();
        // If an ack is required, a quorum queue reports the remaining count before it expires
        // messages.
        let is_counted_before_expiry = self.queue.settings.kind == QueueKind::Quorum && !no_ack;
        Some((
            entry,
            if is_counted_before_expiry { count_before_expiry } else { self.ready_count() },
        ))
    }

    pub(crate) fn count_deliveries(&mut self, entries: &[QueueEntry]) {
        let counts = &mut self.state.counts;
        counts.delivered += entries.len() as u64;
        counts.redelivered +=
            entries.iter().filter(|entry| entry.redelivery_count > 0).count() as u64;
    }

    /// Moves the outbox of `consumer_id` into `destination`, which must be empty, and resumes
    /// dispatch to that consumer.
    pub(crate) fn take_outbox(&mut self, consumer_id: u64, destination: &mut Vec<QueueEntry>) {
        if let Some(consumer) = self.state.consumers.get_mut(consumer_id) {
            consumer.take_outbox(destination);
            self.count_deliveries(destination);
            self.resume_consumers(&mut [consumer_id]);
        }
    }

    /// Reschedules the consumers in `consumer_ids`, which may have capacity again, and dispatches
    /// messages.
    pub(crate) fn resume_consumers(&mut self, consumer_ids: &mut [u64]) {
        self.state.consumers.schedule_consumers(consumer_ids);
        self.dispatch_messages();
    }

    /// Removes a consumer and returns its outbox. Call `dispatch_messages` afterwards.
    pub(crate) fn remove_consumer(&mut self, consumer_id: u64) -> Vec<QueueEntry> {
        let mut outbox = Vec::new();
        if let Some(mut consumer) = self.state.consumers.remove(consumer_id) {
            consumer.take_outbox(&mut outbox);
            self.record_use();
        }
        outbox
    }

    /// Applies `settlement` to `entries`, which were delivered to `consumer_id`, or by `basic.get`
    /// if that is `None`. Call [`dispatch_after_settlement`](Self::dispatch_after_settlement) next.
    pub(crate) fn settle_entries(
        &mut self,
        consumer_id: Option<u64>,
        settlement: Settlement,
        entries: impl ExactSizeIterator<Item = QueueEntry>,
    ) {
        let (count, state) = (entries.len(), &mut *self.state);
        state.unacked_count -= count;
        if settlement == Settlement::Ack {
            state.counts.acked += count as u64;
            self.queue.context.totals.lock().acked += count as u64;
        }
        let was_in_use = !state.consumers.is_unused();
        state.consumers.restore_credit(consumer_id, count);
        if was_in_use && state.consumers.is_unused() {
            self.record_use();
        }
        // A stream delivers copies of its entries, so there is nothing to release or requeue.
        if self.queue.settings.kind == QueueKind::Stream {
            return;
        }
        for mut entry in entries {
            match settlement {
                Settlement::Unreadable => self.state.memory_usage -= entry.memory_size(),
                Settlement::Ack | Settlement::AutoAck => self.release_entry(entry),
                _ if self.state.is_deleted => self.release_entry(entry),
                Settlement::Reject => self.discard_entry(entry, DeathReason::Rejected),
                Settlement::RejectFailed => {
                    entry.record_unacked_delivery(true);
                    self.discard_entry(entry, DeathReason::Rejected)
                }
                Settlement::Requeue | Settlement::RequeueFailed | Settlement::RequeueOnClose => {
                    self.requeue_entry(entry, settlement)
                }
                Settlement::Unsent => self.state.backlog.reinsert_entry(entry),
            }
        }
    }

    /// Requeues `entries`, which exceeded the ack timeout. Their consumer receives no messages
    /// until the client has settled them too; see [`settle_timed_out`](Self::settle_timed_out).
    pub(crate) fn requeue_timed_out(&mut self, consumer_id: Option<u64>, entries: Vec<QueueEntry>) {
        if let Some(consumer) = consumer_id.and_then(|id| self.state.consumers.get_mut(id)) {
            consumer.timed_out_count += entries.len();
        }
        self.settle_entries(consumer_id, Settlement::Requeue, entries.into_iter());
        self.dispatch_messages();
    }

    /// Records that the client has settled `count` deliveries that were already requeued by the ack
    /// timeout. Call `dispatch_messages` afterwards.
    pub(crate) fn settle_timed_out(&mut self, consumer_id: Option<u64>, count: usize) {
        if let Some(id) = consumer_id {
            self.state.consumers.settle_timed_out(id, count);
        }
    }

    /// Enforces the length limits and dispatches messages after a settlement.
    pub(crate) fn dispatch_after_settlement(&mut self, settlement: Settlement) {
        // Unlike a quorum queue, a classic queue enforces its length limits before it delivers
        // again.
        if settlement != Settlement::Ack && self.queue.settings.kind == QueueKind::Classic {
            self.enforce_length_limits();
        }
        self.dispatch_messages();
    }

    fn requeue_entry(&mut self, mut entry: QueueEntry, settlement: Settlement) {
        let kind = self.queue.settings.kind;
        let DynamicSettings { delivery_limit, delayed_retry, .. } = self.state.settings;
        let (behavior, has_failed) = (self.queue.behavior(), settlement != Settlement::Requeue);
        let is_counted = has_failed || !self.queue.counts_only_failed_deliveries();
        entry.record_unacked_delivery(is_counted);
        let delivery_count = entry.delivery_count();
        if u64::from(delivery_count) > delivery_limit {
            return self.discard_entry(entry, DeathReason::DeliveryLimit);
        }
        // Only a delivery limit needs the exact count. An ack record for every requeue would let a
        // poison message fill the disk. A stored count of 0 would lose the `redelivered` flag.
        if entry.redelivery_count == 1 || is_counted && delivery_limit != u64::MAX {
            self.ack_records.extend(
                entry.location.map(|location| AckRecord::requeued(location, delivery_count.max(1))),
            );
        }
        if behavior.has_delayed_retry
            && let Some(delay) =
                delayed_retry.and_then(|retry| retry.get_delay(has_failed, delivery_count))
        {
            self.state.delayed.insert_entry(self.now.saturating_add(delay), entry);
        } else if behavior.requeues_at_tail_without_limit
            && settlement != Settlement::RequeueOnClose
            && (kind, delivery_limit) == (QueueKind::Quorum, u64::MAX)
        {
            (entry.sequence, entry.priority_index) = (self.state.next_sequence, 0);
            self.state.next_sequence += 1;
            self.state.backlog.push(entry);
        } else {
            self.state.backlog.reinsert_entry(entry);
        }
    }
}
