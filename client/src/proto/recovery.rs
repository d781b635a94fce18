//! Handles the loss of a connection or channel, and restores its topology and consumers.

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use super::{
    channel::failure::CloseCause,
    connection::{CONTROL_CHANNEL, ChannelKey, ConnectionPhase, ConnectionState},
    consumers::{ConsumerKey, ConsumerPhase},
    handshake::Tuning,
    registry::build_redeclare_request,
    request::{Caller, MethodRequest, PendingCall},
};
use crate::{
    error::Error,
    model::{Destination, Event},
};

/// The delay before retrying a queue that is locked or whose node is down.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The progress of restoring topology and consumers. Each disconnect resets it.
#[derive(Default)]
pub(super) struct RecoveryState {
    /// The queues that are being redeclared. Their consumers are not resumed yet.
    pub(super) unrestored_queues: BTreeSet<String>,
    /// The queues that are locked or whose node is down, to be tried again at `retry_at`.
    failed_queues: BTreeSet<String>,
    pub(super) retry_at: Option<Instant>,
    /// The replayed calls that failed and have not been handled, each with its channel.
    pub(super) failed_calls: Vec<(ChannelKey, MethodRequest, Error)>,
    /// The queues and exchanges that the broker removed after their replay, and that have been
    /// replayed a second time.
    removed_destinations: BTreeSet<Destination>,
    /// Whether the lost TCP connection had been fully restored.
    was_connected: bool,
}

impl ConnectionState {
    pub(crate) fn on_connected(&mut self, tuning: Tuning) {
        (self.channel_max, self.context.frame_max) = (tuning.channel_max, tuning.frame_max);
        if self.context.outage.is_none() {
            self.phase = ConnectionPhase::Connected;
            return self.context.emit_event(Event::Connected);
        }
        self.phase = ConnectionPhase::Replaying;
        self.context.registry.default_type_refuses_delivery_limit = false;
        self.replay_requests(self.context.registry.build_full_replay());
    }

    /// Records the `error` of a failed attempt to reconnect.
    pub(crate) fn on_reconnect_failed(&mut self, error: &Error) {
        self.context.outage = Some(error.clone());
    }

    /// Handles the failure of the transport. Returns true if the connection had been fully
    /// restored, in which case the reconnect backoff is reset.
    pub(crate) fn on_transport_failed(&mut self, error: &Error) -> bool {
        self.on_disconnected(error, CloseCause::ConnectionLost);
        mem::take(&mut self.context.recovery.was_connected)
    }

    pub(super) fn on_disconnected(&mut self, error: &Error, cause: CloseCause) {
        let phase = mem::replace(&mut self.phase, ConnectionPhase::Disconnected);
        if phase == ConnectionPhase::Disconnected {
            return;
        }
        if phase == ConnectionPhase::Closing {
            // Every publish was settled before `connection.close`, and the broker redelivers
            // messages whose acks were lost.
            return self.end(&Error::closed("connection"));
        }
        for key in self.list_channel_keys() {
            self.channels[key].interrupt(error, cause, &mut self.context);
            self.mark_channel_dirty(key);
        }
        self.handle_failed_restores();
        self.channels[CONTROL_CHANNEL].calls.retain(|call| !call.is_restore());
        self.pending_methods.clear();
        let was_connected = phase == ConnectionPhase::Connected;
        self.context.recovery = RecoveryState { was_connected, ..RecoveryState::default() };
        self.context.blocked_reason = None;
        self.context.outage = Some(error.clone());
        if was_connected {
            self.context.emit_event(Event::Lost(error.clone()));
        }
        if !self.context.config.recover {
            self.end(error);
        }
    }

