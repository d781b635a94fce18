//! Handles a channel's deliveries from arrival to settlement.

use std::{collections::VecDeque, sync::atomic::Ordering};

use super::{ChannelLifecycle, ChannelMode, ChannelState, calls::ChannelStep};
use crate::{
    envelope::Envelope,
    error::{Error, ErrorKind, Result},
    proto::{
        acks::{AckTracker, DeliveryId, DeliveryOrigin, Settled, Settlement},
        consumers::{BufferedDelivery, ConsumerKey},
        context::ConnectionContext,
        request::{MethodRequest, MethodResponse, PendingCall},
        stream_cursor::DeliveryAction,
    },
};

impl ChannelState {
    #[inline]
    pub(in crate::proto) fn on_deliver(
        &mut self,
        tag: u64,
        envelope: Envelope,
        context: &mut ConnectionContext,
    ) {
        // The consumer tag is at offset 4, after the class id and the method id.
        let key = self.consumers.find_by_tag(envelope.get_short_string(4));
        let consumer = key.and_then(|key| self.consumers.by_key.get_mut(key));
        let (Some(key), Some(consumer)) = (key, consumer) else {
            let delivery_id = self.register_delivery(tag);
            return self.requeue_dropped(delivery_id);
        };
        if consumer.consume_options.is_reply_consumer {
            return self.replies.deliver_reply(envelope, &mut context.effects);
        }
        let origin = match consumer.track_delivery(&envelope) {
            DeliveryAction::Yield(origin) => origin,
            action => return self.discard_stream_delivery(key, tag, action, context),
        };
        let epoch = self.epoch.load(Ordering::Relaxed);
        // The broker has already requeued a delivery that arrives before `basic.recover-ok`.
        let is_recovering = matches!(
            self.session.in_flight_step,
            Some((ChannelStep::Call(PendingCall { request: MethodRequest::Recover, .. }), _))
        );
        if origin != DeliveryOrigin::NoAck && !is_recovering {
            self.session.acks.add_delivery(tag);
        }
        let delivery_id =
            DeliveryId { tag, epoch: epoch.wrapping_sub(is_recovering.into()), origin };
        consumer.push_delivery(BufferedDelivery { envelope, delivery_id }, context);
    }

    #[cold]
    fn discard_stream_delivery(
        &mut self,
        key: ConsumerKey,
        tag: u64,
        action: DeliveryAction,
        context: &ConnectionContext,
    ) {
        let delivery_id =
            DeliveryId { origin: DeliveryOrigin::Stream, ..self.register_delivery(tag) };
        self.requeue_dropped(delivery_id);
        match action {
            DeliveryAction::Restart => self.restart_consumer(key),
            DeliveryAction::Fail(reason) => self.fail_stream_consumer(key, &reason, context),
            DeliveryAction::Yield(_) | DeliveryAction::Discard => {}
        }
    }

    pub(in crate::proto) fn on_get(
        &mut self,
        tag: u64,
        envelope: Envelope,
        context: &mut ConnectionContext,
    ) -> Result<()> {
        let Some((ChannelStep::Call(call @ PendingCall { request: MethodRequest::Get(_), .. }), _)) =
            self.session.in_flight_step.take()
        else {
            return Err(Error::protocol("received basic.get-ok with no basic.get in flight"));
        };
        let delivery_id = self.register_delivery(tag);
        self.complete_call(
            call,
            MethodResponse::Message(BufferedDelivery { envelope, delivery_id }),
            context,
        );
        Ok(())
    }

    /// Records the delivery `tag` as unsettled, and returns its id in the current epoch.
    fn register_delivery(&mut self, tag: u64) -> DeliveryId {
        self.session.acks.add_delivery(tag);
        DeliveryId { tag, epoch: self.epoch.load(Ordering::Relaxed), origin: DeliveryOrigin::Queue }
    }

    /// Whether `delivery_id` can still be settled in the current channel session.
    #[inline]
    fn is_current(&self, delivery_id: DeliveryId) -> bool {
        delivery_id.epoch == self.epoch.load(Ordering::Relaxed) && !self.is_close_in_flight()
    }

    #[inline]
    pub(in crate::proto) fn settle(
        &mut self,
        delivery_id: DeliveryId,
        settlement: Settlement,
        context: &mut ConnectionContext,
    ) -> Result<Settled> {
        if let ChannelLifecycle::Closed(error) = &self.lifecycle {
            return Err(error.clone());
        }
        // A stream retains its messages regardless of the settlement, and RabbitMQ 3.10 responds to
        // a nack by closing the connection.
        let settlement =
            if delivery_id.origin == DeliveryOrigin::Stream { Settlement::Ack } else { settlement };
        match (self.is_current(delivery_id), self.mode) {
            (true, ChannelMode::Transactional) => {
                self.transaction.settlements.push((delivery_id.tag, settlement))
            }
            (true, _) => self.session.acks.settle(delivery_id.tag, settlement),
            (false, ChannelMode::Transactional) if delivery_id.origin == DeliveryOrigin::Queue => {
                let message = "the broker has requeued a delivery that the transaction settles";
                let error = Error::new(ErrorKind::Disconnected, message);
                self.abort_transaction(&error, context);
                self.transaction.mark_failed(&error);
                return Ok(Settled::Stale);
            }
            (false, _) => return Ok(Settled::Stale),
        }
        Ok(Settled::Queued)
    }

    /// Whether at most a quarter of the prefetch limit is in use, so that a deferred ack does not
    /// stall deliveries.
    #[inline]
    pub(in crate::proto) fn has_unused_prefetch(&self) -> bool {
        self.session.acks.outstanding_count() * 4
            <= self.session.min_prefetch.map_or(0, usize::from)
    }

    /// Requeues a delivery that was dropped unsettled. The requeue is not part of the user's
    /// transaction.
    pub(in crate::proto) fn requeue_dropped(&mut self, delivery_id: DeliveryId) {
        let settlement = match delivery_id.origin {
            _ if !self.is_current(delivery_id) => return,
            DeliveryOrigin::NoAck => return,
            DeliveryOrigin::Stream => Settlement::Ack,
            DeliveryOrigin::Queue | DeliveryOrigin::MaybeStream => Settlement::Requeue,
        };
        match self.mode {
            ChannelMode::Transactional => {
                self.transaction.dropped_settlements.push((delivery_id.tag, settlement));
                self.commit_dropped_settlements();
            }
            _ => self.session.acks.settle(delivery_id.tag, settlement),
        }
    }

    /// Starts a new epoch and discards the buffered queue deliveries, after the broker has requeued
    /// all unsettled deliveries.
    pub(super) fn invalidate_deliveries(&mut self, context: &mut ConnectionContext) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
        self.session.acks = AckTracker::default();
        self.replies.interrupt(&self.publishes, &mut context.effects);
        self.transaction.clear_settlements(&mut self.calls);
        for (_, consumer) in &mut self.consumers.by_key {
            let mut buffered = VecDeque::new();
            consumer.swap_buffer(&mut buffered, context);
            buffered.retain(|buffered_delivery| {
                buffered_delivery.delivery_id.origin != DeliveryOrigin::Queue
            });
            buffered
                .into_iter()
                .for_each(|buffered_delivery| consumer.push_delivery(buffered_delivery, context));
        }
    }
}
