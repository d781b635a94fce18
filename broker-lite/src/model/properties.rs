//! Edits a message's encoded properties and headers.

use leveret_wire::{PropertiesBuf, Property, Text, Value, WriteValue};
use smallvec::SmallVec;

/// Sets `property` to `value`, which the caller guarantees to be within the property's length
/// limit.
pub(crate) fn set_property(properties: &mut PropertiesBuf, property: Property, value: &[u8]) {
    let _ = properties.set(property, value);
}

/// Replaces the headers. As in RabbitMQ, they are sorted by name, and only the first entry with
/// each name is kept.
pub(crate) fn set_headers<'a>(
    properties: &mut PropertiesBuf,
    headers: impl Iterator<Item = (Text<'a>, Value<'a>)>,
) {
    set_collected_headers(properties, headers.collect());
}

fn set_collected_headers(
    properties: &mut PropertiesBuf,
    mut headers: SmallVec<[(Text<'_>, Value<'_>); 16]>,
) {
    headers.sort_by_key(|(name, _)| *name);
    headers.dedup_by_key(|(name, _)| *name);
    let mut entries = Vec::with_capacity(properties.view().as_bytes().len() + 256);
    for (name, value) in headers {
        append_table_entry(&mut entries, name.as_bytes(), value);
    }
    set_property(properties, Property::Headers, &entries);
}

/// Appends a table entry to `entries`. `name` must have at most 255 bytes.
#[inline]
pub(crate) fn append_table_entry(entries: &mut Vec<u8>, name: &[u8], value: Value<'_>) {
    entries.push(name.len() as u8);
    entries.extend_from_slice(name);
    // `WriteValue::write` rejects NaN, but a broker must relay it, so floats are encoded here.
    let (tag, bits): (u8, &[u8]) = match value {
        Value::F32(number) => (b'f', &number.to_be_bytes()),
        Value::F64(number) => (b'd', &number.to_be_bytes()),
        _ => return value.write(entries, 0).unwrap_or_default(),
    };
    entries.push(tag);
    entries.extend_from_slice(bits);
}
