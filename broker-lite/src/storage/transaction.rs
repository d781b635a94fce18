//! Groups definition changes into one atomic commit.

use std::sync::Arc;

use super::{SharedState, Store};

/// A guard that prevents the writer from committing definition changes, so that a crash keeps
/// either all or none of the changes saved during its lifetime. It also delays publisher confirms,
/// so it must not be held across an `await`.
#[derive(Debug)]
#[must_use]
pub(crate) struct DefinitionsTransaction(Arc<SharedState>);

impl Store {
    /// Opens a transaction. Transactions that nest or overlap are committed together.
    pub(crate) fn begin_transaction(&self) -> DefinitionsTransaction {
        let mut pending = self.shared.pending.lock();
        // After a stop, the store discards this transaction's changes, so it must not keep the
        // writer from committing the earlier ones.
        if pending.stop_mode.is_none() {
            pending.open_transaction_count += 1;
        }
        DefinitionsTransaction(self.shared.clone())
    }
}

impl Drop for DefinitionsTransaction {
    fn drop(&mut self) {
        let mut pending = self.0.pending.lock();
        // After a stop, the store discards changes, so this transaction must stay uncommitted.
        if pending.stop_mode.is_none() {
            // A transaction that began before the store was reopened is not counted.
            pending.open_transaction_count = pending.open_transaction_count.saturating_sub(1);
            self.0.work_available.notify_one();
            self.0.pending_released.notify_all();
        }
    }
}
