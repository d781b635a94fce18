//! The state of one logical channel, which is opened or reopened on the broker whenever it has
//! work.
//!
//! At most one synchronous method is in flight at a time, and the user's calls and publishes are
//! sent in the order in which they were submitted.

mod calls;
mod consumer_lifecycle;
mod deliveries;
pub(super) mod failure;
mod transaction;

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
};

use futures::channel::mpsc;
use leveret_wire::Outgoing;

use self::{calls::ChannelStep, transaction::Transaction};
use super::{
    acks::AckTracker,
    connection::ChannelKey,
    consumers::Consumers,
    context::ConnectionContext,
    effects::Notification,
    publishes::{PublishRequest, Publishes},
    replies::Replies,
    request::{Caller, MethodRequest, PendingCall},
};
use crate::{
    envelope::Envelope,
    error::{Error, ErrorKind, Outcome, Result},
};

/// Whether a channel uses publisher confirms, transactions or neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChannelMode {
    Confirmed,
    Unconfirmed,
    Transactional,
}

/// The channel state that handles can read without the lock.
pub(crate) struct ChannelAtomics {
    epoch: Arc<AtomicU32>,
    confirmed_before: Arc<AtomicU64>,
}

impl ChannelAtomics {
    /// A counter that is incremented each time the broker requeues the channel's unsettled
    /// deliveries.
    #[inline]
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch.load(Ordering::Relaxed)
    }

    /// Returns true only if the broker has confirmed the publish `sequence`. A false result may be
    /// stale.
    #[inline]
    pub(crate) fn is_confirmed(&self, sequence: u64) -> bool {
        sequence < self.confirmed_before.load(Ordering::Acquire)
    }
}

pub(super) enum ChannelLifecycle {
    Open,
    /// The channel accepts no new work, and closes when its pending work is complete.
    Draining,
    Closed(Error),
}

/// The state that lasts from one `channel.open` until the channel closes on the broker.
#[derive(Default)]
struct ChannelSession {
    is_open: bool,
    /// Whether `confirm.select` or `tx.select` has completed, or the mode requires neither.
    is_selected: bool,
    /// Whether the broker has paused publishing with `channel.flow`.
    is_paused: bool,
    prefetch: u16,
    global_prefetch: u16,
    /// The smallest per-consumer or global prefetch limit that has been set.
    min_prefetch: Option<u16>,
    /// The method in flight, with its class id and method id. RabbitMQ can respond out of order, so
    /// only one method is in flight at a time.
    in_flight_step: Option<(ChannelStep, (u16, u16))>,
    acks: AckTracker,
}

pub(super) struct ChannelState {
    number: u16,
    pub(super) mode: ChannelMode,
    pub(super) lifecycle: ChannelLifecycle,
    epoch: Arc<AtomicU32>,
    /// Whether the channel is in the connection's list of channels that may have output.
    pub(super) is_dirty: bool,
    /// Whether all handles of the channel were dropped.
    pub(super) is_released: bool,
    /// Whether queued publishes are exempt from the publish timeout.
    pub(super) has_no_publish_timeout: bool,
    /// The error with which the broker last closed the channel.
    pub(super) last_refusal: Option<Error>,
    pub(super) global_prefetch: u16,
    pub(super) return_sender: Option<mpsc::Sender<Envelope>>,
    pub(super) publishes: Publishes,
    pub(super) consumers: Consumers,
    pub(super) replies: Replies,
    pub(super) calls: VecDeque<PendingCall>,
    pub(super) parent: Option<ChannelKey>,
    pub(super) children: Vec<ChannelKey>,
    /// The publishes before this sequence number precede a call that has been sent.
    barrier_sequence: u64,
    transaction: Transaction,
    session: ChannelSession,
}

impl ChannelState {
    pub(super) fn new(number: u16, mode: ChannelMode) -> Self {
        Self {
            number,
            mode,
            lifecycle: ChannelLifecycle::Open,
            epoch: Arc::default(),
            is_dirty: false,
            is_released: false,
            has_no_publish_timeout: false,
            last_refusal: None,
            global_prefetch: 0,
            return_sender: None,
            publishes: Publishes::default(),
            consumers: Consumers::default(),
            replies: Replies::default(),
            calls: VecDeque::new(),
            parent: None,
            children: Vec::new(),
            barrier_sequence: 0,
            transaction: Transaction::default(),
            session: ChannelSession::default(),
        }
    }

    pub(super) fn atomics(&self) -> ChannelAtomics {
        ChannelAtomics {
            epoch: self.epoch.clone(),
            confirmed_before: self.publishes.confirmed_before.clone(),
        }
    }

    #[inline]
    pub(super) fn check_accepts_work(&self) -> Result<()> {
        match &self.lifecycle {
            ChannelLifecycle::Open => Ok(()),
            ChannelLifecycle::Draining => Err(Error::closed("channel")),
            ChannelLifecycle::Closed(error) => Err(error.clone()),
        }
    }

    /// Queues `publish_request`, and returns its sequence number.
    #[inline]
    pub(super) fn publish(
        &mut self,
        publish_request: &PublishRequest<'_>,
        context: &mut ConnectionContext,
    ) -> Result<u64> {
        if let Some(error) = &self.transaction.failure {
            return Err(error.clone());
        }
        let has_confirm = self.mode == ChannelMode::Confirmed;
        let sequence = self.publishes.push(self.number, publish_request, has_confirm, context)?;
        self.transaction.has_published = self.mode == ChannelMode::Transactional;
        Ok(sequence)
    }

