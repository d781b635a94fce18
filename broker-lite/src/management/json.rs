//! Parses JSON as leniently as RabbitMQ does, and converts between JSON and AMQP field tables.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use leveret_wire::{
    MAX_NESTING,
    types::{AMQPValue, FieldTable, ShortString},
};
use serde_json::{Map, Value, json};

use crate::{
    engine::vhost::check_short_string,
    model::{arguments, error::Refusal},
};

/// Decodes UTF-8, or UTF-16 with a byte-order mark, which PowerShell's `>` operator writes.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Refusal> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        _ => Err(Refusal::precondition("the text is not UTF-8; save it in that encoding")),
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Value, Refusal> {
    parse_text(&decode(bytes)?)
}

/// Parses JSON text. Refuses an integer wider than 64 bits, which serde_json would round to a float.
pub(super) fn parse_text(text: &str) -> Result<Value, Refusal> {
    let value = serde_json::from_str(text).map_err(invalid_json_error)?;
    let (mut is_in_string, mut is_escaped) = (false, false);
    let is_delimiter = |character: char| {
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_in_string || !(character.is_ascii_digit() || "+-.eE".contains(character))
    };
    let is_oversized_integer = |token: &str| {
        !token.is_empty()
            && !token.contains(['.', 'e', 'E'])
            && token.parse::<i64>().is_err()
            && token.parse::<u64>().is_err()
    };
    if text.split(is_delimiter).any(is_oversized_integer) {
        return Err(integer_range_error());
    }
    Ok(value)
}

fn integer_range_error() -> Refusal {
    Refusal::precondition("an integer is outside the signed 64-bit range; send it as a string")
}

pub(super) fn invalid_json_error(error: serde_json::Error) -> Refusal {
    Refusal::precondition(match error.is_data() {
        // Serde's error message would include the value, which may be a password.
        true => "expected a JSON object".into(),
        false => format!("invalid JSON: {error}"),
    })
}

/// Returns `object` with the fields of `additions` added.
pub(super) fn merge_objects(mut object: Value, additions: Value) -> Value {
    if let (Value::Object(object), Value::Object(additions)) = (&mut object, additions) {
        object.extend(additions);
    }
    object
}

/// Returns whether `value` is null, `[]` or `{}`. Erlang writes an empty object as `[]`.
pub(super) fn is_empty_value(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// Typed access to a JSON object. Errors name the field but never its value, which may be a
/// password.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(Option<&'a Map<String, Value>>);

pub(super) fn invalid_field_error(key: &str, expected: &str) -> Refusal {
    Refusal::precondition(format!("\"{key}\" must be {expected}"))
}

pub(super) fn missing_field_error(key: &str) -> Refusal {
    Refusal::precondition(format!("\"{key}\" is missing"))
}

impl<'a> Fields<'a> {
    pub(super) fn from_value(value: &'a Value) -> Result<Self, Refusal> {
        match value {
            Value::Object(fields) => Ok(Self(Some(fields))),
            empty if is_empty_value(empty) => Ok(Self(None)),
            _ => Err(Refusal::precondition("expected a JSON object")),
        }
    }

    pub(super) fn iter(self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.0.into_iter().flatten()
    }

    pub(super) fn get(self, key: &str) -> Option<&'a Value> {
        self.0?.get(key).filter(|value| !value.is_null())
    }

    fn get_converted<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        self.get(key)
            .map(|value| convert(value).ok_or_else(|| invalid_field_error(key, expected)))
            .transpose()
    }

    pub(super) fn get_string(self, key: &str) -> Result<Option<&'a str>, Refusal> {
        self.get_converted(key, "a string", Value::as_str)
    }

    pub(super) fn require_string(self, key: &str) -> Result<&'a str, Refusal> {
        self.get_string(key)?.ok_or_else(|| missing_field_error(key))
    }

    pub(super) fn get_bool(self, key: &str) -> Result<Option<bool>, Refusal> {
        self.get_converted(key, "true or false", |value| {
            value.as_bool().or_else(|| value.as_str()?.parse().ok())
        })
    }

    pub(super) fn get_u64(self, key: &str) -> Result<Option<u64>, Refusal> {
        self.get_converted(key, "a non-negative integer", |value| {
            value.as_u64().or_else(|| value.as_str()?.parse().ok())
        })
    }

    pub(super) fn get_object(self, key: &str) -> Result<Self, Refusal> {
        Ok(self
            .get_converted(key, "an object", |value| Self::from_value(value).ok())?
            .unwrap_or(Self(None)))
    }

    pub(super) fn get_array(self, key: &str) -> Result<&'a [Value], Refusal> {
        Ok(self.get_converted(key, "a list", Value::as_array)?.map_or(&[], Vec::as_slice))
    }

    /// Parses the field `tags`, which is an array of strings or one comma-separated string.
    pub(super) fn get_tags(self) -> Result<Option<Vec<String>>, Refusal> {
        self.get_converted("tags", "a list of strings", |value| {
            let tags: Vec<&str> = match value {
                Value::String(tags) => tags.split(',').collect(),
                list => list.as_array()?.iter().map(Value::as_str).collect::<Option<_>>()?,
            };
            let tags = tags.into_iter().map(str::trim).filter(|tag| !tag.is_empty());
            Some(tags.map(String::from).collect())
        })
    }

    pub(super) fn get_table(self, key: &str) -> Result<FieldTable, Refusal> {
        to_table(self.get_object(key)?, 1)
    }
}

