//! Routing of dead letters, which happens after their queue's lock is released.
//!
//! Invariant: a task routes the dead letters that its own operation caused, and a bounded number of
//! those that they cause in turn. The rest are postponed to their queues' timers.

use std::{collections::VecDeque, iter, mem, sync::Arc};

use super::{LockedQueue, Queue, QueueEntry, dead_letter_loop};
use crate::{
    engine::{batch::PublishBatch, vhost::RoutingStep},
    model::{
        clock::{Millis, NEVER},
        death,
        message::Message,
    },
    storage::{CommitSequence, DefinitionsTransaction, SegmentReader},
};

/// The delay before at-least-once dead-lettering retries a message, as in RabbitMQ.
const RETRY_DELAY: Millis = 180_000;
/// The number of bytes of dead letters that are built before they are enqueued.
const MAX_RUN_BYTES: usize = 1 << 20;
/// The delay before a dead letter that could not be read from disk is retried.
const READ_RETRY_DELAY: Millis = 5_000;
/// The total [`QueueEntry::get_discard_cost`] of the indirect dead letters that one task routes.
const MAX_CASCADE_COST: usize = 512;

pub(super) use crate::model::death::DeathReason;

/// An entry that was discarded from its queue and must be routed to the dead-letter exchange.
#[derive(Debug)]
pub(crate) struct DeadLetter {
    /// The source queue. Set only on the first of consecutive dead letters from the same queue.
    source_queue: Option<Arc<Queue>>,
    entry: QueueEntry,
    reason: DeathReason,
}

/// The dead letters of a queue that have not reached their target yet.
#[derive(Debug, Default)]
pub(super) struct PendingDeadLetters {
    /// The number of pending dead letters, including those in flight.
    pub(super) count: usize,
    pub(super) body_bytes: u64,
    /// The dead letters that wait for a retry, each with its retry time. In a queue of any type,
    /// this includes those of a throttled loop.
    waiting: VecDeque<(Millis, QueueEntry, DeathReason)>,
    /// Like `waiting`, for the dead letters that could not be read from disk.
    unreadable: VecDeque<(Millis, QueueEntry, DeathReason)>,
    /// Like `waiting`, for the dead letters that exceeded [`MAX_CASCADE_COST`]. All are due.
    postponed: VecDeque<(Millis, QueueEntry, DeathReason)>,
    /// Set from the first postponement until `postponed` is empty and no dead letter is in flight.
    is_postponing: bool,
    /// In a queue of any type, the dead letters that wait for the store to recover from a write
    /// failure.
    deferred: Vec<(QueueEntry, DeathReason)>,
    /// In a queue of any type, the number of dead letters that were handed over for routing and are
    /// not completed yet.
    in_flight_count: usize,
    /// Keeps a deleted queue's removal uncommitted until `in_flight_count` is 0.
    removal_transaction: Option<DefinitionsTransaction>,
}

impl PendingDeadLetters {
    /// Makes the waiting dead letters due at `now`, because their target may have changed.
    pub(super) fn reschedule_retries(&mut self, now: Millis) {
        self.waiting.iter_mut().for_each(|(retry_time, ..)| *retry_time = now);
    }

    pub(super) fn next_retry_time(&self) -> Millis {
        let get_retry_time = |letters: &VecDeque<(Millis, _, _)>| {
            letters.front().map_or(NEVER, |(retry_time, ..)| *retry_time)
        };
        get_retry_time(&self.waiting)
            .min(get_retry_time(&self.unreadable))
            .min(get_retry_time(&self.postponed))
    }

