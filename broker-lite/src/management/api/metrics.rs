//! Prometheus metrics, with the metric names of RabbitMQ's Prometheus plugin.

use std::{fmt::Write, sync::Arc};

use axum::{
    extract::State,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};

use crate::{
    admin::Admin,
    engine::queue::QueueInfo,
    management::{
        ServerState,
        http::{ApiResult, RequestContext, Role},
        rates::QueueStats,
    },
    model::resource_monitor::Alarm,
};

/// The name, help text and value accessor of a per-queue metric.
type QueueMetric = (&'static str, &'static str, fn(&QueueInfo) -> u64);

const QUEUE_GAUGES: [QueueMetric; 5] = [
    ("queue_messages", "Messages in any state", |queue| {
        QueueStats::from_queue(queue).count_messages()
    }),
    ("queue_messages_ready", "Messages ready for delivery", |queue| queue.ready as u64),
    ("queue_messages_unacked", "Delivered, unacked messages", |queue| queue.unacked as u64),
    ("queue_messages_ready_bytes", "Body bytes of ready messages", |queue| queue.ready_bytes),
    ("queue_consumers", "Consumers", |queue| queue.consumers as u64),
];

/// These counters are removed with their queue, so their sums would not be monotonic.
const QUEUE_COUNTERS: [QueueMetric; 3] = [
    ("queue_messages_published_total", "Messages enqueued", |queue| queue.counts.published),
    ("queue_messages_delivered_total", "Deliveries", |queue| queue.counts.delivered),
    ("queue_messages_acked_total", "Deliveries acked", |queue| queue.counts.acked),
];

/// Aggregated metrics contain no object names, so as in RabbitMQ they require no authentication.
pub(super) async fn get_aggregated_metrics(
    State(server_state): State<Arc<ServerState>>,
) -> ApiResult {
    let admin = server_state.admin.clone();
    server_state
        .bulk_executor
        .run_handler(Box::new(move || Ok(render_metrics(&admin, false))))
        .await
}

pub(super) fn get_per_object_metrics(context: RequestContext) -> ApiResult {
    Ok(render_metrics(context.require_role(Role::Monitoring)?, true))
}

/// A response body in the Prometheus text exposition format.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    fn write_family<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "# HELP rabbitmq_{name} {help}\n# TYPE rabbitmq_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "rabbitmq_{name}{labels} {value}");
        }
    }
}

fn escape_label(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn render_metrics(admin: &Admin, per_queue: bool) -> Response {
    let mut queues = Vec::new();
    for vhost in admin.list_vhost_admins() {
        let name = escape_label(vhost.vhost_name());
        queues.extend(vhost.queues().into_iter().map(|queue| {
            (
                format!("{{vhost=\"{name}\",queue=\"{}\"}}", escape_label(&queue.definition.name)),
                queue,
            )
        }));
    }
    let mut exposition = Exposition::default();
    for (name, help, value) in collect_broker_metrics(admin, &queues) {
        exposition.write_family(name, help, value.map(|value| ("", value)));
    }
    if per_queue {
        for (name, help, get_value) in QUEUE_GAUGES.into_iter().chain(QUEUE_COUNTERS) {
            exposition.write_family(
                name,
                help,
                queues.iter().map(|(labels, queue)| (&**labels, get_value(queue))),
            );
        }
    } else {
        for (name, help, get_value) in QUEUE_GAUGES {
            exposition.write_family(
                name,
                help,
                [("", queues.iter().map(|(_, queue)| get_value(queue)).sum())],
            );
        }
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], exposition.0).into_response()
}

#[rustfmt::skip]
fn collect_broker_metrics(admin: &Admin, queues: &[(String, QueueInfo)]) -> [(&'static str, &'static str, Option<u64>); 22] {
    let (status, totals, connections) = (admin.status(), admin.totals(), admin.connections());
    let count = |count: usize| Some(count as u64);
    let alarm = |alarm| Some(status.alarms.contains(&alarm).into());
    [
        ("connections", "Open connections", count(connections.len())),
        ("channels", "Open channels", count(connections.iter().map(|connection| connection.channels.len()).sum())),
        ("queues", "Queues", count(queues.len())),
        ("consumers", "Consumers", count(queues.iter().map(|(_, queue)| queue.consumers).sum())),
        ("connections_opened_total", "Connections opened", Some(totals.connections_opened)),
        ("channels_opened_total", "Channels opened", Some(totals.channels_opened)),
        ("connection_incoming_bytes_total", "Bytes received", Some(totals.bytes_received)),
        ("connection_outgoing_bytes_total", "Bytes sent", Some(totals.bytes_sent)),
        ("global_messages_received_total", "Messages published", Some(totals.published)),
        ("global_messages_confirmed_total", "Publishes confirmed", Some(totals.confirmed)),
        ("global_messages_unroutable_returned_total", "Unroutable, returned", Some(totals.returned)),
        ("global_messages_unroutable_dropped_total", "Unroutable, dropped", Some(totals.dropped)),
        ("global_messages_delivered_total", "Deliveries", Some(totals.delivered)),
        ("global_messages_redelivered_total", "Redeliveries", Some(totals.redelivered)),
        ("global_messages_acknowledged_total", "Deliveries acked", Some(totals.acked)),
        ("alarms_memory_used_watermark", "1 during a memory alarm", alarm(Alarm::Memory)),
        ("alarms_free_disk_space_watermark", "1 during a disk alarm", alarm(Alarm::Disk)),
        ("message_memory_bytes", "Memory used by messages", Some(status.memory)),
        ("resident_memory_limit_bytes", "Memory alarm threshold", Some(status.memory_limit)),
        ("disk_space_available_bytes", "Free disk space", status.free_disk),
        ("disk_space_available_limit_bytes", "Disk alarm threshold", Some(status.min_free_disk)),
        ("uptime_seconds", "Broker uptime", Some(status.uptime.as_secs())),
    ]
}
