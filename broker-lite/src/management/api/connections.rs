//! Handlers for connections, channels and consumers. A user without the monitoring tag can list
//! only their own.

use std::{collections::HashMap, time::UNIX_EPOCH};

use axum::http::HeaderMap;
use serde_json::{Value, json};

use crate::{
    admin::VhostAdmin,
    engine::{
        channel_handle::ChannelInfo,
        connection_handle::{ConnectionInfo, ConnectionState},
        queue::ConsumerInfo,
    },
    management::{
        NODE_NAME,
        http::{ApiError, ApiResult, RequestContext, Role, respond_no_content},
        json::{from_table, merge_objects},
    },
};

/// Fails with 401 unless the authenticated user is `user` or has at least `role`.
pub(super) fn check_owner(context: &RequestContext, user: &str, role: Role) -> ApiResult<()> {
    if context.role < role && user != context.user.name {
        return Err(ApiError::not_authorised("User not authorised to access object"));
    }
    Ok(())
}

fn find_connection(context: &RequestContext, name: &str, role: Role) -> ApiResult<ConnectionInfo> {
    let found =
        context.admin().connections().into_iter().find(|connection| connection.name() == name);
    let found = found.ok_or_else(ApiError::not_found)?;
    check_owner(context, &found.user, role).map(|()| found)
}

/// Returns the connections that the authenticated user may read, filtered by the path parameters
/// `connection`, `vhost` and `user`.
pub(super) fn list_visible_connections(context: &RequestContext) -> ApiResult<Vec<ConnectionInfo>> {
    if let Some(name) = context.optional_path_param("connection") {
        return Ok(vec![find_connection(context, name, Role::Monitoring)?]);
    }
    let mut items = context.admin().connections();
    items.retain(|connection| check_owner(context, &connection.user, Role::Monitoring).is_ok());
    items.retain(|connection| {
        context.optional_path_param("user").is_none_or(|user| user == connection.user)
    });
    if let Some(vhost) = context.optional_path_param("vhost") {
        context.resolve_vhost()?;
        items.retain(|connection| connection.vhost == vhost);
    }
    Ok(items)
}

/// Serializes the name and peer address of `connection`. An in-memory connection has no address,
/// and is reported as host `memory`, port 0.
fn describe_peer(connection: &ConnectionInfo) -> Value {
    let (host, port) = connection
        .addrs
        .map_or(("memory".into(), 0), |(peer, _)| (peer.ip().to_string(), peer.port()));
    json!({ "name": connection.name(), "peer_host": host, "peer_port": port })
}

fn describe_connection(context: &RequestContext, connection: &ConnectionInfo) -> Value {
    let since_epoch = connection.connected_at.duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut description = json!({
        "node": NODE_NAME,
        "type": "network",
        "protocol": "AMQP 0-9-1",
        "state": if connection.state == ConnectionState::Blocked { "blocked" } else { "running" },
        "host": connection.addrs.map(|(_, local)| local.ip()),
        "port": connection.addrs.map(|(_, local)| local.port()),
        "ssl": connection.tls,
        "user": connection.user,
        "vhost": connection.vhost,
        "auth_mechanism": connection.mechanism,
        "client_properties": from_table(&connection.client_properties),
        "timeout": connection.heartbeat,
        "frame_max": connection.frame_max,
        "channel_max": connection.channel_max,
        "channels": connection.channels.len(),
        "connected_at": since_epoch.as_millis() as u64,
    });
    if let Some(name) = connection.client_name() {
        description["user_provided_name"] = name.into();
    }
    merge_objects(
        merge_objects(description, describe_peer(connection)),
        context.server_state.rates.baseline().serialize_traffic(connection),
    )
}

pub(super) fn list_connections(context: RequestContext) -> ApiResult {
    context.respond_with_list(
        list_visible_connections(&context)?
            .iter()
            .map(|connection| describe_connection(&context, connection)),
    )
}

pub(super) fn get_connection(context: RequestContext) -> ApiResult {
    context.respond_with_item(
        list_visible_connections(&context)?
            .first()
            .map(|connection| describe_connection(&context, connection)),
    )
}

fn close_connections(
    context: &RequestContext,
    connections: &[ConnectionInfo],
    headers: &HeaderMap,
) -> ApiResult {
    let reason = headers.get("x-reason").map(|reason| String::from_utf8_lossy(reason.as_bytes()));
    let reason = reason.unwrap_or("Closed via management plugin".into());
    for connection in connections {
        context.admin().close_connection(connection.id, &reason);
    }
    respond_no_content()
}

