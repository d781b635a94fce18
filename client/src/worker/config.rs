//! The settings of one worker.

use std::time::Duration;

use crate::{
    api::{Connection, FailurePolicy},
    model::{QueueSpec, Topology},
};

/// The settings that the [`Worker`](crate::Worker) builder has collected.
#[derive(Debug)]
pub(super) struct WorkerConfig {
    pub(super) connection: Connection,
    /// The queue name. For a server-named queue, this is the first name that the broker assigned.
    pub(super) queue: String,
    /// The spec that was passed or declared, or otherwise a default spec with the queue name.
    pub(super) spec: QueueSpec,
    /// The topology that the worker declares, if the queue was passed as a spec or a derived type.
    pub(super) topology: Option<Topology>,
    /// The retry delays, if they override the queue's delays.
    pub(super) delays: Option<Vec<Duration>>,
    pub(super) prefers_reject: bool,
    pub(super) concurrency: u16,
    pub(super) prefetch: Option<u16>,
    /// The maximum number of messages in one call of the handler.
    pub(super) batch_size: u16,
    /// The maximum time that the first message of a batch waits for the batch to fill.
    pub(super) batch_timeout: Duration,
    pub(super) handler_timeout: Duration,
    pub(super) shutdown_timeout: Duration,
}

impl WorkerConfig {
    /// Returns the number of messages that all handlers together process concurrently.
    pub(super) fn capacity(&self) -> u16 {
        self.concurrency.saturating_mul(self.batch_size)
    }

    /// Returns the consumer's prefetch, which is at least the capacity.
    pub(super) fn effective_prefetch(&self) -> u16 {
        self.prefetch.unwrap_or(0).max(self.capacity())
    }

    pub(super) fn retry_delays(&self) -> &[Duration] {
        self.delays.as_deref().or(self.spec.retry.as_deref()).unwrap_or_default()
    }

    pub(super) fn create_failure_policy(&self) -> FailurePolicy {
        FailurePolicy {
            delays: self.retry_delays().to_vec(),
            prefers_reject: self.prefers_reject,
            has_dead_letter_key: self.spec.arguments.get("x-dead-letter-routing-key").is_some(),
        }
    }
}