    /// Queues `request` after all earlier calls and publishes.
    pub(super) fn enqueue(&mut self, request: MethodRequest, caller: Caller) {
        self.calls.push_back(PendingCall::new(request, self.publishes.next_sequence(), caller));
    }

    /// Whether the channel has work that needs a periodic deadline check.
    pub(super) fn has_pending_work(&self) -> bool {
        !self.publishes.is_empty()
            || !self.calls.is_empty()
            || self.session.in_flight_step.is_some()
            || self.session.acks.is_in_burst()
            || self.consumers.by_key.iter().any(|(_, consumer)| consumer.check_deadline().is_some())
    }

    /// Whether the broker may not yet have processed a call, publish or settlement.
    pub(super) fn needs_barrier(&self) -> bool {
        !self.calls.is_empty()
            || self.session.in_flight_step.is_some()
            || self.has_frames_since_barrier()
    }

    fn has_frames_since_barrier(&self) -> bool {
        let are_all_confirmed = self.mode == ChannelMode::Confirmed && self.publishes.is_empty();
        self.session.acks.needs_barrier
            || self.barrier_sequence < self.publishes.next_sequence() && !are_all_confirmed
    }

    /// Whether the channel can close without aborting a publish, a commit or an awaited call.
    pub(super) fn is_drained(&self) -> bool {
        let must_complete = |call: &PendingCall| {
            call.is_awaited() || matches!(call.request, MethodRequest::Commit(_))
        };
        self.publishes.is_empty()
            && !self.calls.iter().chain(self.call_in_flight()).any(must_complete)
    }

    /// Whether a confirm may allow the channel to send more, or to close.
    pub(super) fn is_waiting_for_confirms(&self) -> bool {
        !(matches!(self.lifecycle, ChannelLifecycle::Open)
            && self.calls.is_empty()
            && self.publishes.is_sent_before(self.publishes.next_sequence()))
    }

    pub(super) fn is_restoring(&self) -> bool {
        // Replayed calls are always at the front of `calls`.
        self.calls.front().into_iter().chain(self.call_in_flight()).any(PendingCall::is_restore)
    }

    /// Appends every publish, settlement and method that can be sent now to `output`.
    pub(super) fn transmit(&mut self, output: &mut Outgoing, context: &mut ConnectionContext) {
        loop {
            if self.session.is_selected && !self.is_close_in_flight() {
                let end_sequence = self
                    .calls
                    .front()
                    .map_or(self.publishes.next_sequence(), |call| call.publish_barrier);
                if !self.session.is_paused {
                    let has_confirms = self.mode == ChannelMode::Confirmed;
                    self.publishes.send(self.number, end_sequence, has_confirms, output, context);
                }
                self.session.acks.flush(self.number, output);
            }
            if self.session.in_flight_step.is_some() || !self.send_next_step(output, context) {
                return;
            }
        }
    }

    /// Closes a drained channel that is not open on the broker, and so needs no `channel.close`.
    pub(super) fn close_if_unopened(&mut self, context: &mut ConnectionContext) {
        let is_unopened = !self.session.is_open && self.session.in_flight_step.is_none();
        if matches!(self.lifecycle, ChannelLifecycle::Draining) && is_unopened && self.is_drained()
        {
            self.close_permanently(&Error::closed("channel"), context);
        }
    }

    /// Whether the channel number can be reused.
    pub(super) fn is_releasable(&self) -> bool {
        let is_open_on_broker = self.session.is_open || self.session.in_flight_step.is_some();
        self.is_released
            && matches!(self.lifecycle, ChannelLifecycle::Closed(_))
            && !is_open_on_broker
    }

    pub(super) fn on_flow(&mut self, active: bool) {
        self.session.is_paused = !active;
    }

    pub(super) fn on_confirm(
        &mut self,
        tag: u64,
        multiple: bool,
        is_ack: bool,
        context: &mut ConnectionContext,
    ) {
        let nack_error = (!is_ack).then(|| {
            let message = "the broker nacked the message: its queue is full or unavailable";
            Error::new(ErrorKind::Nacked, message).with_outcome(Outcome::Nacked)
        });
        self.publishes.on_confirm(tag, multiple, nack_error.as_ref(), context);
    }

    pub(super) fn on_return(
        &mut self,
        code: u16,
        envelope: Envelope,
        context: &mut ConnectionContext,
    ) {
        context.effects.notifications.push(Notification::Returned);
        // The reply text is at offset 6, after the class id, the method id and the reply code.
        let text = String::from_utf8_lossy(envelope.get_short_string(6));
        let (exchange, key) = (envelope.exchange(), envelope.routing_key());
        let message =
            format!("no queue takes routing key {key:?} on exchange {exchange:?}: {code} {text}");
        let error = Error::new(ErrorKind::Returned, message)
            .with_reply(code, &text)
            .with_outcome(Outcome::Returned)
            .with_envelope(envelope.clone());
        let is_forwarded = self
            .return_sender
            .as_mut()
            .is_some_and(|sender| sender.try_send(envelope.clone()).is_ok());
        match self.mode {
            ChannelMode::Confirmed => self.publishes.on_return(&envelope, &error, context),
            ChannelMode::Transactional => {
                self.transaction.return_error = self.transaction.return_error.take().or(Some(error))
            }
            ChannelMode::Unconfirmed if is_forwarded => {}
            ChannelMode::Unconfirmed => {
                self.publishes.errors.add_unawaited(&error, None, &mut context.effects)
            }
        }
    }
}
