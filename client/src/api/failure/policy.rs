//! Decides whether a failed message is retried, parked or rejected. This module does no I/O.

use std::time::Duration;

use crate::{envelope::Envelope, model::restore_route};

/// The action to apply to a failed message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureAction {
    /// Publish a copy that returns to the queue after this delay, and ack the original.
    Retry(Duration),
    /// Publish a copy to the parked queue, and ack the original.
    Park,
    /// Reject the delivery, so that the broker dead-letters the message.
    Reject,
}

/// The failure handling of one queue. The default policy parks every failed message.
#[derive(Clone, Debug, Default)]
pub(crate) struct FailurePolicy {
    /// The delay before each retry.
    pub(crate) delays: Vec<Duration>,
    /// Whether a message with no remaining retries is rejected instead of parked.
    pub(crate) prefers_reject: bool,
    /// Whether the queue has an `x-dead-letter-routing-key` argument.
    pub(crate) has_dead_letter_key: bool,
}

/// One attempt to process a message.
pub(crate) struct Attempt {
    /// The message with its original exchange and routing key.
    pub(crate) envelope: Envelope,
    /// The attempt number, starting at 1.
    pub(crate) number: u32,
    /// Whether the message has failed in this queue before, even if `number` has restarted.
    pub(super) has_failed_before: bool,
}

impl FailurePolicy {
    /// Restores the original exchange and routing key of `delivery`, and determines its attempt
    /// number in `queue`.
    #[inline]
    pub(crate) fn identify_attempt(&self, delivery: &Envelope, queue: &str) -> Attempt {
        let (envelope, failed_count) =
            restore_route(delivery, queue).unwrap_or_else(|| (delivery.clone(), 0));
        // A `failed_count` above the number of delays means that the message was parked and has
        // been moved back, so counting restarts at 1.
        let was_parked = failed_count as usize > self.delays.len();
        let number = if was_parked { 1 } else { failed_count.saturating_add(1) };
        Attempt { envelope, number, has_failed_before: failed_count > 0 }
    }

    /// Decides the action after attempt number `attempt` has failed.
    pub(super) fn decide_action(
        &self,
        attempt: u32,
        is_permanent: bool,
        has_original_key: bool,
    ) -> FailureAction {
        let delay = self.delays.get(attempt.saturating_sub(1) as usize).filter(|_| !is_permanent);
        // Under another routing key, a rejected message could miss the dead-letter bindings.
        let can_reject = has_original_key || self.has_dead_letter_key;
        match delay {
            Some(delay) => FailureAction::Retry(*delay),
            None if self.prefers_reject && can_reject => FailureAction::Reject,
            None => FailureAction::Park,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{FailureAction::*, *};

    #[test]
    fn message_is_retried_once_per_delay_and_rejected_only_if_that_is_safe() {
        let delays = [1, 10].map(Duration::from_secs);
        for (
            prefers_reject,
            has_dead_letter_key,
            attempt,
            is_permanent,
            has_original_key,
            expected,
        ) in [
            (false, false, 1, false, true, Retry(delays[0])),
            (true, false, 2, false, true, Retry(delays[1])),
            (false, false, 3, false, true, Park),
            (false, false, 1, true, true, Park),
            (true, false, 3, false, true, Reject),
            (true, false, 3, false, false, Park),
            (true, true, 1, true, false, Reject),
        ] {
            let policy =
                FailurePolicy { delays: delays.into(), prefers_reject, has_dead_letter_key };
            assert_eq!(
                policy.decide_action(attempt, is_permanent, has_original_key),
                expected,
                "{policy:?}"
            );
        }
    }
}
