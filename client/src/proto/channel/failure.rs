//! Fails or retries a channel's pending work when the channel is interrupted, times out or ends.

use std::{mem, time::Instant};

use super::{ChannelLifecycle, ChannelMode, ChannelState, calls::ChannelStep};
use crate::{
    error::{Error, ErrorKind, Outcome},
    proto::{
        consumers::ConsumerPhase,
        context::ConnectionContext,
        publishes::failure::MAX_FAILURE_SCORE,
        request::{MethodRequest, PendingCall},
    },
};

/// The class id and method id of `basic.publish`.
const BASIC_PUBLISH: (u16, u16) = (60, 40);

/// The cause of the end of a channel session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::proto) enum CloseCause {
    /// The transport failed, or the broker is shutting down.
    ConnectionLost,
    /// The broker closed this channel because of the method with this class id and method id.
    Channel(u16, u16),
    /// The broker closed the connection because of the method with this class id and method id, on
    /// any of its channels.
    Connection(u16, u16),
}

impl ChannelState {
    /// Ends the channel session because of `error`. Work that can be retried is kept for the next
    /// session.
    pub(in crate::proto) fn interrupt(
        &mut self,
        error: &Error,
        cause: CloseCause,
        context: &mut ConnectionContext,
    ) {
        let session = mem::take(&mut self.session);
        if !session.is_open && session.in_flight_step.is_none() {
            return self.interrupt_consumers(None, context);
        }
        let causing_method = match cause {
            CloseCause::ConnectionLost => None,
            CloseCause::Channel(class, method) | CloseCause::Connection(class, method) => {
                Some((class, method))
            }
        };
        let is_channel_error = matches!(cause, CloseCause::Channel(..));
        let mut is_error_reported = causing_method == Some(BASIC_PUBLISH);
        // A crash of the broker's channel process closes the connection without naming a method,
        // and on RabbitMQ 3 without sending `connection.close`. An operation that is in flight at
        // each such failure is the likely cause.
        let failure_score = match cause {
            CloseCause::Channel(class, method) if (class, method) == BASIC_PUBLISH => {
                MAX_FAILURE_SCORE
            }
            CloseCause::Connection(0, 0) => MAX_FAILURE_SCORE / 2,
            CloseCause::Connection(class, method) if (class, method) == BASIC_PUBLISH => {
                MAX_FAILURE_SCORE / 2
            }
            CloseCause::ConnectionLost if error.code().is_none() => 1,
            _ => 0,
        };
        if let Some((mut step, sent_method)) = session.in_flight_step {
            let mut has_max_failure_score = false;
            if let ChannelStep::Call(call) = &mut step
                && !call.is_restore()
                && !is_channel_error
            {
                call.failure_score += failure_score;
                has_max_failure_score = call.failure_score >= MAX_FAILURE_SCORE;
            }
            is_error_reported |= causing_method == Some(sent_method);
            self.interrupt_step(
                step,
                causing_method == Some(sent_method) || has_max_failure_score,
                error,
                context,
            );
        }
        self.publishes.add_failure_score(error, failure_score, context);
        match self.mode {
            ChannelMode::Transactional => self.abort_transaction(error, context),
            ChannelMode::Unconfirmed if causing_method == Some(BASIC_PUBLISH) => {
                self.publishes.errors.add_unawaited(
                    &error.clone().with_outcome(Outcome::Refused),
                    None,
                    &mut context.effects,
                );
            }
            _ => {}
        }
        self.publishes.interrupt(error, context);
        self.invalidate_deliveries(context);
        // If no call or publish receives the error, as after an ack timeout, the consumers receive
        // it.
        self.interrupt_consumers(
            (is_channel_error && !is_error_reported).then_some(error),
            context,
        );
    }

    /// Retries or fails `step`, which was in flight. `is_cause` is true if `step` caused `error`.
    fn interrupt_step(
        &mut self,
        step: ChannelStep,
        is_cause: bool,
        error: &Error,
        context: &mut ConnectionContext,
    ) {
        match step {
            ChannelStep::Close => self.close_permanently(&Error::closed("channel"), context),
            ChannelStep::Call(mut call) if is_cause => {
                match call.request.advance_safeguard(error, &mut context.registry) {
                    Ok(()) => self.calls.push_front(call),
                    Err(error) => self.fail_call(call, &error, context),
                }
            }
            ChannelStep::Call(call @ PendingCall { request: MethodRequest::Commit(_), .. }) => {
                self.fail_call(call, &error.clone().with_outcome(Outcome::Unknown), context);
            }
            ChannelStep::Call(call) => self.calls.push_front(call),
            ChannelStep::Open | ChannelStep::Select
                if is_cause && self.mode != ChannelMode::Unconfirmed =>
            {
                self.close_permanently(error, context)
            }
            _ if is_cause => {
                self.global_prefetch = 0;
                if let Some(call) = self.calls.pop_front() {
                    self.fail_call(call, error, context);
                }
            }
            _ => {}
        }
    }

