//! The mutex around a connection's protocol state, which the handles and the driver share.

use std::{
    hint,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::Waker,
    time::Duration,
};

use tokio::sync::{Notify, broadcast};

use super::{
    clock::{read_clocks, read_monotonic_clock},
    notifications::report_notification,
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    model::{Event, QueueNames, QueueSpec},
    proto::{
        ChannelKey, ConnectionState, MethodRequest, MethodResponse, Notification, PendingEffects,
        ResponseReceiver,
    },
    telemetry,
};

/// The number of `try_lock` attempts that take about as long as parking and waking a thread.
const MAX_LOCK_SPINS: u32 = 256;
/// The number of events by which a receiver can lag before it misses the oldest event.
const EVENT_CAPACITY: usize = 64;

/// The state that a connection's handles and its driver share.
pub(crate) struct SharedConnection {
    pub(crate) config: Config,
    pub(crate) queue_names: QueueNames,
    locked: Mutex<LockedState>,
    /// Notified when publishes were sent or settled.
    pub(crate) progress: Arc<Notify>,
    /// Notified when a channel or the connection has opened or closed.
    pub(crate) lifecycle: Notify,
}

struct LockedState {
    protocol: ConnectionState,
    /// Events are sent under the lock, so that receivers see them in the order in which they
    /// occurred.
    event_sender: Option<broadcast::Sender<Event>>,
}

impl SharedConnection {
    pub(super) fn new(config: Config) -> Self {
        let protocol = ConnectionState::new(config.protocol, read_clocks());
        Self {
            config,
            queue_names: QueueNames::default(),
            locked: Mutex::new(LockedState { protocol, event_sender: None }),
            progress: Arc::default(),
            lifecycle: Notify::new(),
        }
    }

    /// Runs `operation` under the lock, and then applies the effects that it produced.
    #[inline]
    pub(crate) fn with_locked_state<T>(
        &self,
        operation: impl FnOnce(&mut ConnectionState) -> T,
    ) -> T {
        let mut locked = self.locked.try_lock().unwrap_or_else(|_| self.lock_contended());
        let result = operation(&mut locked.protocol);
        if let Some(effects) = locked.protocol.take_effects() {
            self.apply_effects(locked, effects);
        }
        result
    }

    /// Applies `effects`. Logs and wakes tasks only after releasing the lock, so that no woken task
    /// blocks on the lock.
    fn apply_effects(&self, mut locked: MutexGuard<'_, LockedState>, effects: PendingEffects) {
        for notification in &effects.notifications {
            match (notification, &locked.event_sender) {
                (Notification::QueueRenamed { key, name }, _) => {
                    self.queue_names.set(key.clone(), name.clone())
                }
                // Sending fails only if there is no receiver.
                (Notification::Event(event), Some(sender)) => drop(sender.send(event.clone())),
                _ => {}
            }
        }
        if locked.protocol.end_reason().is_some() {
            locked.event_sender = None;
        }
        drop(locked);
        if effects.confirmed_count > 0 {
            telemetry::increment_counter(telemetry::Counter::Confirmed, effects.confirmed_count);
        }
        effects.task_wakers.into_iter().chain(effects.driver_waker).for_each(Waker::wake);
        if effects.has_progress {
            self.progress.notify_waiters();
        }
        if effects.has_lifecycle_change {
            self.lifecycle.notify_waiters();
        }
        effects.notifications.iter().for_each(report_notification);
    }

    /// Acquires the lock, spinning before it blocks. A busy publisher reacquires the lock within
    /// nanoseconds, and `Mutex::lock` parks the thread after losing that race once.
    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, LockedState> {
        for _ in 0..MAX_LOCK_SPINS {
            if let Ok(locked) = self.locked.try_lock() {
                return locked;
            }
            hint::spin_loop();
        }
        self.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the events that describe the current status, and a receiver of all later events
    /// unless the connection has ended.
    pub(crate) fn subscribe_to_events(&self) -> (Vec<Event>, Option<broadcast::Receiver<Event>>) {
        let LockedState { protocol, event_sender } = &mut *self.lock_contended();
        let receiver = protocol.end_reason().is_none().then(|| {
            event_sender.get_or_insert_with(|| broadcast::Sender::new(EVENT_CAPACITY)).subscribe()
        });
        (protocol.describe_status(), receiver)
    }

    /// Waits until `check` returns a value. `check` is called again each time `signal` is notified.
    pub(crate) async fn wait_until<T>(
        &self,
        signal: &Notify,
        mut check: impl FnMut(&mut ConnectionState) -> Option<T>,
    ) -> T {
        loop {
            let notified = signal.notified();
            match self.with_locked_state(&mut check) {
                Some(value) => return value,
                None => notified.await,
            }
        }
    }

    /// Returns the registry key of the queue whose first or current name is `name`.
    pub(crate) fn get_queue_key(&self, name: &str) -> String {
        self.with_locked_state(|state| state.registry().resolve_key(name))
    }

    /// Returns the spec with which this connection declared the queue `name`, or else a default
    /// spec.
    pub(crate) fn get_declared_queue(&self, name: &str) -> QueueSpec {
        let declared = self.with_locked_state(|state| {
            state.registry().queue(&state.registry().resolve_key(name)).cloned()
        });
        declared.unwrap_or_else(|| QueueSpec::new(name))
    }

    /// Creates the error for an `operation` that exceeded `timeout`, naming any alarm or outage.
    pub(crate) fn create_timeout_error(&self, operation: &str, timeout: Duration) -> Error {
        self.with_locked_state(|state| state.create_timeout_error(operation, timeout))
    }

    /// Sends `request` on `channel`, in order with the other channels of its group, and waits for
    /// the response.
    pub(crate) async fn call(
        &self,
        channel: ChannelKey,
        request: MethodRequest,
    ) -> Result<MethodResponse> {
        let now = read_monotonic_clock();
        for barrier in self.with_locked_state(|state| state.submit_to_group(channel, &request, now))
        {
            // Other errors are ignored, because a closed channel has no pending work to wait for.
            if let Ok(Err(error)) = barrier.await
                && error.kind() == ErrorKind::TimedOut
            {
                return Err(error);
            }
        }
        let receiver = self.with_locked_state(|state| state.submit(channel, request, now))?;
        let mut guard = ResponseGuard { shared: self, channel, receiver };
        (&mut guard.receiver).await.unwrap_or_else(|_| Err(Error::closed("channel")))
    }
}

/// Requeues the message of a `basic.get` whose caller was dropped before it took the response.
struct ResponseGuard<'a> {
    shared: &'a SharedConnection,
    channel: ChannelKey,
    receiver: ResponseReceiver,
}

impl Drop for ResponseGuard<'_> {
    fn drop(&mut self) {
        // The state responds under the lock, so no response can arrive between these two steps.
        self.shared.with_locked_state(|state| {
            self.receiver.close();
            if let Ok(Some(Ok(MethodResponse::Message(delivery)))) = self.receiver.try_recv() {
                state.requeue_dropped(self.channel, delivery.delivery_id);
            }
        });
    }
}
