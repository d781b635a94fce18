//! Tracks a channel's pending remote calls by correlation id.

use std::{
    collections::BTreeMap,
    task::{Poll, Waker},
};

use super::{effects::PendingEffects, publishes::Publishes};
use crate::envelope::Envelope;

#[derive(Default)]
pub(crate) struct Replies {
    last_correlation_id: u64,
    pending_calls: BTreeMap<u64, PendingReply>,
    /// The next publish sequence number at the time of the last interruption.
    interrupted_at: u64,
    /// The sequence numbers before `interrupted_at` that the channel resends automatically.
    resent_sequences: Vec<u64>,
}

#[derive(Default)]
struct PendingReply {
    reply: Option<Envelope>,
    waker: Option<Waker>,
}

impl Replies {
    /// Registers a new call, and returns its correlation id.
    pub(crate) fn register_call(&mut self) -> u64 {
        self.last_correlation_id += 1;
        self.pending_calls.insert(self.last_correlation_id, PendingReply::default());
        self.last_correlation_id
    }

    pub(super) fn remove_call(&mut self, correlation_id: u64) {
        self.pending_calls.remove(&correlation_id);
    }

    pub(crate) fn pending_count(&self) -> usize {
        self.pending_calls.len()
    }

    /// Polls for the reply to the call `correlation_id`. Returns `Ready(None)` if its request, the
    /// publish `sequence`, can no longer receive a reply.
    pub(crate) fn poll(
        &mut self,
        correlation_id: u64,
        sequence: u64,
        waker: &Waker,
    ) -> Poll<Option<Envelope>> {
        let pending = self.pending_calls.entry(correlation_id).or_default();
        if pending.reply.is_some()
            || sequence < self.interrupted_at
                && self.resent_sequences.binary_search(&sequence).is_err()
        {
            return Poll::Ready(pending.reply.take());
        }
        pending.waker = Some(waker.clone());
        Poll::Pending
    }

    /// Passes `reply` to its pending call. A reply that has no pending call is dropped.
    pub(super) fn deliver_reply(&mut self, reply: Envelope, effects: &mut PendingEffects) {
        let correlation_id = reply
            .properties()
            .correlation_id()
            .and_then(|correlation_id| correlation_id.to_str().ok()?.parse().ok());
        if let Some(pending) = correlation_id
            .and_then(|correlation_id: u64| self.pending_calls.get_mut(&correlation_id))
        {
            pending.reply = Some(reply);
            effects.add_task_waker(pending.waker.take());
        }
    }

    /// Wakes all pending calls, because the reply address became invalid when the channel session
    /// ended.
    pub(super) fn interrupt(&mut self, publishes: &Publishes, effects: &mut PendingEffects) {
        if self.pending_calls.is_empty() {
            return;
        }
        (self.interrupted_at, self.resent_sequences) =
            (publishes.next_sequence(), publishes.iter_pending_sequences().collect());
        self.pending_calls
            .values_mut()
            .for_each(|pending| effects.add_task_waker(pending.waker.take()));
    }
}
