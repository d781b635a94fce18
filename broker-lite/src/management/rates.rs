//! Computes the rate of change of each statistic over the last five to ten seconds.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{
    admin::Admin,
    engine::{
        connection_handle::ConnectionInfo,
        queue::{QueueCounts, QueueInfo},
    },
    model::totals::Totals,
};

/// RabbitMQ's statistics interval.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

/// The statistics of one queue, or their sums over several queues.
#[derive(Clone, Copy, Default)]
pub(super) struct QueueStats {
    pub(super) ready: u64,
    pub(super) unacked: u64,
    pending_dead_letters: u64,
    published: u64,
    delivered: u64,
    redelivered: u64,
    acked: u64,
}

impl QueueStats {
    pub(super) fn from_queue(queue: &QueueInfo) -> Self {
        let QueueCounts { published, delivered, redelivered, acked, .. } = queue.counts;
        let (ready, unacked) = (queue.ready as u64, queue.unacked as u64);
        let pending_dead_letters = queue.pending_dead_letters as u64;
        Self { ready, unacked, pending_dead_letters, published, delivered, redelivered, acked }
    }

    /// Returns the number of messages that the queue holds in any state.
    pub(super) fn count_messages(self) -> u64 {
        self.ready + self.unacked + self.pending_dead_letters
    }

    pub(super) fn add(&mut self, other: Self) {
        self.pending_dead_letters += other.pending_dead_letters;
        self.ready += other.ready;
        self.unacked += other.unacked;
        self.published += other.published;
        self.delivered += other.delivered;
        self.redelivered += other.redelivered;
        self.acked += other.acked;
    }
}

/// A snapshot of the broker's statistics.
pub(super) struct Sample {
    captured_at: Instant,
    totals: Totals,
    /// Queue statistics, keyed by vhost name and then by queue name.
    queues: HashMap<String, HashMap<String, QueueStats>>,
    /// Bytes received and sent, keyed by connection ID.
    traffic: HashMap<u64, (u64, u64)>,
}

impl Sample {
    fn capture(admin: &Admin) -> Arc<Self> {
        let queues = admin.list_vhost_admins().into_iter().map(|vhost| {
            let queues = vhost.queues();
            let stats_by_name = queues
                .iter()
                .map(|queue| (queue.definition.name.clone(), QueueStats::from_queue(queue)));
            (vhost.vhost_name().into(), stats_by_name.collect())
        });
        let connections = admin.connections().into_iter();
        let traffic = connections
            .map(|connection| (connection.id, (connection.bytes_received, connection.bytes_sent)))
            .collect();
        Arc::new(Self {
            captured_at: Instant::now(),
            totals: admin.totals(),
            queues: queues.collect(),
            traffic,
        })
    }

    /// Returns the statistics of `queue` in this sample, or zeros if the queue was declared after
    /// it.
    pub(super) fn get_queue_stats(&self, vhost: &str, queue: &QueueInfo) -> QueueStats {
        let found = self
            .queues
            .get(vhost)
            .and_then(|stats_by_name| stats_by_name.get(&queue.definition.name));
        found
            .copied()
            .filter(|previous| previous.published <= queue.counts.published)
            .unwrap_or_default()
    }

    /// Serializes each `(name, current, previous)` as the field `NAME`, with its rate in
    /// `NAME_details`.
    fn serialize_with_rates(&self, statistics: &[(&str, u64, u64)]) -> Value {
        let seconds = self.captured_at.elapsed().as_secs_f64().max(1.0);
        let fields = statistics.iter().flat_map(|&(name, current, previous)| {
            let rate = ((current as f64 - previous as f64) / seconds * 10.0).round() / 10.0;
            [(name.into(), json!(current)), (format!("{name}_details"), json!({ "rate": rate }))]
        });
        fields.collect()
    }

    pub(super) fn serialize_depths(&self, current: QueueStats, previous: QueueStats) -> Value {
        self.serialize_with_rates(&[
            ("messages", current.count_messages(), previous.count_messages()),
            ("messages_ready", current.ready, previous.ready),
            ("messages_unacknowledged", current.unacked, previous.unacked),
        ])
    }

    pub(super) fn serialize_queue_stats(&self, current: QueueStats, previous: QueueStats) -> Value {
        self.serialize_with_rates(&[
            ("publish", current.published, previous.published),
            ("deliver_get", current.delivered, previous.delivered),
            ("redeliver", current.redelivered, previous.redelivered),
            ("ack", current.acked, previous.acked),
        ])
    }

    pub(super) fn serialize_broker_stats(&self, current: &Totals) -> Value {
        let previous = &self.totals;
        self.serialize_with_rates(&[
            ("publish", current.published, previous.published),
            ("confirm", current.confirmed, previous.confirmed),
            ("deliver_get", current.delivered, previous.delivered),
            ("redeliver", current.redelivered, previous.redelivered),
            ("ack", current.acked, previous.acked),
            ("return_unroutable", current.returned, previous.returned),
            ("drop_unroutable", current.dropped, previous.dropped),
        ])
    }

    pub(super) fn serialize_churn_rates(&self, current: &Totals) -> Value {
        self.serialize_with_rates(&[
            ("connection_created", current.connections_opened, self.totals.connections_opened),
            ("channel_created", current.channels_opened, self.totals.channels_opened),
        ])
    }

    pub(super) fn serialize_traffic(&self, connection: &ConnectionInfo) -> Value {
        let (received, sent) = self.traffic.get(&connection.id).copied().unwrap_or_default();
        self.serialize_with_rates(&[
            ("recv_oct", connection.bytes_received, received),
            ("send_oct", connection.bytes_sent, sent),
        ])
    }
}

/// Holds the second most recent sample, so that no rate is computed over a very short interval.
pub(super) struct RateSampler(Mutex<Arc<Sample>>);

impl RateSampler {
    pub(super) fn new(admin: &Admin) -> Self {
        Self(Mutex::new(Sample::capture(admin)))
    }

    pub(super) fn baseline(&self) -> Arc<Sample> {
        self.0.lock().clone()
    }

    pub(super) async fn run_sampling_loop(&self, admin: &Admin) {
        loop {
            // A sample visits every queue, which would delay the other tasks of this thread.
            let admin = admin.clone();
            let next = spawn_blocking(move || Sample::capture(&admin)).await;
            sleep(SAMPLE_INTERVAL).await;
            if let Ok(next) = next {
                *self.0.lock() = next;
            }
        }
    }
}
