//! Settles failed deliveries for workers, typed consumers and dropped `Delivery` values.

use std::{pin::pin, time::Duration};

use tokio::time::timeout;

use super::{
    policy::{FailureAction, FailurePolicy},
    publisher::RetryPublisher,
};
use crate::{
    api::{connection::Connection, delivery::Delivery},
    error::Error,
};

/// The delay between attempts to publish the copy of a failed message.
const REPUBLISH_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The reason why an attempt to process a message failed.
pub(crate) struct FailureReason {
    pub(crate) text: String,
    /// Whether the failure is permanent, so that a retry cannot succeed.
    pub(crate) is_permanent: bool,
}

/// Applies a [`FailurePolicy`] to the failed deliveries of one queue.
pub(crate) struct FailureHandler {
    pub(crate) policy: FailurePolicy,
    pub(crate) publisher: RetryPublisher,
}

impl FailureHandler {
    pub(crate) fn new(connection: Connection, queue: String, policy: FailurePolicy) -> Self {
        Self { policy, publisher: RetryPublisher::new(connection, queue) }
    }

    /// Retries, parks or rejects `delivery`. The delivery is acked only after its copy is
    /// confirmed.
    ///
    /// If the copy cannot be published, `delivery` stays unacked, because each requeue would count
    /// toward its delivery limit. Each publish error is passed to `on_error`, and the publish is
    /// repeated. Returns false if the broker requeued the delivery, or the connection ended, before
    /// the delivery was settled.
    pub(crate) async fn settle_failed_delivery(
        &self,
        delivery: Delivery,
        reason: FailureReason,
        mut on_error: impl FnMut(&Error),
    ) -> bool {
        let RetryPublisher { connection, queue, .. } = &self.publisher;
        let attempt = self.policy.identify_attempt(&delivery, queue);
        let has_original_key = attempt.envelope.routing_key() == delivery.routing_key();
        let (number, error) = (attempt.number, reason.text.as_str());
        let delay = match self.policy.decide_action(number, reason.is_permanent, has_original_key) {
            FailureAction::Retry(delay) => {
                tracing::warn!(queue, attempt = number, ?delay, error, "retrying a message");
                Some(delay)
            }
            FailureAction::Park => {
                tracing::error!(queue, attempt = number, error, "parking a message");
                None
            }
            FailureAction::Reject => {
                tracing::error!(queue, attempt = number, error, "rejecting a message");
                return delivery.reject().is_ok();
            }
        };
        let mut report_error = |error: Error| {
            tracing::error!(queue, %error, "cannot publish the copy of a failed message; the delivery stays unacked");
            on_error(&error);
        };
        let (shared, publish_timeout) =
            (connection.shared(), connection.shared().config.protocol.publish_timeout);
        while !delivery.is_stale() {
            let mut republish =
                pin!(self.publisher.republish_failed_message(&attempt, error, delay));
            // A publish that exceeds `publish_timeout` can still reach the broker, so the same
            // future is awaited again instead of publishing a duplicate.
            let result = loop {
                match timeout(publish_timeout, &mut republish).await {
                    Ok(result) => break result,
                    Err(_) => {
                        report_error(shared.create_timeout_error("the publish", publish_timeout))
                    }
                }
            };
            match result {
                Ok(()) => return delivery.ack().is_ok(),
                Err(error) => report_error(error),
            }
            if timeout(REPUBLISH_RETRY_DELAY, connection.closed()).await.is_ok() {
                break;
            }
        }
        false
    }
}
