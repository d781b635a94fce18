//! Encodes Rust values as the values of field tables and field arrays.

use std::collections::BTreeMap;

use amq_protocol::types::{AMQPValue, FieldTable};

use crate::{
    EncodeError, MAX_NESTING, Table, Text, Value, error::encode_short_len, reader::Reader,
};

/// A type that can be the value of a header or argument: booleans, numbers, strings, options, lists
/// and maps of these, a [`Value`] (for byte arrays, timestamps and decimals), or amq-protocol's
/// types.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the value of a header or argument",
    note = "to send it as text, pass `value.to_string()`"
)]
pub trait WriteValue {
    /// Appends the type tag and the value. `depth` is the number of enclosing tables and arrays.
    #[doc(hidden)]
    fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError>;
}

/// A growable buffer. It has no public path, which seals [`WriteValue`].
pub trait Sink: AsMut<[u8]> {
    fn put(&mut self, bytes: &[u8]);
    fn push(&mut self, byte: u8);
}

impl Sink for Vec<u8> {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn push(&mut self, byte: u8) {
        Self::push(self, byte);
    }
}

impl<const N: usize> Sink for smallvec::SmallVec<[u8; N]> {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn push(&mut self, byte: u8) {
        Self::push(self, byte);
    }
}

#[inline]
fn write_tagged(out: &mut impl Sink, tag: u8, bytes: &[u8]) {
    out.push(tag);
    out.put(bytes);
}

#[inline]
fn write_length_prefixed(out: &mut impl Sink, tag: u8, bytes: &[u8]) {
    let [a, b, c, d] = (bytes.len() as u32).to_be_bytes();
    out.put(&[tag, a, b, c, d]);
    out.put(bytes);
}

fn write_nested<S: Sink>(
    out: &mut S,
    tag: u8,
    depth: usize,
    write_items: impl FnOnce(&mut S) -> Result<(), EncodeError>,
) -> Result<(), EncodeError> {
    if depth >= MAX_NESTING {
        return Err(EncodeError::Nesting);
    }
    write_tagged(out, tag, &[0; 4]);
    let start = out.as_mut().len();
    write_items(out)?;
    let len = (out.as_mut().len() - start) as u32;
    out.as_mut()[start - 4..start].copy_from_slice(&len.to_be_bytes());
    Ok(())
}

#[inline]
pub(crate) fn write_entry(
    out: &mut impl Sink,
    name: &[u8],
    value: &impl WriteValue,
    depth: usize,
) -> Result<(), EncodeError> {
    write_tagged(out, encode_short_len("header name", name)?, name);
    value.write(out, depth + 1)
}

fn write_table<'v, V: WriteValue + 'v>(
    out: &mut impl Sink,
    depth: usize,
    mut entries: impl Iterator<Item = (&'v str, &'v V)>,
) -> Result<(), EncodeError> {
    write_nested(out, b'F', depth, |out| {
        entries.try_for_each(|(name, value)| write_entry(out, name.as_bytes(), value, depth))
    })
}

impl WriteValue for Value<'_> {
    #[inline]
    fn write(&self, out: &mut impl Sink, _: usize) -> Result<(), EncodeError> {
        match *self {
            Self::Bool(v) => write_tagged(out, b't', &[v.into()]),
            Self::I8(v) => write_tagged(out, b'b', &v.to_be_bytes()),
            Self::U8(v) => write_tagged(out, b'B', &[v]),
            Self::I16(v) => write_tagged(out, b's', &v.to_be_bytes()),
            Self::U16(v) => write_tagged(out, b'u', &v.to_be_bytes()),
            Self::I32(v) => write_tagged(out, b'I', &v.to_be_bytes()),
            Self::U32(v) => write_tagged(out, b'i', &v.to_be_bytes()),
            Self::I64(v) => write_tagged(out, b'l', &v.to_be_bytes()),
            Self::F32(v) if v.is_finite() => write_tagged(out, b'f', &v.to_be_bytes()),
            Self::F64(v) if v.is_finite() => write_tagged(out, b'd', &v.to_be_bytes()),
            // Erlang has no NaN or infinity, and RabbitMQ 3.10 closes the connection on one.
            Self::F32(_) | Self::F64(_) => return Err(EncodeError::Number("NaN or infinity")),
            Self::Decimal(v) => {
                write_tagged(out, b'D', &[v.scale]);
                out.put(&v.value.to_be_bytes());
            }
            Self::String(v) => write_length_prefixed(out, b'S', v.0),
            Self::Bytes(v) => write_length_prefixed(out, b'x', v),
            Self::Timestamp(v) => write_tagged(out, b'T', &v.to_be_bytes()),
            Self::Array(v) => write_length_prefixed(out, b'A', v.0),
            Self::Table(v) => write_length_prefixed(out, b'F', v.0),
            Self::Void => out.put(b"V"),
        }
        Ok(())
    }
}

