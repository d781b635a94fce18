//! The effect of a policy change on an existing queue and its messages.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    LockedQueue, Queue,
    settings::{DynamicSettings, Overflow},
};
use crate::{
    engine::policy::{PolicySet, SelectedPolicies},
    model::{clock::Millis, definition::QueueKind},
};

impl Queue {
    /// Returns the maximum time for which a delivery from this queue may stay unacked.
    #[inline]
    pub(crate) fn ack_timeout(&self) -> Millis {
        self.ack_timeout.load(Relaxed)
    }

    /// Selects this queue's policies from `policy_set`, and applies them if they have changed. The
    /// caller must hold neither the topology's lock nor a queue's.
    pub(crate) fn apply_policies(self: &Arc<Self>, policy_set: &PolicySet) {
        let policies = policy_set.select_policies(&self.definition.name, Some(self.settings.kind));
        if self.state.lock().settings.policies != policies {
            self.with_locked_state(|queue| queue.replace_policies(policies));
        }
    }
}

impl LockedQueue<'_> {
    /// Length limits apply to the existing messages, which keep their expiry times.
    fn replace_policies(&mut self, policies: SelectedPolicies) {
        if self.is_deleted() {
            return;
        }
        let queue = self.queue;
        let settings = DynamicSettings::new(&queue.definition, queue.settings.kind, policies);
        let (overflow, ack_timeout) = (settings.overflow, settings.ack_timeout);
        queue.ack_timeout.store(ack_timeout.unwrap_or(queue.context.config.ack_timeout), Relaxed);
        let previous_overflow = mem::replace(&mut self.state.settings, settings).overflow;
        // RabbitMQ's classic queue applies the new limits before the new overflow mode.
        if (queue.settings.kind, previous_overflow) == (QueueKind::Classic, Overflow::DropHead) {
            self.state.settings.overflow = previous_overflow;
            self.enforce_length_limits();
            self.state.settings.overflow = overflow;
        }
        self.state.is_full &= overflow == Overflow::Reject;
        self.state.pending_dead_letters.reschedule_retries(self.now);
        self.record_use();
        self.dispatch_messages();
    }
}
