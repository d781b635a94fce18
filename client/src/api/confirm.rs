//! The futures of a publish, which wait for buffer capacity and then for the broker's confirm.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::FutureExt;
use tokio::{
    sync::futures::OwnedNotified,
    task::coop,
    time::{Instant, Sleep, sleep},
};
use tracing::Span;

use super::{channel::Channel, publish::Publish};
use crate::{
    error::{Error, Outcome, Result},
    io::ChannelOwner,
    proto::{ChannelMode, PublishRequest},
    telemetry,
};

/// The number of publishes per unit of tokio's cooperative budget. A task yields after 128 units,
/// so one socket write contains 384 messages: enough to amortize the system call, and few enough
/// not to stall a window of 1,000 unconfirmed publishes.
const PUBLISHES_PER_BUDGET: u64 = 3;

/// A future that resolves when the broker has confirmed one publish, or the publish has failed.
///
/// Dropping the future does not cancel the publish. If the publish then fails,
/// [`flush`](crate::Channel::flush) or [`close`](crate::Channel::close) reports the error.
pub struct Confirm {
    state: ConfirmState,
    span: Option<Box<Span>>,
}

enum ConfirmState {
    Pending(Arc<ChannelOwner>, u64),
    Resolved(Result<()>),
}

impl Confirm {
    /// Returns the sequence number of the publish on its channel, or `None` once the confirm has
    /// resolved.
    pub(crate) fn sequence(&self) -> Option<u64> {
        match self.state {
            ConfirmState::Pending(_, sequence) => Some(sequence),
            ConfirmState::Resolved(_) => None,
        }
    }
}

impl Future for Confirm {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let result = match &self.state {
            ConfirmState::Resolved(result) => return Poll::Ready(result.clone()),
            ConfirmState::Pending(channel, sequence) if channel.atomics.is_confirmed(*sequence) => {
                Ok(())
            }
            ConfirmState::Pending(channel, sequence) => {
                ready!(channel.shared.with_locked_state(|state| state.poll_confirm(
                    channel.key,
                    *sequence,
                    cx.waker()
                )))
            }
        };
        self.state = ConfirmState::Resolved(result.clone());
        if let (Some(span), Err(error)) = (self.span.take(), &result) {
            telemetry::record_failure(&span, format_args!("{:?}", error.kind()));
        }
        Poll::Ready(result)
    }
}

impl Drop for Confirm {
    #[inline]
    fn drop(&mut self) {
        if let ConfirmState::Pending(channel, sequence) = &self.state
            && !channel.atomics.is_confirmed(*sequence)
        {
            channel.shared.with_locked_state(|state| state.abandon_confirm(channel.key, *sequence));
        }
    }
}

impl fmt::Debug for Confirm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Confirm").finish_non_exhaustive()
    }
}

/// The future that [`Publish::pipelined`] returns. If it is dropped before it resolves, the message
/// is not sent.
#[derive(Debug)]
#[must_use = "the message is not published until this future is awaited"]
pub struct Pipelined<'a> {
    publish: Publish<'a>,
    /// Whether the caller awaits the confirm immediately after the message is buffered.
    is_confirm_awaited: bool,
    is_queued: bool,
    span: Option<Box<Span>>,
    capacity_wait: Option<Box<CapacityWait>>,
}

/// The state of a publish that waits for buffer capacity. It is allocated only when the buffer is
/// full.
#[derive(Debug)]
struct CapacityWait {
    capacity_changed: Pin<Box<OwnedNotified>>,
    deadline: Pin<Box<Sleep>>,
}

impl<'a> Pipelined<'a> {
    #[inline(always)]
    pub(crate) fn new(mut publish: Publish<'a>, is_confirm_awaited: bool) -> Self {
        let span = publish.create_span();
        Self { publish, is_confirm_awaited, is_queued: false, span, capacity_wait: None }
    }

