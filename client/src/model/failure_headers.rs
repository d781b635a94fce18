//! The headers that record where and why a message failed.

use leveret_wire::{PropertiesBuf, Property, Table, Text, Value};

use super::topology::retry::{DUE_SUFFIX, RETRY_INFIX};
use crate::{envelope::Envelope, error::Result};

pub(crate) const ERROR_HEADER: &str = "leveret-error";
const ATTEMPTS_HEADER: &str = "leveret-attempts";
const QUEUE_HEADER: &str = "leveret-queue";
const EXCHANGE_HEADER: &str = "leveret-exchange";
const ROUTING_KEY_HEADER: &str = "leveret-routing-key";

/// The properties that are moved to headers when a message is republished. Otherwise `expiration`
/// would expire the copy, and `user_id` would make the broker reject the copy.
const SAVED_PROPERTIES: [(Property, &str); 2] =
    [(Property::Expiration, "leveret-expiration"), (Property::UserId, "leveret-user-id")];
/// The `CC` header, and the header that its value is moved to. Otherwise `CC` would also route the
/// copy to other queues.
pub(crate) const SAVED_CC_HEADER: (&str, &str) = ("CC", "leveret-cc");

/// Truncates `error_text` to 2048 bytes, so that the other headers still fit in the frame.
pub(crate) fn truncate_error_text(error_text: &str) -> &str {
    &error_text[..error_text.floor_char_boundary(2048)]
}

/// If `envelope` was republished to `queue` after a failure, returns the message with its original
/// exchange and routing key, and the number of failed attempts.
#[inline]
pub(crate) fn restore_route(envelope: &Envelope, queue: &str) -> Option<(Envelope, u32)> {
    // The exchange is checked first, so that most messages need no header lookup.
    let exchange = envelope.exchange().as_bytes();
    let may_have_returned = exchange.is_empty() || exchange.ends_with(DUE_SUFFIX.as_bytes());
    if !may_have_returned || envelope.header(QUEUE_HEADER)?.as_str()? != queue {
        return None;
    }
    let (exchange, routing_key) = (
        envelope.header(EXCHANGE_HEADER)?.as_bytes()?,
        envelope.header(ROUTING_KEY_HEADER)?.as_bytes()?,
    );
    // A message that did not arrive directly from a delay queue was moved back by an operator, so
    // its attempt count restarts at zero.
    let is_retry = iterate_deaths(envelope).next().is_some_and(|death| {
        let suffix = death.get("queue").and_then(|name| name.as_str()?.strip_prefix(queue));
        suffix.is_some_and(|suffix| suffix.starts_with(RETRY_INFIX))
    });
    let attempts = envelope.header(ATTEMPTS_HEADER).filter(|_| is_retry);
    let failed_attempts = attempts.and_then(|count| count.as_i64()?.try_into().ok()).unwrap_or(0);
    Some((envelope.clone().with_route(exchange, routing_key).ok()?, failed_attempts))
}

/// Returns the properties for a copy of `envelope`, without the properties and headers that the
/// broker would act on a second time.
pub(crate) fn strip_broker_properties(envelope: &Envelope) -> PropertiesBuf {
    let mut properties = PropertiesBuf::from(envelope.properties());
    SAVED_PROPERTIES.iter().for_each(|(property, _)| properties.remove(*property));
    properties.remove_header(SAVED_CC_HEADER.0.as_bytes());
    properties.remove_header(b"x-delivery-count");
    properties
}

/// Returns the result of [`strip_broker_properties`], with headers that save the stripped values
/// and record the failure in `queue` after `attempts` attempts.
pub(crate) fn add_failure_headers(
    envelope: &Envelope,
    queue: &str,
    attempts: u32,
) -> Result<PropertiesBuf> {
    let mut properties = strip_broker_properties(envelope);
    for (property, header) in SAVED_PROPERTIES {
        if let Some(value) = envelope.properties().get(property) {
            properties.set_header(header.as_bytes(), Text::from(value))?;
        }
    }
    if let Some(routing_keys) = envelope.header(SAVED_CC_HEADER.0) {
        properties.set_header(SAVED_CC_HEADER.1.as_bytes(), routing_keys)?;
    }
    properties.set(Property::DeliveryMode, &[2])?;
    properties.set_header(QUEUE_HEADER.as_bytes(), queue)?;
    properties.set_header(EXCHANGE_HEADER.as_bytes(), envelope.exchange())?;
    properties.set_header(ROUTING_KEY_HEADER.as_bytes(), envelope.routing_key())?;
    properties.set_header(ATTEMPTS_HEADER.as_bytes(), i64::from(attempts))?;
    Ok(properties)
}

/// Yields the entries of the `x-death` header, newest first.
fn iterate_deaths(envelope: &Envelope) -> impl Iterator<Item = Table<'_>> {
    let deaths = match envelope.header("x-death") {
        Some(Value::Array(deaths)) => deaths,
        _ => Default::default(),
    };
    deaths
        .iter()
        .filter_map(|death| if let Value::Table(death) = death { Some(death) } else { None })
}

/// Returns a dead-lettered message with the exchange and routing key of its oldest `x-death` entry.
pub(crate) fn restore_dead_letter_route(envelope: &Envelope) -> Envelope {
    let restore_from_death = || {
        let oldest_death = iterate_deaths(envelope).last()?;
        let Value::Array(routing_keys) = oldest_death.get("routing-keys")? else { return None };
        envelope
            .clone()
            .with_route(
                oldest_death.get("exchange")?.as_bytes()?,
                routing_keys.iter().next()?.as_bytes()?,
            )
            .ok()
    };
    restore_from_death().unwrap_or_else(|| envelope.clone())
}
