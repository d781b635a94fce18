//! Builds and reads the headers, such as `x-death`, that record a message's dead-lettering history.

use leveret_wire::{PropertiesBuf, Property, Table, Text, Value, WriteValue};
use smallvec::SmallVec;

use crate::model::{
    clock::{Millis, NEVER},
    message::{Envelope, Message},
    properties::{append_table_entry, set_headers},
};

/// The value of `reason` in an `x-death` record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeathReason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

impl DeathReason {
    fn as_str(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

/// The source queue, reason and time of a dead-lettering, and the target exchange and routing key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeathContext<'a> {
    pub(crate) queue: &'a str,
    pub(crate) reason: DeathReason,
    pub(crate) now: Millis,
    /// The delivery count that the source queue passes on, or 0.
    pub(crate) delivery_count: u32,
    pub(crate) exchange: &'a [u8],
    pub(crate) routing_key: Option<&'a [u8]>,
}

/// Iterates over the `x-death` records that the broker wrote, newest first. An `x-death` header
/// that a client wrote is ignored.
fn iter_death_records(message: &Message) -> impl Iterator<Item = Table<'_>> + Clone {
    let death_header =
        message.is_dead_lettered().then(|| message.properties().headers().get("x-death"));
    let items = match death_header.flatten() {
        Some(Value::Array(items)) => items,
        _ => Default::default(),
    };
    items.iter().filter_map(|item| if let Value::Table(death) = item { Some(death) } else { None })
}

fn has_field_value(death: Table<'_>, field: &str, expected: &str) -> bool {
    death.get(field).and_then(Value::as_bytes) == Some(expected.as_bytes())
}

fn to_string_value(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Value<'_> {
    Value::String(bytes.into())
}

/// Returns whether the dead letter `message` was already dead-lettered from `queue`, and no client
/// has rejected it since.
pub(crate) fn would_cycle(message: &Message, queue: &str) -> bool {
    iter_deaths_since_rejection(message).any(|death| has_field_value(death, "queue", queue))
}

/// Iterates over the `x-death` records that are newer than the last rejection by a client.
pub(crate) fn iter_deaths_since_rejection(message: &Message) -> impl Iterator<Item = Table<'_>> {
    iter_death_records(message)
        .take_while(|death| !has_field_value(*death, "reason", DeathReason::Rejected.as_str()))
}

impl DeathContext<'_> {
    /// Builds the copy of `message` that is published to the dead-letter exchange.
    pub(crate) fn build_dead_letter(&self, message: &Message) -> Message {
        let reason = self.reason.as_str();
        let is_same_queue_and_reason = |death: &Table<'_>| {
            has_field_value(*death, "queue", self.queue)
                && has_field_value(*death, "reason", reason)
        };
        let newest_record = match iter_death_records(message).find(is_same_queue_and_reason) {
            Some(existing_record) => encode_incremented_record(existing_record),
            None => self.encode_first_record(message),
        };
        let older_records =
            iter_death_records(message).filter(|death| !is_same_queue_and_reason(death));
        let records: SmallVec<[_; 4]> =
            [Table::new(&newest_record)].into_iter().chain(older_records).collect();
        let mut death_header = Vec::with_capacity(newest_record.len() + 32);
        death_header.extend_from_slice(b"\x07x-death");
        // Writing tables that are already encoded cannot fail.
        let _ = records[..].write(&mut death_header, 0);

        let header_values = [
            to_string_value(message.exchange()),
            to_string_value(self.queue),
            to_string_value(reason),
        ];
        let first_death_headers =
            ["x-first-death-exchange", "x-first-death-queue", "x-first-death-reason"];
        let last_death_headers =
            ["x-last-death-exchange", "x-last-death-queue", "x-last-death-reason"];
        let first_death_headers = first_death_headers
            .into_iter()
            .zip(header_values)
            .filter(|_| !message.is_dead_lettered());
        let summary_headers = first_death_headers
            .chain(last_death_headers.into_iter().zip(header_values))
            .map(|(name, value)| (Text::from(name), value));
        let headers = Table::new(&death_header).iter().chain(summary_headers);

        let mut properties = PropertiesBuf::from(message.properties());
        properties.remove(Property::Expiration);
        set_headers(&mut properties, headers.chain(message.properties().headers().iter()));
        let extra_keys: Vec<_> =
            message.extra_routing_keys().filter(|_| self.routing_key.is_none()).collect();
        let envelope = Envelope {
            exchange: self.exchange,
            routing_key: self.routing_key.unwrap_or(message.routing_key()),
            extra_routing_keys: &extra_keys,
            properties: properties.view(),
            ttl: NEVER,
            is_dead_lettered: true,
            delivery_count: self.delivery_count.max(message.delivery_count()),
        };
        envelope.build_message(message.body())
    }

    /// Encodes the `x-death` record for the first dead-lettering from this queue for this reason.
    fn encode_first_record(&self, message: &Message) -> Vec<u8> {
        let mut record = Vec::with_capacity(192);
        if message.ttl() != NEVER {
            append_table_entry(
                &mut record,
                b"original-expiration",
                to_string_value(&message.ttl().to_string()),
            );
        }
        append_table_entry(&mut record, b"count", Value::I64(1));
        append_table_entry(&mut record, b"reason", to_string_value(self.reason.as_str()));
        append_table_entry(&mut record, b"queue", to_string_value(self.queue));
        append_table_entry(&mut record, b"time", Value::Timestamp(self.now / 1000));
        append_table_entry(&mut record, b"exchange", to_string_value(message.exchange()));

        // RabbitMQ removes one occurrence of each `BCC` key from the list of all routing keys.
        let mut keys: SmallVec<[_; 2]> = message.routing_keys().map(Text::from).collect();
        let mut bcc_key_counts = foldhash::HashMap::<Text<'_>, usize>::default();
        for extra_key in message.extra_routing_keys().filter(|extra_key| extra_key.is_bcc) {
            *bcc_key_counts.entry(extra_key.key.into()).or_default() += 1;
        }
        keys.retain(|key| {
            bcc_key_counts
                .get_mut(key)
                .filter(|count| **count > 0)
                .map(|count| *count -= 1)
                .is_none()
        });
        record.extend_from_slice(b"\x0crouting-keys");
        let _ = keys[..].write(&mut record, 0);
        record
    }
}

/// Encodes a copy of the `x-death` record `death` with its `count` incremented.
fn encode_incremented_record(death: Table<'_>) -> Vec<u8> {
    let mut record = Vec::with_capacity(death.as_bytes().len());
    for (name, value) in death.iter() {
        let value = match value {
            Value::I64(count) if name == "count" => Value::I64(count.saturating_add(1)),
            other => other,
        };
        append_table_entry(&mut record, name.as_bytes(), value);
    }
    record
}
