//! The connection's state machine: its phase, its channels, its deadlines and its close sequence.
//!
//! The state that the user requested lasts as long as the connection. Only each channel's
//! `ChannelSession` and a few fields of `ConnectionState` belong to one TCP connection.

use std::{
    mem,
    task::Waker,
    time::{Duration, Instant},
};

use leveret_wire::{
    Outgoing,
    protocol::{AMQPClass, connection},
};
use slab::Slab;

use super::{
    buffer_pool::BufferPool,
    channel::{ChannelLifecycle, ChannelMode, ChannelState},
    context::ConnectionContext,
    effects::{Notification, PendingEffects},
    publishes::errors::UnreportedErrors,
    registry::TopologyRegistry,
    time::Now,
    write_coalescer::WriteCoalescer,
};
use crate::{
    config::ProtocolConfig,
    error::{Error, ErrorKind, Result},
    model::{Event, Status},
};

/// The channel number minus one. The number stays the same after a reconnect, so that encoded
/// publishes can be resent unchanged.
pub(crate) type ChannelKey = usize;

/// The channel for the connection's own declarations, and for the replay of all declarations.
pub(crate) const CONTROL_CHANNEL: ChannelKey = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ConnectionPhase {
    Disconnected,
    /// Only the control channel may send.
    Replaying,
    /// Consumers are being resumed.
    Resuming,
    Connected,
    /// `connection.close` has been sent.
    Closing,
}

/// The deadline of a graceful close, and the timeout from which it was computed.
pub(super) struct CloseDeadline {
    deadline: Instant,
    timeout: Duration,
}

/// The protocol state of one logical connection, which outlasts reconnects.
pub(crate) struct ConnectionState {
    pub(super) context: ConnectionContext,
    pub(super) channels: Slab<ChannelState>,
    pub(super) dirty_channels: Vec<ChannelKey>,
    pub(super) coalescer: WriteCoalescer,
    pub(super) phase: ConnectionPhase,
    pub(super) channel_max: u16,
    /// Unsent methods that have no response or that belong to channel 0, with their channel
    /// numbers.
    pub(super) pending_methods: Vec<(u16, AMQPClass)>,
    /// The time of the next deadline check, or `None` if no deadline can expire.
    next_tick: Option<Instant>,
    pub(super) close_deadline: Option<CloseDeadline>,
    /// Why the connection has ended, if it has.
    pub(super) end_reason: Option<Error>,
    /// The unreported publish errors of channels that have been removed.
    pub(super) unreported_errors: UnreportedErrors,
    pub(super) generated_tag_count: u64,
}

impl ConnectionState {
    pub(crate) fn new(config: ProtocolConfig, now: Now) -> Self {
        let mut channels = Slab::new();
        channels.insert(ChannelState::new(1, ChannelMode::Unconfirmed));
        Self {
            context: ConnectionContext::new(config, now),
            channels,
            dirty_channels: Vec::new(),
            coalescer: WriteCoalescer::default(),
            phase: ConnectionPhase::Disconnected,
            channel_max: 0,
            pending_methods: Vec::new(),
            next_tick: None,
            close_deadline: None,
            end_reason: None,
            unreported_errors: UnreportedErrors::default(),
            generated_tag_count: 0,
        }
    }

    pub(crate) fn status(&self) -> Status {
        match self.phase {
            _ if self.end_reason.is_some() => Status::Closed,
            ConnectionPhase::Disconnected
            | ConnectionPhase::Replaying
            | ConnectionPhase::Resuming => Status::Recovering,
            _ if self.context.blocked_reason.is_some() => Status::Blocked,
            ConnectionPhase::Connected | ConnectionPhase::Closing => Status::Connected,
        }
    }

    pub(crate) fn end_reason(&self) -> Option<&Error> {
        self.end_reason.as_ref()
    }

    /// The events that describe the current status, with which a new event stream begins.
    pub(crate) fn describe_status(&self) -> Vec<Event> {
        let event = match (&self.end_reason, self.status()) {
            (Some(reason), _) => return vec![Event::Closed(reason.clone())],
            (None, Status::Recovering) => self.context.outage.clone().map(Event::Lost),
            (None, _) => Some(Event::Connected),
        };
        event.into_iter().chain(self.context.blocked_reason.clone().map(Event::Blocked)).collect()
    }

