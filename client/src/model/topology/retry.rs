//! The exchanges and queues through which a failed message is retried or parked.
//!
//! A retry passes through fanout exchanges, so it keeps its routing key for the work queue's own
//! dead-letter exchange: `Q.retry.1s` (exchange), `Q.retry.1s` (queue), `Q.retry.due`, `Q`.

use std::time::Duration;

use super::{
    exchange::ExchangeSpec,
    queue::{Overflow, QueueSpec},
    safeguard::MAX_DELIVERY_LIMIT,
};
use crate::model::time::to_millis;

/// The parked queue that all server-named queues share, because their names are temporary.
const SHARED_PARKED_QUEUE: &str = "leveret.parked";
/// Follows the work queue's name in the name of each retry exchange and queue.
pub(crate) const RETRY_INFIX: &str = ".retry.";
/// Follows the work queue's name in the name of the exchange that returns retried messages.
pub(crate) const DUE_SUFFIX: &str = ".retry.due";

/// Enables at-least-once dead-lettering: a quorum queue retains a dead letter until the target
/// queue has confirmed it. RabbitMQ requires the overflow mode `reject-publish` for this.
pub(super) fn enable_at_least_once(spec: QueueSpec) -> QueueSpec {
    spec.argument("x-dead-letter-strategy", "at-least-once").overflow(Overflow::RejectPublish)
}

/// Creates the spec of the exchange that returns messages to `queue` when their delay has elapsed.
pub(crate) fn create_due_exchange_spec(queue: &str) -> ExchangeSpec {
    ExchangeSpec::fanout(format!("{queue}{DUE_SUFFIX}")).description("Retries that are due.")
}

/// Creates the spec of the queue that holds messages of `queue` for `delay`. The delay queue is
/// bound to a fanout exchange of the same name.
pub(crate) fn create_delay_queue_spec(queue: &str, delay: Duration) -> QueueSpec {
    let delay_text =
        humantime::format_duration(Duration::from_millis(to_millis(delay).unsigned_abs()));
    let name = format!("{queue}{RETRY_INFIX}{}", delay_text.to_string().replace(' ', ""));
    let mut spec = enable_at_least_once(QueueSpec::new(&name).quorum().message_ttl(delay))
        .delivery_limit(MAX_DELIVERY_LIMIT)
        .dead_letter_exchange(create_due_exchange_spec(queue))
        .bind(ExchangeSpec::fanout(&name), "")
        .description(format!("Failed messages wait here for {delay_text}."));
    spec.metadata.has_substitute = true;
    spec
}

impl QueueSpec {
    /// Creates the spec of the delay queue to declare if a queue with different arguments has this
    /// delay queue's name. The substitute has its own exchange, so that no message is routed to
    /// both queues. Returns `None` if `self` is not a delay queue.
    pub(crate) fn create_substitute_spec(&self) -> Option<Self> {
        let name = self.metadata.has_substitute.then(|| format!("{}.v2", self.name))?;
        let spec = Self { arguments: self.arguments.clone(), ..Self::new(&name) };
        Some(spec.bind(ExchangeSpec::fanout(name), ""))
    }
}

/// Creates the spec of the queue that stores the permanently failed messages of `queue`.
pub(crate) fn create_parked_queue_spec(queue: &str) -> QueueSpec {
    let name = match queue {
        _ if queue.is_empty() || queue.starts_with("amq.") => SHARED_PARKED_QUEUE.to_owned(),
        _ => format!("{queue}.parked"),
    };
    // Inspecting a parked message counts as a delivery.
    QueueSpec::new(name)
        .quorum()
        .delivery_limit(MAX_DELIVERY_LIMIT)
        .description("Messages that failed permanently.")
}

/// Returns `spec` with the binding that its retries need, and its delay and parked queues.
pub(super) fn expand_retries(spec: QueueSpec) -> (QueueSpec, Vec<QueueSpec>) {
    let Some(delays) = spec.retry.as_ref().filter(|_| !spec.name.is_empty()) else {
        return (spec, Vec::new());
    };
    let delay_queues = delays.iter().map(|delay| create_delay_queue_spec(&spec.name, *delay));
    let auxiliary_queues = delay_queues.chain([create_parked_queue_spec(&spec.name)]).collect();
    if delays.is_empty() {
        return (spec, auxiliary_queues);
    }
    let exchange = create_due_exchange_spec(&spec.name);
    (spec.bind(exchange, ""), auxiliary_queues)
}
