//! Generates random salts and unpredictable names.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::model::error::Refusal;

/// The number of characters that [`generate_name`] appends to its prefix.
pub(crate) const NAME_SUFFIX_LEN: usize = 22;

pub(crate) fn generate_bytes<const N: usize>() -> Result<[u8; N], Refusal> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Refusal::internal(format!("cannot generate random bytes: {error}")))?;
    Ok(bytes)
}

pub(crate) fn generate_name(prefix: &str) -> Result<String, Refusal> {
    Ok(format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(generate_bytes::<16>()?)))
}
