//! Handlers for health checks, which respond with 200 on success and 503 on failure.

use axum::{Json, http::StatusCode, response::IntoResponse};
use serde_json::{Value, json};

use crate::{
    management::{
        NODE_NAME,
        http::{ApiError, ApiResult, RequestContext, respond_with_json},
        json::merge_objects,
    },
    model::resource_monitor::Alarm,
};

fn respond_healthy(details: Value) -> ApiResult {
    respond_with_json(merge_objects(json!({ "status": "ok" }), details))
}

fn respond_unhealthy(reason: &str, details: Value) -> ApiResult {
    let body = merge_objects(json!({ "status": "failed", "reason": reason }), details);
    Ok((StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response())
}

pub(super) fn check_alarms(context: RequestContext) -> ApiResult {
    let alarms = context.admin().status().alarms;
    if alarms.is_empty() {
        return respond_healthy(Value::Null);
    }
    let alarms = alarms.iter().map(|alarm| match alarm {
        Alarm::Memory => json!({ "node": NODE_NAME, "resource": "memory" }),
        Alarm::Disk => json!({ "node": NODE_NAME, "resource": "disk" }),
    });
    respond_unhealthy(
        "publishers are blocked by an alarm",
        json!({ "alarms": alarms.collect::<Value>() }),
    )
}

pub(super) fn check_in_service(context: RequestContext) -> ApiResult {
    if context.admin().node.faults.refuses_connections() {
        return respond_unhealthy("the broker refuses connections", Value::Null);
    }
    respond_healthy(Value::Null)
}

pub(super) fn check_aliveness(context: RequestContext) -> ApiResult {
    context.resolve_vhost()?;
    check_in_service(context)
}

pub(super) fn check_quorum_critical(_: RequestContext) -> ApiResult {
    respond_healthy(json!({ "reason": "single node cluster" }))
}

pub(super) fn check_port_listener(context: RequestContext) -> ApiResult {
    let port: u16 =
        context.path_param("port").parse().map_err(|_| ApiError::bad_request("Invalid port"))?;
    let ports: Vec<_> =
        context.server_state.listeners.iter().map(|(_, addr)| addr.port()).collect();
    if ports.contains(&port) {
        return respond_healthy(json!({ "port": port }));
    }
    respond_unhealthy("No active listener", json!({ "missing": port, "ports": ports }))
}

pub(super) fn check_protocol_listeners(context: RequestContext) -> ApiResult {
    let protocols: Vec<_> =
        context.server_state.listeners.iter().map(|(protocol, _)| *protocol).collect();
    let requested = context.path_param("protocols").to_ascii_lowercase();
    let requested = requested.split(',').map(|name| match name {
        "amqp091" | "amqp0-9-1" | "amqp0.9.1" => "amqp",
        "amqps" => "amqp/ssl",
        name => name,
    });
    let missing: Vec<_> = requested.filter(|name| !protocols.contains(name)).collect();
    if missing.is_empty() {
        return respond_healthy(json!({ "protocols": protocols }));
    }
    respond_unhealthy("No active listener", json!({ "missing": missing, "protocols": protocols }))
}
