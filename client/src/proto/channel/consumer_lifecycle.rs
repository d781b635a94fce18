//! Cancels, resumes and ends a channel's consumers.

use std::collections::VecDeque;

use super::ChannelState;
use crate::{
    error::{Error, ErrorKind},
    proto::{
        consumers::{BufferedDelivery, ConsumerKey, ConsumerPhase, ConsumerState},
        context::ConnectionContext,
        request::{Caller, MethodRequest, PendingCall},
    },
};

impl ChannelState {
    /// Cancels the consumer `key`, and then restarts the consumer at its stream cursor.
    pub(super) fn restart_consumer(&mut self, key: ConsumerKey) {
        self.consumers.by_key[key].is_restarting = true;
        self.enqueue(MethodRequest::Cancel(key), Caller::Detached);
    }

    /// Cancels the consumer `key`, whose last item is then an error with `reason`.
    pub(super) fn fail_stream_consumer(
        &mut self,
        key: ConsumerKey,
        reason: &str,
        context: &ConnectionContext,
    ) {
        let consumer = &mut self.consumers.by_key[key];
        let stream = context.registry.current_name(&consumer.consume_options.queue);
        let message = format!("cannot resume the consumer of stream '{stream}': {reason}");
        (consumer.failure, consumer.is_cancelling) =
            (Some(Error::new(ErrorKind::Cancelled, message)), true);
        self.enqueue(MethodRequest::Cancel(key), Caller::Detached);
    }

    pub(super) fn on_cancel_ok(&mut self, key: ConsumerKey, context: &mut ConnectionContext) {
        let is_restarting = |consumer: &&mut ConsumerState| {
            consumer.is_restarting
                && !consumer.is_cancelling
                && consumer.phase != ConsumerPhase::Ended
        };
        let Some(consumer) = self.consumers.by_key.get_mut(key).filter(is_restarting) else {
            return self.end_consumer(key, None, context);
        };
        consumer.is_restarting = false;
        if consumer.phase == ConsumerPhase::Active {
            self.resume_consumer(key);
        }
    }

    /// Sends `basic.consume` again for the consumer `key`, ahead of the user's calls.
    ///
    /// Consumers of an unknown queue type resume first. The broker may refuse their stream offset
    /// by closing the channel, which would requeue the deliveries of those that had resumed.
    pub(in crate::proto) fn resume_consumer(&mut self, key: ConsumerKey) {
        self.consumers.by_key[key].phase = ConsumerPhase::Starting;
        let may_be_refused = |key: ConsumerKey| {
            let consumer = self.consumers.by_key.get(key);
            consumer.is_some_and(|consumer| consumer.cursor.has_unknown_queue_type())
        };
        let must_precede = |call: &&PendingCall| match call.request {
            MethodRequest::Consume(other_key) => {
                call.is_restore() && may_be_refused(other_key) && !may_be_refused(key)
            }
            _ => false,
        };
        let index = self.calls.iter().take_while(must_precede).count();
        self.calls.insert(index, PendingCall::new(MethodRequest::Consume(key), 0, Caller::Restore));
    }

    pub(in crate::proto) fn on_cancel(&mut self, tag: &str, context: &mut ConnectionContext) {
        let Some(key) = self.consumers.find_by_tag(tag.as_bytes()) else { return };
        let queue =
            context.registry.current_name(&self.consumers.by_key[key].consume_options.queue);
        let message = format!(
            "the broker cancelled the consumer: queue '{queue}' was deleted or is unavailable"
        );
        self.end_consumer(key, Some(&Error::new(ErrorKind::Cancelled, message)), context);
    }

    /// Handles the drop of the handle of consumer `key`, which still held `unread`. Those
    /// deliveries are requeued only after the cancel, because the broker would otherwise redeliver
    /// them to the same consumer immediately.
    pub(in crate::proto) fn release_consumer(
        &mut self,
        key: ConsumerKey,
        unread: VecDeque<BufferedDelivery>,
        context: &mut ConnectionContext,
    ) {
        let Some(consumer) = self.consumers.by_key.get_mut(key) else { return };
        consumer.abandon(unread, context);
        match consumer.phase {
            ConsumerPhase::Starting | ConsumerPhase::Active => {
                self.enqueue(MethodRequest::Cancel(key), Caller::Detached)
            }
            ConsumerPhase::Interrupted | ConsumerPhase::Ended => {
                self.end_consumer(key, None, context)
            }
        }
    }

    /// Ends the consumer `key` with `error`. If its handle was dropped, also requeues its unread
    /// deliveries and removes the consumer.
    pub(in crate::proto) fn end_consumer(
        &mut self,
        key: ConsumerKey,
        error: Option<&Error>,
        context: &mut ConnectionContext,
    ) {
        self.consumers.end(key, error, context);
        let refers_to_consumer = |call: &PendingCall| match call.request {
            MethodRequest::Consume(call_key) | MethodRequest::Cancel(call_key) => call_key == key,
            _ => false,
        };
        let Some(unread) = self
            .consumers
            .by_key
            .get_mut(key)
            .and_then(|consumer| consumer.unread_after_drop.as_mut())
        else {
            return;
        };
        std::mem::take(unread)
            .into_iter()
            .for_each(|delivery_id| self.requeue_dropped(delivery_id));
        // `key` may be reused only when no call refers to it. The last such call invokes this
        // function again.
        if !self.calls.iter().chain(self.call_in_flight()).any(refers_to_consumer) {
            self.consumers.by_key.remove(key);
        }
    }

    /// Performs the next step of a graceful close. Returns true when closing would lose nothing.
    ///
    /// During a burst, RabbitMQ buffers a quorum queue's acks in its channel process, and a close
    /// loses them. Cancelling the consumer flushes them; after the cancel, the only remedy is to
    /// wait.
    pub(in crate::proto) fn advance_shutdown(&mut self) -> bool {
        if !self.is_drained() {
            return false;
        }
        let mut has_active_consumer = false;
        for key in self.consumers.list_keys() {
            let consumer = &mut self.consumers.by_key[key];
            has_active_consumer |= consumer.phase == ConsumerPhase::Active;
            if consumer.phase == ConsumerPhase::Active
                && !std::mem::replace(&mut consumer.is_cancelling, true)
            {
                self.enqueue(MethodRequest::Cancel(key), Caller::Detached);
            }
        }
        !has_active_consumer && !self.session.acks.is_in_burst()
    }

    /// Resumes the interrupted consumers whose queues have been restored.
    pub(in crate::proto) fn resume_consumers(&mut self, context: &ConnectionContext) {
        for key in self.consumers.list_keys().into_iter().rev() {
            let consumer = &self.consumers.by_key[key];
            if consumer.phase == ConsumerPhase::Interrupted
                && !context.recovery.unrestored_queues.contains(&consumer.consume_options.queue)
            {
                self.resume_consumer(key);
            }
        }
    }
}
