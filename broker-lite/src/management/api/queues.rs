//! Handlers that list, get, declare, delete and purge queues.

use axum::body::Body;
use serde_json::{Value, json};

use super::connections::describe_consumers;
use crate::{
    admin::VhostAdmin,
    engine::queue::QueueInfo,
    management::{
        NODE_NAME,
        http::{
            ApiError, ApiResult, RequestContext, read_json, respond_created_or_updated,
            respond_no_content,
        },
        json::{Fields, merge_objects},
        rates::QueueStats,
        representation,
    },
};

fn describe_queue(context: &RequestContext, vhost: &str, queue: &QueueInfo) -> Value {
    let baseline = context.server_state.rates.baseline();
    let (current, previous) =
        (QueueStats::from_queue(queue), baseline.get_queue_stats(vhost, queue));
    let state = json!({
        "type": queue.kind.as_str(),
        "node": NODE_NAME,
        "state": "running",
        "exclusive": queue.owner.is_some(),
        "policy": queue.policies.policy,
        "operator_policy": queue.policies.operator_policy,
        "effective_policy_definition": queue.policies.definition,
        "consumers": queue.consumers,
        "memory": queue.memory,
        "message_bytes_ready": queue.ready_bytes,
        "message_stats": baseline.serialize_queue_stats(current, previous),
    });
    merge_objects(
        merge_objects(representation::serialize_queue(vhost, &queue.definition), state),
        baseline.serialize_depths(current, previous),
    )
}

pub(super) fn list_queues(context: RequestContext) -> ApiResult {
    let vhosts = context.list_accessible_vhosts()?;
    let queues = vhosts
        .iter()
        .flat_map(|vhost| vhost.list_queue_names().into_iter().map(move |name| (name, vhost)));
    context.respond_with_named_items(queues.collect(), |name, vhost| {
        Some(describe_queue(&context, vhost.vhost_name(), &vhost.queue(name)?))
    })
}

pub(super) fn get_queue(context: RequestContext) -> ApiResult {
    let (vhost, name) = (context.resolve_vhost()?, context.path_param("queue"));
    let queue = vhost.queue(name).ok_or_else(ApiError::not_found)?;
    let mut described = describe_queue(&context, vhost.vhost_name(), &queue);
    described["consumer_details"] =
        describe_consumers(&context, &[vhost], |consumer| consumer.queue == name).into();
    context.respond_with_item(Some(described))
}

pub(super) async fn put_queue(context: RequestContext, body: Body) -> ApiResult {
    let (vhost, body) = (context.resolve_vhost()?, read_json(body).await?);
    let queue =
        representation::read_queue(context.path_param("queue"), Fields::from_value(&body)?, false)?;
    respond_created_or_updated(vhost.declare_queue(queue)?.is_some())
}

pub(super) fn delete_queue(context: RequestContext) -> ApiResult {
    let (if_unused, if_empty) =
        (context.parse_query_flag("if-unused")?, context.parse_query_flag("if-empty")?);
    let VhostAdmin { vhost, principal, .. } = context.resolve_vhost()?;
    let deleted =
        vhost.delete_queue(&principal, context.path_param("queue"), if_unused, if_empty)?;
    deleted.ok_or_else(ApiError::not_found)?;
    respond_no_content()
}

pub(super) fn purge_queue(context: RequestContext) -> ApiResult {
    match context.resolve_vhost()?.purge(context.path_param("queue")) {
        Ok(_) => respond_no_content(),
        Err(refusal) if refusal.code() == 404 => Err(ApiError::not_found()),
        Err(refusal) => Err(refusal.into()),
    }
}
