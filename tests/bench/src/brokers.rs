//! Compares the end-to-end throughput of the embedded broker and RabbitMQ, with Leveret as the client.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use leveret::{Channel, Connection, ExchangeSpec, Publish, QueueSpec, Selector, Topology};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    Options, Result,
    measure::{
        BenchmarkFn, Placement, Sample, Stopwatch, format_rate, format_size, print_table,
        run_interleaved,
    },
    servers::{RabbitMq, ServerRole},
};

const ENTITY_COUNT: usize = 100;
const BINDING_COUNT: usize = 10_000;
const WORKER_COUNT: usize = 50;

#[derive(Clone, Copy, PartialEq)]
enum ScenarioKind {
    SingleQueue,
    Fanout,
    Topic,
    Headers,
    Priorities,
    DeadLetters,
    PublisherPerQueue,
    Workers,
    Get,
}

#[derive(Clone)]
struct Scenario {
    kind: ScenarioKind,
    is_persistent: bool,
    body: Bytes,
    /// Maximum number of unconfirmed publishes, and the prefetch count.
    window: u16,
    /// Name prefix that isolates the scenario from other entities on the broker.
    prefix: String,
}

pub fn compare_brokers(options: &Options, rabbitmq: &RabbitMq<'_>) -> Result {
    let mut scenarios = Vec::new();
    for size in options.get_body_sizes(&[16, 1024, 64 << 10]) {
        scenarios
            .extend([false, true].map(|is_persistent| {
                ("one queue", ScenarioKind::SingleQueue, is_persistent, size)
            }));
    }
    let size = options.size.unwrap_or(16);
    scenarios.extend([
        ("fanout to 100 queues", ScenarioKind::Fanout, false, size),
        ("fanout to 100 queues", ScenarioKind::Fanout, true, size),
        ("topic with 10000 bindings", ScenarioKind::Topic, false, size),
        ("headers with 100 bindings", ScenarioKind::Headers, false, size),
        ("priorities", ScenarioKind::Priorities, false, size),
        ("ttl and dead-lettering", ScenarioKind::DeadLetters, false, size),
        ("100 publishers to 100 queues", ScenarioKind::PublisherPerQueue, false, size),
        ("50 workers at prefetch 1", ScenarioKind::Workers, false, size),
        ("get in a loop", ScenarioKind::Get, false, size),
    ]);
    let mut rows = Vec::new();
    for (name, kind, is_persistent, size) in scenarios {
        let mode = if is_persistent { "persistent" } else { "transient" };
        let label = format!("broker {name}, {mode} {}", format_size(size));
        if !options.matches_filter(&label) {
            continue;
        }
        let prefix = format!("leveret-bench-{:08x}.", fastrand::u32(..));
        let scenario = Scenario {
            kind,
            is_persistent,
            body: vec![7; size].into(),
            window: options.window,
            prefix,
        };
        let embedded_broker = ServerRole::Broker.start()?;
        let urls: Vec<&str> =
            [Some(&*embedded_broker.url), (!options.alone).then(|| rabbitmq.url()).flatten()]
                .into_iter()
                .flatten()
                .collect();
        for url in &urls {
            Placement::Main
                .run(scenario.clone().declare_or_delete_topology(url.to_string(), true))?;
        }
        let benchmarks = urls.iter().map(|url| -> BenchmarkFn<'_> {
            Box::new(|count| {
                Placement::CurrentThread
                    .run(scenario.clone().measure_throughput(url.to_string(), count))
            })
        });
        let results = run_interleaved(
            options,
            &label,
            (500 << 20) / (size + 200),
            &benchmarks.collect::<Vec<_>>(),
        );
        for url in &urls {
            Placement::Main
                .run(scenario.clone().declare_or_delete_topology(url.to_string(), false))?;
        }
        let rates: Vec<f64> = results?.iter().map(|result| result.per_second).collect();
        let rabbitmq_rate = rates.get(1).map_or("- | -".into(), |rabbitmq_rate| {
            format!("{} | {:.1}", format_rate(*rabbitmq_rate), rates[0] / rabbitmq_rate)
        });
        rows.push(format!("{label} | {} | {rabbitmq_rate}", format_rate(rates[0])));
    }
    print_table("Deliveries per second | Lite broker | RabbitMQ | Ratio", &rows);
    Ok(())
}

impl Scenario {
    /// Returns the queues that are consumed.
    fn list_consumed_queues(&self) -> Vec<QueueSpec> {
        let count = if matches!(self.kind, ScenarioKind::Fanout | ScenarioKind::PublisherPerQueue) {
            ENTITY_COUNT
        } else {
            1
        };
        (0..count).map(|index| QueueSpec::new(format!("q{index}"))).collect()
    }

    fn create_topology(&self) -> Topology {
        let queue = QueueSpec::new("q0");
        match self.kind {
            ScenarioKind::Fanout => {
                let queues: Vec<_> = self
                    .list_consumed_queues()
                    .into_iter()
                    .map(|queue| queue.bind("x", ""))
                    .collect();
                Topology::of(ExchangeSpec::fanout("x")).with(queues)
            }
            ScenarioKind::Topic => {
                let queue = (0..BINDING_COUNT).fold(queue, |queue, index| {
                    queue.bind("x", format!("site{}.*.device{index}.#", index % 100))
                });
                Topology::of(ExchangeSpec::topic("x")).with(queue)
            }
            ScenarioKind::Headers => {
                let create_selector = |index: usize| {
                    Selector::all_headers().header("kind", "reading").header("site", index)
                };
                Topology::of(ExchangeSpec::headers("x")).with(
                    (0..ENTITY_COUNT)
                        .fold(queue, |queue, index| queue.bind("x", create_selector(index))),
                )
            }
            ScenarioKind::Priorities => Topology::of(queue.max_priority(5)),
            ScenarioKind::DeadLetters => Topology::of(
                QueueSpec::new("wait")
                    .message_ttl(Duration::from_millis(1))
                    .dead_letter_queue(&queue),
            )
            .with(queue),
            ScenarioKind::SingleQueue
            | ScenarioKind::PublisherPerQueue
            | ScenarioKind::Workers
            | ScenarioKind::Get => Topology::of(self.list_consumed_queues()),
        }
    }