    /// Restores the channel `key` after the broker closed it with `error`.
    pub(super) fn restore_channel(&mut self, key: ChannelKey, error: &Error) {
        // Recovery detects that a queue is not a stream when the broker refuses a stream offset.
        let is_expected = self.channels[key].consumers.by_key.iter().any(|(_, consumer)| {
            consumer.phase == ConsumerPhase::Starting
                && consumer.cursor.is_offset_speculative()
                && error.code() == Some(406)
        });
        if key != CONTROL_CHANNEL && !is_expected {
            let parent = self.channels[key].parent.unwrap_or(key);
            self.channels[parent].last_refusal = Some(error.clone());
            self.context.emit_event(Event::ChannelClosed(error.clone()));
            if !self.context.config.recover {
                return self.channels[key].close_permanently(error, &mut self.context);
            }
        }
        // The broker deletes an auto-delete queue that has lost its consumer, so redeclare such
        // queues.
        let consumers = self.channels[key].consumers.by_key.iter();
        let auto_delete_queues: Vec<String> = consumers
            .filter(|(_, consumer)| consumer.phase == ConsumerPhase::Interrupted)
            .map(|(_, consumer)| consumer.consume_options.queue.clone())
            .filter(|queue| self.context.registry.queue(queue).is_some_and(|spec| spec.auto_delete))
            .collect();
        for queue in auto_delete_queues {
            self.replay_destination(Destination::Queue(queue));
        }
        self.channels[key].resume_consumers(&self.context);
    }

    /// Advances recovery as far as possible at `now`.
    pub(super) fn advance_recovery(&mut self, now: Instant) {
        let is_restored = self.phase == ConnectionPhase::Connected
            && self.context.recovery.unrestored_queues.is_empty()
            && self.context.recovery.failed_queues.is_empty();
        if is_restored
            || matches!(self.phase, ConnectionPhase::Disconnected | ConnectionPhase::Closing)
            || self.channels[CONTROL_CHANNEL].is_restoring()
        {
            return;
        }
        match self.context.recovery.retry_at {
            Some(retry_at) if retry_at <= now => {
                self.context.recovery.retry_at = None;
                for queue in mem::take(&mut self.context.recovery.failed_queues) {
                    let mut consumers =
                        self.channels.iter().flat_map(|(_, channel)| &channel.consumers.by_key);
                    let exclusive = consumers.any(|(_, consumer)| {
                        consumer.phase == ConsumerPhase::Interrupted
                            && consumer.consume_options.exclusive
                            && consumer.consume_options.queue == queue
                    });
                    self.replay_requests(vec![MethodRequest::Probe {
                        queue: queue.clone(),
                        exclusive,
                    }]);
                    self.replay_destination(Destination::Queue(queue));
                }
                if self.channels[CONTROL_CHANNEL].is_restoring() {
                    return;
                }
            }
            None if !self.context.recovery.failed_queues.is_empty() => {
                self.context.recovery.retry_at = Some(now + RETRY_DELAY)
            }
            _ => {}
        }
        if self.phase == ConnectionPhase::Replaying
            || self.context.recovery.unrestored_queues != self.context.recovery.failed_queues
        {
            self.context
                .recovery
                .unrestored_queues
                .clone_from(&self.context.recovery.failed_queues);
            for key in self.list_channel_keys() {
                self.channels[key].resume_consumers(&self.context);
                self.mark_channel_dirty(key);
            }
        }
        if self.phase == ConnectionPhase::Replaying {
            self.phase = ConnectionPhase::Resuming;
        }
        if self.phase == ConnectionPhase::Resuming
            && !self.channels.iter().any(|(_, channel)| channel.is_restoring())
        {
            (self.phase, self.context.outage) = (ConnectionPhase::Connected, None);
            self.context.emit_event(Event::Recovered);
        }
    }

    /// Queues `requests` ahead of all other calls on the control channel.
    fn replay_requests(&mut self, requests: Vec<MethodRequest>) {
        for request in requests.into_iter().rev() {
            self.channels[CONTROL_CHANNEL].calls.push_front(PendingCall::new(
                request,
                0,
                Caller::Restore,
            ));
        }
        self.mark_channel_dirty(CONTROL_CHANNEL);
    }

    fn replay_destination(&mut self, destination: Destination) {
        self.replay_requests(self.context.registry.build_destination_replay(&destination));
        if let Destination::Queue(queue) = destination {
            self.context.recovery.unrestored_queues.insert(queue);
        }
    }

