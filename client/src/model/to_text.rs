//! The types that are accepted as a routing key or text property.

use std::{borrow::Cow, io::Write};

use bytes::Bytes;
use leveret_wire::Text;
use smallvec::SmallVec;

use super::sealed::SealedText;

/// A value that can be a routing key or a text property: a string, an integer, a [`Text`] or raw
/// bytes.
///
/// This trait is narrower than `AsRef<[u8]>`, with which a UUID would be sent as 16 raw bytes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be used as a routing key or text property without conversion",
    note = "pass `value.to_string()`"
)]
pub trait ToText: SealedText {
    /// Calls `callback` with the bytes of the text, and returns its result.
    #[doc(hidden)]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R;
}

impl<T: ToText + ?Sized> SealedText for &T {}

impl<T: ToText + ?Sized> ToText for &T {
    #[inline]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        T::with_bytes(self, callback)
    }
}

impl<const N: usize> SealedText for [u8; N] {}

impl<const N: usize> ToText for [u8; N] {
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        callback(self)
    }
}

/// Implements `ToText` for types whose bytes are sent unchanged.
macro_rules! impl_to_text_for_bytes {
    ($($text:ty => $bytes:ident),*) => {$(
        impl SealedText for $text {}

        impl ToText for $text {
            #[inline]
            fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
                callback(self.$bytes())
            }
        }
    )*};
}
impl_to_text_for_bytes! {
    str => as_bytes, String => as_bytes, Box<str> => as_bytes, std::sync::Arc<str> => as_bytes,
    Cow<'_, str> => as_bytes, Text<'_> => as_bytes, [u8] => as_ref, Vec<u8> => as_slice, Bytes => as_ref
}

/// Implements `ToText` for integer types, which are sent in decimal notation.
macro_rules! impl_to_text_for_integers {
    ($($integer:ty),*) => {$(
        impl SealedText for $integer {}

        impl ToText for $integer {
            #[inline]
            fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
                let mut digits = SmallVec::<[u8; 24]>::new();
                // Writing to memory cannot fail.
                let _ = write!(digits, "{self}");
                callback(&digits)
            }
        }
    )*};
}
impl_to_text_for_integers!(i32, i64, u32, u64, usize);
