//! The state that all channels of a connection share.

use std::{task::Waker, time::Duration};

use super::{
    buffer_pool::BufferPool,
    effects::{Notification, PendingEffects},
    recovery::RecoveryState,
    registry::TopologyRegistry,
    time::Now,
};
use crate::{
    config::ProtocolConfig,
    error::{Error, ErrorKind},
    model::Event,
};

/// Reads pause while consumers that have no prefetch limit buffer at least this many bytes.
const MAX_BACKLOG_BYTES: usize = 8 * 1024 * 1024;

pub(super) struct ConnectionContext {
    pub(super) config: ProtocolConfig,
    pub(super) effects: PendingEffects,
    /// The driver's waker. It is set only while the driver is idle.
    pub(super) driver_waker: Option<Waker>,
    /// Whether a task is waiting for publishes to be sent or settled.
    pub(super) is_progress_awaited: bool,
    pub(super) registry: TopologyRegistry,
    pub(super) recovery: RecoveryState,
    /// The time of the last call to `receive` or `advance`.
    pub(super) now: Now,
    pub(super) frame_max: usize,
    /// The total size of all unsettled publishes.
    pub(super) unsettled_bytes: usize,
    pub(super) buffer_pool: BufferPool,
    /// The total size of the deliveries that are buffered for consumers with no prefetch limit.
    pub(super) backlog_bytes: usize,
    /// The reason in the broker's `connection.blocked`, while publishing is blocked.
    pub(super) blocked_reason: Option<String>,
    /// The error that caused the current outage, or that failed the last attempt to reconnect.
    pub(super) outage: Option<Error>,
}

impl ConnectionContext {
    pub(super) fn new(config: ProtocolConfig, now: Now) -> Self {
        Self {
            config,
            effects: PendingEffects::default(),
            driver_waker: None,
            is_progress_awaited: false,
            registry: TopologyRegistry::default(),
            recovery: RecoveryState::default(),
            now,
            frame_max: 0,
            unsettled_bytes: 0,
            buffer_pool: BufferPool::default(),
            backlog_bytes: 0,
            blocked_reason: None,
            outage: None,
        }
    }

    #[inline]
    pub(super) fn wake_driver(&mut self) {
        if let Some(driver_waker) = self.driver_waker.take() {
            self.effects.driver_waker = Some(driver_waker);
        }
    }

    #[inline]
    pub(super) fn notify_progress(&mut self) {
        self.effects.has_progress |= std::mem::take(&mut self.is_progress_awaited);
    }

    pub(super) fn may_read(&self) -> bool {
        self.backlog_bytes < MAX_BACKLOG_BYTES
    }

    pub(super) fn emit_event(&mut self, event: Event) {
        self.effects.notifications.push(Notification::Event(event));
        self.effects.has_lifecycle_change = true;
    }

    /// Creates the error for an `operation` that exceeded `timeout`, naming any alarm or outage.
    pub(super) fn create_timeout_error(&self, operation: &str, timeout: Duration) -> Error {
        let cause = match (&self.blocked_reason, &self.outage) {
            (Some(alarm), _) => format!(": the broker blocks publishers ({alarm})"),
            (_, Some(outage)) => format!(": the connection is down ({outage})"),
            _ if !self.may_read() => ": a consumer with no prefetch limit is not being read".into(),
            _ => String::new(),
        };
        Error::new(
            ErrorKind::TimedOut,
            format_args!("{operation} timed out after {timeout:?}{cause}"),
        )
    }
}
