//! Conversion of message properties for delivery from each queue type, and the checks and filters
//! that streams apply to properties.

use leveret_wire::{PropertiesBuf, Property, Text, Value, types::FieldTable};

use crate::{
    engine::queue::{Queue, QueueEntry},
    model::{
        arguments,
        definition::QueueKind,
        error::Refusal,
        message::Message,
        properties::{set_headers, set_property},
    },
};

const FILTER_VALUE_HEADER: &str = "x-stream-filter-value";

/// Returns the properties of `message` as `queue` delivers them, or `None` if they are unchanged.
#[inline]
pub(crate) fn build_delivery_properties(
    queue: &Queue,
    entry: &QueueEntry,
    message: &Message,
) -> Option<PropertiesBuf> {
    match queue.settings.kind {
        QueueKind::Quorum if entry.redelivery_count > 0 => {
            Some(build_quorum_properties(queue, entry, message))
        }
        QueueKind::Stream => Some(build_stream_properties(entry, message)),
        _ => None,
    }
}

fn build_quorum_properties(queue: &Queue, entry: &QueueEntry, message: &Message) -> PropertiesBuf {
    let mut properties = PropertiesBuf::from(message.properties());
    let acquired_count =
        if queue.behavior().counts_only_failed_deliveries { entry.redelivery_count } else { 0 };
    let counts =
        [("x-acquired-count", acquired_count), ("x-delivery-count", entry.delivery_count())];
    let count_headers = counts
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(|(name, count)| (Text::from(name), Value::I64(count.into())));
    set_headers(&mut properties, count_headers.chain(message.properties().headers().iter()));
    properties
}

/// Refuses a message that RabbitMQ cannot store in a stream. In RabbitMQ, such a message crashes
/// the publisher's connection.
pub(super) fn check_stream_compatibility(message: &Message) -> Result<(), Refusal> {
    let published_properties = message.properties();
    let is_utf8_string = |value| matches!(value, Value::String(text) if text.to_str().is_ok());
    let invalid_field =
        if !published_properties.headers().get(FILTER_VALUE_HEADER).is_none_or(is_utf8_string) {
            FILTER_VALUE_HEADER
        } else if published_properties.reply_to().is_some_and(|address| address.to_str().is_err()) {
            "reply_to"
        } else {
            return Ok(());
        };
    Err(Refusal::internal(format!(
        "{invalid_field} must be a UTF-8 string in a message for a stream"
    )))
}

/// Returns the properties of a stream delivery. RabbitMQ stores stream messages as AMQP 1.0, and
/// this reproduces the losses of that round trip.
fn build_stream_properties(entry: &QueueEntry, message: &Message) -> PropertiesBuf {
    /// The header names under which a stream stores its own metadata.
    const RESERVED_HEADERS: [&str; 3] = ["x-exchange", "x-routing-key", "x-death"];
    let published_properties = message.properties();
    let retained_headers =
        published_properties.headers().iter().filter_map(|(name, value)| match value {
            Value::Array(_) | Value::Table(_)
                if name != "CC" && !name.as_bytes().starts_with(b"x-") =>
            {
                None
            }
            _ if name == "x-death" && message.is_dead_lettered() => Some((name, value)),
            _ if RESERVED_HEADERS.iter().any(|reserved| name == *reserved) => None,
            Value::Bytes(bytes) => Some((name, Value::String(bytes.into()))),
            _ => Some((name, value)),
        });
    let offset_header = (Text::from("x-stream-offset"), Value::I64(entry.sequence as i64));
    let mut properties = PropertiesBuf::from(published_properties);
    set_headers(&mut properties, [offset_header].into_iter().chain(retained_headers));
    set_property(&mut properties, Property::DeliveryMode, &[1 + u8::from(message.is_persistent())]);
    properties.remove(Property::ClusterId);
    properties
}

/// Returns whether `message` passes the stream filter in `consumer_arguments`, if there is one.
pub(crate) fn matches_stream_filter(consumer_arguments: &FieldTable, message: &Message) -> bool {
    use leveret_wire::types::AMQPValue::{Boolean, FieldArray, LongString};
    let filter_values = match arguments::get_argument(consumer_arguments, "x-stream-filter") {
        Some(FieldArray(values)) => values.as_slice(),
        Some(value @ LongString(_)) => std::slice::from_ref(value),
        _ => return true,
    };
    match message.properties().headers().get(FILTER_VALUE_HEADER).and_then(Value::as_bytes) {
        Some(value) => filter_values
            .iter()
            .any(|filter_value| arguments::as_string_bytes(filter_value) == Some(value)),
        None => {
            arguments::get_argument(consumer_arguments, "x-stream-match-unfiltered")
                == Some(&Boolean(true))
        }
    }
}
