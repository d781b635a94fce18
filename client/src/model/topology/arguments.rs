//! The argument table of an exchange, queue, binding or consumer.

use std::collections::BTreeMap;

use leveret_wire::{
    Value, ValueBuf, WriteValue,
    types::{FieldTable, ShortString},
};
use serde_json::json;

use super::names::add_prefix;
use crate::error::{Error, Result};

/// The optional arguments of an exchange, queue, binding or consumer. A value that cannot be
/// encoded is stored as its error message, so that builder methods need not return a `Result`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arguments(BTreeMap<String, Result<ValueBuf, String>>);

impl Arguments {
    pub(crate) fn set(&mut self, name: impl Into<String>, value: impl WriteValue) {
        self.0.insert(name.into(), ValueBuf::new(value).map_err(|error| error.to_string()));
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub(crate) fn get(&self, name: &str) -> Option<Value<'_>> {
        Some(self.0.get(name)?.as_ref().ok()?.view())
    }

    pub(crate) fn get_str(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.0.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_ref().ok()?.view())))
    }

    /// Prepends `prefix` to the value of the argument `name`, which is an exchange or queue name.
    pub(super) fn add_prefix_to_value(&mut self, name: &str, prefix: &str) {
        if let Some(target) = self.get_str(name) {
            self.set(name, add_prefix(prefix, target.into()).into_owned());
        }
    }

    /// Converts the arguments to an AMQP field table. Fails if a name or value cannot be encoded.
    pub(crate) fn to_table(&self) -> Result<FieldTable> {
        let mut table = FieldTable::default();
        for (name, value) in &self.0 {
            let create_error = |cause: &dyn std::fmt::Display| {
                Error::invalid(format_args!("argument '{name}': {cause}"))
            };
            let value = value.as_ref().map_err(|cause| create_error(cause))?.view().to_amqp_value();
            table.insert(ShortString::try_new(name).map_err(|cause| create_error(&cause))?, value);
        }
        Ok(table)
    }

    pub(super) fn to_json(&self) -> serde_json::Value {
        self.iter().map(|(name, value)| (name, convert_to_json(value))).collect()
    }

    /// Yields the name and the JSON text of each argument.
    pub(super) fn iterate_options(&self) -> impl Iterator<Item = (String, String)> {
        self.iter().map(|(name, value)| (name.to_owned(), convert_to_json(value).to_string()))
    }
}

/// Converts an AMQP field value to the closest JSON value.
pub(super) fn convert_to_json(value: Value<'_>) -> serde_json::Value {
    match value {
        Value::Bool(flag) => json!(flag),
        Value::F32(number) => json!(number),
        Value::F64(number) => json!(number),
        Value::Decimal(decimal) => {
            json!(f64::from(decimal.value) / 10f64.powi(decimal.scale.into()))
        }
        Value::Timestamp(seconds) => json!(seconds),
        Value::String(text) => json!(text.to_string()),
        Value::Bytes(bytes) => json!(String::from_utf8_lossy(bytes)),
        Value::Array(items) => items.iter().map(convert_to_json).collect(),
        Value::Table(table) => {
            table.iter().map(|(name, value)| (name.to_string(), convert_to_json(value))).collect()
        }
        integer_or_void => json!(integer_or_void.as_i64()),
    }
}
