//! A delivered message, and the methods that settle it.

use std::{fmt, ops::Deref, sync::Arc};

use tokio::runtime::Handle;

use super::{
    connection::Connection,
    failure::{
        handler::{FailureHandler, FailureReason},
        policy::FailurePolicy,
    },
};
use crate::{
    envelope::Envelope,
    error::Result,
    io::ChannelOwner,
    model::{Message, Raw},
    proto::{BufferedDelivery, ChannelMode, DeliveryId, DeliveryOrigin, Settled, Settlement},
    telemetry,
};

/// A delivered message that the broker retains until it is settled with [`ack`](Self::ack),
/// [`requeue`](Self::requeue) or [`reject`](Self::reject).
///
/// A delivery that is dropped unsettled is requeued. If the message is near the delivery limit at
/// which a quorum queue would discard it, the message is moved to `<queue>.parked` instead.
///
/// A delivery dereferences to its typed message, or to its [`Envelope`] if it is untyped. Settling
/// does not wait for the broker, and fails only if the channel has closed permanently.
pub struct Delivery<M = Raw> {
    message: M,
    envelope: Envelope,
    ack_guard: AckGuard,
}

/// Requeues or parks a delivery that is dropped unsettled.
struct AckGuard {
    channel: Arc<ChannelOwner>,
    delivery_id: DeliveryId,
    is_settled: bool,
    /// The message and its queue name, if the message is within a few requeues of the queue's
    /// delivery limit.
    near_delivery_limit: Option<Box<(Envelope, String)>>,
}

impl AckGuard {
    #[inline]
    fn settle(mut self, settlement: Settlement) -> Result<Settled> {
        self.is_settled = true;
        self.channel
            .shared
            .with_locked_state(|state| state.settle(self.channel.key, self.delivery_id, settlement))
    }

    /// Requeues the delivery, or parks it in a background task if it is near the delivery limit.
    #[cold]
    fn requeue_or_park(&mut self) {
        let (channel, delivery_id) = (self.channel.clone(), self.delivery_id);
        let near_delivery_limit = self
            .near_delivery_limit
            .take()
            .filter(|_| delivery_id.epoch == channel.atomics.epoch());
        let (Some(near_delivery_limit), Ok(runtime)) = (near_delivery_limit, Handle::try_current())
        else {
            return channel
                .shared
                .with_locked_state(|state| state.requeue_dropped(channel.key, delivery_id));
        };
        let (envelope, queue) = *near_delivery_limit;
        let connection = Connection { owner: channel.connection.clone(), prefix: Arc::default() };
        let delivery = Delivery {
            message: Raw,
            envelope,
            ack_guard: Self { channel, delivery_id, is_settled: false, near_delivery_limit: None },
        };
        let text = create_redelivery_text(&queue, &delivery);
        let handler = FailureHandler::new(connection, queue, FailurePolicy::default());
        let reason = FailureReason { text, is_permanent: true };
        runtime
            .spawn(async move { handler.settle_failed_delivery(delivery, reason, |_| ()).await });
    }
}

impl Drop for AckGuard {
    #[inline]
    fn drop(&mut self) {
        if !self.is_settled {
            self.requeue_or_park();
        }
    }
}

impl Delivery {
    #[inline]
    pub(crate) fn new(
        channel: Arc<ChannelOwner>,
        BufferedDelivery { envelope, delivery_id }: BufferedDelivery,
        queue: &str,
    ) -> Self {
        let is_near_delivery_limit = |count: i64| {
            let queue_spec = channel.shared.get_declared_queue(queue);
            // Parking acks the delivery, and in a transaction that ack would wait for a commit.
            channel.mode != ChannelMode::Transactional
                && queue_spec.get_parking_threshold().is_some_and(|threshold| count >= threshold)
        };
        let near_delivery_limit = envelope
            .delivery_count()
            .is_some_and(is_near_delivery_limit)
            .then(|| Box::new((envelope.clone(), queue.to_owned())));
        Self {
            message: Raw,
            envelope,
            ack_guard: AckGuard { channel, delivery_id, is_settled: false, near_delivery_limit },
        }
    }

    #[inline]
    pub(crate) fn with_message<M>(self, message: M) -> Delivery<M> {
        Delivery { message, envelope: self.envelope, ack_guard: self.ack_guard }
    }
}

impl<M: Message> Delivery<M> {
    /// Splits the delivery into the decoded message and an untyped delivery that can be settled
    /// later.
    pub fn into_parts(self) -> (M, Delivery) {
        (
            self.message,
            Delivery { message: Raw, envelope: self.envelope, ack_guard: self.ack_guard },
        )
    }
}

impl<M> Delivery<M> {
    /// Returns the delivery tag, for logging. Tags are numbered per channel, and restart after a
    /// recovery.
    pub fn tag(&self) -> u64 {
        self.ack_guard.delivery_id.tag
    }

    /// Acknowledges the message, so that the broker removes it from the queue.
    #[inline]
    pub fn ack(self) -> Result<Settled> {
        telemetry::increment_counter(telemetry::Counter::Acked, 1);
        self.ack_guard.settle(Settlement::Ack)
    }

    /// Requeues the message for immediate redelivery. The message is parked instead if its quorum
    /// queue was created with RabbitMQ's default delivery limit and the message is near that limit,
    /// at which the queue would discard it.
    pub fn requeue(self) -> Result<Settled> {
        if let Some((_, queue)) = self.ack_guard.near_delivery_limit.as_deref()
            && !self.is_stale()
            && self.ack_guard.channel.shared.get_declared_queue(queue).lacks_safeguard()
        {
            // Dropping `self.ack_guard` parks the message.
            return Ok(Settled::Queued);
        }
        self.ack_guard.settle(Settlement::Requeue)
    }

    /// Rejects the message without requeueing it. The broker routes the message to the queue's
    /// dead-letter exchange. If the queue has none, the message **is lost**.
    pub fn reject(self) -> Result<Settled> {
        self.ack_guard.settle(Settlement::Reject)
    }

    /// Returns whether the broker has already requeued the message, for example after a connection
    /// failure. A stale message is delivered and processed again. A stream's message is never
    /// stale, because the consumer resumes after it.
    pub fn is_stale(&self) -> bool {
        let AckGuard { channel, delivery_id, .. } = &self.ack_guard;
        delivery_id.epoch != channel.atomics.epoch() && delivery_id.origin == DeliveryOrigin::Queue
    }

    /// Returns the message as it was received, with its routing key and properties. A clone of the
    /// envelope may outlive the delivery.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// Acks the delivery and returns its envelope.
    #[inline]
    pub(crate) fn ack_into_envelope(self) -> Envelope {
        // If the channel has closed, the message is returned to the caller and is also redelivered.
        let _ = self.ack_guard.settle(Settlement::Ack);
        self.envelope
    }
}

impl Deref for Delivery {
    type Target = Envelope;

    #[inline]
    fn deref(&self) -> &Envelope {
        &self.envelope
    }
}

impl<M: Message> Deref for Delivery<M> {
    type Target = M;

    #[inline]
    fn deref(&self) -> &M {
        &self.message
    }
}

impl<M: fmt::Debug> fmt::Debug for Delivery<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delivery").field(&self.message).field(&self.envelope).finish()
    }
}

/// Describes a message of `queue` that is parked because it was redelivered too often.
pub(crate) fn create_redelivery_text(queue: &str, envelope: &Envelope) -> String {
    let count = envelope.delivery_count().unwrap_or(0);
    format!(
        "message in queue '{queue}' was redelivered and never settled: x-delivery-count={count}"
    )
}
