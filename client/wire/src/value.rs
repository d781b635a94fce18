//! Decodes and validates the values of field tables and field arrays.

use amq_protocol::types::{AMQPValue, DecimalValue};

use crate::{Array, DecodeError, MAX_NESTING, Table, Text, reader::Reader};

/// A value in a [`Table`], with the types that RabbitMQ supports.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant is named for its type")]
pub enum Value<'a> {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    Decimal(DecimalValue),
    String(Text<'a>),
    Bytes(&'a [u8]),
    /// Seconds since the Unix epoch.
    Timestamp(u64),
    Array(Array<'a>),
    Table(Table<'a>),
    Void,
}

impl<'a> Value<'a> {
    /// The value, if it is an integer of any width.
    #[inline]
    pub fn as_i64(self) -> Option<i64> {
        Some(match self {
            Self::I8(n) => n.into(),
            Self::U8(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I64(n) => n,
            _ => return None,
        })
    }

    /// The bytes, if the value is a string or byte array.
    #[inline]
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::String(Text(bytes)) | Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The text, if the value is a string or byte array that is valid UTF-8.
    #[inline]
    pub fn as_str(self) -> Option<&'a str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// An owned copy in amq-protocol's types; see [`Table::to_field_table`].
    pub fn to_amqp_value(self) -> AMQPValue {
        self.to_owned_at_depth(1)
    }

    #[inline]
    pub(crate) fn read(input: &mut Reader<'a>) -> Result<Self, DecodeError> {
        Ok(match input.read_u8()? {
            b't' => Self::Bool(input.read_u8()? != 0),
            b'b' => Self::I8(i8::from_be_bytes(input.read_array()?)),
            b'B' => Self::U8(input.read_u8()?),
            b's' => Self::I16(i16::from_be_bytes(input.read_array()?)),
            b'u' => Self::U16(input.read_u16()?),
            b'I' => Self::I32(i32::from_be_bytes(input.read_array()?)),
            b'i' => Self::U32(input.read_u32()?),
            b'l' | b'L' => Self::I64(i64::from_be_bytes(input.read_array()?)),
            b'f' => Self::F32(f32::from_be_bytes(input.read_array()?)),
            b'd' => Self::F64(f64::from_be_bytes(input.read_array()?)),
            b'D' => {
                Self::Decimal(DecimalValue { scale: input.read_u8()?, value: input.read_u32()? })
            }
            b'S' => Self::String(Text(input.read_long_string()?)),
            b'x' => Self::Bytes(input.read_long_string()?),
            b'T' => Self::Timestamp(input.read_u64()?),
            b'A' => Self::Array(Array(input.read_long_string()?)),
            b'F' => Self::Table(Table(input.read_long_string()?)),
            b'V' => Self::Void,
            other => return Err(DecodeError::FieldType(other)),
        })
    }

    pub(crate) fn validate(self, depth: usize) -> Result<(), DecodeError> {
        let (mut input, has_names) = match self {
            Self::Table(Table(entries)) => (Reader(entries), true),
            Self::Array(Array(items)) => (Reader(items), false),
            _ => return Ok(()),
        };
        if depth >= MAX_NESTING {
            return Err(DecodeError::Nesting);
        }
        while !input.0.is_empty() {
            if has_names {
                input.read_short_string()?;
            }
            Value::read(&mut input)?.validate(depth + 1)?;
        }
        Ok(())
    }

    pub(crate) fn to_owned_at_depth(self, depth: usize) -> AMQPValue {
        match self {
            Self::Bool(v) => AMQPValue::Boolean(v),
            Self::I8(v) => AMQPValue::ShortShortInt(v),
            Self::U8(v) => AMQPValue::ShortShortUInt(v),
            Self::I16(v) => AMQPValue::ShortInt(v),
            Self::U16(v) => AMQPValue::ShortUInt(v),
            Self::I32(v) => AMQPValue::LongInt(v),
            Self::U32(v) => AMQPValue::LongUInt(v),
            Self::I64(v) => AMQPValue::LongLongInt(v),
            Self::F32(v) => AMQPValue::Float(v),
            Self::F64(v) => AMQPValue::Double(v),
            Self::Decimal(v) => AMQPValue::DecimalValue(v),
            Self::String(v) => AMQPValue::LongString(v.0.into()),
            Self::Bytes(v) => AMQPValue::ByteArray(v.into()),
            Self::Timestamp(v) => AMQPValue::Timestamp(v),
            Self::Array(array) if depth < MAX_NESTING => {
                let items: Vec<_> =
                    array.iter().map(|item| item.to_owned_at_depth(depth + 1)).collect();
                AMQPValue::FieldArray(items.into())
            }
            Self::Table(table) if depth < MAX_NESTING => {
                AMQPValue::FieldTable(table.to_owned_at_depth(depth))
            }
            Self::Array(_) | Self::Table(_) | Self::Void => AMQPValue::Void,
        }
    }
}