    /// Removes a dead letter whose retry time is at most `deadline`.
    fn pop_due_letter(&mut self, deadline: Millis) -> Option<(Millis, QueueEntry, DeathReason)> {
        [&mut self.unreadable, &mut self.postponed, &mut self.waiting]
            .into_iter()
            .find_map(|letters| letters.pop_front_if(|(retry_time, ..)| *retry_time <= deadline))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DeadLetterResult {
    Routed,
    Unrouted,
    Damaged,
    /// The message's segment file could not be read in this attempt.
    ReadFailed,
    /// The task has exceeded [`MAX_CASCADE_COST`].
    Postponed,
    /// The dead letter would multiply in a loop while memory or disk space is low.
    Throttled,
    /// The store has no capacity for the dead letter's copy until this commit sequence is synced.
    Deferred(CommitSequence),
}

/// Dead letters of one queue whose copies have been enqueued, and whose originals still exist.
struct RoutedRun {
    queue: Arc<Queue>,
    letters: Vec<DeadLetter>,
    results: Vec<DeadLetterResult>,
    /// Whether a target queue refused a copy. That queue may dead-letter the copy in turn without
    /// having stored it.
    has_refusal: bool,
    /// The commit sequence of the last copy that was stored, or 0.
    commit_sequence: CommitSequence,
}

impl RoutedRun {
    /// Creates a run in which each of `letters` has `result`, and no copy is enqueued.
    fn new(queue: &Arc<Queue>, letters: Vec<DeadLetter>, result: DeadLetterResult) -> Self {
        let results = vec![result; letters.len()];
        Self { queue: queue.clone(), letters, results, has_refusal: false, commit_sequence: 0 }
    }

    /// Releases the originals or schedules their retry. Their ack records are stored only after
    /// `commit_sequence` is synced.
    fn complete_run(self, commit_sequence: CommitSequence, dead_letters: &mut Vec<DeadLetter>) {
        let mut queue = self.queue.lock(dead_letters);
        // Further expiries are left to the timer, or this task would expire the whole backlog.
        queue.remaining_expiry_count = 0;
        queue.store_ack_records_after(commit_sequence);
        let is_at_least_once = queue.state.settings.is_at_least_once();
        queue.state.pending_dead_letters.in_flight_count -= self.letters.len();
        for (letter, result) in self.letters.into_iter().zip(self.results) {
            queue.complete_dead_letter(letter, result, is_at_least_once);
        }
        let pending = &mut queue.state.pending_dead_letters;
        pending.is_postponing &= pending.in_flight_count > 0 || !pending.postponed.is_empty();
        if queue.is_deleted() && queue.state.pending_dead_letters.in_flight_count == 0 {
            // The store must receive the dependency on the copies before it may commit the removal.
            queue.submit_ack_records();
            queue.state.pending_dead_letters.removal_transaction = None;
        }
        queue.enforce_length_limits();
    }
}

impl LockedQueue<'_> {
    /// Dead-letters an entry, or drops it if the queue has no dead-letter exchange.
    pub(super) fn discard_entry(&mut self, entry: QueueEntry, reason: DeathReason) {
        self.state.counts.discarded += 1;
        if self.state.settings.dead_letter_target.is_none() {
            return self.release_entry(entry);
        }
        self.state.pending_dead_letters.count += 1;
        self.state.pending_dead_letters.body_bytes += u64::from(entry.body_size);
        // An expired or evicted message must not overtake those that were postponed.
        if !self.state.pending_dead_letters.is_postponing
            || matches!(reason, DeathReason::Rejected | DeathReason::DeliveryLimit)
        {
            self.push_dead_letter(entry, reason);
        } else {
            self.postpone_dead_letter(entry, reason);
        }
    }

    /// Leaves `entry` to the queue's timer, unless a crash would then lose it.
    fn postpone_dead_letter(&mut self, entry: QueueEntry, reason: DeathReason) {
        if self.queue.is_unstored(&entry) || self.is_deleted() {
            return self.push_dead_letter(entry, reason);
        }
        self.state.pending_dead_letters.is_postponing = true;
        self.state.pending_dead_letters.postponed.push_back((self.now, entry, reason));
    }

    /// Marks `entry` as in flight. The owner of the lock routes it after unlocking.
    fn push_dead_letter(&mut self, entry: QueueEntry, reason: DeathReason) {
        self.state.pending_dead_letters.in_flight_count += 1;
        let source_queue =
            (!mem::replace(&mut self.has_dead_letters, true)).then(|| self.queue.clone());
        self.dead_letters.push(DeadLetter { source_queue, entry, reason });
    }

    /// Retries the dead letters whose retry time is at most `deadline`, and deducts their cost from
    /// `remaining_expiry_count` until that is 0.
    pub(super) fn retry_waiting_dead_letters(&mut self, deadline: Millis) {
        while self.remaining_expiry_count > 0
            && let Some((_, entry, reason)) =
                self.state.pending_dead_letters.pop_due_letter(deadline)
        {
            self.remaining_expiry_count =
                self.remaining_expiry_count.saturating_sub(entry.get_discard_cost());
            self.push_dead_letter(entry, reason);
        }
    }

    /// Retries the dead letters that were deferred during a write failure.
    pub(crate) fn retry_deferred_dead_letters(&mut self) {
        for (entry, reason) in mem::take(&mut self.state.pending_dead_letters.deferred) {
            self.push_dead_letter(entry, reason);
        }
    }

    /// Retries every pending dead letter of a deleted queue, and keeps the removal uncommitted
    /// meanwhile, because a crash after it would lose the dead letters that have no copy yet.
    pub(super) fn flush_dead_letters_before_removal(&mut self) {
        self.remaining_expiry_count = usize::MAX;
        self.retry_waiting_dead_letters(NEVER);
        self.retry_deferred_dead_letters();
        if self.queue.definition.durable && self.state.pending_dead_letters.in_flight_count > 0 {
            self.state.pending_dead_letters.removal_transaction =
                self.queue.context.begin_transaction();
        }
    }

    /// Releases the original entry or keeps it for a retry, according to `result`. The original is
    /// released only after routing, so the log always contains the original or its copy.
    fn complete_dead_letter(
        &mut self,
        letter: DeadLetter,
        result: DeadLetterResult,
        is_at_least_once: bool,
    ) {
        let DeadLetter { entry, reason, .. } = letter;
        if let DeadLetterResult::Deferred(commit_sequence) = result {
            // The queue was deleted while this dead letter was in flight.
            if self.is_deleted() {
                return self.push_dead_letter(entry, reason);
            }
            self.queue.context.sync_waiters.register_queue(self.queue, commit_sequence);
            return self.state.pending_dead_letters.deferred.push((entry, reason));
        }
        if result == DeadLetterResult::Postponed {
            return self.postpone_dead_letter(entry, reason);
        }
        if result == DeadLetterResult::ReadFailed && !self.is_deleted() {
            let letter = (self.now + READ_RETRY_DELAY, entry, reason);
            return self.state.pending_dead_letters.unreadable.push_back(letter);
        }
        let should_retry = result == DeadLetterResult::Throttled
            || is_at_least_once && result == DeadLetterResult::Unrouted;
        if result == DeadLetterResult::Throttled
            && self.state.pending_dead_letters.waiting.is_empty()
        {
            dead_letter_loop::log_throttled_loop(self.queue);
        }
        if should_retry && !self.is_deleted() {
            return self.state.pending_dead_letters.waiting.push_back((
                self.now + RETRY_DELAY,
                entry,
                reason,
            ));
        }
        self.state.pending_dead_letters.count -= 1;
        self.state.pending_dead_letters.body_bytes -= u64::from(entry.body_size);
        match result {
            DeadLetterResult::Damaged => self.state.memory_usage -= entry.memory_size(),
            _ => self.release_entry(entry),
        }
    }
}

/// Routes `dead_letters`, and the further dead letters that enqueuing them causes. The caller must
/// hold no lock.
#[inline]
pub(crate) fn route_dead_letters(dead_letters: Vec<DeadLetter>) {
    if !dead_letters.is_empty() {
        route_dead_letter_runs(dead_letters);
    }
}

fn route_dead_letter_runs(mut dead_letters: Vec<DeadLetter>) {
    let (mut batch, mut reader) = (PublishBatch::default(), SegmentReader::default());
    let (mut refused_runs, mut commit_sequence) = (Vec::<RoutedRun>::new(), 0);
    let (mut is_cascade, mut remaining_cost) = (false, MAX_CASCADE_COST);
    while !dead_letters.is_empty() {
        let excess_letters = match mem::replace(&mut is_cascade, true) {
            true => split_off_excess_letters(&mut dead_letters, &mut remaining_cost),
            false => Vec::new(),
        };
        let mut letters = mem::take(&mut dead_letters).into_iter().peekable();
        let mut source_queue = None;
        while let Some(mut first_letter) = letters.next() {
            source_queue = first_letter.source_queue.take().or(source_queue);
            let mut run_bytes = first_letter.entry.size();
            let mut run = vec![first_letter];
            while run_bytes < MAX_RUN_BYTES
                && let Some(letter) = letters.next_if(|letter| letter.source_queue.is_none())
            {
                run_bytes += letter.entry.size();
                run.push(letter);
            }
            if let Some(queue) = &source_queue {
                let run = queue.route_run(run, &mut batch, &mut reader, &mut dead_letters);
                commit_sequence = run.commit_sequence.max(commit_sequence);
                if run.has_refusal {
                    refused_runs.push(run);
                } else {
                    run.complete_run(commit_sequence, &mut dead_letters);
                }
                // A backlog on disk is read much faster than its dead letters are synced.
                if let Some(store) = &queue.context.store
                    && run_bytes >= MAX_RUN_BYTES
                    && letters.peek().is_some()
                {
                    store.block_until_capacity();
                }
            }
        }
        if postpone_dead_letters(excess_letters, source_queue, &mut dead_letters) {
            // A queue was deleted meanwhile, so this task must route its dead letters.
            is_cascade = false;
        }
        if dead_letters.is_empty() {
            refused_runs
                .drain(..)
                .for_each(|run| run.complete_run(commit_sequence, &mut dead_letters));
        }
    }
}

/// Deducts the cost of `dead_letters` from `remaining_cost`, and removes those that exceed it.
/// Unstored messages are never removed, nor are the dead letters before them.
fn split_off_excess_letters(
    dead_letters: &mut Vec<DeadLetter>,
    remaining_cost: &mut usize,
) -> Vec<DeadLetter> {
    let (mut routed_count, mut source_queue) = (0, None);
    for (index, letter) in dead_letters.iter().enumerate() {
        source_queue = letter.source_queue.as_ref().or(source_queue);
        if *remaining_cost > 0 || source_queue.is_some_and(|queue| queue.is_unstored(&letter.entry))
        {
            routed_count = index + 1;
        }
        *remaining_cost = remaining_cost.saturating_sub(letter.entry.get_discard_cost());
    }
    dead_letters.split_off(routed_count)
}

/// Returns `letters` to their queues. `source_queue` is that of the dead letter before the first.
/// Returns whether any of them was appended to `dead_letters` instead.
fn postpone_dead_letters(
    letters: Vec<DeadLetter>,
    mut source_queue: Option<Arc<Queue>>,
    dead_letters: &mut Vec<DeadLetter>,
) -> bool {
    let (mut letters, initial_count) = (letters.into_iter().peekable(), dead_letters.len());
    while let Some(mut first_letter) = letters.next() {
        source_queue = first_letter.source_queue.take().or(source_queue);
        let mut run = vec![first_letter];
        run.extend(iter::from_fn(|| letters.next_if(|letter| letter.source_queue.is_none())));
        if let Some(queue) = &source_queue {
            RoutedRun::new(queue, run, DeadLetterResult::Postponed).complete_run(0, dead_letters);
        }
    }
    dead_letters.len() > initial_count
}

impl Queue {
    /// Returns whether `entry` must survive a crash but has no record, because this queue refused
    /// it. It cannot be postponed, since its original is released when the routing ends.
    fn is_unstored(&self, entry: &QueueEntry) -> bool {
        self.context.store.is_some()
            && entry.location.is_none()
            && entry.message.as_ref().is_some_and(|message| self.should_persist_message(message))
    }

