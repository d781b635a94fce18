//! The settings that are parsed from a queue's arguments and policies.

use std::sync::Arc;

use leveret_wire::types::AMQPValue;

use super::{delay::DelayedRetry, validate};
use crate::{
    engine::policy::{SelectedPolicies, resolve_queue_arguments},
    model::{
        arguments::{self, as_integer, as_string_bytes},
        clock::{Millis, NEVER},
        definition::{QueueDefinition, QueueKind},
        message::Message,
        rules::ReleaseBehavior,
    },
};

/// The backlog levels 0 and 1 of a quorum queue are its normal and high priority. Strict priorities
/// use the levels from this one, so that a stored level has the same meaning under all rules.
const FIRST_STRICT_LEVEL: u8 = 2;
/// The priority of a message without that property in a quorum queue, and the highest normal one.
const DEFAULT_QUORUM_PRIORITY: u8 = 4;
const MAX_STRICT_PRIORITY: u8 = 31;

/// The `x-overflow` mode: the behaviour of a queue that has reached a length limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Overflow {
    DropHead,
    Reject,
    RejectAndDeadLetter,
}

#[derive(Debug)]
pub(super) struct DeadLetterTarget {
    pub(super) exchange: Box<[u8]>,
    pub(super) routing_key: Option<Box<[u8]>>,
    pub(super) is_at_least_once: bool,
}

/// The settings that are fixed when a queue is declared.
#[derive(Debug)]
pub(crate) struct QueueSettings {
    pub(crate) kind: QueueKind,
    pub(super) has_single_active_consumer: bool,
    max_priority: u8,
}

impl QueueSettings {
    pub(super) fn from_definition(queue: &QueueDefinition) -> Self {
        let get_value = |name| arguments::get_argument(&queue.arguments, name);
        Self {
            kind: validate::parse_queue_kind(&queue.arguments).unwrap_or_default(),
            has_single_active_consumer: get_value("x-single-active-consumer")
                == Some(&AMQPValue::Boolean(true)),
            // RabbitMQ treats an `x-max-priority` of 0 as 1.
            max_priority: get_value("x-max-priority")
                .and_then(as_integer)
                .map_or(0, |max| max.clamp(1, 255) as u8),
        }
    }

    /// Returns the backlog's priority level for `message`.
    #[inline]
    pub(super) fn get_priority_index(&self, message: &Message, behavior: &ReleaseBehavior) -> u8 {
        match self.kind {
            QueueKind::Quorum if behavior.has_strict_priorities => {
                let priority = message.properties().priority().unwrap_or(DEFAULT_QUORUM_PRIORITY);
                FIRST_STRICT_LEVEL + priority.min(MAX_STRICT_PRIORITY)
            }
            QueueKind::Quorum => (message.priority() > DEFAULT_QUORUM_PRIORITY).into(),
            _ => message.priority().min(self.max_priority),
        }
    }

    /// Returns the backlog's priority level for `stored_index`, which a broker with other rules may
    /// have written.
    pub(super) fn restore_priority_index(
        &self,
        stored_index: u8,
        behavior: &ReleaseBehavior,
    ) -> u8 {
        let default_level = FIRST_STRICT_LEVEL + DEFAULT_QUORUM_PRIORITY;
        match (self.kind, stored_index >= FIRST_STRICT_LEVEL, behavior.has_strict_priorities) {
            (QueueKind::Quorum, false, true) => default_level + stored_index,
            (QueueKind::Quorum, true, false) => (stored_index > default_level).into(),
            _ => stored_index,
        }
    }
}

/// The settings that a policy can change. A limit that is not set has the maximum value of its type.
#[derive(Debug)]
pub(super) struct DynamicSettings {
    pub(super) policies: SelectedPolicies,
    pub(super) ack_timeout: Option<Millis>,
    pub(super) ttl: Millis,
    pub(super) expires: Millis,
    pub(super) max_length: u64,
    pub(super) max_bytes: u64,
    pub(super) overflow: Overflow,
    pub(super) dead_letter_target: Option<Arc<DeadLetterTarget>>,
    pub(super) delivery_limit: u64,
    pub(super) delayed_retry: Option<DelayedRetry>,
    pub(super) max_age: Millis,
    pub(super) segment_size: u64,
}

impl DynamicSettings {
    pub(super) fn new(
        queue: &QueueDefinition,
        kind: QueueKind,
        policies: SelectedPolicies,
    ) -> Self {
        let table =
            resolve_queue_arguments(kind, &queue.arguments, &policies.merge_policies().definition);
        let get_value = |name| arguments::get_argument(&table, name);
        let get_string = |name| get_value(name).and_then(as_string_bytes);
        let get_unsigned =
            |name| get_value(name).and_then(as_integer).and_then(|value| u64::try_from(value).ok());

        let overflow = match (get_string("x-overflow"), kind) {
            (Some(b"reject-publish"), _) => Overflow::Reject,
            (Some(b"reject-publish-dlx"), QueueKind::Classic) => Overflow::RejectAndDeadLetter,
            _ => Overflow::DropHead,
        };
        let dead_letter_target =
            get_string("x-dead-letter-exchange").map(|exchange| DeadLetterTarget {
                exchange: exchange.into(),
                routing_key: get_string("x-dead-letter-routing-key").map(Box::from),
                is_at_least_once: overflow == Overflow::Reject
                    && get_string("x-dead-letter-strategy") == Some(b"at-least-once"),
            });
        let delivery_limit = match get_value("x-delivery-limit").and_then(as_integer) {
            _ if kind != QueueKind::Quorum => u64::MAX,
            Some(limit) => limit.try_into().unwrap_or(u64::MAX),
            None => 20,
        };
        Self {
            policies,
            ack_timeout: get_unsigned("x-consumer-timeout"),
            ttl: get_unsigned("x-message-ttl").unwrap_or(NEVER),
            expires: get_unsigned("x-expires").unwrap_or(NEVER),
            max_length: get_unsigned("x-max-length").unwrap_or(u64::MAX),
            max_bytes: get_unsigned("x-max-length-bytes").unwrap_or(u64::MAX),
            overflow,
            dead_letter_target: dead_letter_target.map(Arc::new),
            delivery_limit,
            delayed_retry: DelayedRetry::from_arguments(&queue.arguments)
                .filter(|_| kind == QueueKind::Quorum),
            max_age: get_string("x-max-age").and_then(validate::parse_age).unwrap_or(NEVER),
            segment_size: get_unsigned("x-stream-max-segment-size-bytes").unwrap_or(500_000_000),
        }
    }

    #[inline]
    pub(super) fn is_at_least_once(&self) -> bool {
        self.dead_letter_target.as_ref().is_some_and(|target| target.is_at_least_once)
    }

    #[inline]
    pub(super) fn exceeds_length_limits(&self, length: usize, bytes: u64) -> bool {
        length as u64 > self.max_length || bytes > self.max_bytes
    }
}
