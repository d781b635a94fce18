//! Sends a channel's next synchronous method, and handles the broker's response.

use leveret_wire::{
    Outgoing,
    protocol::{AMQPClass, basic, channel, confirm, queue, tx},
};

use super::{ChannelLifecycle, ChannelMode, ChannelSession, ChannelState};
use crate::{
    error::{Error, Result},
    proto::{
        consumers::ConsumerPhase,
        context::ConnectionContext,
        request::{MethodRequest, MethodResponse, PendingCall},
    },
};

/// A synchronous method that the channel sends, and whose response it then waits for.
#[expect(clippy::large_enum_variant, reason = "a channel has one at a time")]
pub(super) enum ChannelStep {
    Open,
    Select,
    Prefetch(u16),
    GlobalPrefetch(u16),
    Call(PendingCall),
    Close,
}

impl ChannelState {
    pub(super) fn call_in_flight(&self) -> Option<&PendingCall> {
        match &self.session.in_flight_step {
            Some((ChannelStep::Call(call), _)) => Some(call),
            _ => None,
        }
    }

    pub(super) fn is_close_in_flight(&self) -> bool {
        matches!(self.session.in_flight_step, Some((ChannelStep::Close, _)))
    }

    /// Sends one method, or completes or fails its call locally. Returns false if there is no
    /// method to send.
    pub(super) fn send_next_step(
        &mut self,
        output: &mut Outgoing,
        context: &mut ConnectionContext,
    ) -> bool {
        while let Some(call) = self.calls.pop_front_if(|call| !call.should_be_sent()) {
            self.fail_call(call, &Error::closed("call"), context);
            if self.calls.is_empty() {
                // Publishes may have been queued behind the discarded call.
                return true;
            }
        }
        let Some(mut step) = self.next_step() else { return false };
        if let ChannelStep::Call(call) = &mut step {
            call.request.skip_refused_safeguards(&context.registry);
        }
        let send_result = self.build_step_method(&step, context).and_then(|method| {
            let Some(method) = method else { return Ok(None) };
            if let ChannelStep::Call(call) = &step {
                self.prepare_to_send(&call.request, output, context);
            }
            output.method(self.number, &method, context.frame_max)?;
            if let ChannelStep::Call(call) = &step {
                self.barrier_sequence = self.barrier_sequence.max(call.publish_barrier);
                self.session.acks.needs_barrier = false;
            }
            Ok(Some((method.get_amqp_class_id(), method.get_amqp_method_id())))
        });
        match (send_result, step) {
            (Ok(Some(method_ids)), step) => self.session.in_flight_step = Some((step, method_ids)),
            (Ok(None), ChannelStep::Call(call)) => {
                self.complete_call(call, MethodResponse::Done, context)
            }
            (Err(error), ChannelStep::Call(call)) => self.fail_call(call, &error, context),
            _ => return false,
        }
        true
    }

    /// Selects the next method: channel setup or close if required, and otherwise the first queued
    /// call.
    fn next_step(&mut self) -> Option<ChannelStep> {
        let should_close = match self.lifecycle {
            ChannelLifecycle::Open => false,
            ChannelLifecycle::Draining => self.advance_shutdown(),
            ChannelLifecycle::Closed(_) => true,
        };
        let session = &self.session;
        if should_close {
            return session.is_open.then_some(ChannelStep::Close);
        }
        if !session.is_open {
            return self.has_pending_work().then_some(ChannelStep::Open);
        }
        if !session.is_selected {
            return Some(ChannelStep::Select);
        }
        let call = self
            .calls
            .front()
            .filter(|call| self.publishes.is_sent_before(call.publish_barrier))?;
        if let MethodRequest::Consume(key) = call.request
            && let Some(consumer) = self.consumers.by_key.get(key)
            && !consumer.consume_options.no_ack
            && consumer.consume_options.prefetch != session.prefetch
        {
            return Some(ChannelStep::Prefetch(consumer.consume_options.prefetch));
        }
        if session.global_prefetch != self.global_prefetch {
            return Some(ChannelStep::GlobalPrefetch(self.global_prefetch));
        }
        self.calls.pop_front().map(ChannelStep::Call)
    }

