//! Success and error responses, with RabbitMQ's status codes and error bodies.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::model::error::Refusal;

pub(in crate::management) type ApiResult<T = Response> = Result<T, ApiError>;

pub(in crate::management) fn respond_with_json(body: Value) -> ApiResult {
    Ok(Json(body).into_response())
}

pub(in crate::management) fn respond_no_content() -> ApiResult {
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(in crate::management) fn respond_created_or_updated(is_new: bool) -> ApiResult {
    if is_new { Ok(StatusCode::CREATED.into_response()) } else { respond_no_content() }
}

#[derive(Debug)]
pub(in crate::management) struct ApiError {
    status: StatusCode,
    error: &'static str,
    reason: String,
    /// Whether to send `WWW-Authenticate`, for which a browser opens a login dialog.
    challenge: bool,
}

impl ApiError {
    pub(in crate::management) fn new(
        status: StatusCode,
        error: &'static str,
        reason: impl Into<String>,
    ) -> Self {
        Self { status, error, reason: reason.into(), challenge: false }
    }

    pub(in crate::management) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", "Not Found")
    }

    pub(in crate::management) fn bad_request(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    pub(in crate::management) fn not_authorised(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorised", reason)
    }

    /// RabbitMQ spells this error `not_authorized`, and other 401 errors `not_authorised`.
    pub(super) fn login_failed(challenge: bool) -> Self {
        Self { challenge, ..Self::new(StatusCode::UNAUTHORIZED, "not_authorized", "Login failed") }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let (status, error) = match refusal.code() {
            403 => return Self::not_authorised(refusal.reason()),
            404 => (StatusCode::NOT_FOUND, "not_found"),
            506 => (StatusCode::SERVICE_UNAVAILABLE, "service_unavailable"),
            541 => (StatusCode::INTERNAL_SERVER_ERROR, "internal_server_error"),
            _ => return Self::bad_request(refusal.reason()),
        };
        Self::new(status, error, refusal.reason())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"Leveret\", charset=\"UTF-8\"")];
        let body = Json(json!({ "error": self.error, "reason": self.reason }));
        (self.status, self.challenge.then_some(challenge), body).into_response()
    }
}
