//! Decides which of a worker's messages are handled next. The dispatcher is a state machine that
//! takes the time as a parameter and does no I/O.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Identifies one of the successive consumers of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ConsumerGeneration(u64);

/// The limits that a [`Dispatcher`] schedules within.
#[derive(Clone, Copy, Debug)]
pub(super) struct DispatchLimits {
    /// The maximum number of messages in one job.
    pub(super) batch_size: usize,
    /// The maximum time that the first message of a job waits for the batch to fill.
    pub(super) batch_timeout: Duration,
    /// The part of the prefetch that the handlers do not need in order to stay busy.
    pub(super) surplus_prefetch: usize,
}

/// Receives every message of a worker in delivery order, and groups the messages into jobs. A job
/// is one call of the handler. The concurrency is the number of tasks that take jobs.
pub(super) struct Dispatcher<T> {
    limits: DispatchLimits,
    /// The messages that wait for a handler, each with its arrival time.
    waiting_messages: VecDeque<(T, Instant)>,
    generation: ConsumerGeneration,
    /// The number of failed messages of the current consumer that stay unacked until a resource
    /// alarm clears.
    blocked_count: usize,
    is_stopped: bool,
}

impl<T> Dispatcher<T> {
    pub(super) fn new(limits: DispatchLimits) -> Self {
        Self {
            limits,
            waiting_messages: VecDeque::new(),
            generation: ConsumerGeneration::default(),
            blocked_count: 0,
            is_stopped: false,
        }
    }

    /// Adds `messages`, which arrived at `now`.
    pub(super) fn add_messages(&mut self, messages: impl Iterator<Item = T>, now: Instant) {
        self.waiting_messages.extend(messages.map(|message| (message, now)));
    }

    pub(super) fn waiting_count(&self) -> usize {
        self.waiting_messages.len()
    }

    /// Returns whether a job can start at `now`.
    #[inline]
    pub(super) fn has_job(&self, now: Instant) -> bool {
        self.waiting_messages.len() >= self.limits.batch_size
            || self.next_deadline().is_some_and(|deadline| deadline <= now)
    }

    /// Appends the messages of the next job to `job`. Returns false if none can start at `now`.
    #[inline]
    pub(super) fn take_job(&mut self, now: Instant, job: &mut Vec<T>) -> bool {
        let has_job = self.has_job(now);
        if has_job {
            let message_count = self.waiting_messages.len().min(self.limits.batch_size);
            job.extend(self.waiting_messages.drain(..message_count).map(|(message, _)| message));
        }
        has_job
    }

    /// Returns the time at which the oldest message becomes a job, even if no other message
    /// arrives.
    #[inline]
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.waiting_messages.front().map(|(_, arrived_at)| *arrived_at + self.limits.batch_timeout)
    }

    /// Records a failed message that counts toward the prefetch until a resource alarm clears.
    /// Returns the generation of the current consumer.
    pub(super) fn on_message_blocked(&mut self) -> ConsumerGeneration {
        self.blocked_count += 1;
        self.generation
    }

    /// Records that a message which was blocked in `generation` has been settled.
    pub(super) fn on_message_unblocked(&mut self, generation: ConsumerGeneration) {
        self.blocked_count -= usize::from(generation == self.generation);
    }

    /// Returns whether blocked messages leave too little of the prefetch to keep the handlers busy.
    /// While a full job is waiting, another prefetch would only add to the backlog.
    pub(super) fn needs_new_consumer(&self) -> bool {
        self.blocked_count > self.limits.surplus_prefetch
            && self.waiting_count() < self.limits.batch_size
    }

    /// Records that a consumer with an unused prefetch has started.
    pub(super) fn on_new_consumer(&mut self) {
        self.generation.0 += 1;
        self.blocked_count = 0;
    }

    /// Starts no more jobs, and returns the messages that were waiting.
    pub(super) fn stop(&mut self) -> Vec<T> {
        self.is_stopped = true;
        self.waiting_messages.drain(..).map(|(message, _)| message).collect()
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: DispatchLimits = DispatchLimits {
        batch_size: 3,
        batch_timeout: Duration::from_secs(1),
        surplus_prefetch: 1,
    };

    fn take_job(dispatcher: &mut Dispatcher<u8>, now: Instant) -> Option<Vec<u8>> {
        let mut job = Vec::new();
        dispatcher.take_job(now, &mut job).then_some(job)
    }

    #[test]
    fn batch_starts_when_full_or_after_batch_timeout() {
        let (mut dispatcher, start) = (Dispatcher::new(LIMITS), Instant::now());
        dispatcher.add_messages(1..=4, start);
        assert_eq!(take_job(&mut dispatcher, start), Some(vec![1, 2, 3]));
        dispatcher.add_messages(5..=5, start + LIMITS.batch_timeout / 2);
        assert_eq!(take_job(&mut dispatcher, start + LIMITS.batch_timeout / 2), None);
        assert_eq!(dispatcher.next_deadline(), Some(start + LIMITS.batch_timeout));
        assert_eq!(take_job(&mut dispatcher, start + LIMITS.batch_timeout), Some(vec![4, 5]));
    }

    #[test]
    fn stop_returns_the_waiting_messages() {
        let (mut dispatcher, now) = (Dispatcher::new(LIMITS), Instant::now());
        dispatcher.add_messages(1..=3, now);
        assert_eq!(dispatcher.stop(), [1, 2, 3]);
        assert_eq!(take_job(&mut dispatcher, now), None);
    }

    #[test]
    fn new_consumer_is_not_required_while_a_full_job_is_waiting() {
        let (mut dispatcher, now) = (Dispatcher::new(LIMITS), Instant::now());
        dispatcher.add_messages(1..=3, now);
        dispatcher.on_message_blocked();
        dispatcher.on_message_blocked();
        assert!(!dispatcher.needs_new_consumer());
        take_job(&mut dispatcher, now);
        assert!(dispatcher.needs_new_consumer());
    }

    #[test]
    fn only_blocked_messages_of_current_generation_require_new_consumer() {
        let mut dispatcher = Dispatcher::<u8>::new(LIMITS);
        let old_generation = dispatcher.on_message_blocked();
        assert!(!dispatcher.needs_new_consumer());
        dispatcher.on_new_consumer();
        let generations = [dispatcher.on_message_blocked(), dispatcher.on_message_blocked()];
        dispatcher.on_message_unblocked(old_generation);
        assert!(dispatcher.needs_new_consumer());
        dispatcher.on_message_unblocked(generations[0]);
        assert!(!dispatcher.needs_new_consumer());
    }
}
