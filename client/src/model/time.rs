//! Conversions from times and durations to the integers that AMQP uses.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Converts `duration` to milliseconds. Rounds up, so that a non-zero duration does not become
/// zero.
pub(crate) fn to_millis(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

/// Returns the whole seconds from the Unix epoch to `time`, or zero if `time` is before the epoch.
pub(crate) fn to_unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
