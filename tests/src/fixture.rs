//! The fixture that connects a test to a broker, and helpers that wait with a timeout.

use std::{
    env,
    pin::pin,
    sync::Mutex,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures::{Stream, StreamExt};
use leveret::{
    Channel, Connection, ConnectionBuilder, Declare, Event, Events, QueueSpec, Topology,
};
use leveret_broker::{Broker, Builder, Rules};

use crate::FaultProxy;

/// Maximum time that a test waits for an expected result.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the rules for embedded brokers: the release in `RABBITMQ_RELEASE`, or the default.
pub fn get_rules() -> Rules {
    env::var("RABBITMQ_RELEASE").map_or(Rules::default(), |release| release.parse().unwrap())
}

/// Returns a builder for an embedded broker with the rules of [`get_rules`].
pub fn create_broker_builder() -> Builder {
    Broker::builder().rules(get_rules())
}

/// A connection to the broker at `AMQP_URL`, or to an embedded broker if that is not set, with a
/// unique name prefix that isolates the test.
pub struct TestFixture {
    pub url: String,
    pub prefix: String,
    pub connection: Connection,
    pub channel: Channel,
    registered_names: Mutex<Vec<String>>,
    embedded_broker: Option<Broker>,
}

impl TestFixture {
    pub async fn start() -> Self {
        let (url, embedded_broker) = match env::var("AMQP_URL") {
            Ok(url) => (url, None),
            Err(_) => {
                let broker = create_broker_builder().start().await.unwrap();
                (broker.url(), Some(broker))
            }
        };
        let prefix = format!("test-{:08x}.", fastrand::u32(..));
        let connection = Connection::connect(&url).await.unwrap();
        let channel = connection.channel().await.unwrap();
        Self {
            url,
            prefix,
            connection,
            channel,
            registered_names: Mutex::default(),
            embedded_broker,
        }
    }

    /// Returns `label` with the prefix, and registers the queue or exchange of that name for
    /// deletion after the test.
    pub fn register_name(&self, label: &str) -> String {
        let name = format!("{}{label}", self.prefix);
        self.registered_names.lock().unwrap().push(name.clone());
        name
    }

    pub async fn declare_queue(&self, label: &str) -> String {
        self.declare_queue_with(label, |spec| spec).await
    }

    pub async fn declare_queue_with(
        &self,
        label: &str,
        configure: impl FnOnce(QueueSpec) -> QueueSpec,
    ) -> String {
        self.connection
            .declare(configure(QueueSpec::new(self.register_name(label))))
            .await
            .unwrap()
            .name()
    }

    /// Declares a queue and publishes `count` messages to it, with the bodies "0", "1" and so on.
    pub async fn declare_populated_queue(&self, label: &str, count: usize) -> String {
        let queue = self.declare_queue(label).await;
        publish_numbers(&self.channel, &queue, 0..count).await;
        queue
    }

    /// Declares `entities` with the prefix, and returns a connection and a channel that apply it.
    pub async fn declare_topology(&self, entities: impl Declare) -> (Connection, Channel) {
        let topology = self.register_topology(entities);
        let connection = self.connection.prefixed(&self.prefix);
        connection.declare(topology).await.unwrap();
        let channel = connection.channel().await.unwrap();
        (connection, channel)
    }

    /// Registers the prefixed names of `entities` for deletion after the test.
    pub fn register_topology(&self, entities: impl Declare) -> Topology {
        let topology = Topology::of(entities);
        for name in topology
            .exchanges()
            .map(|exchange| exchange.name())
            .chain(topology.queues().map(|spec| spec.name()))
        {
            self.register_name(name);
        }
        topology
    }

    /// Returns a builder for another connection, and the `FaultProxy` that it connects through.
    pub fn create_proxied_builder(&self) -> (ConnectionBuilder, FaultProxy) {
        let proxy = FaultProxy::default();
        (Connection::builder(&self.url).connector(proxy.clone()), proxy)
    }

    /// Waits until `queue` has exactly `count` ready messages.
    pub async fn wait_for_ready_count(&self, queue: &str, count: u32) {
        wait_until(async || self.get_queue_counts(queue).await.map(|counts| counts.0), Some(count))
            .await;
    }

    pub async fn wait_for_consumer_count(&self, queue: &str, count: u32) {
        wait_until(async || self.get_queue_counts(queue).await.map(|counts| counts.1), Some(count))
            .await;
    }

    /// Returns the ready message count and the consumer count, or `None` if `queue` does not exist.
    pub async fn get_queue_counts(&self, queue: &str) -> Option<(u32, u32)> {
        let queue = self.connection.channel().await.unwrap().check_queue(queue).await.ok()?;
        Some((queue.message_count(), queue.consumer_count()))
    }

    /// Removes every ready message from `queue`, and returns the bodies in order.
    pub async fn drain_queue(&self, queue: &str) -> Vec<String> {
        let mut bodies = Vec::new();
        while let Some(message) = self.channel.get(queue).auto_ack().await.unwrap() {
            bodies.push(message.text().to_string());
        }
        bodies
    }
}

impl Drop for TestFixture {
    fn drop(&mut self) {
        #[tokio::main(flavor = "current_thread")]
        async fn delete_entities(url: &str, registered_names: &[String]) -> leveret::Result<()> {
            let channel = Connection::connect(url).await?.channel().await?;
            for name in registered_names {
                // Deleting an exclusive queue fails; it is deleted when its connection closes.
                let _ = channel.delete_queue(name).await;
                channel.delete_exchange(name).await?;
            }
            Ok(())
        }
        if self.embedded_broker.is_none() {
            let (url, registered_names) = (&self.url, self.registered_names.get_mut().unwrap());
            std::thread::scope(|scope| {
                drop(scope.spawn(|| delete_entities(url, registered_names)))
            });
        }
    }
}

/// Publishes each of `numbers` to `queue` as a decimal body, and waits for the confirms.
pub async fn publish_numbers(channel: &Channel, queue: &str, numbers: std::ops::Range<usize>) {
    for number in numbers {
        channel.publish("", queue, number.to_string()).pipelined().await.unwrap();
    }
    channel.flush().await.unwrap();
}

/// Awaits `future`, and panics after `TEST_TIMEOUT`.
pub async fn await_with_timeout<F: IntoFuture>(future: F) -> F::Output {
    tokio::time::timeout(TEST_TIMEOUT, future)
        .await
        .expect("the future did not complete within TEST_TIMEOUT")
}

/// Returns the next item of `stream`. Panics on a timeout, an error or the end of the stream.
pub async fn receive_next<T>(stream: &mut (impl Stream<Item = leveret::Result<T>> + Unpin)) -> T {
    await_with_timeout(stream.next()).await.expect("the stream ended").unwrap()
}

/// Calls `probe` until it returns `expected`, and panics after `TEST_TIMEOUT`. `probe` must await a
/// round trip or yield, because the loop does not sleep.
pub async fn wait_until<T: PartialEq + std::fmt::Debug>(
    mut probe: impl AsyncFnMut() -> T,
    expected: T,
) {
    let start = std::time::Instant::now();
    loop {
        let actual = probe().await;
        if actual == expected {
            return;
        }
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out: expected {expected:?}, got {actual:?}");
    }
}

/// Returns the first event that satisfies `predicate`, and discards the earlier ones.
pub async fn wait_for_event(events: &mut Events, predicate: impl Fn(&Event) -> bool) -> Event {
    loop {
        let event = tokio::time::timeout(6 * TEST_TIMEOUT, events.next())
            .await
            .expect("timed out waiting for a matching event");
        let event = event.expect("the connection closed before a matching event");
        if predicate(&event) {
            return event;
        }
    }
}

pub async fn wait_for_recovery(events: &mut Events) {
    wait_for_event(events, |event| matches!(event, Event::Recovered)).await;
}

/// Polls `future` up to `poll_count` times, awaiting `after_poll` after each pending poll, and then
/// drops it. Returns its output if it completed.
pub async fn poll_then_drop<F: IntoFuture>(
    future: F,
    poll_count: usize,
    mut after_poll: impl AsyncFnMut(),
) -> Option<F::Output> {
    let mut future = pin!(future.into_future());
    for _ in 0..poll_count {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return Some(output);
        }
        after_poll().await;
    }
    None
}
