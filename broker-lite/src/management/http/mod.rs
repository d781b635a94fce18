//! The HTTP server, middleware, request parsing and responses that all handlers share.
//!
//! Every routed request passes the host and origin checks, and a change is synced to disk before
//! its success response is sent.

mod body;
mod bulk;
mod conditional;
mod guard;
mod listing;
mod request_context;
mod response;
mod server;

use std::sync::Arc;

use axum::{
    Router,
    extract::{DefaultBodyLimit, Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
};

pub(super) use self::{
    body::{MAX_BODY_BYTES, read_body, read_definitions_file, read_json},
    bulk::BulkExecutor,
    conditional::check_preconditions,
    request_context::{RequestContext, Role},
    response::{
        ApiError, ApiResult, respond_created_or_updated, respond_no_content, respond_with_json,
    },
    server::accept_connections,
};
pub(crate) use self::{guard::parse_domain_name, server::HttpTransport};
use super::{ServerState, api, page};

pub(super) fn build_router(server_state: &Arc<ServerState>) -> Router {
    api::build_routes()
        .merge(page::build_routes())
        .fallback(async || ApiError::not_found())
        .layer(DefaultBodyLimit::max(body::MAX_FORM_BYTES))
        .layer(from_fn_with_state(server_state.clone(), sync_changes))
        .layer(from_fn_with_state(server_state.clone(), guard::check_host_and_origin))
        .with_state(server_state.clone())
}

/// Delays the success response to a mutating request until the change is synced to disk.
async fn sync_changes(
    State(server_state): State<Arc<ServerState>>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    let _guard = server_state.admin.node.context.recovery_lock.read().await;
    let response = next.run(request).await;
    if response.status().is_success() {
        server_state.admin.flush().await?;
    }
    Ok(response)
}
