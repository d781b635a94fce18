//! JSON encoding and decoding as separate functions, so that a derived message needs only the serde
//! trait of its direction.

use serde::{Serialize, de::DeserializeOwned};

use super::finite::FiniteCheck;
use crate::error::{BoxError, Result};

/// The content type of a JSON body.
pub const JSON: &str = "application/json";

/// Encodes `value` as JSON. Fails if `value` contains NaN or infinity, which JSON cannot represent.
pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>, BoxError> {
    let body = serde_json::to_vec(value)?;
    if memchr::memmem::find(&body, b"null").is_some() {
        value.serialize(FiniteCheck)?;
    }
    Ok(body)
}

/// Decodes a value from the JSON in `body`.
pub fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, BoxError> {
    Ok(serde_json::from_str(decode_utf8(body)?)?)
}

/// Decodes `body` as UTF-8 and strips a leading byte-order mark, which .NET's writers emit.
pub(super) fn decode_utf8(body: &[u8]) -> Result<&str, BoxError> {
    let text = str::from_utf8(body)?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}