fn to_table(fields: Fields<'_>, depth: usize) -> Result<FieldTable, Refusal> {
    let mut table = FieldTable::default();
    for (name, value) in fields.iter() {
        check_short_string("name of an argument or header", name)?;
        table.insert(ShortString::truncated(name.clone()), to_amqp(value, depth)?);
    }
    Ok(table)
}

fn to_amqp(value: &Value, depth: usize) -> Result<AMQPValue, Refusal> {
    Ok(match value {
        Value::Array(_) | Value::Object(_) if depth >= MAX_NESTING => {
            return Err(Refusal::precondition(format!("a table nests deeper than {MAX_NESTING}")));
        }
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => AMQPValue::LongLongInt(integer),
            None if number.is_u64() => return Err(integer_range_error()),
            None => AMQPValue::Double(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => AMQPValue::LongString(text.as_bytes().into()),
        Value::Array(items) => {
            let items = items.iter().map(|item| to_amqp(item, depth + 1));
            AMQPValue::FieldArray(items.collect::<Result<Vec<_>, _>>()?.into())
        }
        Value::Object(fields) => AMQPValue::FieldTable(to_table(Fields(Some(fields)), depth + 1)?),
    })
}

pub(super) fn from_table(table: &FieldTable) -> Value {
    table.into_iter().map(|(name, value)| (name.as_str(), from_amqp(value))).collect()
}

fn from_amqp(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Boolean(flag) => json!(flag),
        AMQPValue::Float(number) => from_float((*number).into()),
        AMQPValue::Double(number) => from_float(*number),
        // Parsing rounds correctly at every scale, which division by a power of ten does not.
        AMQPValue::DecimalValue(decimal) => {
            json!(format!("{}e-{}", decimal.value, decimal.scale).parse::<f64>().ok())
        }
        AMQPValue::Timestamp(seconds) => json!(seconds),
        AMQPValue::ByteArray(bytes) => from_bytes(bytes.as_slice()),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(from_amqp).collect(),
        AMQPValue::FieldTable(table) => from_table(table),
        other => arguments::as_string_bytes(other)
            .map_or(json!(arguments::as_integer(other)), from_bytes),
    }
}

/// JSON has no NaN or infinity. They become strings, because `null` stands for AMQP's void.
fn from_float(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

pub(super) fn from_bytes(bytes: &[u8]) -> Value {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => format!("Not UTF-8, base64 is: {}", BASE64_STANDARD.encode(bytes)).into(),
    }
}

#[test]
fn non_finite_floats_are_not_shown_as_void() {
    assert_eq!(from_amqp(&AMQPValue::Float(f32::NAN)), "NaN");
    assert_eq!(from_amqp(&AMQPValue::Double(f64::NEG_INFINITY)), "-inf");
}
