//! Batches of routed messages, grouped by queue so that each queue is locked once per batch.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    engine::queue::{DeadLetter, Queue, route_dead_letters},
    model::message::Message,
    storage::{CommitSequence, RecordLocation},
};

/// The combined result of enqueuing a message in all of its target queues.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EnqueueOutcome {
    pub(crate) is_refused: bool,
    /// The message is durable once this commit sequence is synced. 0 if nothing was stored.
    pub(crate) commit_sequence: CommitSequence,
}

/// A routed message that waits in a [`PublishBatch`] to be enqueued.
#[derive(Debug)]
pub(crate) struct StagedMessage {
    message: Option<Message>,
    remaining_queue_count: usize,
    /// The location of the message's record in the log, which further queues can link to.
    pub(crate) stored_location: Option<RecordLocation>,
    pub(crate) outcome: EnqueueOutcome,
}

impl StagedMessage {
    /// Returns the copy for one target queue. The last queue receives the original, which saves a
    /// reference count update.
    #[inline]
    pub(crate) fn take_message_copy(&mut self) -> Option<Message> {
        self.remaining_queue_count -= 1;
        if self.remaining_queue_count == 0 { self.message.take() } else { self.message.clone() }
    }
}

/// Staged messages and their target queues. The buffers are reused from batch to batch.
#[derive(Debug, Default)]
pub(crate) struct PublishBatch {
    staged_messages: Vec<StagedMessage>,
    /// Each target queue, with the indexes of its messages in `staged_messages`.
    queue_runs: Vec<(Arc<Queue>, Vec<u32>)>,
    run_index_by_queue_id: HashMap<u64, usize>,
    /// Empty index vectors from earlier batches, kept to avoid allocations.
    index_buffer_pool: Vec<Vec<u32>>,
    /// The number of target queues that were added for the next message to be staged.
    target_queue_count: usize,
    copy_count: usize,
    byte_count: usize,
}

impl PublishBatch {
    /// Keeps the data processed under one lock, and the scratch buffers, within the CPU cache.
    const MAX_COPY_COUNT: usize = 8192;
    /// Much smaller than a log segment, because queues can share a message's record only within one
    /// segment.
    const MAX_BYTE_COUNT: usize = 1 << 20;

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.staged_messages.is_empty()
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.copy_count >= Self::MAX_COPY_COUNT || self.byte_count >= Self::MAX_BYTE_COUNT
    }

    /// Adds `queue` as a target of the next message to be staged. Duplicates are ignored.
    #[inline]
    pub(super) fn add_target_queue(&mut self, queue: &Arc<Queue>) {
        let run_index = match self.queue_runs.last() {
            Some((last_queue, _)) if Arc::ptr_eq(last_queue, queue) => self.queue_runs.len() - 1,
            _ => *self.run_index_by_queue_id.entry(queue.id).or_insert_with(|| {
                self.queue_runs
                    .push((queue.clone(), self.index_buffer_pool.pop().unwrap_or_default()));
                self.queue_runs.len() - 1
            }),
        };
        let (message_indexes, message_index) =
            (&mut self.queue_runs[run_index].1, self.staged_messages.len() as u32);
        if message_indexes.last() != Some(&message_index) {
            message_indexes.push(message_index);
            self.target_queue_count += 1;
        }
    }

    #[inline]
    pub(super) fn has_target_queues(&self) -> bool {
        self.target_queue_count > 0
    }

    #[inline]
    pub(super) fn stage_message(&mut self, message: Message) {
        let remaining_queue_count = std::mem::take(&mut self.target_queue_count);
        self.copy_count += remaining_queue_count.max(1);
        self.byte_count += message.as_bytes().len();
        let (message, outcome) = (Some(message), EnqueueOutcome::default());
        self.staged_messages.push(StagedMessage {
            message,
            remaining_queue_count,
            stored_location: None,
            outcome,
        });
    }

    /// Stages a placeholder for a message that must be nacked without reaching any queue.
    pub(crate) fn stage_refused_message(&mut self) {
        let (remaining_queue_count, outcome) = (
            std::mem::take(&mut self.target_queue_count),
            EnqueueOutcome { is_refused: true, commit_sequence: 0 },
        );
        self.staged_messages.push(StagedMessage {
            message: None,
            remaining_queue_count,
            stored_location: None,
            outcome,
        });
    }

    /// Enqueues every staged message, and yields the outcomes in staging order. Messages that are
    /// evicted from their queues as a result are appended to `dead_letters`.
    pub(crate) fn enqueue_messages<'a>(
        &'a mut self,
        dead_letters: &mut Vec<DeadLetter>,
    ) -> impl Iterator<Item = EnqueueOutcome> + use<'a> {
        for (queue, mut message_indexes) in self.queue_runs.drain(..) {
            queue.lock(dead_letters).enqueue_messages(&mut self.staged_messages, &message_indexes);
            message_indexes.clear();
            self.index_buffer_pool.push(message_indexes);
        }
        self.run_index_by_queue_id.clear();
        (self.copy_count, self.byte_count) = (0, 0);
        self.staged_messages.drain(..).map(|staged_message| staged_message.outcome)
    }

    /// Enqueues every staged message, routes the resulting dead letters, and merges the outcomes
    /// into `merged_outcome`. The caller must hold no lock.
    pub(crate) fn enqueue_and_merge_outcomes(&mut self, merged_outcome: &mut EnqueueOutcome) {
        let mut dead_letters = Vec::new();
        for EnqueueOutcome { is_refused, commit_sequence } in
            self.enqueue_messages(&mut dead_letters)
        {
            *merged_outcome = EnqueueOutcome {
                is_refused: merged_outcome.is_refused || is_refused,
                commit_sequence: merged_outcome.commit_sequence.max(commit_sequence),
            };
        }
        route_dead_letters(dead_letters);
    }
}
