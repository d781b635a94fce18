//! The routes of RabbitMQ's HTTP API. The `route` and `peek` endpoints are extensions.
//!
//! Every handler except that of the aggregated `/metrics` takes a [`RequestContext`], so it runs only for an
//! authenticated user with a management tag.

mod bindings;
mod connections;
mod definitions;
mod exchanges;
mod health;
mod limits;
mod messages;
mod metrics;
mod overview;
mod policies;
mod queues;
mod topic_permissions;
mod users;
mod vhosts;

use std::{
    future::{Ready, ready},
    sync::Arc,
};

use axum::{
    Router,
    http::StatusCode,
    routing::{MethodRouter, delete, get, post},
};

use super::{
    ServerState,
    http::{ApiError, ApiResult, RequestContext},
};
use crate::model::policy::PolicyKind;

/// Resource types that this broker does not support. Tools list them, so each endpoint responds
/// with an empty list.
const UNSUPPORTED_RESOURCES: [&str; 2] = ["parameters", "global-parameters"];

/// Converts a synchronous handler to one shared closure type. Otherwise axum would generate several
/// KiB of code per handler.
fn wrap_sync_handler(
    handler: fn(RequestContext) -> ApiResult,
) -> impl Fn(RequestContext) -> Ready<ApiResult> + Clone {
    move |context| ready(handler(context))
}

fn route_get(handler: fn(RequestContext) -> ApiResult) -> MethodRouter<Arc<ServerState>> {
    get(wrap_sync_handler(handler))
}

/// Like [`route_get`], for a `handler` whose cost grows with the broker's contents.
fn route_bulk_get(handler: fn(RequestContext) -> ApiResult) -> MethodRouter<Arc<ServerState>> {
    get(move |context: RequestContext| context.run_bulk_handler(handler))
}