    /// Replays `destination` a second time. The broker's cleanup of the previous TCP connection can
    /// remove an auto-delete exchange or queue just after its replay. That happens at most once, so
    /// one more replay is sufficient. Returns false if `destination` has already had that replay,
    /// or if the connection is down.
    fn replay_removed_destination(&mut self, destination: Destination) -> bool {
        let is_first_replay = self.phase != ConnectionPhase::Disconnected
            && self.context.recovery.removed_destinations.insert(destination.clone());
        if is_first_replay {
            self.replay_destination(destination);
        }
        is_first_replay
    }

    /// Retries or reports each replayed call that has failed.
    #[inline]
    pub(super) fn handle_failed_restores(&mut self) {
        if self.context.recovery.failed_calls.is_empty() {
            return;
        }
        for (key, request, error) in mem::take(&mut self.context.recovery.failed_calls) {
            match request {
                // If the refusal is permanent, the consumer receives it when it resumes.
                MethodRequest::Probe { queue, .. } => self
                    .context
                    .recovery
                    .failed_queues
                    .extend(error.is_transient().then_some(queue)),
                MethodRequest::Consume(consumer) => {
                    self.handle_failed_consumer(key, consumer, &error)
                }
                MethodRequest::CheckExchange(name) => {
                    self.replay_requests(self.context.registry.build_source_replay(&name))
                }
                // The server-named queue no longer exists, which is expected, so declare a new one.
                MethodRequest::CheckQueue(queue) if matches!(error.code(), Some(404 | 405)) => {
                    self.replay_requests(
                        self.context
                            .registry
                            .queue(&queue)
                            .map(|spec| build_redeclare_request(&queue, spec))
                            .into_iter()
                            .collect(),
                    );
                }
                MethodRequest::Bind(binding)
                    if error.code() == Some(404)
                        && self.replay_removed_destination(binding.destination.clone()) => {}
                request => self.handle_failed_declaration(&request, error),
            }
        }
    }

    fn handle_failed_declaration(&mut self, request: &MethodRequest, error: Error) {
        let registry = &mut self.context.registry;
        if error.is_transient() {
            self.context.recovery.failed_queues.extend(request.queue_key().map(str::to_owned));
        } else if self.phase == ConnectionPhase::Disconnected {
            // The declaration would close every new connection in the same way, so remove it from
            // the registry.
            match (request, request.queue_key()) {
                (MethodRequest::DeclareExchange(spec), _) => registry.remove_exchange(&spec.name),
                (MethodRequest::Bind(binding), _) => registry.remove_binding(binding),
                (_, Some(queue)) => registry.remove_queue(queue),
                _ => {}
            }
        }
        self.context.emit_event(Event::RestoreFailed(error));
    }

    fn handle_failed_consumer(
        &mut self,
        key: ChannelKey,
        consumer_key: ConsumerKey,
        error: &Error,
    ) {
        let Some(channel) = self.channels.get_mut(key) else { return };
        let Some(consumer) = channel.consumers.by_key.get_mut(consumer_key) else { return };
        let is_declared_queue_missing = error.code() == Some(404)
            && self.context.registry.queue(&consumer.consume_options.queue).is_some();
        let should_retry = error.is_transient() || is_declared_queue_missing;
        if error.code() == Some(406)
            && consumer.cursor.is_offset_speculative()
            && !consumer.is_cancelling
        {
            consumer.cursor.on_offset_refused();
            channel.resume_consumer(consumer_key);
            self.mark_channel_dirty(key);
        } else if should_retry && !consumer.is_cancelling {
            consumer.phase = ConsumerPhase::Interrupted;
            let queue = consumer.consume_options.queue.clone();
            self.context.recovery.unrestored_queues.insert(queue.clone());
            if !(is_declared_queue_missing
                && self.replay_removed_destination(Destination::Queue(queue.clone())))
            {
                self.context.recovery.failed_queues.insert(queue);
            }
        } else {
            channel.end_consumer(consumer_key, Some(error), &mut self.context);
        }
    }

    fn list_channel_keys(&self) -> Vec<ChannelKey> {
        self.channels.iter().map(|(key, _)| key).collect()
    }
}
