//! Handlers for the limits of vhosts and users.

use axum::body::Body;
use serde_json::{Value, json};

use crate::{
    management::{
        http::{ApiError, ApiResult, RequestContext, Role, read_json, respond_no_content},
        json::is_empty_value,
        limit_representation::{LimitChange, serialize_limits},
    },
    model::limit::LimitKind,
};

/// Responds with one item for each of `owners` that has a limit. `owner_key` is the item's field for
/// the name.
fn respond_with_limits(
    context: &RequestContext,
    kinds: [LimitKind; 2],
    owner_key: &str,
    owners: Vec<String>,
) -> ApiResult {
    context.respond_with_list(owners.into_iter().filter_map(|owner| {
        let limits = serialize_limits(context.admin(), kinds, &owner);
        (!is_empty_value(&limits)).then(|| json!({ owner_key: owner, "value": limits }))
    }))
}

pub(super) fn list_vhost_limits(context: RequestContext) -> ApiResult {
    let vhosts = context.list_monitored_vhosts()?;
    let names = vhosts.iter().map(|vhost| vhost.vhost_name().into()).collect();
    respond_with_limits(&context, LimitKind::VHOST_KINDS, "vhost", names)
}

/// A user may read their own limits. Those of other users require the administrator role.
pub(super) fn list_user_limits(context: RequestContext) -> ApiResult {
    let names = match context.optional_path_param("user") {
        Some(name) if name == context.user.name => vec![name.into()],
        Some(name) => {
            let user = context.require_role(Role::Administrator)?.user(name);
            vec![user.ok_or_else(ApiError::not_found)?.name]
        }
        None => context
            .require_role(Role::Administrator)?
            .users()
            .into_iter()
            .map(|user| user.name)
            .collect(),
    };
    respond_with_limits(&context, LimitKind::USER_KINDS, "user", names)
}

/// Sets the limit in the path parameter `limit`, of the path's vhost or user.
fn set_limit(context: &RequestContext, value: &Value) -> ApiResult {
    let (kinds, owner) = match context.optional_path_param("vhost") {
        Some(vhost) => (LimitKind::VHOST_KINDS, vhost),
        None => (LimitKind::USER_KINDS, context.path_param("user")),
    };
    LimitChange::read(kinds, owner, context.path_param("limit"), value)?
        .apply_to(context.admin())?;
    respond_no_content()
}

pub(super) async fn put_limit(context: RequestContext, body: Body) -> ApiResult {
    context.require_role(Role::Administrator)?;
    set_limit(&context, &read_json(body).await?["value"])
}

pub(super) fn delete_limit(context: RequestContext) -> ApiResult {
    context.require_role(Role::Administrator)?;
    set_limit(&context, &json!(-1))
}
