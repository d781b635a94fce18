//! The operations that handles perform on the connection state. A channel key stays valid while a
//! handle of that channel exists.

use std::{
    collections::VecDeque,
    task::{Poll, Waker},
    time::Instant,
};

use futures::channel::{mpsc, oneshot};
use leveret_wire::protocol::{AMQPClass, connection};

use super::{
    acks::{DeliveryId, Settled, Settlement},
    channel::{ChannelAtomics, ChannelLifecycle, ChannelMode, ChannelState},
    channel_group::ResponseReceiver,
    connection::{CONTROL_CHANNEL, ChannelKey, ConnectionPhase, ConnectionState},
    consumers::{BufferedDelivery, ConsumeOptions, ConsumerKey, ConsumerPhase},
    publishes::{PublishRequest, errors::PublisherId},
    replies::Replies,
    request::{Caller, MethodRequest},
    write_coalescer::{COALESCE_THRESHOLD, UNCONFIRMED_COALESCE_THRESHOLD},
};
use crate::{
    envelope::Envelope,
    error::{Error, ErrorKind, Result},
};

/// A flush or close in progress.
#[derive(Clone, Copy)]
pub(crate) struct FlushRequest {
    caller: PublisherId,
    /// The flush waits for the publishes before this sequence number.
    end_sequence: u64,
    initial_report_count: u64,
}

impl ConnectionState {
    #[inline]
    fn check_accepts_work(&self, key: ChannelKey) -> Result<()> {
        self.channels[key].check_accepts_work()?;
        match self.close_deadline {
            Some(_) => Err(Error::closed("connection")),
            None => Ok(()),
        }
    }

    pub(crate) fn add_channel(
        &mut self,
        mode: ChannelMode,
    ) -> Result<(ChannelKey, ChannelAtomics)> {
        self.check_accepts_work(CONTROL_CHANNEL)?;
        let number = u16::try_from(self.channels.vacant_key() + 1).ok();
        let Some(number) = number.filter(|number| *number <= self.channel_max) else {
            let channel_max = self.channel_max;
            return Err(Error::invalid(format_args!(
                "all {channel_max} channels of this connection are in use"
            )));
        };
        let channel = ChannelState::new(number, mode);
        let atomics = channel.atomics();
        Ok((self.channels.insert(channel), atomics))
    }

    /// Whether a dropped channel is about to free its number.
    pub(crate) fn is_releasing_channel(&self) -> bool {
        self.phase == ConnectionPhase::Connected
            && self.channels.iter().any(|(_, channel)| channel.is_released)
    }

    /// Handles the drop of the last handle of the channel `key`, which then drains and closes.
    pub(crate) fn release_channel(&mut self, key: ChannelKey) {
        self.channels[key].is_released = true;
        self.begin_drain(key);
    }

    pub(crate) fn begin_channel_close(&mut self, key: ChannelKey) {
        let group: Vec<ChannelKey> = self.list_group(key).collect();
        group.into_iter().for_each(|key| self.begin_drain(key));
    }

    fn begin_drain(&mut self, key: ChannelKey) {
        if let lifecycle @ ChannelLifecycle::Open = &mut self.channels[key].lifecycle {
            *lifecycle = ChannelLifecycle::Draining;
        }
        self.mark_channel_dirty(key);
        self.context.effects.has_progress = true;
        self.context.wake_driver();
    }

    /// Closes the group of the channel `key` with a timeout error, after it failed to drain within
    /// `close_timeout`.
    pub(crate) fn abort_channel(&mut self, key: ChannelKey) {
        let error = self
            .context
            .create_timeout_error("closing the channel", self.context.config.close_timeout);
        for key in self.list_group(key).collect::<Vec<_>>() {
            self.channels[key].close_permanently(&error, &mut self.context);
            self.mark_channel_dirty(key);
        }
    }

    /// Takes the result of closing the group of `key`. Returns `None` until all its channels are
    /// closed.
    pub(crate) fn take_channel_close_result(
        &mut self,
        key: ChannelKey,
        flush: FlushRequest,
    ) -> Option<Result<()>> {
        let reasons = self.list_group(key).map(|key| self.get_channel_close_reason(key));
        let reasons: Vec<&Error> = reasons.collect::<Option<_>>()?;
        let failure = reasons.into_iter().find(|reason| reason.kind() != ErrorKind::Closed);
        let close_result = failure.cloned().map_or(Ok(()), Err);
        Some(self.report_publish_errors(key, flush).and(close_result))
    }

    /// Returns the error with which the broker last closed the channel `key`, or else the reason
    /// why it is permanently closed.
    pub(crate) fn find_channel_close_reason(&self, key: ChannelKey) -> Option<Error> {
        self.channels[key].last_refusal.as_ref().or(self.get_channel_close_reason(key)).cloned()
    }