impl WriteValue for AMQPValue {
    fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError> {
        let value = match self {
            Self::Boolean(v) => Value::Bool(*v),
            Self::ShortShortInt(v) => Value::I8(*v),
            Self::ShortShortUInt(v) => Value::U8(*v),
            Self::ShortInt(v) => Value::I16(*v),
            Self::ShortUInt(v) => Value::U16(*v),
            Self::LongInt(v) => Value::I32(*v),
            Self::LongUInt(v) => Value::U32(*v),
            Self::LongLongInt(v) => Value::I64(*v),
            Self::Float(v) => Value::F32(*v),
            Self::Double(v) => Value::F64(*v),
            Self::DecimalValue(v) => Value::Decimal(*v),
            // RabbitMQ reads the short-string tag as a 16-bit integer.
            Self::ShortString(v) => Value::String(v.as_str().into()),
            Self::LongString(v) => Value::String(v.as_bytes().into()),
            Self::Timestamp(v) => Value::Timestamp(*v),
            Self::ByteArray(v) => Value::Bytes(v.as_slice()),
            Self::Void => Value::Void,
            Self::FieldArray(v) => return v.as_slice().write(out, depth),
            Self::FieldTable(v) => return v.write(out, depth),
        };
        value.write(out, depth)
    }
}

macro_rules! impl_write_value_via {
    ($([$($generics:tt)*] $type:ty => |$v:ident| $as:expr;)*) => {$(
        impl<$($generics)*> WriteValue for $type {
            #[inline]
            fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError> {
                let $v = self;
                $as.write(out, depth)
            }
        }
    )*};
}

const I64_OVERFLOW_ERROR: EncodeError = EncodeError::Number("an integer above i64::MAX");

impl_write_value_via! {
    [] bool => |v| Value::Bool(*v);
    [] i8 => |v| Value::I8(*v);
    [] u8 => |v| Value::U8(*v);
    [] i16 => |v| Value::I16(*v);
    [] u16 => |v| Value::U16(*v);
    [] i32 => |v| Value::I32(*v);
    [] u32 => |v| Value::U32(*v);
    [] i64 => |v| Value::I64(*v);
    [] u64 => |v| i64::try_from(*v).map_err(|_| I64_OVERFLOW_ERROR)?;
    [] usize => |v| i64::try_from(*v).map_err(|_| I64_OVERFLOW_ERROR)?;
    [] f32 => |v| Value::F32(*v);
    [] f64 => |v| Value::F64(*v);
    [] str => |v| Value::String(v.into());
    [] String => |v| Value::String(v.into());
    [] Text<'_> => |v| Value::String(*v);
    [] Table<'_> => |v| Value::Table(*v);
    [T: WriteValue + ?Sized] &T => |v| **v;
    [T: WriteValue] Vec<T> => |v| v[..];
    [T: WriteValue, const N: usize] [T; N] => |v| v[..];
}

impl<T: WriteValue> WriteValue for Option<T> {
    fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError> {
        match self {
            Some(value) => value.write(out, depth),
            None => Value::Void.write(out, depth),
        }
    }
}

impl<T: WriteValue> WriteValue for [T] {
    fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError> {
        write_nested(out, b'A', depth, |out| {
            self.iter().try_for_each(|item| item.write(out, depth + 1))
        })
    }
}

impl WriteValue for FieldTable {
    fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError> {
        write_table(out, depth, self.into_iter().map(|(name, value)| (name.as_str(), value)))
    }
}

impl<K: AsRef<str>, V: WriteValue> WriteValue for BTreeMap<K, V> {
    fn write(&self, out: &mut impl Sink, depth: usize) -> Result<(), EncodeError> {
        write_table(out, depth, self.iter().map(|(name, value)| (name.as_ref(), value)))
    }
}

/// A [`Value`] that owns its bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueBuf(Vec<u8>);

impl ValueBuf {
    /// Encodes `value` as the value of a top-level table entry.
    pub fn new(value: impl WriteValue) -> Result<Self, EncodeError> {
        let mut encoded = Vec::new();
        value.write(&mut encoded, 1)?;
        Ok(Self(encoded))
    }

    /// Returns the decoded value.
    pub fn view(&self) -> Value<'_> {
        Value::read(&mut Reader(&self.0)).unwrap_or(Value::Void)
    }
}

impl std::fmt::Debug for ValueBuf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.view().fmt(f)
    }
}