#[rustfmt::skip]
pub(super) fn build_routes() -> Router<Arc<ServerState>> {
    let api = Router::new()
        .route("/overview", route_bulk_get(overview::get_overview))
        .route("/cluster-name", route_get(overview::get_cluster_name))
        .route("/nodes", route_get(overview::list_nodes))
        .route("/nodes/{node}", route_get(overview::get_node))
        .route("/whoami", route_get(users::get_current_user))

        .route("/aliveness-test/{vhost}", route_get(health::check_aliveness))
        .route("/healthchecks/node", route_get(health::check_alarms))
        .route("/healthchecks/node/{node}", route_get(health::check_alarms))
        .route("/health/checks/alarms", route_get(health::check_alarms))
        .route("/health/checks/local-alarms", route_get(health::check_alarms))
        .route("/health/checks/virtual-hosts", route_get(health::check_in_service))
        .route("/health/checks/is-in-service", route_get(health::check_in_service))
        .route("/health/checks/ready-to-serve-clients", route_get(health::check_in_service))
        .route("/health/checks/node-is-quorum-critical", route_get(health::check_quorum_critical))
        .route("/health/checks/port-listener/{port}", route_get(health::check_port_listener))
        .route("/health/checks/protocol-listener/{protocols}", route_get(health::check_protocol_listeners))

        .route("/vhosts", route_bulk_get(vhosts::list_vhosts))
        .route("/vhosts/{vhost}", route_bulk_get(vhosts::get_vhost).put(vhosts::put_vhost).delete(vhosts::delete_vhost))
        .route("/vhosts/{vhost}/permissions", route_get(users::list_grants))
        .route("/vhosts/{vhost}/connections", route_bulk_get(connections::list_connections))
        .route("/vhosts/{vhost}/channels", route_bulk_get(connections::list_channels))

        .route("/users", route_get(users::list_users))
        .route("/users/without-permissions", route_get(users::list_users_without_permissions))
        .route("/users/bulk-delete", post(users::delete_users))
        .route("/users/{user}", route_get(users::get_user).put(users::put_user).delete(users::delete_user))
        .route("/users/{user}/permissions", route_get(users::list_grants))
        .route("/permissions", route_get(users::list_grants))
        .route("/permissions/{vhost}/{user}", route_get(users::get_grant).put(users::put_grant).delete(users::delete_grant))

        .route("/topic-permissions", route_get(topic_permissions::list_grants))
        .route("/topic-permissions/{vhost}/{user}", route_get(topic_permissions::get_grants).put(topic_permissions::put_grant).delete(wrap_sync_handler(topic_permissions::delete_grants)))
        .route("/topic-permissions/{vhost}/{user}/{exchange}", route_get(topic_permissions::get_grants).delete(wrap_sync_handler(topic_permissions::delete_grants)))
        .route("/users/{user}/topic-permissions", route_get(topic_permissions::list_grants))
        .route("/vhosts/{vhost}/topic-permissions", route_get(topic_permissions::list_grants))

        .route("/vhost-limits", route_get(limits::list_vhost_limits))
        .route("/vhost-limits/{vhost}", route_get(limits::list_vhost_limits))
        .route("/vhost-limits/{vhost}/{limit}", delete(wrap_sync_handler(limits::delete_limit)).put(limits::put_limit))
        .route("/user-limits", route_get(limits::list_user_limits))
        .route("/user-limits/{user}", route_get(limits::list_user_limits))
        .route("/user-limits/{user}/{limit}", delete(wrap_sync_handler(limits::delete_limit)).put(limits::put_limit))

        .route("/connections", route_bulk_get(connections::list_connections))
        .route("/connections/username/{user}", route_bulk_get(connections::list_connections).delete(connections::close_user_connections))
        .route("/connections/{connection}", route_get(connections::get_connection).delete(connections::close_connection))
        .route("/connections/{connection}/channels", route_bulk_get(connections::list_channels))
        .route("/channels", route_bulk_get(connections::list_channels))
        .route("/channels/{channel}", route_get(connections::get_channel))
        .route("/consumers", route_bulk_get(connections::list_consumers))
        .route("/consumers/{vhost}", route_bulk_get(connections::list_consumers))

        .route("/exchanges", route_bulk_get(exchanges::list_exchanges))
        .route("/exchanges/{vhost}", route_bulk_get(exchanges::list_exchanges))
        .route("/exchanges/{vhost}/{exchange}", route_get(exchanges::get_exchange).put(exchanges::put_exchange).delete(wrap_sync_handler(exchanges::delete_exchange)))
        .route("/exchanges/{vhost}/{exchange}/bindings/source", route_bulk_get(bindings::list_by_source))
        .route("/exchanges/{vhost}/{exchange}/bindings/destination", route_bulk_get(bindings::list_by_destination_exchange))
        .route("/exchanges/{vhost}/{exchange}/publish", post(messages::publish_message))
        .route("/exchanges/{vhost}/{exchange}/route", post(messages::preview_route))

        .route("/queues", route_bulk_get(queues::list_queues))
        .route("/queues/detailed", route_bulk_get(queues::list_queues))
        .route("/queues/{vhost}", route_bulk_get(queues::list_queues))
        .route("/queues/{vhost}/{queue}", route_bulk_get(queues::get_queue).put(queues::put_queue).delete(wrap_sync_handler(queues::delete_queue)))
        .route("/queues/{vhost}/{queue}/bindings", route_bulk_get(bindings::list_by_destination_queue))
        .route("/queues/{vhost}/{queue}/contents", delete(wrap_sync_handler(queues::purge_queue)))
        .route("/queues/{vhost}/{queue}/get", post(messages::get_messages))
        .route("/queues/{vhost}/{queue}/peek", route_bulk_get(messages::peek_messages))

        .route("/bindings", route_bulk_get(bindings::list_bindings))
        .route("/bindings/{vhost}", route_bulk_get(bindings::list_bindings))
        .route("/bindings/{vhost}/e/{exchange}/{kind}/{destination}", route_bulk_get(bindings::list_by_endpoints).post(bindings::create_binding))
        .route("/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}", route_bulk_get(bindings::get_binding).delete(wrap_sync_handler(bindings::delete_binding)))

        .nest("/policies", policies::build_routes(PolicyKind::Regular))
        .nest("/operator-policies", policies::build_routes(PolicyKind::Operator))

        .route("/definitions", route_bulk_get(definitions::export_definitions).post(definitions::import_definitions))
        .route("/definitions/{vhost}", route_bulk_get(definitions::export_definitions).post(definitions::import_definitions));

    let api = UNSUPPORTED_RESOURCES.iter().fold(api, |api, name| {
        api.route(&format!("/{name}"), route_get(list_unsupported_resource))
            .route(&format!("/{name}/{{*rest}}"), route_get(list_unsupported_resource).put(reject_unsupported_resource))
    });
    Router::new()
        .nest("/api", api)
        .route("/metrics", get(metrics::get_aggregated_metrics))
        .route("/metrics/per-object", route_bulk_get(metrics::get_per_object_metrics))
}

fn list_unsupported_resource(context: RequestContext) -> ApiResult {
    // A second path segment after the vhost or component requests a single item.
    if context.path_param("rest").contains('/')
        && context.admin().vhost(context.path_param("rest")).is_err()
    {
        return Err(ApiError::not_found());
    }
    context.respond_with_list([])
}

async fn reject_unsupported_resource(_: RequestContext) -> ApiError {
    let reason = "parameters are not supported";
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "not_implemented", reason)
}