pub(super) async fn close_connection(context: RequestContext, headers: HeaderMap) -> ApiResult {
    close_connections(
        &context,
        &[find_connection(&context, context.path_param("connection"), Role::Administrator)?],
        &headers,
    )
}

pub(super) async fn close_user_connections(
    context: RequestContext,
    headers: HeaderMap,
) -> ApiResult {
    check_owner(&context, context.path_param("user"), Role::Administrator)?;
    close_connections(&context, &list_visible_connections(&context)?, &headers)
}

fn format_channel_name(connection: &ConnectionInfo, number: u16) -> String {
    format!("{} ({number})", connection.name())
}

fn describe_channel(connection: &ConnectionInfo, channel: &ChannelInfo) -> Value {
    json!({
        "name": format_channel_name(connection, channel.number),
        "number": channel.number,
        "node": NODE_NAME,
        "state": "running",
        "user": connection.user,
        "vhost": connection.vhost,
        "connection_details": describe_peer(connection),
        "confirm": channel.confirm,
        "transactional": channel.transactional,
        "prefetch_count": channel.prefetch,
        "global_prefetch_count": channel.global_prefetch,
        "consumer_count": channel.consumers,
        "messages_unacknowledged": channel.unacked,
        "messages_unconfirmed": channel.unconfirmed,
    })
}

pub(super) fn list_channels(context: RequestContext) -> ApiResult {
    let visible = list_visible_connections(&context)?;
    context.respond_with_list(visible.iter().flat_map(|connection| {
        connection.channels.iter().map(|channel| describe_channel(connection, channel))
    }))
}

pub(super) fn get_channel(context: RequestContext) -> ApiResult {
    let name = context.path_param("channel");
    let (connection_name, _) = name.rsplit_once(" (").ok_or_else(ApiError::not_found)?;
    let connection = find_connection(&context, connection_name, Role::Monitoring)?;
    let found = connection
        .channels
        .iter()
        .find(|channel| format_channel_name(&connection, channel.number) == name);
    let channel = found.ok_or_else(ApiError::not_found)?;
    let is_on_channel = |consumer: &ConsumerInfo| {
        (consumer.connection, consumer.channel) == (connection.id, channel.number)
    };
    let consumers =
        describe_consumers(&context, &[context.admin().vhost(&connection.vhost)?], is_on_channel);
    context.respond_with_item(Some(merge_objects(
        describe_channel(&connection, channel),
        json!({ "consumer_details": consumers }),
    )))
}

pub(super) fn describe_consumers(
    context: &RequestContext,
    vhosts: &[VhostAdmin],
    predicate: impl Fn(&ConsumerInfo) -> bool,
) -> Vec<Value> {
    let connections =
        context.admin().connections().into_iter().map(|connection| (connection.id, connection));
    let connections: HashMap<_, _> = connections.collect();
    let describe_consumer = |vhost: &VhostAdmin, consumer: ConsumerInfo| {
        let connection = connections.get(&consumer.connection)?;
        let channel = json!({
            "name": format_channel_name(connection, consumer.channel),
            "number": consumer.channel,
            "connection_name": connection.name(),
            "node": NODE_NAME,
            "user": connection.user,
        });
        Some(json!({
            "consumer_tag": consumer.tag,
            "queue": { "name": consumer.queue, "vhost": vhost.vhost_name() },
            "channel_details": merge_objects(describe_peer(connection), channel),
            "ack_required": !consumer.no_ack,
            "exclusive": consumer.exclusive,
            "active": consumer.active,
            "activity_status": if consumer.active { "up" } else { "waiting" },
            "prefetch_count": consumer.prefetch,
            "consumer_timeout": consumer.ack_timeout.as_millis() as u64,
            "arguments": from_table(&consumer.arguments),
        }))
    };
    let consumers = vhosts.iter().flat_map(|vhost| {
        vhost
            .consumers()
            .into_iter()
            .filter(&predicate)
            .filter_map(|consumer| describe_consumer(vhost, consumer))
    });
    consumers.collect()
}

pub(super) fn list_consumers(context: RequestContext) -> ApiResult {
    let mut items = describe_consumers(&context, &context.list_monitored_vhosts()?, |_| true);
    items.retain(|consumer| {
        context.role >= Role::Monitoring
            || consumer["channel_details"]["user"] == *context.user.name
    });
    context.respond_with_list(items)
}
