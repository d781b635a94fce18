//! One task that resumes stream deliveries and deferred dead letters when a commit is synced.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    engine::{context::BrokerContext, queue::Queue},
    storage::CommitSequence,
};

/// The queues that wait for a commit to be synced.
#[derive(Debug, Default)]
pub(crate) struct SyncWaiters {
    /// Keyed by the awaited commit sequence and the queue's id.
    queues: Mutex<BTreeMap<(CommitSequence, u64), Weak<Queue>>>,
    waiter_registered: Notify,
}

impl SyncWaiters {
    /// Registers `queue` to dispatch its messages and retry its deferred dead letters once
    /// `commit_sequence` is synced.
    pub(crate) fn register_queue(&self, queue: &Arc<Queue>, commit_sequence: CommitSequence) {
        if self.queues.lock().insert((commit_sequence, queue.id), Arc::downgrade(queue)).is_none() {
            self.waiter_registered.notify_one();
        }
    }

    fn pop_synced_queue(&self, synced_sequence: CommitSequence) -> Option<Weak<Queue>> {
        let mut queues = self.queues.lock();
        Some(queues.first_entry().filter(|entry| entry.key().0 <= synced_sequence)?.remove())
    }
}

/// Resumes each registered queue when its commit is synced. Returns at once if there is no store.
pub(crate) async fn resume_synced_queues(context: Arc<BrokerContext>) {
    let BrokerContext { store: Some(store), sync_waiters, .. } = &*context else { return };
    let mut progress_receiver = store.watch_sync_progress();
    loop {
        let (synced_sequence, _) = store.sync_progress();
        while let Some(queue) = sync_waiters.pop_synced_queue(synced_sequence) {
            if let Some(queue) = queue.upgrade() {
                let _guard = context.recovery_lock.read().await;
                queue.with_locked_state(|queue| {
                    queue.retry_deferred_dead_letters();
                    queue.dispatch_messages();
                });
            }
        }
        let has_waiters = !sync_waiters.queues.lock().is_empty();
        tokio::select! {
            _ = progress_receiver.changed(), if has_waiters => {}
            () = sync_waiters.waiter_registered.notified() => {}
        }
    }
}
