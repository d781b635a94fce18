//! A queue: state behind a mutex, which any task locks when it needs to operate on the queue.
//!
//! Messages are assigned to consumers under the lock, as RabbitMQ's queue process would assign
//! them. Each consumer's connection then takes its outbox and encodes it outside the lock.
//!
//! Invariant: dead letters are collected under the lock and routed only after it is released, so no
//! task holds the locks of two queues.

mod backlog;
mod consume;
mod consumers;
mod dead_letter;
mod dead_letter_loop;
mod delay;
mod disk_entry;
mod enqueue;
mod entry;
mod inspect;
mod locked;
mod paged;
mod reconfigure;
mod settings;
mod stream;
mod validate;

use std::sync::{Arc, Weak, atomic::AtomicU64};

use parking_lot::Mutex;

#[cfg(test)]
pub(crate) use self::dead_letter::route_dead_letters_with_interruption;
pub use self::inspect::{ConsumerInfo, QueueCounts, QueueInfo};
use self::{
    backlog::Backlog, consumers::Consumers, dead_letter::PendingDeadLetters, delay::DelayedEntries,
    settings::DynamicSettings, stream::StreamLog,
};
pub(crate) use self::{
    consume::Settlement,
    consumers::ConsumerRegistration,
    dead_letter::{DeadLetter, route_dead_letters},
    entry::QueueEntry,
    locked::LockedQueue,
    settings::QueueSettings,
    validate::{
        DEAD_LETTER_STRATEGIES, LEADER_LOCATORS, OVERFLOW_MODES, apply_default_queue_type,
        check_declaration, check_server_named_type, parse_age, take_name_prefix,
    },
};
use crate::{
    engine::{context::BrokerContext, policy::PolicySet, vhost::Vhost},
    model::{
        clock::{Millis, NEVER},
        definition::{QueueDefinition, QueueKind},
        error::Resource,
        message::Message,
        rules::ReleaseBehavior,
    },
    storage::RecoveredMessage,
};

#[derive(Debug)]
pub(crate) struct Queue {
    /// A random id, so that recovery never attributes a deleted queue's records to a new queue.
    pub(crate) id: u64,
    pub(crate) definition: QueueDefinition,
    pub(crate) settings: QueueSettings,
    /// The id of the connection that owns an exclusive queue.
    pub(crate) owner: Option<u64>,
    /// The effective ack timeout, which channels read without the queue's lock.
    ack_timeout: AtomicU64,
    vhost_name: Box<str>,
    vhost: Weak<Vhost>,
    context: Arc<BrokerContext>,
    state: Mutex<QueueState>,
}

#[derive(Debug)]
struct QueueState {
    settings: DynamicSettings,
    backlog: Backlog,
    delayed: DelayedEntries,
    consumers: Consumers,
    next_sequence: u64,
    unacked_count: usize,
    counts: QueueCounts,
    /// The total `memory_size` of all entries that were admitted and not yet released, including
    /// those that are unacked or being dead-lettered.
    memory_usage: usize,
    /// The time of the last `queue.declare`, `basic.get` or consumer removal, for `x-expires`.
    last_used_at: Millis,
    timer_deadline: Millis,
    is_deleted: bool,
    /// Whether a quorum queue has exceeded a length limit. It then refuses publishes until it is at
    /// or below 80% of its limits.
    is_full: bool,
    pending_dead_letters: PendingDeadLetters,
    stream_log: StreamLog,
}

impl Queue {
    pub(crate) fn new(
        vhost: &Arc<Vhost>,
        id: u64,
        definition: QueueDefinition,
        policy_set: &PolicySet,
        owner: Option<u64>,
    ) -> Arc<Self> {
        let behavior = vhost.context.config.rules.behavior();
        let settings = QueueSettings::from_definition(&definition);
        let policies = policy_set.select_policies(&definition.name, Some(settings.kind));
        let dynamic_settings = DynamicSettings::new(&definition, settings.kind, policies);
        let ack_timeout = dynamic_settings.ack_timeout.unwrap_or(vhost.context.config.ack_timeout);
        let state = QueueState {
            settings: dynamic_settings,
            backlog: Backlog::new(settings.kind, behavior),
            delayed: DelayedEntries::default(),
            consumers: Consumers::new(&settings),
            next_sequence: stream::get_initial_offset(&definition.arguments, behavior),
            unacked_count: 0,
            counts: QueueCounts::default(),
            memory_usage: 0,
            last_used_at: 0,
            timer_deadline: NEVER,
            is_deleted: false,
            is_full: false,
            pending_dead_letters: PendingDeadLetters::default(),
            stream_log: StreamLog::default(),
        };
        let queue = Arc::new(Self {
            id,
            definition,
            settings,
            owner,
            ack_timeout: ack_timeout.into(),
            vhost_name: vhost.name.as_str().into(),
            vhost: Arc::downgrade(vhost),
            context: vhost.context.clone(),
            state: Mutex::new(state),
        });
        queue.with_locked_state_without_dead_letters(|queue| queue.record_use());
        queue
    }

