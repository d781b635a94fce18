//! Conditional requests (RFC 9110), with which a client replaces only the version that it read.

use axum::{
    http::{
        HeaderMap, HeaderName, StatusCode,
        header::{ETAG, IF_MATCH, IF_NONE_MATCH},
    },
    response::IntoResponse,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{ApiError, ApiResult, RequestContext};

fn compute_etag(item: &Value) -> String {
    format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(item.to_string())))
}

impl RequestContext {
    /// Responds as [`respond_with_item`](Self::respond_with_item) does, with an `ETag` header.
    pub(in crate::management) fn respond_with_etag(&self, item: Option<Value>) -> ApiResult {
        let etag = item.as_ref().map(|item| [(ETAG, compute_etag(item))]);
        Ok((etag, self.respond_with_item(item)?).into_response())
    }
}

/// Fails with 412 unless `current_item` satisfies `If-Match` and `If-None-Match` in `headers`.
/// `current_item` is `None` if the item does not exist.
pub(in crate::management) fn check_preconditions(
    headers: &HeaderMap,
    current_item: Option<Value>,
) -> ApiResult<()> {
    let etag = current_item.as_ref().map(compute_etag);
    let is_listed_in = |name: HeaderName| {
        let lists = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        // A proxy that compresses a response marks its ETag as weak.
        let mut listed_etags =
            lists.flat_map(|list| list.split(',')).map(|tag| tag.trim().trim_start_matches("W/"));
        etag.as_ref().is_some_and(|etag| listed_etags.any(|tag| tag == "*" || tag == etag))
    };
    let reason = if headers.contains_key(IF_MATCH) && !is_listed_in(IF_MATCH) {
        "the item was changed or deleted after it was read (If-Match)"
    } else if is_listed_in(IF_NONE_MATCH) {
        "the item already exists (If-None-Match)"
    } else {
        return Ok(());
    };
    Err(ApiError::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", reason))
}
