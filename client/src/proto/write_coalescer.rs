//! Defers publishes and acks that no task waits for, so that a burst of them shares each write.
//!
//! A write costs as much as encoding a hundred messages. Without coalescing, a driver that runs in
//! parallel with its publisher makes one write for every few messages.

use std::{
    mem,
    time::{Duration, Instant},
};

/// The longest time that a write is deferred. The runtime's timers have no finer resolution.
const COALESCE_PERIOD: Duration = Duration::from_millis(1);
/// The number of pipelined publishes and acks per period at which deferral starts.
pub(super) const COALESCE_THRESHOLD: u32 = 32;
/// The threshold for unconfirmed publishes, whose caller cannot signal that it waits for their
/// effect.
pub(super) const UNCONFIRMED_COALESCE_THRESHOLD: u32 = 512;

/// Decides when deferred work is written.
#[derive(Default)]
pub(super) struct WriteCoalescer {
    period_end: Option<Instant>,
    /// The number of deferrable operations in the current period.
    operation_count: u32,
    /// The number of operations per period. Only the driver updates the rate, so the driver's timer
    /// is always set while the rate is high.
    rate: u32,
    is_flush_requested: bool,
}

impl WriteCoalescer {
    /// Counts one deferrable operation, and returns true if the rate has reached `threshold`.
    #[inline]
    pub(super) fn should_defer(&mut self, threshold: u32) -> bool {
        self.operation_count = self.operation_count.saturating_add(1);
        self.rate >= threshold
    }

    /// Whether work may currently be deferred.
    #[inline]
    pub(super) fn is_coalescing(&self) -> bool {
        self.rate >= COALESCE_THRESHOLD
    }

    /// Requests a write in the driver's next iteration. Returns false if one is requested already.
    #[inline]
    pub(super) fn request_flush(&mut self) -> bool {
        !mem::replace(&mut self.is_flush_requested, true)
    }

    /// Whether to write at `now`. A flush request stays pending if `can_write` is false.
    pub(super) fn should_write(&mut self, now: Instant, can_write: bool) -> bool {
        let mut should_write = self.is_flush_requested || !self.is_coalescing();
        self.rate = self.rate.max(self.operation_count);
        if self.period_end.is_none_or(|end| end <= now) {
            self.rate = mem::take(&mut self.operation_count);
            (self.period_end, should_write) = (Some(now + COALESCE_PERIOD), true);
        }
        self.is_flush_requested = should_write && !can_write;
        should_write
    }

    /// The deadline by which deferred work must be written.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.period_end.filter(|_| self.is_coalescing())
    }
}