    #[inline]
    pub(crate) fn behavior(&self) -> &'static ReleaseBehavior {
        self.context.config.rules.behavior()
    }

    pub(crate) fn resource(&self) -> Resource<'_> {
        Resource { kind: "queue", name: &self.definition.name, vhost: &self.vhost_name }
    }

    /// Runs `operation` on the locked queue, and then routes the resulting dead letters. The caller
    /// must hold no other lock.
    #[inline]
    pub(crate) fn with_locked_state<T>(
        self: &Arc<Self>,
        operation: impl FnOnce(&mut LockedQueue<'_>) -> T,
    ) -> T {
        let mut dead_letters = Vec::new();
        let result = operation(&mut self.lock(&mut dead_letters));
        route_dead_letters(dead_letters);
        result
    }

    /// Runs an `operation` that produces no dead letters. The caller may therefore hold the
    /// topology's lock.
    pub(crate) fn with_locked_state_without_dead_letters<T>(
        self: &Arc<Self>,
        operation: impl FnOnce(&mut LockedQueue<'_>) -> T,
    ) -> T {
        operation(&mut self.lock(&mut Vec::new()))
    }

    /// Returns whether `message` must survive a restart in this queue.
    #[inline]
    fn should_persist_message(&self, message: &Message) -> bool {
        self.definition.durable
            && (message.is_persistent() || self.settings.kind != QueueKind::Classic)
    }

    /// Counts a change of `memory_usage` towards the memory limit. The index of a stream on disk is
    /// exempt, because no consumer could clear an alarm that it raised.
    #[inline]
    fn report_memory_usage(&self, old_size: usize, new_size: usize) {
        if self.settings.kind != QueueKind::Stream || self.context.store.is_none() {
            self.context.resource_monitor.update_memory_usage(old_size, new_size);
        }
    }

    /// Releases the ready messages that a deleted queue still holds.
    pub(crate) fn release_all_messages(self: &Arc<Self>) {
        self.with_locked_state_without_dead_letters(|queue| queue.purge_messages());
    }

    pub(crate) fn handle_timer(self: &Arc<Self>) {
        if self.with_locked_state(|queue| queue.handle_timer()) {
            self.delete_if(|queue| queue.has_expired());
        }
    }

    /// Deletes the queue if it is auto-delete and has no consumers. Called after a consumer is
    /// removed.
    pub(crate) fn auto_delete_if_unused(self: &Arc<Self>) {
        if self.definition.auto_delete {
            self.delete_if(|queue| queue.consumer_count() == 0);
        }
    }

    pub(crate) fn delete_if(
        self: &Arc<Self>,
        should_delete: impl FnOnce(&LockedQueue<'_>) -> bool,
    ) {
        if let Some(vhost) = self.vhost.upgrade() {
            vhost.delete_queue_if(self, should_delete);
        }
    }

    /// Restores a message that was recovered from the log at startup.
    pub(crate) fn restore_message(&self, recovered_message: RecoveredMessage) {
        let RecoveredMessage {
            sequence,
            time,
            location,
            body_size,
            priority_index,
            redelivery_count,
            ..
        } = recovered_message;
        let state = &mut *self.state.lock();
        // Only a stream's sequence numbers persist across restarts. Other queues renumber their
        // messages, so their stored sequence numbers may repeat in the log.
        let stored_offset = if self.settings.kind == QueueKind::Stream { sequence } else { 0 };
        // Regardless of the stored value, sequence numbers must increase and stay far from
        // overflow.
        let sequence = stored_offset.min(u64::MAX / 2).max(state.next_sequence);
        let entry = QueueEntry {
            sequence,
            time,
            message: None,
            location: Some(location),
            body_size,
            redelivery_count,
            uncounted_requeues: 0,
            priority_index: self.settings.restore_priority_index(priority_index, self.behavior()),
        };
        state.next_sequence = sequence + 1;
        state.memory_usage += entry.memory_size();
        self.report_memory_usage(0, entry.memory_size());
        if self.settings.kind == QueueKind::Stream {
            state.stream_log.record_entry(&entry, &state.settings);
        }
        if redelivery_count > 0 {
            state.backlog.reinsert_entry(entry)
        } else {
            state.backlog.push(entry)
        }
    }
}