    async fn connect(&self, url: &str) -> Result<Channel> {
        Ok(Connection::connect(url).await?.prefixed(&self.prefix).channel().await?)
    }

    /// Declares the topology if `create` is true, and otherwise deletes it.
    async fn declare_or_delete_topology(self, url: String, create: bool) -> Result {
        let (channel, topology) = (self.connect(&url).await?, self.create_topology());
        if create {
            return Ok(channel.declare(topology).await?);
        }
        for exchange in topology.exchanges() {
            channel.delete_exchange(exchange).await?;
        }
        for queue in topology.queues() {
            channel.delete_queue(queue).await?;
        }
        Ok(())
    }

    async fn publish_messages(
        self,
        channel: Channel,
        publisher_index: usize,
        count: usize,
    ) -> Result {
        let (exchange, keys) = match self.kind {
            ScenarioKind::Topic => (
                "x",
                (0..BINDING_COUNT)
                    .map(|index| format!("site{}.hall.device{index}.temp", index % 100))
                    .collect(),
            ),
            ScenarioKind::Fanout | ScenarioKind::Headers => ("x", vec![String::new()]),
            ScenarioKind::DeadLetters => ("", vec![format!("{}wait", self.prefix)]),
            _ => ("", vec![format!("{}q{publisher_index}", self.prefix)]),
        };
        let exchange =
            if exchange.is_empty() { String::new() } else { format!("{}{exchange}", self.prefix) };
        let mut in_flight = VecDeque::new();
        for (index, key) in keys.iter().cycle().take(count).enumerate() {
            let publish: Publish<'_> = channel.publish(&exchange, key, &self.body);
            let publish = match self.kind {
                ScenarioKind::Headers => {
                    publish.header("kind", "reading").header("site", index % ENTITY_COUNT)
                }
                ScenarioKind::Priorities => publish.priority((index % 6) as u8),
                _ => publish,
            };
            in_flight.push_back(
                if self.is_persistent { publish } else { publish.transient() }.pipelined().await?,
            );
            if in_flight.len() == usize::from(self.window)
                && let Some(oldest) = in_flight.pop_front()
            {
                oldest.await?;
            }
        }
        Ok(channel.close().await?)
    }

    async fn measure_throughput(self, url: String, deliveries: usize) -> Result<Sample> {
        let queues = self.list_consumed_queues();
        let per_queue = deliveries.div_ceil(queues.len());
        let mut publishers = Vec::new();
        for _ in 0..if self.kind == ScenarioKind::PublisherPerQueue { ENTITY_COUNT } else { 1 } {
            publishers.push(self.connect(&url).await?);
        }
        if matches!(self.kind, ScenarioKind::Workers | ScenarioKind::Get) {
            self.clone().publish_messages(publishers.remove(0), 0, per_queue).await?;
            return self.measure_drain(&url, &queues[0], per_queue).await;
        }
        let (mut tasks, consumer_connection) =
            (JoinSet::<Result>::new(), Connection::connect(&url).await?.prefixed(&self.prefix));
        for queue in &queues {
            let mut consumer =
                consumer_connection.channel().await?.consume(queue).prefetch(self.window).await?;
            tasks.spawn(async move {
                for _ in 0..per_queue {
                    consumer.next().await.ok_or("the consumer ended")??.ack()?;
                }
                Ok(())
            });
        }
        let stopwatch = Stopwatch::start();
        for (index, channel) in publishers.into_iter().enumerate() {
            tasks.spawn(self.clone().publish_messages(channel, index, per_queue));
        }
        tasks.join_all().await.into_iter().collect::<Result>()?;
        consumer_connection.close().await?;
        Ok(stopwatch.stop(per_queue * queues.len()))
    }

    /// Measures the time to consume `count` messages that are already in `queue`.
    async fn measure_drain(&self, url: &str, queue: &QueueSpec, count: usize) -> Result<Sample> {
        let connection = Connection::connect(url).await?.prefixed(&self.prefix);
        let worker_count = if self.kind == ScenarioKind::Workers { WORKER_COUNT } else { 1 };
        let channels = futures::future::try_join_all(
            (0..worker_count).map(|_| connection.channel().into_future()),
        )
        .await?;
        let (stopwatch, (ack_sender, mut ack_receiver), mut tasks) =
            (Stopwatch::start(), mpsc::unbounded_channel(), JoinSet::<Result>::new());
        for channel in channels {
            let (queue, ack_sender, uses_get) =
                (queue.clone(), ack_sender.clone(), self.kind == ScenarioKind::Get);
            tasks.spawn(async move {
                while uses_get && let Some(delivery) = channel.get(&queue).await? {
                    ack_sender.send(delivery.ack()?)?;
                }
                let mut consumer = channel.consume(&queue).prefetch(1).await?;
                while let Some(delivery) = consumer.next().await {
                    ack_sender.send(delivery?.ack()?)?;
                }
                Ok(())
            });
        }
        drop(ack_sender);
        for _ in 0..count {
            ack_receiver.recv().await.ok_or("every worker failed")?;
        }
        let sample = stopwatch.stop(count);
        connection.close().await?;
        Ok(sample)
    }
}
