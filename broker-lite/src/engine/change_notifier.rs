//! Notification of the tasks that wait for a condition on the broker's state.

use std::{
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::Notify;

/// Wakes every waiter after any state change. Without waiters, a notification costs one atomic
/// load.
#[derive(Debug, Default)]
pub(crate) struct ChangeNotifier {
    waiter_count: AtomicUsize,
    notify: Notify,
}

impl ChangeNotifier {
    /// Wakes all waiters. Call this while holding the lock on the changed state, or after the
    /// change.
    #[inline]
    pub(crate) fn notify_waiters(&self) {
        if self.waiter_count.load(SeqCst) > 0 {
            self.notify.notify_waiters();
        }
    }

    /// Waits until `condition` returns true, and evaluates it again after each notification.
    pub(crate) async fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        struct WaiterGuard<'a>(&'a AtomicUsize);
        impl Drop for WaiterGuard<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.waiter_count.fetch_add(1, SeqCst);
        let _waiter_guard = WaiterGuard(&self.waiter_count);
        loop {
            let notification = pin!(self.notify.notified());
            if condition() {
                return;
            }
            notification.await;
        }
    }
}
