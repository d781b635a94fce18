//! Applies the ack timeout, which closes the channel or cancels the consumer.

use std::collections::BTreeMap;

use leveret_wire::protocol::basic;

use super::{
    Channel, ConnectionContext, Reply, consume::DeliverySource, unimplemented_method_error,
};
use crate::{
    engine::queue::QueueEntry,
    model::{
        arguments::{as_integer, get_argument},
        clock::{Millis, NEVER},
        definition::QueueKind,
        error::Refusal,
        rules::AckTimeoutAction,
    },
};

/// With `CloseChannel`, the maximum interval between checks. Only the oldest delivery is checked.
const ACK_CHECK_INTERVAL: Millis = 60_000;

impl DeliverySource {
    /// Returns the ack timeout of this source's deliveries, or `NEVER` if there is none.
    #[inline]
    pub(super) fn get_ack_timeout(&self) -> Millis {
        let settings = &self.queue.settings;
        let queue_timeout = self.queue.ack_timeout();
        match self.queue.behavior().ack_timeout_action {
            AckTimeoutAction::CloseChannel => queue_timeout,
            AckTimeoutAction::CancelConsumer { .. } if settings.kind != QueueKind::Quorum => NEVER,
            AckTimeoutAction::CancelConsumer { .. } => self
                .registration
                .as_ref()
                .and_then(|consumer| get_argument(&consumer.arguments, "x-consumer-timeout"))
                .and_then(as_integer)
                .map_or(queue_timeout, i64::unsigned_abs),
        }
    }
}

impl Channel {
    /// Handles the deliveries that have exceeded the ack timeout, and lowers `cx.ack_deadline` to
    /// the time of this channel's next check.
    pub(crate) fn check_ack_timeout(&mut self, cx: &mut ConnectionContext) -> Result<(), Refusal> {
        match cx.behavior().ack_timeout_action {
            AckTimeoutAction::CloseChannel => {
                self.check_oldest_delivery(cx);
                Ok(())
            }
            AckTimeoutAction::CancelConsumer { cancel_ok_timeout } => {
                self.requeue_timed_out_deliveries(cx, cancel_ok_timeout)?;
                self.remove_unresponsive_consumers(cx)
            }
        }
    }

    /// Handles a client's reply to the broker's `basic.cancel`.
    pub(super) fn on_cancel_ok(
        &mut self,
        cx: &mut ConnectionContext,
        cancel_ok: &basic::CancelOk,
    ) -> Reply {
        if cx.behavior().ack_timeout_action == AckTimeoutAction::CloseChannel {
            return Err(unimplemented_method_error());
        }
        if let Some(&key) = self.consumers_by_tag.get(cancel_ok.consumer_tag.as_str())
            && self.sources[key].cancel_ok_deadline != NEVER
        {
            self.stop_consumer(cx, key)?;
        }
        Ok(None)
    }

    fn check_oldest_delivery(&mut self, cx: &mut ConnectionContext) {
        let Some(oldest) = self.unacked.oldest() else { return };
        if oldest.ack_deadline > cx.now {
            cx.ack_deadline =
                cx.ack_deadline.min(oldest.ack_deadline).min(cx.now + ACK_CHECK_INTERVAL);
            return;
        }
        let timeout = self.sources[oldest.source].get_ack_timeout();
        self.close_after_ack_timeout(cx, &format!("Timeout value used: {timeout} ms. "));
    }

    fn close_after_ack_timeout(&mut self, cx: &mut ConnectionContext, timeout_text: &str) {
        let refusal = Refusal::precondition(format!(
            "delivery acknowledgement on channel {} timed out. {timeout_text}This timeout value \
             can be configured, see consumers doc guide to learn more",
            self.number,
        ));
        self.close_with_error(cx, &refusal, (0, 0));
    }

    /// Requeues each timed-out delivery, and sends `basic.cancel` to its consumer. The delivery
    /// tag stays valid: it moves to a source with `is_timed_out` set.
    fn requeue_timed_out_deliveries(
        &mut self,
        cx: &mut ConnectionContext,
        cancel_ok_timeout: Millis,
    ) -> Result<(), Refusal> {
        // For each source key, the key of its timed-out source and the entries to requeue.
        let mut timed_out = BTreeMap::<usize, (usize, Vec<QueueEntry>)>::new();
        for delivery in self.unacked.iter_mut() {
            if delivery.ack_deadline > cx.now {
                cx.ack_deadline = cx.ack_deadline.min(delivery.ack_deadline);
                continue;
            }
            let (timed_out_key, entries) = timed_out.entry(delivery.source).or_insert_with(|| {
                let DeliverySource { queue, registration, .. } = &self.sources[delivery.source];
                let source = DeliverySource {
                    is_subscribed: false,
                    is_timed_out: true,
                    ..DeliverySource::new(queue.clone(), registration.clone())
                };
                (self.sources.insert(source), Vec::new())
            });
            self.sources[delivery.source].unsettled_count -= 1;
            self.sources[*timed_out_key].unsettled_count += 1;
            (delivery.source, delivery.ack_deadline) = (*timed_out_key, NEVER);
            entries.push(QueueEntry { message: delivery.entry.message.take(), ..delivery.entry });
        }

        // All entries are requeued before any step that can fail.
        let source_keys: Vec<_> = timed_out.keys().copied().collect();
        for (key, (_, entries)) in timed_out {
            let source = &self.sources[key];
            let consumer_id = source.consumer_id();
            source.queue.with_locked_state(|queue| queue.requeue_timed_out(consumer_id, entries));
        }
        let mut should_close = false;
        for key in source_keys {
            let source = &mut self.sources[key];
            match source.registration.clone() {
                Some(registration) if source.is_subscribed && cx.supports_cancel_notify => {
                    if source.cancel_ok_deadline == NEVER {
                        source.cancel_ok_deadline = cx.now + cancel_ok_timeout;
                        // Messages that are already assigned must precede `basic.cancel`.
                        self.deliver_outbox(cx, registration.id)?;
                        self.send_cancel(cx, &registration.tag);
                    }
                }
                _ => should_close = true,
            }
        }
        if should_close {
            self.close_after_ack_timeout(cx, "");
        }
        Ok(())
    }

    /// Removes the consumers whose `basic.cancel-ok` is overdue.
    fn remove_unresponsive_consumers(&mut self, cx: &mut ConnectionContext) -> Result<(), Refusal> {
        for key in self.consumers.values().copied().collect::<Vec<_>>() {
            match self.sources[key].cancel_ok_deadline {
                deadline if deadline > cx.now => cx.ack_deadline = cx.ack_deadline.min(deadline),
                _ => drop(self.stop_consumer(cx, key)?),
            }
        }
        Ok(())
    }
}
