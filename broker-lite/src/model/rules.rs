//! The RabbitMQ releases that the broker can reproduce, and the differences between them as data.
//!
//! Invariant: no other module compares release numbers. Each reads a field of [`ReleaseBehavior`].

use std::str::FromStr;

use crate::model::{clock::Millis, definition::QueueKind, error::Refusal};

/// The RabbitMQ release that the broker behaves like, with that release's default settings. It
/// parses from a release number such as `4.3`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rules {
    /// RabbitMQ 4.2.5.
    #[default]
    RabbitMq4_2,
    /// RabbitMQ 4.3.9, which refuses deprecated features and changes how quorum queues count
    /// deliveries, order priorities and apply the ack timeout.
    RabbitMq4_3,
    /// RabbitMQ 4.4.2, which adds delayed messages, `x-name-prefix` and `x-stream-initial-offset`.
    RabbitMq4_4,
}

impl Rules {
    /// The newest release that this version of the broker reproduces.
    pub const NEWEST: Self = Self::RabbitMq4_4;
    const ALL: [Self; 3] = [Self::RabbitMq4_2, Self::RabbitMq4_3, Self::RabbitMq4_4];

    #[inline]
    pub(crate) fn behavior(self) -> &'static ReleaseBehavior {
        match self {
            Self::RabbitMq4_2 => &RABBITMQ_4_2,
            Self::RabbitMq4_3 => &RABBITMQ_4_3,
            Self::RabbitMq4_4 => &RABBITMQ_4_4,
        }
    }
}

impl FromStr for Rules {
    type Err = Refusal;

    fn from_str(release: &str) -> Result<Self, Refusal> {
        Self::ALL.into_iter().find(|rules| rules.behavior().release == release).ok_or_else(|| {
            let releases = Self::ALL.map(|rules| rules.behavior().release).join(", ");
            Refusal::precondition(format!(
                "unknown release '{release}', expected one of {releases}"
            ))
        })
    }
}

/// Everything that an AMQP 0-9-1 client can observe to differ between releases.
#[derive(Debug)]
pub(crate) struct ReleaseBehavior {
    release: &'static str,

