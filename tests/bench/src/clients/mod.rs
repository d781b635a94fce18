//! Defines the workloads that every client runs. All clients publish persistent, mandatory messages.

mod report;
mod with_amqprs;
mod with_lapin;
mod with_leveret;
mod with_socket;

use std::{path::PathBuf, time::Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::report::Report;
use crate::{
    Options, Result,
    measure::{Sample, Stopwatch, format_size},
    servers::{RabbitMq, ServerRole},
};

const WORKER_CONCURRENCY: usize = 16;
const REPLY_TO: &str = "amq.rabbitmq.reply-to";
const HEADERS: [&str; 10] = [
    "tenant", "region", "trace-id", "span-id", "source", "schema", "version", "locale", "user",
    "session",
];
const HEADER_VALUE: &str = "0123456789abcdef";

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Publish,
    Confirm,
    Consume,
    Worker,
    /// Each task awaits its own confirm.
    Tasks {
        tasks: usize,
        channels: usize,
    },
    SingleConfirm,
    SingleRpc,
}

#[derive(Clone, Copy, PartialEq)]
enum Payload {
    Plain,
    Headers,
    Json,
    /// Plain, over TLS.
    Tls,
    /// Plain, and passed to Leveret as a borrowed slice, which it must copy.
    Slice,
}

#[derive(Clone, Serialize, Deserialize, leveret::Message)]
#[amqp(routing_key = "bench")]
struct Order {
    id: u64,
    customer: String,
    total_cents: u64,
    paid: bool,
    note: String,
}

#[derive(Clone)]
struct WorkloadConfig {
    url: String,
    ca_file: Option<PathBuf>,
    queue: String,
    workload: Workload,
    payload: Payload,
    body: Bytes,
    order: Order,
    /// Maximum number of unconfirmed publishes, and the prefetch count.
    window: u16,
    count: usize,
}

impl WorkloadConfig {
    fn new(
        options: &Options,
        url: &str,
        ca_file: Option<PathBuf>,
        (workload, payload, size): Row,
    ) -> Self {
        let note = "n".repeat(size.saturating_sub(80).min(1 << 20));
        let order =
            Order { id: 7, customer: "customer-0042".into(), total_cents: 1999, paid: true, note };
        Self {
            url: url.into(),
            ca_file,
            queue: "bench".into(),
            workload,
            payload,
            body: vec![7; size].into(),
            order,
            window: options.window,
            count: 0,
        }
    }
}

/// Measures `count` sequential calls of `step`, and records the latency of each.
async fn measure_sequential<F: Future<Output = Result>>(
    count: usize,
    mut step: impl FnMut(usize) -> F,
) -> Result<Sample> {
    let (mut latencies, stopwatch) = (Vec::with_capacity(count), Stopwatch::start());
    for index in 0..count {
        let start = Instant::now();
        step(index).await?;
        latencies.push(start.elapsed());
    }
    let mut sample = stopwatch.stop(count);
    sample.latencies = latencies;
    Ok(sample)
}

/// Measures `tasks` spawned tasks. `task` receives the task index and its share of `count`.
async fn measure_concurrent<F>(
    tasks: usize,
    count: usize,
    task: impl Fn(usize, usize) -> F,
) -> Result<Sample>
where
    F: Future<Output = Result> + Send + 'static,
{
    let (count_per_task, stopwatch) = (count.div_ceil(tasks), Stopwatch::start());
    let join_set: tokio::task::JoinSet<Result> =
        (0..tasks).map(|index| task(index, count_per_task)).collect();
    join_set.join_all().await.into_iter().collect::<Result>()?;
    Ok(stopwatch.stop(count_per_task * tasks))
}

type Row = (Workload, Payload, usize);

fn format_label(target: &str, (workload, payload, size): Row) -> String {
    let workload = match workload {
        Workload::Publish => "publish".into(),
        Workload::Confirm => "confirm".into(),
        Workload::Consume => "consume".into(),
        Workload::Worker => "worker".into(),
        Workload::Tasks { tasks, channels } => format!("{tasks} tasks, {channels} ch"),
        Workload::SingleConfirm => "single confirm".into(),
        Workload::SingleRpc => "single rpc".into(),
    };
    let payload = ["", " headers", " json", " tls", " slice"][payload as usize];
    format!("{target} {workload}{payload} {}", format_size(size))
}

fn create_plain_rows(sizes: &[usize]) -> Vec<Row> {
    let workloads = [Workload::Publish, Workload::Confirm, Workload::Consume];
    sizes
        .iter()
        .flat_map(|size| workloads.map(|workload| (workload, Payload::Plain, *size)))
        .collect()
}

pub fn compare_clients(options: &Options, rabbitmq: &RabbitMq<'_>) -> Result {
    let mut rows = create_plain_rows(&options.get_body_sizes(&[16, 1024, 64 << 10, 4 << 20]));
    for size in options.get_body_sizes(&[64 << 10, 4 << 20]) {
        rows.push((Workload::Confirm, Payload::Slice, size));
    }
    let [small, medium] = [16, 1024].map(|default_size| options.size.unwrap_or(default_size));
    for payload in [Payload::Headers, Payload::Json, Payload::Tls] {
        rows.extend([(Workload::Confirm, payload, medium), (Workload::Consume, payload, medium)]);
    }
    rows.push((Workload::Worker, Payload::Plain, medium));
    let tasks = options.tasks.into();
    let [shared_channel, channel_per_task] =
        [1, tasks].map(|channels| Workload::Tasks { tasks, channels });
    rows.extend(
        [shared_channel, channel_per_task, Workload::SingleConfirm, Workload::SingleRpc]
            .map(|workload| (workload, Payload::Plain, small)),
    );
    let mut report = Report::default();
    for row in rows.into_iter().filter(|row| options.matches_filter(&format_label("peer", *row))) {
        let uses_tls = row.1 == Payload::Tls;
        let peer = if uses_tls { ServerRole::TlsPeer } else { ServerRole::Peer }.start()?;
        let config = WorkloadConfig::new(options, &peer.url, uses_tls.then(|| peer.ca_file()), row);
        report.measure_row(options, &format_label("peer", row), &config, false)?;
    }
    for row in create_plain_rows(&options.get_body_sizes(&[16, 1024, 64 << 10]))
        .into_iter()
        .filter(|row| options.matches_filter(&format_label("rabbitmq", *row)))
    {
        let Some(url) = rabbitmq.url() else { break };
        report.measure_row(
            options,
            &format_label("rabbitmq", row),
            &WorkloadConfig::new(options, url, None, row),
            true,
        )?;
    }
    report.print();
    Ok(())
}
