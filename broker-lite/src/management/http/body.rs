//! Reads request bodies. A handler reads the body only after it has authorized the request.

use std::time::Duration;

use axum::{
    body::{Body, Bytes, HttpBody, to_bytes},
    extract::{FromRequest, Multipart, Request},
    http::{StatusCode, header::CONTENT_TYPE},
};
use serde_json::Value;
use tokio::time::timeout;

use super::{ApiError, ApiResult};
use crate::management::{Definitions, json};

/// Maximum size of a request body other than a message or a definitions file.
pub(in crate::management) const MAX_BODY_BYTES: usize = 1 << 20;
/// Maximum size of a multipart body: the largest definitions file plus the form's overhead.
pub(super) const MAX_FORM_BYTES: usize = Definitions::MAX_SIZE + (64 << 10);
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

async fn with_body_timeout<T>(read_future: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
    timeout(BODY_TIMEOUT, read_future).await.map_err(|_| {
        let reason = format!("reading the request body timed out after {BODY_TIMEOUT:?}");
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", reason)
    })?
}

fn body_too_large_error(limit: usize) -> ApiError {
    let reason = format!("the body is larger than {limit} bytes");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
}

pub(in crate::management) async fn read_body(body: Body, limit: usize) -> ApiResult<Bytes> {
    if body.size_hint().lower() > limit as u64 {
        return Err(body_too_large_error(limit));
    }
    // Any other error means that the connection failed, so the client never reads the response.
    with_body_timeout(async {
        to_bytes(body, limit).await.map_err(|_| body_too_large_error(limit))
    })
    .await
}

/// Reads and parses a JSON body. Returns `null` for an empty body.
pub(in crate::management) async fn read_json(body: Body) -> ApiResult<Value> {
    let bytes = read_body(body, MAX_BODY_BYTES).await?;
    Ok(if bytes.is_empty() { Value::Null } else { json::parse(&bytes)? })
}

/// Reads a definitions file from the whole body, or from the field `file` of a multipart form.
pub(in crate::management) async fn read_definitions_file(request: Request) -> ApiResult<Bytes> {
    let content_type = request.headers().get(CONTENT_TYPE);
    if !content_type
        .is_some_and(|content_type| content_type.as_bytes().starts_with(b"multipart/form-data"))
    {
        return read_body(request.into_body(), Definitions::MAX_SIZE).await;
    }
    let form = Multipart::from_request(request, &()).await;
    let mut form = form.map_err(|error| ApiError::bad_request(error.body_text()))?;
    let to_api_error = |error: axum::extract::multipart::MultipartError| match error.status() {
        StatusCode::PAYLOAD_TOO_LARGE => body_too_large_error(Definitions::MAX_SIZE),
        _ => ApiError::bad_request(error.body_text()),
    };
    with_body_timeout(async {
        while let Some(field) = form.next_field().await.map_err(to_api_error)? {
            if field.name() == Some("file") {
                return field.bytes().await.map_err(to_api_error);
            }
        }
        Err(json::missing_field_error("file").into())
    })
    .await
}