    /// Queues `request` on the channel `key`, with a deadline of `call_timeout` after `now`.
    pub(crate) fn submit(
        &mut self,
        key: ChannelKey,
        request: MethodRequest,
        now: Instant,
    ) -> Result<ResponseReceiver> {
        self.check_accepts_work(key)?;
        let (reply, receiver) = oneshot::channel();
        let caller = Caller::User { reply, deadline: now + self.context.config.call_timeout };
        self.mark_channel_dirty(key);
        self.context.wake_driver();
        let channel = &mut self.channels[key];
        match request {
            MethodRequest::Commit(_) => {
                return channel.end_transaction(true, caller).map(|()| receiver);
            }
            MethodRequest::Rollback => {
                return channel.end_transaction(false, caller).map(|()| receiver);
            }
            MethodRequest::Cancel(consumer) => {
                channel.consumers.by_key[consumer].is_cancelling = true
            }
            _ => {}
        }
        channel.enqueue(request, caller);
        Ok(receiver)
    }

    pub(crate) fn set_global_prefetch(&mut self, key: ChannelKey, count: u16) -> Result<()> {
        let has_consumer = |other_key: ChannelKey| {
            let mut consumers = self.channels[other_key].consumers.by_key.iter();
            other_key != key
                && consumers.any(|(_, consumer)| {
                    consumer.phase != ConsumerPhase::Ended
                        && !consumer.is_cancelling
                        && !consumer.consume_options.no_ack
                })
        };
        if count > 0 && self.list_group(key).any(has_consumer) {
            return Err(Error::invalid(
                "`global_prefetch` must be set before the channel's consumers start",
            ));
        }
        let channel = &mut self.channels[key];
        for (_, consumer) in &channel.consumers.by_key {
            consumer.check_global_prefetch(count, &self.context.registry)?;
        }
        channel.global_prefetch = count;
        Ok(())
    }

    pub(crate) fn has_global_prefetch(&self, key: ChannelKey) -> bool {
        self.list_group(key).any(|key| self.channels[key].global_prefetch > 0)
    }

    pub(crate) fn disable_publish_timeout(&mut self, key: ChannelKey) {
        self.channels[key].has_no_publish_timeout = true;
    }

    pub(crate) fn set_return_sender(&mut self, key: ChannelKey, sender: mpsc::Sender<Envelope>) {
        if self.get_channel_close_reason(key).is_none() {
            self.channels[key].return_sender = Some(sender);
        }
    }

    /// Queues `publish_request` and returns its sequence number, or returns `None` while the
    /// publish buffer is full.
    #[inline]
    pub(crate) fn publish(
        &mut self,
        key: ChannelKey,
        publish_request: &PublishRequest<'_>,
    ) -> Result<Option<u64>> {
        self.check_accepts_work(key)?;
        let is_connected = self.phase != ConnectionPhase::Disconnected;
        if let Some(outage) = self.context.outage.as_ref().filter(|_| self.context.config.fail_fast)
        {
            return Err(Error::new(
                ErrorKind::Disconnected,
                format_args!("the connection is down ({outage})"),
            ));
        }
        let channel = &mut self.channels[key];
        if !channel.publishes.has_capacity(is_connected, &self.context) {
            self.context.is_progress_awaited = true;
            self.request_flush();
            return Ok(None);
        }
        let sequence = channel.publish(publish_request, &mut self.context)?;
        let is_deferrable = match channel.mode {
            ChannelMode::Confirmed => {
                publish_request.waiter.is_none() && self.coalescer.should_defer(COALESCE_THRESHOLD)
            }
            ChannelMode::Unconfirmed | ChannelMode::Transactional => {
                self.coalescer.should_defer(UNCONFIRMED_COALESCE_THRESHOLD)
            }
        };
        let is_deferred = is_deferrable && !channel.publishes.has_full_write();
        self.mark_channel_dirty_or_defer(key, is_deferred);
        Ok(Some(sequence))
    }

    #[inline]
    pub(crate) fn poll_confirm(
        &mut self,
        key: ChannelKey,
        sequence: u64,
        waker: &Waker,
    ) -> Poll<Result<()>> {
        let result = self.channels[key].publishes.poll(sequence, waker);
        if result.is_pending() {
            self.request_flush();
        }
        result
    }

    #[inline]
    pub(crate) fn abandon_confirm(&mut self, key: ChannelKey, sequence: u64) {
        self.channels[key].publishes.abandon(sequence, &mut self.context.effects);
    }

    pub(crate) fn cancel_publish(&mut self, key: ChannelKey, sequence: u64) {
        self.channels[key].publishes.cancel(sequence, &mut self.context);
        self.mark_channel_dirty(key);
    }

    pub(crate) fn begin_flush(&self, key: ChannelKey, caller: PublisherId) -> FlushRequest {
        let publishes = &self.channels[key].publishes;
        let initial_report_count = publishes.errors.report_count();
        FlushRequest { caller, end_sequence: publishes.next_sequence(), initial_report_count }
    }

