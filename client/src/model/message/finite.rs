//! Finds NaN and infinity in a value, which serde_json would silently write as `null`.

use serde::ser::{self, Error as _, Serialize, Serializer};
use serde_json::{Error, Result};

/// A serializer that writes nothing, and fails at the first float that is not finite.
#[derive(Clone, Copy)]
pub(super) struct FiniteCheck;

/// Defines `Serializer` methods that accept a value which cannot contain a float.
macro_rules! accept_scalars {
    ($($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<()> {
            Ok(())
        }
    )*};
}

/// Defines `Serializer` methods that begin a compound value.
macro_rules! begin_compounds {
    ($($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<Self> {
            Ok(self)
        }
    )*};
}

/// Defines methods that check their `value` argument recursively.
macro_rules! check_elements {
    ($receiver:ty: $($method:ident($($argument:ty),*))*) => {$(
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $argument,)* value: &T) -> Result<()> {
            value.serialize(FiniteCheck)
        }
    )*};
}

/// Implements serde's compound serializer traits for `FiniteCheck`.
macro_rules! implement_compounds {
    ($($compound:ident { $($methods:tt)* })*) => {$(
        impl ser::$compound for FiniteCheck {
            type Ok = ();
            type Error = Error;

            check_elements! { &mut Self: $($methods)* }
            accept_scalars! { end() }
        }
    )*};
}

impl Serializer for FiniteCheck {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f32(self, value: f32) -> Result<()> {
        self.serialize_f64(value.into())
    }

    fn serialize_f64(self, value: f64) -> Result<()> {
        match value.is_finite() {
            true => Ok(()),
            false => Err(Error::custom(format_args!("JSON cannot represent the float {value}"))),
        }
    }

    accept_scalars! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_i128(i128) serialize_u128(u128) serialize_none() serialize_unit()
        serialize_unit_struct(&str) serialize_unit_variant(&str, u32, &str)
    }

    begin_compounds! {
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_tuple_struct(&str, usize) serialize_tuple_variant(&str, u32, &str, usize)
        serialize_struct(&str, usize) serialize_struct_variant(&str, u32, &str, usize)
    }

    check_elements! {
        Self: serialize_some() serialize_newtype_struct(&str) serialize_newtype_variant(&str, u32, &str)
    }
}

implement_compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(&str) }
    SerializeStructVariant { serialize_field(&str) }
}
