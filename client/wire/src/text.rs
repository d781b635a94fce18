//! A borrowed AMQP string that is not required to be UTF-8.

use std::{fmt, str::Utf8Error};

/// A decoded AMQP string, which is usually UTF-8 but is not required to be.
///
/// It compares with `str`, prints lossily, and can be passed back into a publish unchanged.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text<'a>(pub(crate) &'a [u8]);

impl<'a> Text<'a> {
    /// The raw bytes.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// Whether it begins with `prefix`.
    pub fn starts_with(self, prefix: &str) -> bool {
        self.0.starts_with(prefix.as_bytes())
    }

    /// The text, if it is UTF-8.
    #[inline]
    pub fn to_str(self) -> Result<&'a str, Utf8Error> {
        str::from_utf8(self.0)
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Text<'a> {
    #[inline]
    fn from(text: &'a T) -> Self {
        Self(text.as_ref())
    }
}

impl AsRef<[u8]> for Text<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.0
    }
}

macro_rules! impl_partial_eq {
    ($($other:ty),*) => {$(
        impl PartialEq<$other> for Text<'_> {
            #[inline]
            fn eq(&self, other: &$other) -> bool {
                self.0 == other.as_bytes()
            }
        }
    )*};
}
impl_partial_eq!(str, &str, String);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self.0).fmt(f)
    }
}

/// Serializes as a string, with the same lossy conversion as `Display`.
impl serde::Serialize for Text<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&String::from_utf8_lossy(self.0))
    }
}

impl fmt::Debug for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_str() {
            Ok(text) => fmt::Debug::fmt(text, f),
            Err(_) => write!(f, "b\"{}\"", self.0.escape_ascii()),
        }
    }
}