    /// Marks the active consumers as interrupted, and reports `interruption_error` to them if it is
    /// set.
    fn interrupt_consumers(
        &mut self,
        interruption_error: Option<&Error>,
        context: &mut ConnectionContext,
    ) {
        for call in mem::take(&mut self.calls) {
            match call.request {
                MethodRequest::Consume(key) if call.is_restore() => {
                    if let Some(consumer) = self
                        .consumers
                        .by_key
                        .get_mut(key)
                        .filter(|consumer| consumer.phase == ConsumerPhase::Starting)
                    {
                        consumer.phase = ConsumerPhase::Active;
                    }
                }
                _ => self.calls.push_back(call),
            }
        }
        for key in self.consumers.list_keys() {
            let consumer = &mut self.consumers.by_key[key];
            if consumer.phase != ConsumerPhase::Active {
                continue;
            }
            consumer.phase = ConsumerPhase::Interrupted;
            if consumer.is_cancelling {
                self.end_consumer(key, None, context);
            } else if let Some(interruption_error) = interruption_error {
                consumer.error = Some(interruption_error.clone());
                context.effects.add_task_waker(consumer.waker.take());
            }
        }
    }

    /// Sends `error` to the caller of `call`, or records the failure for recovery if `call` is a
    /// replay.
    pub(super) fn fail_call(
        &mut self,
        mut call: PendingCall,
        error: &Error,
        context: &mut ConnectionContext,
    ) {
        if call.is_restore() {
            return context.recovery.failed_calls.push((
                usize::from(self.number) - 1,
                call.request,
                error.clone(),
            ));
        }
        call.respond(Err(error.clone()));
        if let MethodRequest::Consume(key) | MethodRequest::Cancel(key) = call.request {
            self.end_consumer(key, None, context);
        }
    }

    /// Fails the calls, publishes and stream checks whose deadline is at or before `now`.
    pub(in crate::proto) fn check_deadlines(
        &mut self,
        now: Instant,
        context: &mut ConnectionContext,
    ) {
        let create_timeout_error = |context: &ConnectionContext| {
            context.create_timeout_error("the call", context.config.call_timeout)
        };
        let is_expired_commit = |call: &PendingCall| {
            call.is_expired(now) && matches!(call.request, MethodRequest::Commit(_))
        };
        self.session.acks.on_tick();
        for key in self.consumers.list_keys() {
            let deadline = self.consumers.by_key[key].check_deadline();
            if deadline.is_some_and(|deadline| deadline <= now) && context.may_read() {
                let reason = "its last delivery no longer exists, so the stream was recreated";
                self.fail_stream_consumer(key, reason, context);
            }
        }
        let has_expired_publish =
            !self.has_no_publish_timeout && self.publishes.check_deadlines(now, context);
        if self.mode == ChannelMode::Transactional
            && (has_expired_publish || self.calls.iter().any(is_expired_commit))
        {
            self.abort_transaction(&create_timeout_error(context), context);
        }
        if let Some((ChannelStep::Call(call), _)) = &mut self.session.in_flight_step
            && call.is_expired(now)
        {
            // The call stays in flight, so that a late response is not matched to the next call.
            call.respond(Err(create_timeout_error(context).with_outcome(Outcome::Unknown)));
        }
        for mut call in mem::take(&mut self.calls) {
            if call.is_expired(now) {
                call.respond(Err(create_timeout_error(context)));
            }
            if call.should_be_sent() || matches!(call.request, MethodRequest::Consume(_)) {
                self.calls.push_back(call);
            }
        }
    }

    /// Closes the channel permanently, and fails all pending work with `reason`.
    pub(in crate::proto) fn close_permanently(
        &mut self,
        reason: &Error,
        context: &mut ConnectionContext,
    ) {
        if matches!(self.lifecycle, ChannelLifecycle::Closed(_)) {
            return;
        }
        self.lifecycle = ChannelLifecycle::Closed(reason.clone());
        self.publishes.abort_all(reason, context);
        self.invalidate_deliveries(context);
        if let Some((ChannelStep::Call(call), _)) = &mut self.session.in_flight_step {
            call.respond(Err(reason.clone().with_outcome(Outcome::Unknown)));
        }
        for mut call in mem::take(&mut self.calls) {
            call.respond(Err(reason.clone()));
        }
        let error = (reason.kind() != ErrorKind::Closed).then_some(reason);
        for key in self.consumers.list_keys() {
            self.end_consumer(key, error, context);
        }
        self.return_sender = None;
        (context.effects.has_lifecycle_change, context.effects.has_progress) = (true, true);
    }
}
