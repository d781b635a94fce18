//! The payload of a publish.

use std::borrow::Cow;

use bytes::Bytes;
use leveret_wire::{CHAIN_FROM, Text};

/// A message's payload: text or bytes, borrowed or owned. A large owned payload is not copied.
#[derive(Clone, Debug)]
pub struct Body<'a>(Storage<'a>);

/// The ownership of a payload, which determines whether publishing copies the bytes.
#[derive(Clone, Debug)]
enum Storage<'a> {
    /// Bytes that are copied into the write buffer.
    Copied(Cow<'a, [u8]>),
    /// A borrowed reference-counted buffer, which the write buffer can share.
    BorrowedShared(&'a Bytes),
    /// An owned reference-counted buffer, which the write buffer can share.
    Shared(Bytes),
}

impl Default for Body<'_> {
    fn default() -> Self {
        Self(Storage::Copied(Cow::Borrowed(&[])))
    }
}

/// Implements `From<$type>` for `Body` with the given `Storage` expression.
macro_rules! impl_from_for_body {
    ($([$($generics:tt)*] $type:ty => |$body:ident| $storage:expr;)*) => {$(
        impl<'a, $($generics)*> From<$type> for Body<'a> {
            #[inline]
            fn from($body: $type) -> Self {
                Self($storage)
            }
        }
    )*};
}

impl_from_for_body! {
    [] &'a [u8] => |body| Storage::Copied(body.into());
    [const N: usize] &'a [u8; N] => |body| Storage::Copied(body[..].into());
    [const N: usize] [u8; N] => |body| Self::from(body.to_vec()).0;
    [] &'a Vec<u8> => |body| Storage::Copied(body.into());
    [] &'a str => |body| Storage::Copied(body.as_bytes().into());
    [] &'a String => |body| Storage::Copied(body.as_bytes().into());
    [] Text<'a> => |body| Storage::Copied(body.as_bytes().into());
    [] &'a Bytes => |body| Storage::BorrowedShared(body);
    [] Bytes => |body| Storage::Shared(body);
    [] String => |body| Self::from(body.into_bytes()).0;
    [] Vec<u8> => |body| match body.len() {
        ..CHAIN_FROM => Storage::Copied(body.into()),
        _ => Storage::Shared(body.into()),
    };
}

impl Body<'_> {
    #[inline]
    pub(crate) fn to_wire(&self) -> leveret_wire::Body<'_> {
        match &self.0 {
            Storage::Copied(bytes) => leveret_wire::Body::Borrowed(bytes),
            Storage::BorrowedShared(bytes) => leveret_wire::Body::Shared(bytes),
            Storage::Shared(bytes) => leveret_wire::Body::Shared(bytes),
        }
    }
}
