//! Handlers for broker-wide information: the overview, the cluster name and the node.

use serde_json::{Value, json};

use crate::{
    admin::VhostAdmin,
    management::{
        NODE_NAME, PRODUCT, RABBITMQ_VERSION, VERSION,
        http::{ApiResult, RequestContext, Role, respond_with_json},
        json::merge_objects,
        rates::{QueueStats, Sample},
    },
    model::{definition::ExchangeKind, resource_monitor::Alarm},
};

/// Statistics summed over all queues of a set of vhosts.
#[derive(Default)]
pub(super) struct QueueAggregates {
    pub(super) current: QueueStats,
    pub(super) previous: QueueStats,
    queues: usize,
    consumers: usize,
}

impl QueueAggregates {
    pub(super) fn from_vhosts(vhosts: &[VhostAdmin], baseline: &Sample) -> Self {
        let mut aggregates = Self::default();
        for vhost in vhosts {
            for queue in vhost.queues() {
                aggregates.current.add(QueueStats::from_queue(&queue));
                aggregates.previous.add(baseline.get_queue_stats(vhost.vhost_name(), &queue));
                aggregates.queues += 1;
                aggregates.consumers += queue.consumers;
            }
        }
        aggregates
    }
}

/// For a user without the monitoring tag, the statistics cover only that user's vhosts and
/// connections.
pub(super) fn get_overview(context: RequestContext) -> ApiResult {
    let (vhosts, baseline) =
        (context.list_monitored_vhosts()?, context.server_state.rates.baseline());
    let (aggregates, connections) = (
        QueueAggregates::from_vhosts(&vhosts, &baseline),
        super::connections::list_visible_connections(&context)?,
    );
    let kinds = ExchangeKind::ALL
        .map(|kind| json!({ "name": kind.as_str(), "description": "", "enabled": true }));
    let mut overview = json!({
        "product_name": PRODUCT,
        "product_version": VERSION,
        "management_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "erlang_version": "",
        "erlang_full_version": "",
        "cluster_name": NODE_NAME,
        "node": NODE_NAME,
        "rates_mode": "basic",
        "default_queue_type": "classic",
        "exchange_types": kinds,
        "statistics_db_event_queue": 0,
        "queue_totals": baseline.serialize_depths(aggregates.current, aggregates.previous),
        "message_stats": baseline.serialize_queue_stats(aggregates.current, aggregates.previous),
        "object_totals": {
            "connections": connections.len(),
            "channels": connections.iter().map(|connection| connection.channels.len()).sum::<usize>(),
            "exchanges": vhosts.iter().map(|vhost| vhost.exchanges().len()).sum::<usize>(),
            "queues": aggregates.queues,
            "consumers": aggregates.consumers,
        },
    });
    if context.role >= Role::Monitoring {
        let totals = context.admin().totals();
        let listeners = context.server_state.listeners.iter().map(|(protocol, addr)| {
            let (ip, port) = (addr.ip(), addr.port());
            json!({ "node": NODE_NAME, "protocol": protocol, "ip_address": ip, "port": port })
        });
        overview["listeners"] = listeners.collect();
        overview["message_stats"] = baseline.serialize_broker_stats(&totals);
        overview["churn_rates"] = baseline.serialize_churn_rates(&totals);
    }
    context.respond_with_item(Some(overview))
}

pub(super) fn get_cluster_name(_: RequestContext) -> ApiResult {
    respond_with_json(json!({ "name": NODE_NAME }))
}

fn describe_node(context: &RequestContext) -> ApiResult<Value> {
    let status = context.require_role(Role::Monitoring)?.status();
    let node = json!({
        "name": NODE_NAME,
        "type": "disc",
        "running": true,
        "being_drained": false,
        "partitions": [],
        "enabled_plugins": [],
        "rates_mode": "basic",
        "os_pid": std::process::id().to_string(),
        "processors": std::thread::available_parallelism().map_or(1, usize::from),
        "uptime": status.uptime.as_millis() as u64,
        "mem_used": status.memory,
        "mem_limit": status.memory_limit,
        "mem_alarm": status.alarms.contains(&Alarm::Memory),
        "disk_free_limit": status.min_free_disk,
        "disk_free_alarm": status.alarms.contains(&Alarm::Disk),
    });
    Ok(merge_objects(
        node,
        status.free_disk.map(|free| json!({ "disk_free": free })).unwrap_or_default(),
    ))
}

pub(super) fn list_nodes(context: RequestContext) -> ApiResult {
    context.respond_with_list([describe_node(&context)?])
}

pub(super) fn get_node(context: RequestContext) -> ApiResult {
    context.respond_with_item(
        Some(describe_node(&context)?).filter(|_| context.path_param("node") == NODE_NAME),
    )
}
