//! Borrowed views of encoded field tables and field arrays.

use std::{fmt, iter};

use amq_protocol::types::{FieldTable, MAX_FIELD_NESTING, ShortString};

use crate::{DecodeError, Text, Value, reader::Reader};

/// Maximum nesting depth of tables and arrays.
pub const MAX_NESTING: usize = MAX_FIELD_NESTING;

/// An encoded field table, such as a message's headers, that is decoded on access.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Table<'a>(pub(crate) &'a [u8]);

/// An encoded field array that is decoded on access.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Array<'a>(pub(crate) &'a [u8]);

impl<'a> Table<'a> {
    /// Wraps a table's encoded `entries`, without the length prefix. Iteration stops at the first
    /// malformed entry.
    #[inline]
    pub fn new(entries: &'a [u8]) -> Self {
        Self(entries)
    }

    /// The encoded entries.
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// Whether there are no entries.
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The entries, in the order that they were sent.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (Text<'a>, Value<'a>)> + Clone {
        let mut input = Reader(self.0);
        iter::from_fn(move || {
            Some((Text(input.read_short_string().ok()?), Value::read(&mut input).ok()?))
        })
    }

    /// The value of the first entry called `name`.
    #[inline]
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.iter().find(|(key, _)| key.0 == name.as_ref()).map(|(_, value)| value)
    }

    /// Validates every entry recursively.
    pub fn validate(self) -> Result<(), DecodeError> {
        Value::Table(self).validate(0)
    }

    /// An owned copy in amq-protocol's types. Names that are not UTF-8 are converted lossily,
    /// and values nested deeper than [`MAX_NESTING`] become `Void`.
    pub fn to_field_table(self) -> FieldTable {
        self.to_owned_at_depth(0)
    }

    pub(crate) fn to_owned_at_depth(self, depth: usize) -> FieldTable {
        let mut table = FieldTable::default();
        for (name, value) in self.iter() {
            table.insert(
                ShortString::truncated(name.to_string()),
                value.to_owned_at_depth(depth + 1),
            );
        }
        table
    }
}

impl<'a> Array<'a> {
    /// The items, in order.
    pub fn iter(self) -> impl Iterator<Item = Value<'a>> + Clone {
        let mut input = Reader(self.0);
        iter::from_fn(move || Value::read(&mut input).ok())
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        DepthLimitedDebug(Value::Table(*self), 0).fmt(f)
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        DepthLimitedDebug(Value::Array(*self), 0).fmt(f)
    }
}

/// Formats a value up to `MAX_NESTING` levels, so that no message can overflow the stack.
struct DepthLimitedDebug<'a>(Value<'a>, usize);

impl fmt::Debug for DepthLimitedDebug<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wrap_nested = |value| Self(value, self.1 + 1);
        match self.0 {
            _ if self.1 > MAX_NESTING => f.write_str(".."),
            Value::Table(table) => f
                .debug_map()
                .entries(table.iter().map(|(name, value)| (name, wrap_nested(value))))
                .finish(),
            Value::Array(array) => f.debug_list().entries(array.iter().map(wrap_nested)).finish(),
            Value::String(text) => text.fmt(f),
            other => other.fmt(f),
        }
    }
}
