//! The broker's clock. It is based on tokio's clock, so a test can pause and advance it.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// A duration in milliseconds, or a timestamp in milliseconds since the Unix epoch.
pub(crate) type Millis = u64;

/// A deadline that never expires.
pub(crate) const NEVER: Millis = Millis::MAX;

/// The wall-clock time at startup, advanced by tokio's clock. Deadlines can therefore be stored on
/// disk, but are unaffected by changes to the system clock while the broker runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    start_instant: Instant,
    start_timestamp: Millis,
}

impl Clock {
    pub(crate) fn new() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { start_instant: Instant::now(), start_timestamp: to_millis(since_epoch) }
    }

    pub(crate) fn now(&self) -> Millis {
        self.start_timestamp + to_millis(self.uptime())
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.start_instant.elapsed()
    }

    /// Converts the timestamp `time` to an `Instant`, at most a century after startup.
    pub(crate) fn get_instant_at(&self, time: Millis) -> Instant {
        const CENTURY_MILLIS: Millis = 100 * 365 * 86_400_000;
        self.start_instant
            + Duration::from_millis(time.saturating_sub(self.start_timestamp).min(CENTURY_MILLIS))
    }
}

pub(crate) fn to_millis(duration: Duration) -> Millis {
    duration.as_secs().saturating_mul(1000).saturating_add(duration.subsec_millis().into())
}
