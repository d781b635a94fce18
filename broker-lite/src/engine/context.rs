//! The configuration and services that all components of one broker share.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::RwLock;

use crate::{
    engine::{
        change_notifier::ChangeNotifier, limits::LimitRegistry, recorder::Recorder,
        sync_waiters::SyncWaiters, timers::Timers,
    },
    model::{
        clock::Clock, config::Config, error::Refusal, resource_monitor::ResourceMonitor,
        totals::Totals,
    },
    storage::{DefinitionChange, DefinitionsTransaction, Store},
};

#[derive(Debug)]
pub(crate) struct BrokerContext {
    pub(crate) config: Config,
    pub(crate) clock: Clock,
    pub(crate) timers: Timers,
    pub(crate) sync_waiters: SyncWaiters,
    pub(crate) resource_monitor: Arc<ResourceMonitor>,
    /// Persistent storage. `None` if `data_dir` is not set.
    pub(crate) store: Option<Store>,
    /// Held exclusively while a restart reopens `store`, and shared by the background tasks and HTTP
    /// requests that write to it.
    pub(crate) recovery_lock: Arc<RwLock<()>>,
    pub(crate) totals: Mutex<Totals>,
    pub(crate) change_notifier: ChangeNotifier,
    pub(crate) recorder: Recorder,
    pub(crate) limits: LimitRegistry,
    last_id: AtomicU64,
}

impl BrokerContext {
    pub(crate) fn new(
        config: Config,
        resource_monitor: Arc<ResourceMonitor>,
        store: Option<Store>,
    ) -> Self {
        Self {
            config,
            clock: Clock::new(),
            timers: Timers::default(),
            sync_waiters: SyncWaiters::default(),
            resource_monitor,
            store,
            recovery_lock: Arc::default(),
            totals: Mutex::default(),
            change_notifier: ChangeNotifier::default(),
            recorder: Recorder::default(),
            limits: LimitRegistry::default(),
            last_id: AtomicU64::new(0),
        }
    }

    /// Returns an id for a connection or consumer that is unique since the broker started.
    pub(crate) fn allocate_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Stores the definition change that `build_change` returns, if there is a store. The caller
    /// must hold the lock that orders such changes.
    pub(crate) fn save_definition_change(&self, build_change: impl FnOnce() -> DefinitionChange) {
        if let Some(store) = &self.store {
            store.save_definition_change(build_change());
        }
    }

    /// Groups the changes that are saved until the returned guard is dropped into one atomic
    /// commit.
    #[must_use]
    pub(crate) fn begin_transaction(&self) -> Option<DefinitionsTransaction> {
        self.store.as_ref().map(Store::begin_transaction)
    }

    /// Fails if a storage thread has panicked.
    pub(crate) fn check_store(&self) -> Result<(), Refusal> {
        self.store.as_ref().map_or(Ok(()), Store::check_not_panicked)
    }
}
