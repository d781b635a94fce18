//! The task that runs a queue's timer handler when a message or the queue itself expires.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep_until};

use crate::{
    engine::{context::BrokerContext, queue::Queue},
    model::clock::{Millis, NEVER},
};

/// The deadline of each queue, ordered by time and then by queue id.
#[derive(Debug, Default)]
pub(crate) struct Timers {
    deadlines: Mutex<BTreeMap<(Millis, u64), Weak<Queue>>>,
    earliest_deadline_changed: Notify,
}

impl Timers {
    /// Moves the single timer of `queue` from `old_deadline` to `new_deadline`. Either may be
    /// [`NEVER`].
    pub(crate) fn reschedule_queue(
        &self,
        queue: &Arc<Queue>,
        old_deadline: Millis,
        new_deadline: Millis,
    ) {
        let mut deadlines = self.deadlines.lock();
        deadlines.remove(&(old_deadline, queue.id));
        if new_deadline != NEVER {
            if deadlines.first_key_value().is_none_or(|((earliest, _), _)| new_deadline < *earliest)
            {
                self.earliest_deadline_changed.notify_one();
            }
            deadlines.insert((new_deadline, queue.id), Arc::downgrade(queue));
        }
    }

    /// Removes and returns a queue whose deadline is at most `now`. Otherwise the error contains
    /// the earliest deadline, if there is one.
    fn pop_due_queue(&self, now: Millis) -> Result<Weak<Queue>, Option<Millis>> {
        match self.deadlines.lock().first_entry() {
            Some(earliest) if earliest.key().0 <= now => Ok(earliest.remove()),
            earliest => Err(earliest.map(|earliest| earliest.key().0)),
        }
    }
}

pub(crate) async fn run_timers(context: Arc<BrokerContext>) {
    let BrokerContext { timers, clock, store, .. } = &*context;
    loop {
        match timers.pop_due_queue(clock.now()) {
            Ok(queue) => {
                if let Some(queue) = queue.upgrade() {
                    let _guard = context.recovery_lock.read().await;
                    queue.handle_timer();
                }
                if let Some(store) = store {
                    store.wait_for_capacity().await;
                }
                // Unlike a cooperative budget, this lets the runtime poll its sockets every time.
                tokio::task::yield_now().await;
            }
            Err(None) => timers.earliest_deadline_changed.notified().await,
            Err(Some(next_deadline)) => tokio::select! {
                () = sleep_until(clock.get_instant_at(next_deadline)) => {}
                () = timers.earliest_deadline_changed.notified() => {}
            },
        }
    }
}