    /// Buffers the message once there is capacity, and returns its sequence number.
    #[inline]
    fn poll_admission(&mut self, handle: &Channel, cx: &mut Context<'_>) -> Poll<Result<u64>> {
        if let Some(error) = &self.publish.error {
            return Poll::Ready(Err(error.clone()));
        }
        if self.is_queued {
            return Poll::Ready(Err(Error::invalid("this publish has been queued already")));
        }
        let channel = &*handle.owner;
        let (shared, protocol) = (&channel.shared, &channel.shared.config.protocol);
        loop {
            // If the wait was shorter than one tick interval, the default deadline is accurate
            // enough, so no explicit deadline is passed.
            let deadline =
                self.capacity_wait.as_ref().map(|capacity_wait| capacity_wait.deadline.deadline());
            let is_earlier_than_default = |deadline: &Instant| {
                *deadline + protocol.tick_interval() < Instant::now() + protocol.publish_timeout
            };
            let publish_request = PublishRequest {
                deadline: deadline.filter(is_earlier_than_default).map(Instant::into_std),
                waiter: self.is_confirm_awaited.then(|| cx.waker()),
                ..self.publish.create_request(handle)
            };
            if let Some(sequence) =
                shared.with_locked_state(|state| state.publish(channel.key, &publish_request))?
            {
                return Poll::Ready(Ok(sequence));
            }
            // After each new listener is registered, the publish is attempted again, so that no
            // notification is missed between an attempt and the registration.
            let create_listener = || Box::pin(shared.progress.clone().notified_owned());
            let Some(capacity_wait) = &mut self.capacity_wait else {
                self.capacity_wait = Some(Box::new(CapacityWait {
                    capacity_changed: create_listener(),
                    deadline: Box::pin(sleep(protocol.publish_timeout)),
                }));
                continue;
            };
            if capacity_wait.deadline.poll_unpin(cx).is_ready() {
                let timeout = protocol.publish_timeout;
                return Poll::Ready(Err(shared.create_timeout_error("the publish", timeout)));
            }
            ready!(capacity_wait.capacity_changed.poll_unpin(cx));
            capacity_wait.capacity_changed = create_listener();
        }
    }
}

impl Future for Pipelined<'_> {
    type Output = Result<Confirm>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Confirm>> {
        let Some(handle) = self.publish.target.get_channel() else {
            let error = Error::invalid("a publish that encodes an `Envelope` has no channel");
            return Poll::Ready(Err(error.with_outcome(Outcome::NotSent)));
        };
        // Consume cooperative budget, so that a loop which is always ready still yields to the
        // driver task.
        let budget = ready!(coop::poll_proceed(cx));
        let admission_result = ready!(self.poll_admission(handle, cx));
        if !matches!(admission_result, Ok(sequence) if !sequence.is_multiple_of(PUBLISHES_PER_BUDGET))
        {
            budget.made_progress();
        }
        let sequence =
            admission_result.map_err(|error: Error| error.with_outcome(Outcome::NotSent))?;
        telemetry::increment_counter(telemetry::Counter::Published, 1);
        let channel = &handle.owner;
        let state = match channel.mode {
            ChannelMode::Confirmed => ConfirmState::Pending(channel.clone(), sequence),
            _ => ConfirmState::Resolved(Ok(())),
        };
        self.is_queued = true;
        Poll::Ready(Ok(Confirm { state, span: self.span.take() }))
    }
}

/// The future of an awaited [`Publish`].
///
/// Dropping the future cancels the publish if the message has not been sent. A message that has
/// been sent is not resent after a connection recovery.
#[derive(Debug)]
#[must_use = "the message is not published until this future is awaited"]
pub struct Publishing<'a> {
    pipelined: Pipelined<'a>,
    confirm: Option<Confirm>,
}

impl<'a> Publishing<'a> {
    #[inline(always)]
    pub(crate) fn new(publish: Publish<'a>) -> Self {
        Self { pipelined: Pipelined::new(publish, true), confirm: None }
    }
}

impl Drop for Publishing<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(Confirm { state: ConfirmState::Pending(channel, sequence), .. }) = &self.confirm
        {
            channel.shared.with_locked_state(|state| state.cancel_publish(channel.key, *sequence));
        }
    }
}

impl Future for Publishing<'_> {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let this = &mut *self;
        if let Some(confirm) = &mut this.confirm {
            return confirm.poll_unpin(cx);
        }
        let confirm = ready!(this.pipelined.poll_unpin(cx))?;
        if confirm.sequence().is_none() {
            return Poll::Ready(Ok(()));
        }
        // The publish was buffered with this task's waker, so the confirm need not be polled now.
        this.confirm = Some(confirm);
        Poll::Pending
    }
}