    /// Builds, routes and enqueues the copies of the dead letters in `run`. The caller must
    /// complete the returned run.
    fn route_run(
        self: &Arc<Self>,
        run: Vec<DeadLetter>,
        batch: &mut PublishBatch,
        reader: &mut SegmentReader,
        dead_letters: &mut Vec<DeadLetter>,
    ) -> RoutedRun {
        let mut run = RoutedRun::new(self, run, DeadLetterResult::ReadFailed);
        let Some(vhost) = self.vhost.upgrade() else { return run };
        // A policy change may have removed the target after the messages were discarded.
        let Some(target) = self.state.lock().settings.dead_letter_target.clone() else {
            run.results.fill(DeadLetterResult::Unrouted);
            return run;
        };
        // A deleted queue cannot keep its dead letters for a retry.
        if let Some(store) = &self.context.store
            && let Err(commit_sequence) = store.check_retry_buffer_capacity()
            && !self.state.lock().is_deleted
        {
            run.results.fill(DeadLetterResult::Deferred(commit_sequence));
            return run;
        }
        let build_death_context = |entry: &QueueEntry, reason| death::DeathContext {
            delivery_count: if self.counts_only_failed_deliveries() {
                entry.delivery_count()
            } else {
                0
            },
            queue: &self.definition.name,
            reason,
            now: self.context.clock.now(),
            exchange: &target.exchange,
            routing_key: target.routing_key.as_deref(),
        };
        let results = &mut run.results;
        let mut staged_indexes = Vec::with_capacity(results.len());
        let mut unreadable_segment = None;
        let copies: Vec<Result<Message, DeadLetterResult>> = run
            .letters
            .iter()
            .map(|DeadLetter { entry, reason, .. }| match &entry.message {
                Some(message) => Ok(build_death_context(entry, *reason).build_dead_letter(message)),
                None => {
                    let segment = entry.location.map(|location| location.segment);
                    if segment == unreadable_segment {
                        return Err(DeadLetterResult::ReadFailed);
                    }
                    let loaded_message = self.load_message(entry, reader).map_err(|_| {
                        unreadable_segment = segment;
                        DeadLetterResult::ReadFailed
                    })?;
                    Ok(build_death_context(entry, *reason)
                        .build_dead_letter(&loaded_message.ok_or(DeadLetterResult::Damaged)?))
                }
            })
            .collect();

        let topology = vhost.topology();
        let exchange = topology.exchanges.get(&*target.exchange);
        let should_throttle_loops = dead_letter_loop::should_throttle_loops(&self.context);
        for (letter_index, copy) in copies.into_iter().enumerate() {
            let Ok(copy) = copy.map_err(|result| results[letter_index] = result) else { continue };
            if let Some(exchange) = exchange {
                if should_throttle_loops
                    && dead_letter_loop::would_multiply_in_loop(&topology, exchange, &copy)
                {
                    results[letter_index] = DeadLetterResult::Throttled;
                    continue;
                }
                topology.route_message(exchange, &copy, |step| match step {
                    RoutingStep::Queue(queue)
                        if !death::would_cycle(&copy, &queue.definition.name) =>
                    {
                        batch.add_target_queue(queue);
                    }
                    _ => {}
                });
            }
            results[letter_index] = if batch.has_target_queues() {
                DeadLetterResult::Routed
            } else {
                DeadLetterResult::Unrouted
            };
            staged_indexes.push(letter_index);
            batch.stage_message(copy);
        }
        drop(topology);

        for (outcome, letter_index) in batch.enqueue_messages(dead_letters).zip(staged_indexes) {
            run.commit_sequence = run.commit_sequence.max(outcome.commit_sequence);
            if outcome.is_refused {
                (results[letter_index], run.has_refusal) = (DeadLetterResult::Unrouted, true);
            }
        }
        run
    }
}

/// Runs the two phases of routing `dead_letters`, all from `queue`, and calls `interruption`
/// between them.
#[cfg(test)]
pub(crate) fn route_dead_letters_with_interruption(
    queue: &Arc<Queue>,
    dead_letters: Vec<DeadLetter>,
    interruption: impl FnOnce(),
) {
    let (mut batch, mut reader, mut remaining_dead_letters) = Default::default();
    let run = queue.route_run(dead_letters, &mut batch, &mut reader, &mut remaining_dead_letters);
    interruption();
    let commit_sequence = run.commit_sequence;
    run.complete_run(commit_sequence, &mut remaining_dead_letters);
    route_dead_letters(remaining_dead_letters);
}
