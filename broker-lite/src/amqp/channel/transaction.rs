//! Transactions: publishes and settlements that are deferred until `tx.commit`.

use std::{mem, sync::atomic::Ordering::Relaxed};

use leveret_wire::protocol::{AMQPClass, tx};

use super::{Channel, ConnectionContext, Reply, unacked::Delivery, unimplemented_method_error};
use crate::{
    engine::{
        batch::EnqueueOutcome,
        context::BrokerContext,
        publish::{DeferredPublish, RoutingResult},
        queue::Settlement,
    },
    model::error::Refusal,
};

#[derive(Debug, Default)]
pub(super) struct Transaction {
    publishes: Vec<DeferredPublish>,
    /// The number of bytes reported to the resource monitor for `publishes`.
    memory_usage: usize,
    pub(super) settlements: Vec<(Settlement, Delivery)>,
}

impl Transaction {
    pub(super) fn add_publish(
        &mut self,
        broker_context: &BrokerContext,
        publish: DeferredPublish,
    ) -> Result<(), Refusal> {
        let max_count = broker_context.config.rules.behavior().max_transaction_publishes;
        if self.publishes.len() >= max_count {
            return Err(Refusal::precondition(format!(
                "transaction has reached the maximum of {max_count} uncommitted publishes"
            )));
        }
        let memory_size = publish.memory_size();
        broker_context.resource_monitor.update_memory_usage(0, memory_size);
        self.memory_usage += memory_size;
        self.publishes.push(publish);
        Ok(())
    }

    /// Takes the deferred operations, and subtracts their size from the broker's memory usage.
    fn take_operations(&mut self, cx: &ConnectionContext) -> Self {
        cx.node.context.resource_monitor.update_memory_usage(self.memory_usage, 0);
        mem::take(self)
    }
}

impl Channel {
    pub(super) fn on_tx(&mut self, cx: &mut ConnectionContext, method: &tx::AMQPMethod) -> Reply {
        use tx::AMQPMethod as M;
        let reply = match (method, &mut self.transaction) {
            (M::Select(_), _) if self.confirms.is_some() => {
                return Err(Refusal::precondition("cannot switch from confirm to tx mode"));
            }
            (M::Select(_), transaction) => {
                transaction.get_or_insert_default();
                self.handle.status.transactional.store(true, Relaxed);
                M::SelectOk(tx::SelectOk {})
            }
            (M::Commit(_) | M::Rollback(_), None) => {
                return Err(Refusal::precondition("channel is not transactional"));
            }
            (M::Commit(_), Some(transaction)) => {
                let transaction = transaction.take_operations(cx);
                self.commit_transaction(cx, transaction)?;
                M::CommitOk(tx::CommitOk {})
            }
            (M::Rollback(_), Some(_)) => {
                self.roll_back_transaction(cx);
                M::RollbackOk(tx::RollbackOk {})
            }
            _ => return Err(unimplemented_method_error()),
        };
        Ok(Some(AMQPClass::Tx(reply)))
    }

    fn commit_transaction(
        &mut self,
        cx: &mut ConnectionContext,
        transaction: Transaction,
    ) -> Result<(), Refusal> {
        let (mut publishes, mut merged_outcome) =
            (transaction.publishes.into_iter(), EnqueueOutcome::default());
        while let Some(publish) = publishes.next() {
            if let RoutingResult::Returned(message) =
                publish.stage_in_batch(&cx.vhost, &mut cx.batch, &mut cx.totals)
            {
                self.return_message(cx, &message);
            }
            if cx.batch.is_full() || publishes.len() == 0 {
                cx.batch.enqueue_and_merge_outcomes(&mut merged_outcome);
            }
        }

        self.last_commit_sequence = merged_outcome.commit_sequence;
        let mut settlements = transaction.settlements;
        for group in settlements.chunk_by_mut(|a, b| a.0 == b.0) {
            group.sort_by_key(|(_, delivery)| delivery.tag);
        }
        for (settlement, delivery) in settlements {
            self.set_pending_settlement(settlement);
            self.sources[delivery.source]
                .buffer_settled_entry(delivery, &mut self.settling_sources);
        }
        self.apply_settlements();
        cx.withhold_output_until_synced(merged_outcome.commit_sequence);
        if merged_outcome.is_refused {
            Err(Refusal::precondition("partial tx completion"))
        } else {
            Ok(())
        }
    }

    pub(super) fn roll_back_transaction(&mut self, cx: &ConnectionContext) {
        if let Some(transaction) = &mut self.transaction {
            let settlements = transaction.take_operations(cx).settlements;
            self.unacked.restore(settlements.into_iter().map(|(_, delivery)| delivery));
            self.update_unacked_count();
        }
    }
}
