//! Resets a running node to the state that a restart leaves, while handles to it stay valid.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use crate::{
    engine::node::Node,
    model::error::Error,
    storage::{StopMode, Store},
};

impl Node {
    /// Closes all connections and refuses new ones. With a data directory, the store is then stopped
    /// and recovered as at startup. Without one, the transient resources are dropped.
    pub(crate) async fn restart_node(self: &Arc<Self>, is_graceful: bool) {
        self.shut_down_node(is_graceful).await;
        if self.context.store.is_none() {
            return self.list_vhosts().iter().for_each(|vhost| vhost.drop_transient_resources());
        }
        let (node, guard) = (self.clone(), self.context.recovery_lock.clone().write_owned().await);
        let stop_mode = if is_graceful { StopMode::Clean } else { StopMode::Abrupt };
        self.faults.is_recovering.store(true, SeqCst);
        let recovery_task = self.runtime.spawn_blocking(move || {
            let _guard = guard;
            let Some(store) = node.context.store.as_ref().filter(|_| !node.faults.is_stopped())
            else {
                return;
            };
            if let Err(error) = node.reload_store(store, stop_mode) {
                tracing::error!("cannot recover the data directory, so the broker stops: {error}");
                node.faults.set_stopped();
                store.mark_failed(&error);
            }
            // This also applies if the broker was dropped during the recovery.
            if node.faults.is_stopped() {
                drop(store.stop(StopMode::Abrupt));
            }
            node.faults.is_recovering.store(false, SeqCst);
        });
        // The task fails only if the runtime is shutting down, and connections then stay refused.
        drop(recovery_task.await);
    }

    fn reload_store(&self, store: &Store, stop_mode: StopMode) -> Result<(), Error> {
        if let Err(error) = store.stop(stop_mode) {
            tracing::error!("{error}");
        }
        // A stopped store discards these deletions.
        self.list_vhosts().iter().for_each(|vhost| vhost.delete_declared_resources());
        self.recover_from_store(store, store.reopen()?, || Ok(()))
    }
}
