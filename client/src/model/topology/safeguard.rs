//! The arguments that Leveret adds to a queue so that RabbitMQ 4's default delivery limit does not
//! drop its messages.
//!
//! A queue's arguments are immutable, and a classic queue rejects the safeguard arguments. A
//! declaration therefore tries each safeguard in order, and accepts an existing queue with
//! whichever safeguard it has.

use super::{
    arguments::Arguments,
    queue::{DELIVERY_LIMIT, OVERFLOW, QUEUE_TYPE, QueueKind, QueueSpec},
    retry::{create_parked_queue_spec, enable_at_least_once},
};
use crate::error::Error;

/// A delivery limit that is never reached. RabbitMQ 3 treats -1 as a limit of zero.
pub(super) const MAX_DELIVERY_LIMIT: u32 = i32::MAX.unsigned_abs();
/// RabbitMQ 4's delivery limit for a quorum queue that sets none.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;

/// The arguments that prevent a queue from dropping a message that is redelivered many times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Safeguard {
    /// Only the arguments of the spec are sent.
    None,
    /// `x-delivery-limit` is [`MAX_DELIVERY_LIMIT`].
    MaxDeliveryLimit,
    /// The queue dead-letters to its parked queue.
    DeadLetterToParked,
}

impl Safeguard {
    /// Whether `error` is the rejection of a declaration because of an argument that a safeguard
    /// sets.
    pub(crate) fn may_have_caused(error: &Error) -> bool {
        let text = error.reply_text().unwrap_or_default();
        let argument = text.split_once(" arg '").map_or("", |(_, rest)| rest);
        error.code() == Some(406)
            && [DELIVERY_LIMIT, OVERFLOW, "x-dead-letter-"]
                .iter()
                .any(|name| argument.starts_with(name))
    }
}

impl QueueSpec {
    /// Returns the safeguards that a declaration tries, in order. The first applies to a new queue.
    pub(crate) fn list_safeguards(&self) -> &'static [Safeguard] {
        use Safeguard::{DeadLetterToParked, MaxDeliveryLimit, None};
        let has_limit = self.arguments.get(DELIVERY_LIMIT).is_some();
        let keeps_default = self.metadata.keeps_default_delivery_limit;
        match self.get_known_kind() {
            _ if self.has_dead_letter_exchange() => &[None],
            Some(QueueKind::Quorum) => match (self.retry.is_some(), has_limit) {
                (true, true) => &[DeadLetterToParked, None],
                (true, false) => &[DeadLetterToParked, MaxDeliveryLimit, None],
                (false, true) => &[None, DeadLetterToParked],
                (false, false) if keeps_default => &[None, MaxDeliveryLimit, DeadLetterToParked],
                (false, false) => &[MaxDeliveryLimit, None, DeadLetterToParked],
            },
            Option::None if !has_limit && keeps_default => &[None, MaxDeliveryLimit],
            Option::None if !has_limit => &[MaxDeliveryLimit, None],
            _ => &[None],
        }
    }

    /// Returns the queue type, or `None` if the type depends on the vhost's default queue type.
    pub(crate) fn get_known_kind(&self) -> Option<QueueKind> {
        let is_always_classic =
            !self.durable || self.exclusive || self.auto_delete || self.name.is_empty();
        (is_always_classic || self.arguments.get(QUEUE_TYPE).is_some()).then(|| self.kind())
    }

    /// Returns the arguments with which the queue is declared under `safeguard`.
    pub(crate) fn build_arguments(&self, safeguard: Safeguard) -> Arguments {
        let spec = Self { arguments: self.arguments.clone(), ..Self::new("") };
        let has_argument = |name: &str| self.arguments.get(name).is_some();
        let drops_head = match self.arguments.get_str(OVERFLOW) {
            Some(mode) => mode != "reject-publish",
            None => has_argument("x-max-length") || has_argument("x-max-length-bytes"),
        };
        let spec = match safeguard {
            Safeguard::None => spec,
            Safeguard::MaxDeliveryLimit => spec.delivery_limit(MAX_DELIVERY_LIMIT),
            Safeguard::DeadLetterToParked => {
                let spec = if drops_head { spec } else { enable_at_least_once(spec) };
                spec.dead_letter_queue(create_parked_queue_spec(&self.name).name)
            }
        };
        spec.arguments
    }

    /// Returns the arguments for a definitions file, which must be valid for any default queue
    /// type.
    pub(super) fn build_exported_arguments(&self) -> Arguments {
        let safeguard = self.get_known_kind().and(self.list_safeguards().first().copied());
        self.build_arguments(safeguard.unwrap_or(Safeguard::None))
    }

    /// Whether the queue exists on the broker without the safeguard that a new queue would have.
    pub(crate) fn lacks_safeguard(&self) -> bool {
        self.metadata.accepted_safeguard == Some(Safeguard::None)
            && self.list_safeguards().first() != Some(&Safeguard::None)
    }

    /// Returns the `x-delivery-count` at which the client parks a message, or `None` if the broker
    /// dead-letters the message or has no limit. The threshold is below the delivery limit, so that
    /// parking can be attempted several times.
    pub(crate) fn get_parking_threshold(&self) -> Option<i64> {
        let limit = self.arguments.get(DELIVERY_LIMIT).and_then(|limit| limit.as_i64());
        let limit = limit.unwrap_or(DEFAULT_DELIVERY_LIMIT);
        let is_dead_lettered = self.has_dead_letter_exchange()
            || self.metadata.accepted_safeguard == Some(Safeguard::DeadLetterToParked);
        // A negative `x-delivery-limit` disables the limit.
        (limit >= 0 && !is_dead_lettered).then(|| (limit - limit / 4).max(1))
    }
}