    /// Builds the method for `step`. Returns `None` if the step completes without sending a method.
    fn build_step_method(
        &mut self,
        step: &ChannelStep,
        context: &ConnectionContext,
    ) -> Result<Option<AMQPClass>> {
        let build_qos = |prefetch_count, global| {
            AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global }))
        };
        Ok(Some(match step {
            ChannelStep::Open => AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})),
            ChannelStep::Select if self.mode == ChannelMode::Transactional => {
                AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {}))
            }
            ChannelStep::Select => {
                AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false }))
            }
            ChannelStep::Prefetch(count) => build_qos(*count, false),
            ChannelStep::GlobalPrefetch(count) => build_qos(*count, true),
            ChannelStep::Close => {
                let close = channel::Close { reply_code: 200, ..Default::default() };
                AMQPClass::Channel(channel::AMQPMethod::Close(close))
            }
            ChannelStep::Call(PendingCall { request: MethodRequest::Consume(key), .. }) => {
                match self.consumers.by_key.get_mut(*key) {
                    Some(consumer)
                        if consumer.phase == ConsumerPhase::Starting && !consumer.is_cancelling =>
                    {
                        consumer.check_global_prefetch(self.global_prefetch, &context.registry)?;
                        consumer.build_consume_method(&context.registry, context.now)?
                    }
                    _ => return Ok(None),
                }
            }
            ChannelStep::Call(PendingCall { request: MethodRequest::Cancel(key), .. }) => {
                match self.consumers.by_key.get(*key) {
                    Some(consumer) if consumer.phase == ConsumerPhase::Active => {
                        consumer.build_cancel_method()?
                    }
                    _ => return Ok(None),
                }
            }
            ChannelStep::Call(PendingCall { request: MethodRequest::Barrier, .. })
                if !self.has_frames_since_barrier() =>
            {
                return Ok(None);
            }
            ChannelStep::Call(call) => return call.request.build_method(&context.registry),
        }))
    }

    /// Performs the writes and state changes that must immediately precede `request`.
    fn prepare_to_send(
        &mut self,
        request: &MethodRequest,
        output: &mut Outgoing,
        context: &mut ConnectionContext,
    ) {
        match request {
            MethodRequest::Commit(settlements) => {
                settlements.iter().for_each(|(tag, settlement)| {
                    settlement.write_frame(self.number, *tag, false, output)
                });
            }
            MethodRequest::Cancel(_) => self.session.acks.end_burst(),
            MethodRequest::Recover => {
                if self.transaction.has_settlements(&self.calls) {
                    self.abort_transaction(
                        &Error::invalid(
                            "`recover` requeued deliveries that the transaction had settled",
                        ),
                        context,
                    );
                }
                self.invalidate_deliveries(context);
            }
            _ => {}
        }
    }

    /// Handles `response`, which must be the response to the method in flight.
    pub(in crate::proto) fn on_response(
        &mut self,
        response: &AMQPClass,
        context: &mut ConnectionContext,
    ) -> Result<()> {
        let method_ids = (response.get_amqp_class_id(), response.get_amqp_method_id());
        // This is `channel.close-ok` after both peers closed the channel simultaneously. The
        // broker's `channel.close` has already been handled.
        if method_ids == (20, 41) && !self.is_close_in_flight() {
            return Ok(());
        }
        let Some((step, _)) =
            self.session.in_flight_step.take_if(|(_, sent)| is_response_to(method_ids, *sent))
        else {
            return Err(Error::protocol(format_args!(
                "received method {}.{}, which is not the response to a method in flight",
                method_ids.0, method_ids.1
            )));
        };
        if let ChannelStep::Prefetch(count @ 1..) | ChannelStep::GlobalPrefetch(count @ 1..) = step
        {
            let min_prefetch = self.session.min_prefetch.get_or_insert(count);
            *min_prefetch = count.min(*min_prefetch);
        }
        match step {
            ChannelStep::Open => {
                (self.session.is_open, self.session.is_selected) =
                    (true, self.mode == ChannelMode::Unconfirmed)
            }
            ChannelStep::Select => self.session.is_selected = true,
            // On RabbitMQ a per-consumer limit clears the global one.
            ChannelStep::Prefetch(count) => {
                (self.session.prefetch, self.session.global_prefetch) = (count, 0)
            }
            ChannelStep::GlobalPrefetch(count) => self.session.global_prefetch = count,
            ChannelStep::Close => {
                self.session = ChannelSession::default();
                self.close_permanently(&Error::closed("channel"), context);
            }
            ChannelStep::Call(call) => {
                if let MethodRequest::Consume(key) = call.request
                    && let Some(consumer) = self.consumers.by_key.get_mut(key)
                    && consumer.phase == ConsumerPhase::Starting
                    && !consumer.activate(&mut context.registry, context.now.instant)
                {
                    self.restart_consumer(key);
                }
                let response = parse_response(&call.request, response, context);
                self.complete_call(call, response, context);
            }
        }
        Ok(())
    }

    /// Records the effect of the successful `call` in the registry, and sends `response` to its
    /// caller.
    pub(super) fn complete_call(
        &mut self,
        mut call: PendingCall,
        response: MethodResponse,
        context: &mut ConnectionContext,
    ) {
        let registry = &mut context.registry;
        let mut result = Ok(response);
        match (&call.request, &result) {
            (MethodRequest::DeclareExchange(spec), _) => registry.add_exchange(spec),
            (MethodRequest::DeleteExchange { name, .. }, _) => registry.remove_exchange(name),
            (
                MethodRequest::DeclareQueue { spec, safeguards, .. },
                Ok(MethodResponse::Queue { key, .. }),
            ) => registry.add_queue(key, spec, safeguards.first().copied()),
            (MethodRequest::DeleteQueue { name, .. }, _) => registry.remove_queue(name),
            (MethodRequest::Bind(binding), _) => registry.add_binding(binding),
            (MethodRequest::Unbind(binding), _) if !call.is_restore() => {
                registry.remove_binding(binding)
            }
            (
                MethodRequest::Probe { exclusive: true, .. },
                Ok(MethodResponse::Queue { consumer_count: 1.., .. }),
            ) => {
                return self.fail_call(
                    call,
                    &Error::refused("channel", 405, "the queue has a consumer"),
                    context,
                );
            }
            (MethodRequest::Cancel(key), _) => self.on_cancel_ok(*key, context),
            (MethodRequest::Commit(_), _) => {
                if let Some(error) = self.transaction.return_error.take() {
                    result = Err(error.context("the transaction was committed, but"));
                }
            }
            _ => {}
        }
        match call.respond(result) {
            Some(Ok(MethodResponse::Message(buffered_delivery))) => {
                self.requeue_dropped(buffered_delivery.delivery_id)
            }
            Some(Err(error)) => {
                self.publishes.errors.add_unawaited(&error, None, &mut context.effects)
            }
            _ => {}
        }
    }
}

