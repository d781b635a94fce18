//! Handlers for topic permissions. They require the administrator role.

use axum::body::Body;
use serde_json::Value;

use super::users::build_path_filter;
use crate::management::{
    http::{
        ApiError, ApiResult, RequestContext, Role, read_json, respond_created_or_updated,
        respond_no_content,
    },
    json::Fields,
    representation,
};

/// Returns the topic permissions that match the path parameters `user` and `vhost`.
fn find_grants(context: &RequestContext) -> ApiResult<Vec<Value>> {
    let matches_path = build_path_filter(context)?;
    let mut grants = context.admin().topic_permissions();
    grants.retain(|grant| matches_path(&grant.user, &grant.vhost));
    Ok(grants.iter().map(representation::serialize_topic_grant).collect())
}

/// As in RabbitMQ, the resource is the list of a user's grants in a vhost, and exists unless that
/// list is empty.
fn require_grants(context: &RequestContext) -> ApiResult<Vec<Value>> {
    Some(find_grants(context)?).filter(|grants| !grants.is_empty()).ok_or_else(ApiError::not_found)
}

pub(super) fn list_grants(context: RequestContext) -> ApiResult {
    context.respond_with_list(find_grants(&context)?)
}

pub(super) fn get_grants(context: RequestContext) -> ApiResult {
    context.respond_with_list(require_grants(&context)?)
}

pub(super) async fn put_grant(context: RequestContext, body: Body) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let (user, vhost) = (context.path_param("user"), context.path_param("vhost"));
    let body = read_json(body).await?;
    let grant = representation::read_topic_grant(user, vhost, Fields::from_value(&body)?)?;
    let is_new = require_grants(&context).is_err();
    admin
        .set_topic_permissions(grant)
        .map_err(|refusal| ApiError::bad_request(refusal.reason()))?;
    respond_created_or_updated(is_new)
}

pub(super) fn delete_grants(context: RequestContext) -> ApiResult {
    require_grants(&context)?;
    let (user, vhost) = (context.path_param("user"), context.path_param("vhost"));
    context.admin().clear_topic_permissions(user, vhost, context.optional_path_param("exchange"));
    respond_no_content()
}
