//! Shares the dispatcher between the supervisor, which adds deliveries, and the handler tasks.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
    time::Instant,
};

use tokio::{sync::Notify, task::coop};

use super::dispatcher::{DispatchLimits, Dispatcher};
use crate::{api::Delivery, io::read_monotonic_clock};

/// A mutex-protected [`Dispatcher`] that wakes the handler tasks and the supervisor when they have
/// work.
pub(super) struct JobQueue {
    state: Mutex<JobQueueState>,
    /// Wakes one idle handler task, which wakes the next task if more work remains.
    job_ready: Notify,
}

struct JobQueueState {
    dispatcher: Dispatcher<Delivery>,
    /// The time of the latest update. A job that was due then is still due.
    updated_at: Instant,
    supervisor_waker: Option<Waker>,
}

impl JobQueueState {
    /// Appends to `job` the deliveries of a job that was due at the latest update, if there is one.
    #[inline]
    fn take_due_job(&mut self, job: &mut Vec<Delivery>) -> bool {
        self.dispatcher.take_job(self.updated_at, job)
    }
}

impl JobQueue {
    pub(super) fn new(limits: DispatchLimits) -> Self {
        let state = JobQueueState {
            dispatcher: Dispatcher::new(limits),
            updated_at: read_monotonic_clock(),
            supervisor_waker: None,
        };
        Self { state: Mutex::new(state), job_ready: Notify::new() }
    }

    fn lock_state(&self) -> MutexGuard<'_, JobQueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `update` with the dispatcher and the current time, and then wakes a handler task or
    /// the supervisor if either has work.
    pub(super) fn update_dispatcher<T>(
        &self,
        update: impl FnOnce(&mut Dispatcher<Delivery>, Instant) -> T,
    ) -> T {
        let (now, mut state) = (read_monotonic_clock(), self.lock_state());
        state.updated_at = now;
        let previous_count = state.dispatcher.waiting_count();
        let result = update(&mut state.dispatcher, now);
        // An idle handler task is also woken to set its timer to the deadline of an incomplete
        // batch.
        let waiting_count = state.dispatcher.waiting_count();
        let should_wake_handler = state.dispatcher.has_job(now)
            || state.dispatcher.is_stopped()
            || waiting_count > 0 && waiting_count != previous_count;
        let needs_new_consumer = state.dispatcher.needs_new_consumer();
        let supervisor_waker = state.supervisor_waker.take_if(|_| needs_new_consumer);
        drop(state);
        if should_wake_handler {
            self.job_ready.notify_one();
        }
        supervisor_waker.into_iter().for_each(Waker::wake);
        result
    }

    /// Returns `Poll::Ready` when the worker needs a new consumer.
    pub(super) fn poll_needs_new_consumer(&self, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.lock_state();
        if state.dispatcher.needs_new_consumer() {
            return Poll::Ready(());
        }
        state.supervisor_waker = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Waits for the next job, and appends its deliveries to `job`. Returns false once the
    /// dispatcher has stopped.
    pub(super) async fn take_job(&self, job: &mut Vec<Delivery>) -> bool {
        // Consume cooperative budget, so that a handler which is always ready still yields to the
        // driver task that sends its acks.
        coop::consume_budget().await;
        // A task that was not woken has no other task to wake, and usually needs no clock.
        if self.lock_state().take_due_job(job) {
            return true;
        }
        loop {
            let (has_job, is_stopped, deadline) = self.update_dispatcher(|dispatcher, now| {
                (dispatcher.take_job(now, job), dispatcher.is_stopped(), dispatcher.next_deadline())
            });
            match deadline {
                _ if has_job || is_stopped => return has_job,
                Some(deadline) => {
                    drop(tokio::time::timeout_at(deadline.into(), self.job_ready.notified()).await)
                }
                None => self.job_ready.notified().await,
            }
        }
    }
}