    // Connections and channels.
    /// The server capabilities that 4.2 does not advertise.
    pub(crate) added_capabilities: &'static [&'static str],
    /// Whether an invalid `connection.tune-ok` is refused with `connection.close`.
    pub(crate) reports_tuning_errors: bool,
    /// Whether an empty body frame, or one that exceeds `body_size`, is a frame error.
    pub(crate) validates_body_frame_size: bool,
    /// If false, `basic.qos` ignores its `global` flag.
    pub(crate) has_global_qos: bool,
    pub(crate) max_transaction_publishes: usize,
    /// The maximum number of items in a `CC` or `BCC` header.
    pub(crate) max_routing_header_items: usize,
    /// Whether a passive declaration requires at least one permission on the resource.
    pub(crate) authorizes_passive_declares: bool,
    /// Whether `connection.update-secret` cancels the consumers that have lost read permission.
    pub(crate) reauthorizes_consumers: bool,

    // Topology.
    denied_features: &'static [&'static str],
    /// The queue arguments that 4.2 does not know, each with the queue type that accepts it.
    pub(crate) added_queue_arguments: &'static [&'static [(QueueKind, &'static str)]],
    pub(crate) added_consumer_arguments: &'static [&'static [(QueueKind, &'static str)]],
    /// The arguments that are accepted with any value, although 4.2 validates them.
    pub(crate) unvalidated_arguments: &'static [&'static str],
    pub(crate) min_queue_version: i64,
    pub(crate) min_stream_segment_bytes: i64,
    /// Whether a redeclaration compares `x-max-age` as a duration instead of as text.
    pub(crate) normalizes_max_age: bool,
    /// Whether `x-name-prefix` sets the prefix of a server-named queue.
    pub(crate) has_name_prefix: bool,
    /// The maximum number of `#` words in a topic binding key.
    pub(crate) max_hash_wildcards: usize,
    /// Whether a binding to a direct reply-to queue is refused with 403.
    pub(crate) refuses_reply_queue_bindings: bool,

    // Quorum queues.
    pub(crate) ack_timeout_action: AckTimeoutAction,
    /// Whether only `basic.reject` and a closed channel count towards the delivery limit. If so,
    /// `x-acquired-count` counts all requeues, and a dead letter keeps its delivery count.
    pub(crate) counts_only_failed_deliveries: bool,
    /// Whether a queue without a delivery limit requeues a message at the tail.
    pub(crate) requeues_at_tail_without_limit: bool,
    /// Whether there are 32 strict priorities, instead of two that are interleaved.
    pub(crate) has_strict_priorities: bool,
    /// Whether the `x-delayed-retry-*` arguments delay requeued messages.
    pub(crate) has_delayed_retry: bool,
    /// Whether the `x-opt-delivery-time` header delays a published message.
    pub(crate) has_delivery_time: bool,
}

/// The effect of a delivery that exceeds the ack timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AckTimeoutAction {
    /// The channel is closed, for every queue type.
    CloseChannel,
    /// A quorum queue requeues the message, and its consumer is sent `basic.cancel`. The consumer
    /// is removed when the client replies, or after `cancel_ok_timeout`. Other queue types have no
    /// ack timeout.
    CancelConsumer { cancel_ok_timeout: Millis },
}

const RABBITMQ_4_2: ReleaseBehavior = ReleaseBehavior {
    release: "4.2",
    added_capabilities: &[],
    reports_tuning_errors: false,
    validates_body_frame_size: false,
    has_global_qos: true,
    max_transaction_publishes: usize::MAX,
    max_routing_header_items: usize::MAX,
    authorizes_passive_declares: false,
    reauthorizes_consumers: false,
    denied_features: &[],
    added_queue_arguments: &[],
    added_consumer_arguments: &[],
    unvalidated_arguments: &[],
    min_queue_version: 1,
    min_stream_segment_bytes: 0,
    normalizes_max_age: false,
    has_name_prefix: false,
    max_hash_wildcards: usize::MAX,
    refuses_reply_queue_bindings: false,
    ack_timeout_action: AckTimeoutAction::CloseChannel,
    counts_only_failed_deliveries: false,
    requeues_at_tail_without_limit: true,
    has_strict_priorities: false,
    has_delayed_retry: false,
    has_delivery_time: false,
};

const QUEUE_ARGUMENTS_4_3: &[(QueueKind, &str)] = &[
    (QueueKind::Quorum, "x-consumer-disconnected-timeout"),
    (QueueKind::Quorum, "x-consumer-timeout"),
    (QueueKind::Quorum, "x-delayed-retry-type"),
    (QueueKind::Quorum, "x-delayed-retry-min"),
    (QueueKind::Quorum, "x-delayed-retry-max"),
    (QueueKind::Stream, "x-stream-filter-size-bytes"),
];

const RABBITMQ_4_3: ReleaseBehavior = ReleaseBehavior {
    release: "4.3",
    added_capabilities: &["accept_consumer_cancel_ok"],
    reports_tuning_errors: true,
    validates_body_frame_size: true,
    has_global_qos: false,
    max_transaction_publishes: 10_000,
    max_routing_header_items: 64,
    authorizes_passive_declares: true,
    reauthorizes_consumers: true,
    denied_features: &["transient_nonexcl_queues", "queue_master_locator"],
    added_queue_arguments: &[QUEUE_ARGUMENTS_4_3],
    added_consumer_arguments: &[&[(QueueKind::Quorum, "x-consumer-timeout")]],
    unvalidated_arguments: &["x-queue-mode"],
    min_queue_version: 2,
    min_stream_segment_bytes: 4096,
    normalizes_max_age: true,
    max_hash_wildcards: 2,
    refuses_reply_queue_bindings: true,
    ack_timeout_action: AckTimeoutAction::CancelConsumer { cancel_ok_timeout: 10_000 },
    counts_only_failed_deliveries: true,
    requeues_at_tail_without_limit: false,
    has_strict_priorities: true,
    has_delayed_retry: true,
    ..RABBITMQ_4_2
};

const RABBITMQ_4_4: ReleaseBehavior = ReleaseBehavior {
    release: "4.4",
    added_queue_arguments: &[
        QUEUE_ARGUMENTS_4_3,
        &[
            (QueueKind::Quorum, "x-member-placement-tag"),
            (QueueKind::Stream, "x-stream-initial-offset"),
        ],
    ],
    has_name_prefix: true,
    has_delivery_time: true,
    ..RABBITMQ_4_3
};

impl ReleaseBehavior {
    /// Fails if `is_used` is true and this release denies `deprecated_feature`.
    pub(crate) fn check_deprecated_feature(
        &self,
        deprecated_feature: &str,
        is_used: bool,
    ) -> Result<(), Refusal> {
        if is_used && self.denied_features.contains(&deprecated_feature) {
            return Err(Refusal::internal(format!(
                "Feature `{deprecated_feature}` is deprecated.\nBy default, this feature is not \
                 permitted anymore."
            )));
        }
        Ok(())
    }

    /// Returns whether `name` is one of the `added_queue_arguments`.
    pub(crate) fn adds_queue_argument(&self, name: &str) -> bool {
        self.added_queue_arguments.iter().copied().flatten().any(|(_, added)| *added == name)
    }
}
