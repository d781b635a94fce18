//! The index of a headers exchange. Bindings are indexed by their conditions, so that a message is
//! compared only with candidate bindings.

use std::{hash::BuildHasher, ptr, sync::Arc};

use foldhash::HashMap;
use leveret_wire::{Table, Text, Value, types::FieldTable};
use smallvec::SmallVec;

use super::{ActiveBinding, BindingSet, remove_from_group};
use crate::model::{arguments, error::Refusal};

#[derive(Debug, Default)]
pub(super) struct HeadersIndex {
    /// Keyed by the hash of a condition. A hash collision only causes a redundant comparison.
    by_condition: HashMap<u64, BindingSet>,
    unconditional: BindingSet,
}

/// A field value without the type differences that matching ignores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum NormalizedValue<'a> {
    /// As a condition, this requires only that the header is present.
    Void,
    Bool(bool),
    Integer(i128),
    Float(u64),
    Decimal(u8, u32),
    Bytes(&'a [u8]),
    Table(&'a [u8]),
    Array(usize),
}

impl<'a> From<Value<'a>> for NormalizedValue<'a> {
    fn from(value: Value<'a>) -> Self {
        match value {
            Value::Void => Self::Void,
            Value::Bool(flag) => Self::Bool(flag),
            Value::F32(number) => Self::Float(f64::from(number).to_bits()),
            Value::F64(number) => Self::Float(number.to_bits()),
            Value::Decimal(number) => Self::Decimal(number.scale, number.value),
            Value::String(text) => Self::Bytes(text.as_bytes()),
            Value::Bytes(bytes) => Self::Bytes(bytes),
            Value::Timestamp(seconds) => Self::Integer(seconds.into()),
            Value::Table(table) => Self::Table(table.as_bytes()),
            Value::Array(array) => Self::Array(array.iter().count()),
            integer => Self::Integer(integer.as_i64().unwrap_or(0).into()),
        }
    }
}

/// Normalizes the value of a message header. RabbitMQ represents a timestamp in milliseconds in a
/// header, but in seconds in a binding argument.
fn normalize_header_value(value: Value<'_>) -> NormalizedValue<'_> {
    match value {
        Value::Timestamp(seconds) => NormalizedValue::Integer(i128::from(seconds) * 1000),
        other => other.into(),
    }
}

/// The conditions and the `x-match` mode of one binding.
struct MatchRule<'a> {
    table: Table<'a>,
    matches_any: bool,
    includes_x_headers: bool,
}

impl<'a> MatchRule<'a> {
    fn from_binding(binding: &'a ActiveBinding) -> Self {
        let table = Table::new(&binding.arguments);
        let match_mode = table.get("x-match").and_then(Value::as_bytes).unwrap_or_default();
        Self {
            table,
            matches_any: match_mode.starts_with(b"any"),
            includes_x_headers: match_mode.ends_with(b"-with-x"),
        }
    }

    fn conditions(&self) -> impl Iterator<Item = (Text<'a>, Value<'a>)> {
        self.table.iter().filter(|(name, _)| {
            !name.as_bytes().starts_with(b"x-") || self.includes_x_headers && *name != "x-match"
        })
    }

    /// Returns whether `headers` satisfy the rule. Conditions and headers are both sorted by name,
    /// so one pass over each is sufficient.
    fn matches_headers(&self, headers: Table<'_>) -> bool {
        let mut headers = headers.iter().peekable();
        let mut find_header = |name: Text<'_>| {
            while headers.next_if(|(other, _)| *other < name).is_some() {}
            headers.next_if(|(other, _)| *other == name).map(|(_, value)| value)
        };
        let is_satisfied = |(name, expected)| match (expected, find_header(name)) {
            (_, None) => false,
            (Value::Void, _) => true,
            (Value::Array(_), Some(actual)) => expected == actual,
            (_, Some(actual)) => NormalizedValue::from(expected) == normalize_header_value(actual),
        };
        if self.matches_any {
            self.conditions().any(is_satisfied)
        } else {
            self.conditions().all(is_satisfied)
        }
    }
}

impl HeadersIndex {
    fn hash_condition(&self, name: Text<'_>, value: NormalizedValue<'_>) -> u64 {
        self.by_condition.hasher().hash_one((name, value))
    }

    fn hash_conditions(&self, rule: &MatchRule<'_>) -> Vec<u64> {
        rule.conditions().map(|(name, value)| self.hash_condition(name, value.into())).collect()
    }

    pub(super) fn insert(&mut self, binding: &Arc<ActiveBinding>) {
        let rule = MatchRule::from_binding(binding);
        let mut condition_hashes = self.hash_conditions(&rule);
        if !rule.matches_any {
            // Every condition must be satisfied, so the binding is indexed only by the rarest one.
            condition_hashes.sort_by_key(|condition_hash| {
                self.by_condition.get(condition_hash).map_or(0, BindingSet::len)
            });
            condition_hashes.truncate(1);
            if condition_hashes.is_empty() {
                self.unconditional.insert(binding.clone());
            }
        }
        for condition_hash in condition_hashes {
            self.by_condition.entry(condition_hash).or_default().insert(binding.clone());
        }
    }

    pub(super) fn remove(&mut self, binding: &ActiveBinding) {
        self.unconditional.remove(binding);
        for condition_hash in self.hash_conditions(&MatchRule::from_binding(binding)) {
            remove_from_group(&mut self.by_condition, &condition_hash, binding);
        }
    }

    pub(super) fn for_each_match<'a>(
        &'a self,
        headers: Table<'_>,
        mut on_match: impl FnMut(&'a ActiveBinding),
    ) {
        self.unconditional.iter().for_each(|binding| on_match(binding));
        let mut candidates = SmallVec::<[&ActiveBinding; 8]>::new();
        for (name, value) in headers.iter() {
            for condition_hash in [
                self.hash_condition(name, normalize_header_value(value)),
                self.hash_condition(name, NormalizedValue::Void),
            ] {
                candidates.extend(
                    self.by_condition.get(&condition_hash).into_iter().flatten().map(Arc::as_ref),
                );
            }
        }
        candidates.sort_unstable_by_key(|binding| ptr::from_ref(*binding));
        candidates.dedup_by_key(|binding| ptr::from_ref(*binding));
        candidates
            .into_iter()
            .filter(|binding| MatchRule::from_binding(binding).matches_headers(headers))
            .for_each(on_match);
    }
}

/// Checks the `x-match` argument of a binding whose source is a headers exchange.
pub(crate) fn check_headers_binding(table: &FieldTable) -> Result<(), Refusal> {
    let Some(match_mode) = arguments::get_argument(table, "x-match") else { return Ok(()) };
    let formatted_mode = arguments::format_value(match_mode);
    Err(Refusal::precondition(match arguments::as_string_bytes(match_mode) {
        Some(b"all" | b"any" | b"all-with-x" | b"any-with-x") => return Ok(()),
        Some(_) => format!(
            "Invalid x-match field value <<\"{formatted_mode}\">>; \
             expected all, any, all-with-x, or any-with-x"
        ),
        None => format!(
            "Invalid x-match field type {} (value {formatted_mode}); expected longstr",
            arguments::get_type_name(match_mode)
        ),
    }))
}