/// Whether `response` is the class and method id of the response to the method `sent`.
fn is_response_to(response: (u16, u16), sent: (u16, u16)) -> bool {
    const EXCHANGE_UNBIND: (u16, u16) = (40, 40);
    const GET: (u16, u16) = (60, 70);
    match sent {
        EXCHANGE_UNBIND => response == (40, 51),
        GET => response == (60, 72),
        (class, method) => response == (class, method + 1),
    }
}

fn parse_response(
    request: &MethodRequest,
    response: &AMQPClass,
    context: &mut ConnectionContext,
) -> MethodResponse {
    match response {
        AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) => {
            if let MethodRequest::DeclareQueue { replaces: Some(key), .. } = request {
                context.registry.rename_queue(key, ok.queue.as_str());
            }
            let key = context.registry.resolve_key(ok.queue.as_str());
            MethodResponse::Queue {
                key,
                message_count: ok.message_count,
                consumer_count: ok.consumer_count,
            }
        }
        AMQPClass::Queue(queue::AMQPMethod::PurgeOk(ok)) => MethodResponse::Count(ok.message_count),
        AMQPClass::Queue(queue::AMQPMethod::DeleteOk(ok)) => {
            MethodResponse::Count(ok.message_count)
        }
        _ => MethodResponse::Done,
    }
}
