//! Codecs, which convert between a typed message and a message body.

use std::{fmt::Display, str::FromStr};

use serde::{Serialize, de::DeserializeOwned};

use super::json::{JSON, decode_utf8, from_json, to_json};
use crate::error::{BoxError, Result};

/// An encoding for `T`. Choose one with `#[amqp(codec = Type)]`.
///
/// Decoding ignores the `content_type` property, which other clients often omit.
#[diagnostic::on_unimplemented(
    message = "`{T}` cannot be encoded as `{Self}`",
    note = "JSON needs `Serialize` and `Deserialize`; text needs `Display` and `FromStr`; bytes need `AsRef<[u8]>` and `From<Vec<u8>>`"
)]
pub trait Codec<T> {
    /// The `content_type` property of each message that this codec encodes.
    const CONTENT_TYPE: &'static str;

    /// Encodes `value` as a message body.
    fn encode(value: &T) -> Result<Vec<u8>, BoxError>;

    /// Decodes a value from `body`.
    fn decode(body: &[u8]) -> Result<T, BoxError>;
}

/// The default codec, which encodes JSON with serde.
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    const CONTENT_TYPE: &'static str = JSON;

    fn encode(value: &T) -> Result<Vec<u8>, BoxError> {
        to_json(value)
    }

    fn decode(body: &[u8]) -> Result<T, BoxError> {
        from_json(body)
    }
}

/// Encodes UTF-8 text with `Display` and `FromStr`. Select it with `#[amqp(text)]`.
#[derive(Clone, Copy, Debug)]
pub struct PlainText;

impl<T: Display + FromStr<Err: Into<BoxError>>> Codec<T> for PlainText {
    const CONTENT_TYPE: &'static str = "text/plain";

    fn encode(value: &T) -> Result<Vec<u8>, BoxError> {
        Ok(value.to_string().into_bytes())
    }

    fn decode(body: &[u8]) -> Result<T, BoxError> {
        decode_utf8(body)?.parse().map_err(Into::into)
    }
}

/// Uses the value's bytes unchanged. Select it with `#[amqp(bytes)]`.
#[derive(Clone, Copy, Debug)]
pub struct Binary;

impl<T: AsRef<[u8]> + From<Vec<u8>>> Codec<T> for Binary {
    const CONTENT_TYPE: &'static str = "application/octet-stream";

    fn encode(value: &T) -> Result<Vec<u8>, BoxError> {
        Ok(value.as_ref().to_vec())
    }

    fn decode(body: &[u8]) -> Result<T, BoxError> {
        Ok(body.to_vec().into())
    }
}
