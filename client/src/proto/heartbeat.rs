//! Sends heartbeats, and detects a broker that has stopped sending.

use std::time::{Duration, Instant};

use leveret_wire::Outgoing;

use crate::error::{Error, ErrorKind, Result};

/// The heartbeat timers of one TCP connection.
pub(crate) struct HeartbeatMonitor {
    /// `None` if heartbeats are disabled.
    period: Option<Duration>,
    last_read: Instant,
    last_write: Instant,
}

impl HeartbeatMonitor {
    pub(crate) fn new(period: Option<Duration>, now: Instant) -> Self {
        Self { period, last_read: now, last_write: now }
    }

    pub(crate) fn on_read(&mut self, now: Instant) {
        self.last_read = now;
    }

    pub(crate) fn on_write(&mut self, now: Instant) {
        self.last_write = now;
    }

    /// Appends a heartbeat to an empty `output` if nothing was written for half a period, and
    /// returns the time of the next check. Fails if nothing was read for two periods.
    pub(crate) fn advance(
        &mut self,
        now: Instant,
        output: &mut Outgoing,
    ) -> Result<Option<Instant>> {
        let Some(period) = self.period else { return Ok(None) };
        let read_deadline = self.last_read + 2 * period;
        if now >= read_deadline {
            let message =
                format!("heartbeat timeout: the broker was silent for two periods of {period:?}");
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        if now >= self.last_write + period / 2 {
            self.last_write = now;
            if output.is_empty() {
                output.heartbeat();
            }
        }
        Ok(Some(read_deadline.min(self.last_write + period / 2)))
    }
}
