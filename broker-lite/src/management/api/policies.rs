//! Handlers that list, get, set and delete policies and operator policies.

use std::sync::Arc;

use axum::{Router, body::Body, http::HeaderMap, routing::get};
use serde_json::Value;

use crate::{
    admin::Admin,
    management::{
        ServerState,
        http::{
            ApiError, ApiResult, RequestContext, Role, check_preconditions, read_json,
            respond_created_or_updated, respond_no_content,
        },
        json::Fields,
        policy_representation::{read_policy, serialize_policy},
    },
    model::{error::Refusal, policy::PolicyKind},
};

/// Returns the routes for the policies of `kind`, relative to their collection's path.
pub(super) fn build_routes(kind: PolicyKind) -> Router<Arc<ServerState>> {
    let list_route = get(move |context| async move { list_policies(&context, kind) });
    let item_route = get(move |context| async move { get_policy(&context, kind) })
        .put(move |context, headers, body| put_policy(context, kind, headers, body))
        .delete(move |context| delete_policy(context, kind));
    Router::new()
        .route("/", list_route.clone())
        .route("/{vhost}", list_route)
        .route("/{vhost}/{policy}", item_route)
}

/// Checks that the user may access one policy of `kind`. An administrator may do so in every vhost,
/// and a policymaker only for ordinary policies, in the vhosts where they have permissions.
fn authorize_policy_access(context: &RequestContext, kind: PolicyKind) -> ApiResult<()> {
    if kind == PolicyKind::Regular
        && context.role < Role::Administrator
        && context.user.tags.iter().any(|tag| tag == "policymaker")
    {
        return context.resolve_vhost().map(drop);
    }
    context.require_role(Role::Administrator).map(drop)
}

fn find_policy(context: &RequestContext, kind: PolicyKind) -> Option<Value> {
    let (vhost, name) = (context.path_param("vhost"), context.path_param("policy"));
    let policies = context.admin().policies(vhost).unwrap_or_default();
    let policy = policies.iter().find(|policy| policy.kind == kind && policy.name == name);
    policy.map(|policy| serialize_policy(vhost, policy))
}

/// Runs `update` on a blocking thread, because a policy change visits every queue of the vhost.
async fn run_policy_update(
    context: &RequestContext,
    update: impl FnOnce(&Admin, &str) -> Result<bool, Refusal> + Send + 'static,
) -> Result<bool, Refusal> {
    let (admin, vhost) = (context.admin().clone(), context.path_param("vhost").to_owned());
    let task = tokio::task::spawn_blocking(move || update(&admin, &vhost));
    task.await.map_err(|error| Refusal::internal(error.to_string()))?
}

fn list_policies(context: &RequestContext, kind: PolicyKind) -> ApiResult {
    let vhosts = match context.role {
        Role::Administrator => context.list_monitored_vhosts()?,
        _ => context.list_accessible_vhosts()?,
    };
    context.respond_with_list(vhosts.iter().flat_map(|vhost| {
        let policies = vhost.vhost.list_policies().into_iter().filter(|policy| policy.kind == kind);
        policies.map(|policy| serialize_policy(vhost.vhost_name(), &policy))
    }))
}

fn get_policy(context: &RequestContext, kind: PolicyKind) -> ApiResult {
    authorize_policy_access(context, kind)?;
    context.respond_with_etag(find_policy(context, kind))
}

async fn put_policy(
    context: RequestContext,
    kind: PolicyKind,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    authorize_policy_access(&context, kind)?;
    let body = read_json(body).await?;
    let policy = read_policy(kind, context.path_param("policy"), Fields::from_value(&body)?)?;
    let _guard = context.server_state.access_lock.lock().await;
    check_preconditions(&headers, find_policy(&context, kind))?;
    let is_new =
        run_policy_update(&context, |admin, vhost| admin.set_policy(vhost, policy)).await?;
    respond_created_or_updated(is_new)
}

async fn delete_policy(context: RequestContext, kind: PolicyKind) -> ApiResult {
    authorize_policy_access(&context, kind)?;
    let name = context.path_param("policy").to_owned();
    let _guard = context.server_state.access_lock.lock().await;
    if !run_policy_update(&context, move |admin, vhost| admin.clear_policy(vhost, kind, &name))
        .await?
    {
        return Err(ApiError::not_found());
    }
    respond_no_content()
}
