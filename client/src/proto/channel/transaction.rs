//! The state of a channel's transaction. Publishes are sent immediately. Settlements are buffered
//! until the commit, so that a rollback leaves no unacked delivery without a handle.

use std::{collections::VecDeque, mem};

use super::{ChannelMode, ChannelState};
use crate::{
    error::{Error, Outcome, Result},
    proto::{
        acks::Settlement,
        context::ConnectionContext,
        request::{Caller, MethodRequest, PendingCall},
    },
};

#[derive(Default)]
pub(super) struct Transaction {
    pub(super) has_published: bool,
    pub(super) settlements: Vec<(u64, Settlement)>,
    /// The settlements of dropped deliveries. They need a commit, but must not cause the user's
    /// work to be committed.
    pub(super) dropped_settlements: Vec<(u64, Settlement)>,
    /// Set if part of the transaction was lost, so that the rest fails until the next commit or
    /// rollback.
    pub(super) failure: Option<Error>,
    /// The error for the first message that the broker returned during the commit in flight.
    pub(super) return_error: Option<Error>,
}

fn create_rollback_error(cause: &Error) -> Error {
    cause.clone().context("the transaction was rolled back").with_outcome(Outcome::NotSent)
}

impl Transaction {
    pub(super) fn mark_failed(&mut self, cause: &Error) {
        self.failure = Some(create_rollback_error(cause));
    }

    pub(super) fn has_settlements(&self, calls: &VecDeque<PendingCall>) -> bool {
        let has_settlements = |call: &PendingCall| match &call.request {
            MethodRequest::Commit(settlements) => !settlements.is_empty(),
            _ => false,
        };
        !self.settlements.is_empty() || calls.iter().any(has_settlements)
    }

    pub(super) fn clear_settlements(&mut self, calls: &mut VecDeque<PendingCall>) {
        self.settlements.clear();
        self.dropped_settlements.clear();
        for call in calls {
            if let MethodRequest::Commit(settlements) = &mut call.request {
                settlements.clear();
            }
        }
    }

    /// Requeues the deliveries of the rolled-back `settlements` with the next commit.
    fn requeue_settlements(&mut self, settlements: Vec<(u64, Settlement)>) {
        self.dropped_settlements
            .extend(settlements.into_iter().map(|(tag, _)| (tag, Settlement::Requeue)));
    }
}

impl ChannelState {
    /// Queues the user's commit or rollback, and begins the next transaction.
    pub(in crate::proto) fn end_transaction(
        &mut self,
        is_commit: bool,
        caller: Caller,
    ) -> Result<()> {
        if self.mode != ChannelMode::Transactional {
            return Err(Error::invalid(
                "the channel is not transactional; open it with `.transactional()`",
            ));
        }
        let transaction = &mut self.transaction;
        let (failure, mut settlements) =
            (transaction.failure.take(), mem::take(&mut transaction.settlements));
        transaction.has_published = false;
        let commit_error = failure.filter(|_| is_commit);
        if is_commit && commit_error.is_none() {
            settlements.append(&mut transaction.dropped_settlements);
            self.enqueue(MethodRequest::Commit(settlements), caller);
        } else {
            transaction.requeue_settlements(settlements);
            self.enqueue(MethodRequest::Rollback, caller);
            self.commit_dropped_settlements();
        }
        commit_error.map_or(Ok(()), Err)
    }

    /// Commits the settlements of dropped deliveries, unless that would also commit a publish.
    pub(super) fn commit_dropped_settlements(&mut self) {
        if !self.transaction.has_published && !self.transaction.dropped_settlements.is_empty() {
            let settlements = mem::take(&mut self.transaction.dropped_settlements);
            self.enqueue(MethodRequest::Commit(settlements), Caller::Detached);
        }
    }

    /// Fails the whole open transaction, and every transaction whose commit has not been sent.
    pub(super) fn abort_transaction(&mut self, cause: &Error, context: &mut ConnectionContext) {
        let transaction = &mut self.transaction;
        if mem::take(&mut transaction.has_published) || !transaction.settlements.is_empty() {
            transaction.mark_failed(cause);
        }
        let mut rolled_back = mem::take(&mut transaction.settlements);
        self.calls.retain_mut(|call| {
            let MethodRequest::Commit(settlements) = &mut call.request else { return true };
            rolled_back.append(settlements);
            call.respond(Err(create_rollback_error(cause)));
            false
        });
        transaction.requeue_settlements(rolled_back);
        self.publishes.abort_all(cause, context);
        // The commit reports these publish errors instead.
        self.publishes.errors = Default::default();
        if self.session.is_selected {
            self.enqueue(MethodRequest::Rollback, Caller::Detached);
            self.commit_dropped_settlements();
        }
    }
}
