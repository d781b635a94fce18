//! Read-only inspection of a queue and its consumers.

use std::{sync::Arc, time::Duration};

use leveret_wire::types::FieldTable;

use super::{ConsumerRegistration, Queue, QueueEntry};
use crate::model::{
    definition::{QueueDefinition, QueueKind},
    policy::AppliedPolicies,
};

/// A snapshot of a queue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The definition with which the queue was declared.
    pub definition: QueueDefinition,
    /// The queue type.
    pub kind: QueueKind,
    /// The policy and the operator policy that apply to the queue.
    pub policies: AppliedPolicies,
    /// The id of the connection that an exclusive queue belongs to.
    pub owner: Option<u64>,
    /// The number of messages that are ready for delivery.
    pub ready: usize,
    /// The number of messages that are assigned to clients and not yet settled.
    pub unacked: usize,
    /// The number of messages that a quorum queue withholds until their retry or delivery time.
    pub delayed: usize,
    /// The number of dead letters that the queue keeps for a later attempt, such as those that a
    /// quorum queue keeps until their target queues accept them.
    pub pending_dead_letters: usize,
    /// The total body size of the ready messages, in bytes.
    pub ready_bytes: u64,
    /// The memory that all of the queue's messages use, in bytes.
    pub memory: usize,
    /// The number of consumers, active or on standby.
    pub consumers: usize,
    /// The cumulative message counters.
    pub counts: QueueCounts,
}

/// The counters of one queue since it was declared, or since the broker started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueCounts {
    /// The number of messages that the queue accepted.
    pub published: u64,
    /// The number of deliveries, to consumers and by `basic.get`.
    pub delivered: u64,
    /// The number of deliveries of requeued messages.
    pub redelivered: u64,
    /// The number of deliveries that clients acked.
    pub acked: u64,
    /// The number of messages that were rejected, expired or evicted, with or without a dead-letter
    /// exchange.
    pub discarded: u64,
}

/// A snapshot of a consumer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConsumerInfo {
    /// The consumer tag, which is unique on its channel.
    pub tag: String,
    /// The queue's name.
    pub queue: String,
    /// The id of the consumer's connection.
    pub connection: u64,
    /// The number of the consumer's channel.
    pub channel: u16,
    /// The prefetch count, or 0 for no limit.
    pub prefetch: u16,
    /// Whether the consumer uses automatic acknowledgement.
    pub no_ack: bool,
    /// Whether the consumer requested exclusive access to the queue.
    pub exclusive: bool,
    /// False while the consumer is on standby for a single active consumer.
    pub active: bool,
    /// The number of messages that are assigned to the consumer and not yet settled.
    pub unacked: usize,
    /// The maximum time for which a delivery may stay unacked.
    pub ack_timeout: Duration,
    /// The arguments of `basic.consume`, such as `x-priority`.
    pub arguments: FieldTable,
}

impl Queue {
    pub(crate) fn info(&self) -> QueueInfo {
        let definition = self.definition.clone();
        let state = self.state.lock();
        QueueInfo {
            definition,
            kind: self.settings.kind,
            policies: state.settings.policies.merge_policies(),
            owner: self.owner,
            ready: state.backlog.len(),
            unacked: state.unacked_count,
            delayed: state.delayed.len(),
            pending_dead_letters: state.pending_dead_letters.count,
            ready_bytes: state.backlog.body_bytes(),
            memory: state.memory_usage,
            consumers: state.consumers.len(),
            counts: state.counts,
        }
    }

    /// Returns a snapshot of each consumer, oldest first.
    pub(crate) fn list_consumer_infos(&self) -> Vec<ConsumerInfo> {
        let state = self.state.lock();
        let mut consumers: Vec<_> = state.consumers.iter().collect();
        consumers.sort_by_key(|consumer| consumer.registration.id);
        let infos = consumers.into_iter().map(|consumer| {
            let registration = &consumer.registration;
            ConsumerInfo {
                tag: registration.tag.clone(),
                queue: self.definition.name.clone(),
                connection: registration.channel.connection.id,
                channel: registration.channel.number,
                prefetch: registration.prefetch,
                no_ack: registration.no_ack,
                exclusive: registration.exclusive,
                active: state.consumers.is_active(registration.id),
                unacked: consumer.unacked_count,
                ack_timeout: Duration::from_millis(self.ack_timeout()),
                arguments: registration.arguments.clone(),
            }
        });
        infos.collect()
    }

    pub(crate) fn list_consumer_registrations(&self) -> Vec<Arc<ConsumerRegistration>> {
        self.state.lock().consumers.iter().map(|consumer| consumer.registration.clone()).collect()
    }

    /// Returns copies of the first `limit` ready entries, without a stream's unsynced entries.
    pub(crate) fn peek_entries(&self, limit: usize) -> Vec<QueueEntry> {
        let mut state = self.state.lock();
        let mut entries = state.backlog.peek(limit);
        if let Some((_, offset)) = state.stream_log.find_first_unsynced(&self.context) {
            entries.retain(|entry| entry.sequence < offset);
        }
        entries
    }
}
