//! Reads tokio's clock for the protocol, and waits for the protocol's deadlines.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::{Instant, SystemTime},
};

use tokio::time::{self, Sleep, sleep_until};

use crate::proto::Now;

/// Reads the monotonic clock, which a test can pause.
#[inline]
pub(crate) fn read_monotonic_clock() -> Instant {
    time::Instant::now().into_std()
}

/// Reads the monotonic clock and the system clock.
pub(super) fn read_clocks() -> Now {
    Now { instant: read_monotonic_clock(), system_time: SystemTime::now() }
}

/// A timer whose deadline only moves earlier until it expires, because resetting a timer takes a
/// runtime lock.
pub(crate) struct DeadlineTimer(Pin<Box<Sleep>>);

impl DeadlineTimer {
    pub(crate) fn new() -> Self {
        Self(Box::pin(sleep_until(time::Instant::now())))
    }

    /// Returns `Ready` at or before `deadline`. Always returns `Pending` if `deadline` is `None`.
    pub(crate) fn poll(
        &mut self,
        deadline: Option<Instant>,
        now: Instant,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let Some(deadline) = deadline else { return Poll::Pending };
        let current_deadline = self.0.deadline().into_std();
        if deadline < current_deadline || current_deadline <= now {
            self.0.as_mut().reset(deadline.into());
        }
        self.0.as_mut().poll(cx)
    }
}