    /// Takes the accumulated effects. Returns `None` if there are none.
    #[inline]
    pub(crate) fn take_effects(&mut self) -> Option<PendingEffects> {
        let ConnectionContext { effects, registry, .. } = &mut self.context;
        if !registry.renames.is_empty() {
            // Renames come first, so that a task that sees `Event::Recovered` reads the new names.
            effects.notifications.splice(..0, registry.renames.drain(..));
        }
        (!effects.is_empty()).then(|| mem::take(effects))
    }

    /// The number of tasks that the pending effects wake.
    pub(crate) fn woken_task_count(&self) -> usize {
        self.context.effects.task_wakers.len()
    }

    /// Sets the waker of an idle driver, or with `None` marks the driver as running.
    pub(crate) fn set_driver_waker(&mut self, waker: Option<Waker>) {
        self.context.driver_waker = waker;
    }

    /// Whether the driver may read. Returns false while unread deliveries exceed their memory
    /// limit.
    pub(crate) fn may_read(&self) -> bool {
        self.context.may_read()
    }

    /// The queues and bindings that this connection has declared.
    pub(crate) fn registry(&self) -> &TopologyRegistry {
        &self.context.registry
    }

    /// Creates the error for an `operation` that exceeded `timeout`, naming any alarm or outage.
    pub(crate) fn create_timeout_error(&self, operation: &str, timeout: Duration) -> Error {
        self.context.create_timeout_error(operation, timeout)
    }

    /// Schedules the channel `key` for the driver's next write.
    #[inline]
    pub(super) fn mark_channel_dirty(&mut self, key: ChannelKey) {
        self.mark_channel_dirty_or_defer(key, false);
    }

    /// Marks the channel `key` as dirty. If `is_deferred` is true, its output is sent with the next
    /// write or at the end of the coalescing period.
    #[inline]
    pub(super) fn mark_channel_dirty_or_defer(&mut self, key: ChannelKey, is_deferred: bool) {
        let Some(channel) = self.channels.get_mut(key) else { return };
        let was_clean = !mem::replace(&mut channel.is_dirty, true);
        if was_clean {
            self.dirty_channels.push(key);
        }
        if !is_deferred && (self.coalescer.request_flush() || was_clean) {
            self.context.wake_driver();
        }
    }

    /// Requests an immediate write of deferred output, because a task is waiting for it.
    #[inline]
    pub(super) fn request_flush(&mut self) {
        if !self.dirty_channels.is_empty() && self.coalescer.request_flush() {
            self.context.wake_driver();
        }
    }

