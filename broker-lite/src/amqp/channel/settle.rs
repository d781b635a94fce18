//! Applies acks, nacks and rejects, and requeues the unacked deliveries of a closed channel.

use std::sync::atomic::Ordering::Relaxed;

use super::{Channel, consume::DeliverySource, unacked::Delivery};
use crate::{engine::queue::Settlement, model::error::Refusal};

impl DeliverySource {
    #[inline]
    pub(super) fn buffer_settled_entry(
        &mut self,
        delivery: Delivery,
        settling_sources: &mut Vec<usize>,
    ) {
        if self.settled_entries.is_empty() {
            settling_sources.push(delivery.source);
        }
        self.settled_entries.push(delivery.entry);
    }
}

impl Channel {
    /// Buffers a settlement for [`apply_settlements`](Self::apply_settlements).
    #[inline]
    pub(crate) fn on_settle(
        &mut self,
        tag: u64,
        multiple: bool,
        settlement: Settlement,
    ) -> Result<(), Refusal> {
        if self.is_closing {
            return Ok(());
        }
        let is_known_tag = if let Some(transaction) = &mut self.transaction {
            self.unacked.remove_deliveries(tag, multiple, |delivery| {
                transaction.settlements.push((settlement, delivery))
            })
        } else {
            self.buffer_settlements(tag, multiple, settlement)
        };
        if is_known_tag {
            Ok(())
        } else {
            Err(Refusal::precondition(format!("unknown delivery tag {tag}")))
        }
    }

    #[inline]
    fn buffer_settlements(&mut self, tag: u64, multiple: bool, settlement: Settlement) -> bool {
        self.set_pending_settlement(settlement);
        self.unacked.remove_deliveries(tag, multiple, |delivery| {
            self.sources[delivery.source]
                .buffer_settled_entry(delivery, &mut self.settling_sources);
        })
    }

    /// Sets the kind of the buffered settlements, first applying any of a different kind.
    #[inline]
    pub(super) fn set_pending_settlement(&mut self, settlement: Settlement) {
        if self.pending_settlement != settlement {
            self.apply_settlements();
            self.pending_settlement = settlement;
        }
    }

    /// Applies the buffered settlements to their queues, locking each queue once.
    pub(crate) fn apply_settlements(&mut self) {
        let (sources, mut consumer_delivery_count) = (&mut self.sources, 0);
        // Within a queue, this is RabbitMQ's order: gets in arrival order, then consumers by tag.
        let get_sort_key = |key: &usize| {
            let DeliverySource { queue, registration, .. } = &sources[*key];
            (queue.id, registration.as_ref().map(|registration| &registration.tag))
        };
        self.settling_sources.sort_by(|a, b| get_sort_key(a).cmp(&get_sort_key(b)));
        let mut remaining_keys = &self.settling_sources[..];
        while let Some(first) = remaining_keys.first() {
            let queue = sources[*first].queue.clone();
            let queue_group;
            (queue_group, remaining_keys) = remaining_keys
                .split_at(remaining_keys.partition_point(|key| sources[*key].queue.id == queue.id));
            queue.with_locked_state(|queue| {
                queue.store_ack_records_after(self.last_commit_sequence);
                for key in queue_group {
                    let source = &mut sources[*key];
                    source.unsettled_count -= source.settled_entries.len();
                    consumer_delivery_count +=
                        source.registration.as_ref().map_or(0, |_| source.settled_entries.len());
                    let (consumer_id, entries) =
                        (source.consumer_id(), source.settled_entries.drain(..));
                    if source.is_timed_out {
                        queue.settle_timed_out(consumer_id, entries.count());
                    } else {
                        queue.settle_entries(consumer_id, self.pending_settlement, entries);
                    }
                    // A closed channel's deliveries are all requeued before dispatch, which
                    // preserves their order.
                    if self.pending_settlement != Settlement::RequeueOnClose
                        || queue_group.last() == Some(key)
                    {
                        queue.dispatch_after_settlement(self.pending_settlement);
                    }
                }
            });
        }
        while let Some(key) = self.settling_sources.pop() {
            self.remove_source_if_unused(key);
        }
        self.update_unacked_count();
        if consumer_delivery_count > 0 && self.handle.limiter.is_active() {
            self.handle.limiter.release_slots(consumer_delivery_count);
            self.resume_consumers();
        }
    }

    pub(super) fn remove_source_if_unused(&mut self, key: usize) {
        if !self.sources[key].is_subscribed && self.sources[key].unsettled_count == 0 {
            self.sources.remove(key);
        }
    }

    pub(super) fn update_unacked_count(&self) {
        self.handle.status.unacked.store(self.unacked.len(), Relaxed);
    }

    /// Lets every consumer use any capacity that the channel's shared prefetch limit has gained.
    /// The first queue rotates with each delivery, so that no queue is starved.
    pub(super) fn resume_consumers(&self) {
        let consumers = self.consumers.iter().map(|(id, key)| (&self.sources[*key].queue, *id));
        let mut consumers: Vec<_> = consumers.collect();
        consumers.sort_unstable_by_key(|(queue, id)| (&queue.definition.name, *id));
        let mut by_queue: Vec<_> = consumers.chunk_by(|a, b| a.0.id == b.0.id).collect();
        let first = self.last_tag as usize % by_queue.len().max(1);
        by_queue.rotate_left(first);
        for queue_group in by_queue {
            let mut ids: Vec<_> = queue_group.iter().map(|(_, id)| *id).collect();
            queue_group[0].0.with_locked_state(|queue| queue.resume_consumers(&mut ids));
        }
    }

    /// Handles `basic.recover`, which takes effect immediately, even in a transaction.
    pub(super) fn on_recover(&mut self, requeue: bool) -> Result<(), Refusal> {
        if !requeue {
            return Err(Refusal::not_implemented("requeue=false"));
        }
        self.buffer_settlements(0, true, Settlement::Requeue);
        self.apply_settlements();
        Ok(())
    }

    /// Removes the consumers from their queues, so that requeued messages are not dispatched to
    /// them.
    pub(crate) fn unsubscribe_all(&mut self) {
        for (id, key) in self.consumers.drain() {
            self.sources[key].queue.with_locked_state(|queue| {
                let unsent = queue.remove_consumer(id);
                queue.settle_entries(Some(id), Settlement::Unsent, unsent.into_iter());
            });
        }
        self.consumers_by_tag.clear();
        self.reply_source = None;
    }

    pub(super) fn requeue_all_deliveries(&mut self) {
        self.unsubscribe_all();
        let consumed_queues = self.sources.iter().filter(|(_, source)| source.is_subscribed);
        let consumed_queues: Vec<_> =
            consumed_queues.map(|(_, source)| source.queue.clone()).collect();
        // Auto-delete queues are deleted first, so that their unacked messages are not
        // dead-lettered.
        consumed_queues.iter().for_each(|queue| queue.auto_delete_if_unused());
        self.buffer_settlements(0, true, Settlement::RequeueOnClose);
        self.apply_settlements();
        consumed_queues
            .iter()
            .for_each(|queue| queue.with_locked_state(|queue| queue.dispatch_messages()));
        self.sources.clear();
    }
}
