//! The one path by which a client's message enters queues, whether it comes over AMQP, in a
//! transaction, through the HTTP API or from [`VhostAdmin`](crate::VhostAdmin).
//!
//! 1. [`IncomingPublish::validate`] checks the size, the write permission and the properties.
//! 2. [`Publish::new`] finds the exchange and checks the topic permissions, once the body is
//!    complete.
//! 3. [`Publish::stage_in_batch`] routes the message, checks it against its queues and records it.
//!    A transaction splits this step with [`Publish::defer_until_commit`].
//! 4. The caller enqueues the [`PublishBatch`], after it has unlocked the topology.
//!
//! Invariant: no client's message reaches a queue without passing all of these steps.

mod validate;

use std::sync::Arc;

pub(crate) use self::validate::{IncomingPublish, WritePermissionCache};
use crate::{
    engine::{
        access::{PermissionKind, Principal},
        batch::PublishBatch,
        message_conversion,
        queue::Queue,
        vhost::{Exchange, RoutingStep, Topology, Vhost, is_direct_reply},
    },
    model::{definition::QueueKind, error::Refusal, message::Message, totals::Totals},
};

/// Whether a staged message has a route.
#[derive(Debug)]
#[must_use]
pub(crate) enum RoutingResult {
    Routed,
    /// The message has no route and is not mandatory.
    Dropped,
    /// The message has no route and is mandatory, so the caller must return it to its publisher.
    Returned(Message),
}

/// A complete message and the exchange that accepts it.
#[derive(Debug)]
pub(crate) struct Publish<'a> {
    vhost: &'a Vhost,
    topology: &'a Topology,
    exchange: &'a Exchange,
    message: Message,
    is_mandatory: bool,
}

impl<'a> Publish<'a> {
    /// Finds the exchange of `message`, and counts the message in `totals`. Fails if the exchange is
    /// missing or internal, or if `principal` may not use one of the routing keys.
    #[inline]
    pub(crate) fn new(
        vhost: &'a Vhost,
        topology: &'a Topology,
        principal: &Principal,
        message: Message,
        is_mandatory: bool,
        totals: &mut Totals,
    ) -> Result<Self, Refusal> {
        let exchange = vhost.find_target_exchange(topology, message.exchange())?;
        principal.check_topic_permission(PermissionKind::Write, &exchange.definition, || {
            message.routing_keys()
        })?;
        totals.published += 1;
        Ok(Self { vhost, topology, exchange, message, is_mandatory })
    }

    /// Routes the message, and adds exactly one entry to `batch`. After an error, that entry is
    /// marked as refused.
    #[inline]
    pub(crate) fn stage_in_batch(
        self,
        batch: &mut PublishBatch,
        totals: &mut Totals,
    ) -> Result<RoutingResult, Refusal> {
        self.route_to_queues(|queue| batch.add_target_queue(queue))
            .inspect_err(|_| batch.stage_refused_message())?;
        let Self { vhost, topology, exchange, message, is_mandatory } = self;
        vhost.context.recorder.record_publish(vhost, topology, exchange, &message);
        Ok(stage_routed_message(batch, message, is_mandatory, totals))
    }

    /// Routes the message without staging it. As in RabbitMQ, a transaction routes a message when
    /// it is published, not at the commit.
    pub(crate) fn defer_until_commit(self) -> Result<DeferredPublish, Refusal> {
        let mut queues = Vec::new();
        self.route_to_queues(|queue| queues.push(queue.clone()))?;
        Ok(DeferredPublish { message: self.message, queues, is_mandatory: self.is_mandatory })
    }

    /// Calls `add_queue` with each target queue. Fails if a target is a stream that cannot store
    /// the message.
    #[inline]
    fn route_to_queues(&self, mut add_queue: impl FnMut(&Arc<Queue>)) -> Result<(), Refusal> {
        let mut has_stream = false;
        self.topology.route_message(self.exchange, &self.message, |step| {
            if let RoutingStep::Queue(queue) = step {
                has_stream |= queue.settings.kind == QueueKind::Stream;
                add_queue(queue);
            }
        });
        if has_stream {
            message_conversion::check_stream_compatibility(&self.message)
        } else {
            Ok(())
        }
    }
}

/// A routed and checked message that waits for `tx.commit`.
#[derive(Debug)]
pub(crate) struct DeferredPublish {
    message: Message,
    queues: Vec<Arc<Queue>>,
    is_mandatory: bool,
}

impl DeferredPublish {
    /// Returns the number of bytes that this publish counts towards the memory limit.
    pub(crate) fn memory_size(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.queues[..]) + self.message.as_bytes().len()
    }

    /// Adds the message to `batch`. The caller must not hold the topology's lock.
    pub(crate) fn stage_in_batch(
        self,
        vhost: &Vhost,
        batch: &mut PublishBatch,
        totals: &mut Totals,
    ) -> RoutingResult {
        self.queues.iter().for_each(|queue| batch.add_target_queue(queue));
        vhost.context.recorder.record_committed_publish(vhost, &self.message);
        stage_routed_message(batch, self.message, self.is_mandatory, totals)
    }
}

/// Adds `message` to `batch`, which already has its target queues. An unroutable message is counted
/// in `totals`.
#[inline]
fn stage_routed_message(
    batch: &mut PublishBatch,
    message: Message,
    is_mandatory: bool,
    totals: &mut Totals,
) -> RoutingResult {
    // As in RabbitMQ, a direct reply counts as routed even if its requester has disconnected.
    let result = if batch.has_target_queues() || is_direct_reply(&message) {
        RoutingResult::Routed
    } else if is_mandatory {
        totals.returned += 1;
        RoutingResult::Returned(message.clone())
    } else {
        totals.dropped += 1;
        RoutingResult::Dropped
    };
    batch.stage_message(message);
    result
}