    /// Performs the work that is due at `now`, and returns the time at which to call this function
    /// again. `output` is `None` while the transport cannot accept more bytes.
    pub(crate) fn advance(
        &mut self,
        now: Now,
        mut output: Option<&mut Outgoing>,
    ) -> Option<Instant> {
        self.context.now = now;
        let now = now.instant;
        if self.next_tick.is_some_and(|tick| tick <= now) {
            self.check_deadlines(now);
        }
        if self.next_tick.is_none() && !self.dirty_channels.is_empty() {
            self.next_tick = Some(now + self.context.config.tick_interval());
        }
        self.handle_failed_restores();
        self.advance_recovery(now);
        if !self.pending_methods.is_empty()
            && self.phase != ConnectionPhase::Closing
            && let Some(output) = output.as_deref_mut()
        {
            for (channel, method) in mem::take(&mut self.pending_methods) {
                if let Err(error) = output.method(channel, &method, self.context.frame_max) {
                    self.context
                        .effects
                        .notifications
                        .push(Notification::MethodNotSent(error.into()));
                }
            }
        }
        if self.coalescer.should_write(now, output.is_some()) || self.close_deadline.is_some() {
            self.transmit(output.as_deref_mut());
        }
        self.handle_failed_restores();
        if self.close_deadline.is_some() {
            self.advance_close(now, output);
        }
        // A retry whose time has passed is waiting for a response, so it needs no timer.
        [
            self.next_tick,
            self.coalescer.deadline(),
            self.context.recovery.retry_at.filter(|retry_at| *retry_at > now),
            self.close_deadline.as_ref().map(|close_deadline| close_deadline.deadline),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Appends the output of each dirty channel to `output`, and removes the channels that are
    /// released.
    fn transmit(&mut self, mut output: Option<&mut Outgoing>) {
        let mut dirty_channels = mem::take(&mut self.dirty_channels);
        dirty_channels.retain(|&key| {
            let Some(channel) = self.channels.get_mut(key) else { return false };
            let may_send = match self.phase {
                ConnectionPhase::Disconnected | ConnectionPhase::Closing => false,
                ConnectionPhase::Replaying => key == CONTROL_CHANNEL,
                ConnectionPhase::Resuming | ConnectionPhase::Connected => true,
            };
            if let Some(output) = output.as_deref_mut().filter(|_| may_send) {
                channel.transmit(output, &mut self.context);
                channel.is_dirty = false;
            }
            channel.close_if_unopened(&mut self.context);
            if channel.is_releasable() {
                self.remove_from_group(key);
                self.unreported_errors
                    .merge(self.channels.remove(key).publishes.errors.take_unreported());
                self.context.effects.has_lifecycle_change = true;
                return false;
            }
            channel.is_dirty
        });
        self.dirty_channels = dirty_channels;
    }

    /// Checks the deadlines of all channels that have pending work, and schedules the next check.
    fn check_deadlines(&mut self, now: Instant) {
        let busy_keys: Vec<ChannelKey> = self
            .channels
            .iter()
            .filter(|(_, channel)| channel.has_pending_work())
            .map(|(key, _)| key)
            .collect();
        for &key in &busy_keys {
            self.channels[key].check_deadlines(now, &mut self.context);
            self.mark_channel_dirty(key);
        }
        match busy_keys.is_empty() {
            true => self.context.buffer_pool = BufferPool::default(),
            false => self.context.buffer_pool.release_if_idle(),
        }
        self.next_tick = (!busy_keys.is_empty()).then(|| now + self.context.config.tick_interval());
    }

    /// Begins a graceful close: rejects new work, completes pending work and sends
    /// `connection.close`, all within `timeout`. `None` selects the configured `close_timeout`.
    pub(crate) fn begin_close(&mut self, timeout: Option<Duration>, now: Instant) {
        let timeout = timeout.unwrap_or(self.context.config.close_timeout);
        let deadline = now + timeout;
        if self
            .close_deadline
            .as_ref()
            .is_none_or(|close_deadline| deadline < close_deadline.deadline)
        {
            self.close_deadline = Some(CloseDeadline { deadline, timeout });
        }
        self.context.effects.has_progress = true;
        self.context.wake_driver();
    }

    fn advance_close(&mut self, now: Instant, output: Option<&mut Outgoing>) {
        if let Some(close_deadline) =
            self.close_deadline.as_ref().filter(|close_deadline| close_deadline.deadline <= now)
        {
            let error =
                self.context.create_timeout_error("closing the connection", close_deadline.timeout);
            return self.end(&error);
        }
        if self.phase == ConnectionPhase::Closing {
            return;
        }
        let mut draining_keys = Vec::new();
        for (key, channel) in &mut self.channels {
            if !channel.advance_shutdown() {
                draining_keys.push(key);
            }
        }
        if !draining_keys.is_empty() {
            draining_keys.into_iter().for_each(|key| self.mark_channel_dirty(key));
            return self.transmit(output);
        }
        if self.phase == ConnectionPhase::Disconnected {
            return self.end(&Error::closed("connection"));
        }
        let close = connection::Close { reply_code: 200, ..Default::default() };
        let close = AMQPClass::Connection(connection::AMQPMethod::Close(close));
        if output.is_some_and(|output| output.method(0, &close, self.context.frame_max).is_ok()) {
            self.phase = ConnectionPhase::Closing;
        }
    }

    /// Ends the connection permanently, and fails all pending work with `reason`.
    pub(crate) fn end(&mut self, reason: &Error) {
        if self.end_reason.is_some() {
            return;
        }
        self.end_reason = Some(reason.clone());
        self.phase = ConnectionPhase::Disconnected;
        for (_, channel) in &mut self.channels {
            channel.close_permanently(reason, &mut self.context);
        }
        self.context.emit_event(Event::Closed(reason.clone()));
        self.context.wake_driver();
    }

    /// Takes the result of `close`. Returns `None` until the connection has ended.
    pub(crate) fn take_close_result(&mut self) -> Option<Result<()>> {
        let reason = self.end_reason.clone()?;
        let mut unreported_errors = mem::take(&mut self.unreported_errors);
        for (_, channel) in &mut self.channels {
            unreported_errors.merge(channel.publishes.errors.take_unreported());
        }
        let close_result = if reason.kind() == ErrorKind::Closed { Ok(()) } else { Err(reason) };
        Some(unreported_errors.into_result().and(close_result))
    }

    /// Returns the reason why the channel `key` is permanently closed, or `None` if it is not.
    pub(super) fn get_channel_close_reason(&self, key: ChannelKey) -> Option<&Error> {
        match &self.channels.get(key)?.lifecycle {
            ChannelLifecycle::Closed(reason) => Some(reason),
            _ => None,
        }
    }
}
