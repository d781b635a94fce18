//! Handlers that list, get, create, update and delete vhosts.

use axum::{body::Body, http::HeaderMap};
use serde_json::{Value, json};

use super::overview::QueueAggregates;
use crate::{
    admin::VhostAdmin,
    management::{
        NODE_NAME,
        http::{
            ApiError, ApiResult, RequestContext, Role, check_preconditions, read_json,
            respond_created_or_updated, respond_no_content,
        },
        json::{Fields, merge_objects},
        representation,
    },
    model::user::Permissions,
};

fn describe_vhost(context: &RequestContext, vhost: VhostAdmin) -> Value {
    let settings = representation::serialize_vhost(&vhost.vhost.definition.lock());
    let baseline = context.server_state.rates.baseline();
    let QueueAggregates { current, previous, .. } =
        QueueAggregates::from_vhosts(&[vhost], &baseline);
    let state = json!({
        "tracing": false,
        "protected_from_deletion": false,
        "cluster_state": { NODE_NAME: "running" },
        "message_stats": baseline.serialize_queue_stats(current, previous),
    });
    merge_objects(merge_objects(settings, state), baseline.serialize_depths(current, previous))
}

pub(super) fn list_vhosts(context: RequestContext) -> ApiResult {
    context.respond_with_list(
        context.list_monitored_vhosts()?.into_iter().map(|vhost| describe_vhost(&context, vhost)),
    )
}

pub(super) fn get_vhost(context: RequestContext) -> ApiResult {
    let vhost = context.require_role(Role::Administrator)?.vhost(context.path_param("vhost"));
    context.respond_with_item(vhost.ok().map(|vhost| describe_vhost(&context, vhost)))
}

/// As in RabbitMQ, the user who creates a vhost over HTTP is granted all permissions in it.
pub(super) async fn put_vhost(
    context: RequestContext,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let (admin, name) = (context.require_role(Role::Administrator)?, context.path_param("vhost"));
    let body = read_json(body).await?;
    let _guard = context.server_state.access_lock.lock().await;
    let current_vhost = admin.vhosts().into_iter().find(|vhost| vhost.name == name);
    check_preconditions(&headers, current_vhost.as_ref().map(representation::serialize_vhost))?;
    // Use one transaction, so that a crash cannot persist the vhost without its creator's
    // permissions.
    let _transaction = admin.node.context.begin_transaction();
    let is_new = admin.put_vhost(representation::read_vhost(name, Fields::from_value(&body)?)?)?;
    if is_new && !context.is_operator {
        admin.set_permissions(&context.user.name, name, Permissions::all())?;
    }
    respond_created_or_updated(is_new)
}

pub(super) async fn delete_vhost(context: RequestContext) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let _guard = context.server_state.access_lock.lock().await;
    admin.delete_vhost(context.path_param("vhost")).map_err(|_| ApiError::not_found())?;
    respond_no_content()
}