    /// Takes the result of `flush`. Returns `None` until the publishes that it waits for are
    /// settled.
    pub(crate) fn take_flush_result(
        &mut self,
        key: ChannelKey,
        flush: FlushRequest,
    ) -> Option<Result<()>> {
        self.request_flush();
        self.context.is_progress_awaited = true;
        let is_settled = self.channels[key].publishes.is_settled_before(flush.end_sequence);
        is_settled.then(|| self.report_publish_errors(key, flush))
    }

    fn report_publish_errors(&mut self, key: ChannelKey, flush: FlushRequest) -> Result<()> {
        let errors = &mut self.channels[key].publishes.errors;
        errors.take_errors_for_flush(flush.caller, flush.initial_report_count).into_result()
    }

    pub(crate) fn add_consumer(
        &mut self,
        key: ChannelKey,
        mut consume_options: ConsumeOptions,
    ) -> Result<(ConsumerKey, String)> {
        self.check_accepts_work(key)?;
        consume_options.queue = self.context.registry.resolve_key(&consume_options.queue);
        if consume_options.tag.is_empty() {
            self.generated_tag_count += 1;
            consume_options.tag = format!("leveret-{}", self.generated_tag_count);
        }
        if self
            .list_group(key)
            .any(|key| self.channels[key].consumers.has_tag(&consume_options.tag))
        {
            let message =
                format!("the consumer tag '{}' is in use on this channel", consume_options.tag);
            return Err(Error::invalid(message));
        }
        Ok(self.channels[key].consumers.add(consume_options, &self.context.registry))
    }

    /// Moves the buffered deliveries into `batch`, which must be empty. Returns `Ready(None)` when
    /// the consumer has ended.
    #[inline]
    pub(crate) fn poll_deliveries(
        &mut self,
        key: ChannelKey,
        consumer: ConsumerKey,
        batch: &mut VecDeque<BufferedDelivery>,
        waker: &Waker,
    ) -> Poll<Option<Result<()>>> {
        let consumer = &mut self.channels[key].consumers.by_key[consumer];
        // An interruption error precedes the deliveries that arrived after it. A terminal error
        // follows all deliveries.
        let has_interruption_error =
            consumer.error.is_some() && consumer.phase != ConsumerPhase::Ended;
        if !consumer.buffer.is_empty() && !has_interruption_error {
            consumer.swap_buffer(batch, &mut self.context);
            return Poll::Ready(Some(Ok(())));
        }
        match consumer.error.take() {
            Some(error) => Poll::Ready(Some(Err(error))),
            None if consumer.phase == ConsumerPhase::Ended => Poll::Ready(None),
            None => {
                consumer.waker = Some(waker.clone());
                Poll::Pending
            }
        }
    }

    pub(crate) fn release_consumer(
        &mut self,
        key: ChannelKey,
        consumer: ConsumerKey,
        unread: VecDeque<BufferedDelivery>,
    ) {
        self.channels[key].release_consumer(consumer, unread, &mut self.context);
        self.mark_channel_dirty(key);
    }

    #[inline]
    pub(crate) fn settle(
        &mut self,
        key: ChannelKey,
        delivery_id: DeliveryId,
        settlement: Settlement,
    ) -> Result<Settled> {
        if self.phase == ConnectionPhase::Closing {
            return Err(Error::closed("connection"));
        }
        let is_deferrable =
            settlement == Settlement::Ack && self.channels[key].has_unused_prefetch();
        let is_deferred = is_deferrable && self.coalescer.should_defer(COALESCE_THRESHOLD);
        self.mark_channel_dirty_or_defer(key, is_deferred);
        self.channels[key].settle(delivery_id, settlement, &mut self.context)
    }

    pub(crate) fn requeue_dropped(&mut self, key: ChannelKey, delivery_id: DeliveryId) {
        self.channels[key].requeue_dropped(delivery_id);
        self.mark_channel_dirty(key);
    }

    pub(crate) fn replies(&mut self, key: ChannelKey) -> &mut Replies {
        &mut self.channels[key].replies
    }

    /// Removes the remote call `correlation_id`, and withdraws its request if
    /// `unconfirmed_sequence` is set.
    pub(crate) fn end_remote_call(
        &mut self,
        key: ChannelKey,
        correlation_id: u64,
        unconfirmed_sequence: Option<u64>,
    ) {
        let channel = &mut self.channels[key];
        channel.replies.remove_call(correlation_id);
        if let Some(sequence) = unconfirmed_sequence {
            channel.publishes.withdraw(sequence, &mut self.context);
            self.mark_channel_dirty(key);
        }
    }

    pub(crate) fn update_secret(&mut self, secret: &str) {
        let update =
            connection::UpdateSecret { new_secret: secret.into(), reason: "refresh".into() };
        self.pending_methods
            .push((0, AMQPClass::Connection(connection::AMQPMethod::UpdateSecret(update))));
        self.context.wake_driver();
    }
}
