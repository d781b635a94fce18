//! Refuses an import if an item that it would skip would widen access or lose messages.

use leveret_wire::types::FieldTable;

use super::{Definitions, parse::SkippedResources};
use crate::model::{
    arguments::{format_value, get_argument},
    definition::{ExchangeDefinition, QueueDefinition},
    error::Refusal,
};

/// The queue arguments that determine which messages are discarded, and where they go.
const DISCARD_ARGUMENTS: [&str; 10] = [
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-delivery-limit",
    "x-expires",
    "x-max-age",
    "x-max-length",
    "x-max-length-bytes",
    "x-message-ttl",
    "x-overflow",
];

pub(super) fn message_loss_error(cause: &str) -> Refusal {
    Refusal::precondition(format!("{cause}, so messages could be lost"))
}

fn format_argument(arguments: &FieldTable, name: &str) -> Option<String> {
    get_argument(arguments, name).map(format_value)
}

/// Whether `existing` keeps every message that `requested` would keep.
pub(super) fn can_substitute_queue(
    existing: &QueueDefinition,
    requested: &QueueDefinition,
) -> bool {
    let is_stream = |queue: &QueueDefinition| {
        format_argument(&queue.arguments, "x-queue-type").is_some_and(|kind| kind == "stream")
    };
    (existing.durable || !requested.durable)
        && (requested.auto_delete || !existing.auto_delete)
        && is_stream(existing) == is_stream(requested)
        && DISCARD_ARGUMENTS.iter().all(|name| {
            format_argument(&existing.arguments, name)
                == format_argument(&requested.arguments, name)
        })
}

/// Whether `existing` routes as `requested` would, lasts as long, and admits no more publishers.
pub(super) fn can_substitute_exchange(
    existing: &ExchangeDefinition,
    requested: &ExchangeDefinition,
) -> bool {
    let get_alternate =
        |exchange: &ExchangeDefinition| format_argument(&exchange.arguments, "alternate-exchange");
    existing.kind == requested.kind
        && (existing.durable || !requested.durable)
        && (requested.auto_delete || !existing.auto_delete)
        && (existing.internal || !requested.internal)
        && get_alternate(existing) == get_alternate(requested)
}

/// Fails if a skipped exchange is a dead-letter exchange or an alternate exchange. A publish to a
/// missing exchange is refused, but these messages would be dropped without an error.
pub(super) fn check_exchange_references(
    definitions: &Definitions,
    skipped_resources: &SkippedResources,
) -> Result<(), Refusal> {
    let check_reference = |vhost: &String,
                           kind: &str,
                           name: &str,
                           key: &str,
                           target: Option<String>| {
        match target {
            Some(target)
                if skipped_resources.contains(&(vhost.clone(), "exchange", target.clone())) =>
            {
                Err(message_loss_error(&format!(
                    "{kind} '{name}' in vhost '{vhost}': its {key} '{target}' has an unsupported type"
                )))
            }
            _ => Ok(()),
        }
    };
    for (vhost, QueueDefinition { name, arguments, .. }) in &definitions.queues {
        let key = "x-dead-letter-exchange";
        check_reference(vhost, "queue", name, key, format_argument(arguments, key))?;
    }
    for (vhost, ExchangeDefinition { name, arguments, .. }) in &definitions.exchanges {
        let key = "alternate-exchange";
        check_reference(vhost, "exchange", name, key, format_argument(arguments, key))?;
    }
    for (vhost, policy) in &definitions.policies {
        for key in ["dead-letter-exchange", "alternate-exchange"] {
            let target = policy.definition.get(key).and_then(|value| value.as_str());
            check_reference(vhost, "policy", &policy.name, key, target.map(String::from))?;
        }
    }
    Ok(())
}
