//! Reads and compares the argument tables of declarations. Error texts match RabbitMQ's.

use leveret_wire::{
    Table, Value, WriteValue,
    types::{AMQPValue, FieldTable},
};

use crate::model::error::{Refusal, Resource};

/// Ten years in milliseconds, the maximum that RabbitMQ allows for any expiry.
pub(crate) const MAX_EXPIRY: i64 = 315_360_000_000;

pub(crate) fn get_argument<'a>(table: &'a FieldTable, name: &str) -> Option<&'a AMQPValue> {
    table.inner().get(name)
}

pub(crate) fn as_integer(value: &AMQPValue) -> Option<i64> {
    Some(match *value {
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number,
        _ => return None,
    })
}

pub(crate) fn as_string_bytes(value: &AMQPValue) -> Option<&[u8]> {
    match value {
        AMQPValue::LongString(text) => Some(text.as_bytes()),
        AMQPValue::ShortString(text) => Some(text.as_str().as_bytes()),
        _ => None,
    }
}

/// Returns the exchange name in the argument `name`, such as `alternate-exchange`.
pub(crate) fn get_exchange_name(
    table: &FieldTable,
    name: &str,
    resource: Resource<'_>,
) -> Result<Option<String>, Refusal> {
    let Some(value) = get_argument(table, name) else { return Ok(None) };
    let text = as_string_bytes(value).ok_or_else(|| {
        let type_name = get_type_name(value);
        Refusal::precondition(format!("invalid type '{type_name}' for arg '{name}' in {resource}"))
    })?;
    Ok(Some(String::from_utf8_lossy(text).into_owned()))
}

/// Returns the name that RabbitMQ's reply texts use for the type of `value`.
pub(crate) fn get_type_name(value: &AMQPValue) -> &'static str {
    match value {
        AMQPValue::Boolean(_) => "bool",
        AMQPValue::ShortShortInt(_) => "byte",
        AMQPValue::ShortShortUInt(_) => "unsignedbyte",
        AMQPValue::ShortInt(_) => "short",
        AMQPValue::ShortUInt(_) => "unsignedshort",
        AMQPValue::LongInt(_) => "signedint",
        AMQPValue::LongUInt(_) => "unsignedint",
        AMQPValue::LongLongInt(_) => "long",
        AMQPValue::Float(_) => "float",
        AMQPValue::Double(_) => "double",
        AMQPValue::DecimalValue(_) => "decimal",
        AMQPValue::ShortString(_) | AMQPValue::LongString(_) => "longstr",
        AMQPValue::FieldArray(_) => "array",
        AMQPValue::Timestamp(_) => "timestamp",
        AMQPValue::FieldTable(_) => "table",
        AMQPValue::ByteArray(_) => "binary",
        AMQPValue::Void => "void",
    }
}

pub(crate) fn format_value(value: &AMQPValue) -> String {
    match (value, as_integer(value), as_string_bytes(value)) {
        (_, Some(number), _) => number.to_string(),
        (_, _, Some(text)) => String::from_utf8_lossy(text).into_owned(),
        (AMQPValue::Boolean(flag), ..) => flag.to_string(),
        (AMQPValue::Float(number), ..) => format!("{number:?}"),
        (AMQPValue::Double(number), ..) => format!("{number:?}"),
        (AMQPValue::Timestamp(number), ..) => number.to_string(),
        (AMQPValue::Void, ..) => "undefined".into(),
        _ => format!("{value:?}"),
    }
}

fn inequivalent_argument_error(
    name: &str,
    resource: Resource<'_>,
    received: &str,
    current: &str,
) -> Refusal {
    Refusal::precondition(format!(
        "inequivalent arg '{name}' for {resource}: received {received} but current is {current}"
    ))
}

/// Checks that a redeclaration has the same value for the method field `name`.
pub(crate) fn check_equivalent_field<T: PartialEq + std::fmt::Display>(
    name: &str,
    resource: Resource<'_>,
    received: T,
    current: T,
) -> Result<(), Refusal> {
    if received == current {
        return Ok(());
    }
    Err(inequivalent_argument_error(
        name,
        resource,
        &format!("'{received}'"),
        &format!("'{current}'"),
    ))
}

/// Checks that a redeclaration has the same value for the argument `name`. Integers of different
/// widths are equivalent if their values are equal.
pub(crate) fn check_equivalent_argument(
    name: &str,
    resource: Resource<'_>,
    received: &FieldTable,
    current: &FieldTable,
) -> Result<(), Refusal> {
    let describe_value = |value: Option<&AMQPValue>| match value {
        Some(value) => {
            format!("the value '{}' of type '{}'", format_value(value), get_type_name(value))
        }
        None => "none".into(),
    };
    match (get_argument(received, name), get_argument(current, name)) {
        (received_value, current_value) if received_value == current_value => Ok(()),
        (Some(received_value), Some(current_value))
            if (as_integer(received_value), as_string_bytes(received_value)) != (None, None)
                && (as_integer(received_value), as_string_bytes(received_value))
                    == (as_integer(current_value), as_string_bytes(current_value)) =>
        {
            Ok(())
        }
        (Some(received_value), Some(current_value)) => Err(inequivalent_argument_error(
            name,
            resource,
            &format!("'{}'", format_value(received_value)),
            &format!("'{}'", format_value(current_value)),
        )),
        (received_value, current_value) => Err(inequivalent_argument_error(
            name,
            resource,
            &describe_value(received_value),
            &describe_value(current_value),
        )),
    }
}

/// Encodes the entries of `table` in wire format, sorted by name.
pub(crate) fn encode_table(table: &FieldTable) -> Result<Vec<u8>, Refusal> {
    const TAG_AND_LENGTH_BYTES: usize = 5;
    let mut encoded = Vec::new();
    table.write(&mut encoded, 0).map_err(|error| {
        Refusal::precondition(format!("cannot encode the arguments table: {error}"))
    })?;
    Ok(encoded.split_off(TAG_AND_LENGTH_BYTES))
}

/// Iterates over the strings in the array `value`. Items of other types are skipped, as in
/// RabbitMQ.
pub(crate) fn iter_strings(value: Value<'_>) -> impl Iterator<Item = &[u8]> {
    let items = if let Value::Array(array) = value { array } else { Default::default() };
    items.iter().filter_map(|item| match item {
        Value::String(text) => Some(text.as_bytes()),
        _ => None,
    })
}

/// Serializes a table as its wire format in base64, which preserves the type of every value.
pub(crate) mod base64_table {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    use super::{FieldTable, Table, encode_table};

    pub(crate) fn serialize<S: Serializer>(
        table: &FieldTable,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(
            &BASE64_STANDARD.encode(encode_table(table).map_err(ser::Error::custom)?),
        )
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(
        deserializer: D,
    ) -> Result<FieldTable, D::Error> {
        let entries = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        Ok(Table::new(&entries.map_err(de::Error::custom)?).to_field_table())
    }
}
