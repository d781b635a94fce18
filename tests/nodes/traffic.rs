//! Generates publish and consume traffic, and checks that every confirmed message is delivered.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, stream};
use leveret::{Channel, Connection, ConnectionBuilder, QueueSpec};
use tokio::{sync::watch, task::JoinHandle, time::timeout};

/// Timeout that is long enough for a node to start on a loaded machine.
pub const OUTAGE_TIMEOUT: Duration = Duration::from_secs(180);

pub fn set_outage_timeouts(builder: ConnectionBuilder) -> ConnectionBuilder {
    builder.publish_timeout(OUTAGE_TIMEOUT).call_timeout(OUTAGE_TIMEOUT)
}

#[derive(Default)]
pub struct ReceivedMessages {
    pub ids: HashSet<u32>,
    pub duplicate_count: u64,
}

/// Publishes sequential ids with up to 500 in flight, and consumes them from the result queues.
pub struct TrafficGenerator {
    pub received: watch::Receiver<ReceivedMessages>,
    /// Total number of messages that the publisher may publish.
    pub publish_limit: watch::Sender<u32>,
    publisher: JoinHandle<Vec<u32>>,
}

impl TrafficGenerator {
    pub async fn start(connection: &Connection, target: QueueSpec, result_queues: &[&str]) -> Self {
        let channel = connection.channel().await.unwrap();
        let queue = channel.declare(target).await.unwrap().name();
        let (sender, received) = watch::channel(ReceivedMessages::default());
        for result_queue in result_queues {
            let (mut consumer, sender) =
                (channel.consume(result_queue).await.unwrap(), sender.clone());
            tokio::spawn(async move {
                while let Some(delivery) = consumer.next().await.transpose().unwrap() {
                    let id = delivery.text().to_string().parse().unwrap();
                    sender.send_modify(|received| {
                        received.duplicate_count += u64::from(!received.ids.insert(id))
                    });
                    delivery.ack().unwrap();
                }
            });
        }
        let (publish_limit, limit) = watch::channel(0);
        Self {
            received,
            publish_limit,
            publisher: tokio::spawn(publish_ids(channel, queue, limit)),
        }
    }

    /// Waits until `count` more messages are received, and raises `publish_limit` so that at least
    /// another `count` are published afterwards.
    pub async fn wait_for_messages(&mut self, count: u32) {
        let target_count = self.received.borrow().ids.len() as u32 + count;
        self.publish_limit.send_modify(|limit| *limit = (*limit).max(target_count) + count);
        let target_reached =
            self.received.wait_for(|received| received.ids.len() as u32 >= target_count);
        timeout(OUTAGE_TIMEOUT, target_reached)
            .await
            .expect("timed out waiting for more deliveries")
            .unwrap();
    }

    /// Stops the publisher, and asserts that every confirmed message is received.
    pub async fn verify_no_loss(mut self) {
        let published = *self.publish_limit.borrow();
        drop(self.publish_limit);
        let confirmed = self.publisher.await.unwrap();
        let has_all_confirmed_ids = |received: &ReceivedMessages| {
            received.ids.len() >= confirmed.len()
                && confirmed.iter().all(|id| received.ids.contains(id))
        };
        let received = timeout(OUTAGE_TIMEOUT, self.received.wait_for(has_all_confirmed_ids))
            .await
            .expect("a confirmed message was not delivered")
            .unwrap();
        println!(
            "published {published}, confirmed {}, lost 0, duplicates {}",
            confirmed.len(),
            received.duplicate_count
        );
        assert!(confirmed.len() as u32 >= published / 2);
    }
}

/// Publishes ids up to `limit`, and returns those that were confirmed. A node that is stopping may
/// nack some.
async fn publish_ids(channel: Channel, queue: String, limit: watch::Receiver<u32>) -> Vec<u32> {
    let ids = stream::unfold((0, limit), async |(id, mut limit)| {
        limit.wait_for(|limit| id < *limit).await.ok()?;
        Some((id, (id + 1, limit)))
    });
    let publishes = ids.map(|id: u32| {
        let publish = channel.publish("", &queue, id.to_string()).into_future();
        async move {
            publish.await.inspect_err(|error| eprintln!("publish {id}: {error}")).ok().map(|()| id)
        }
    });
    publishes.buffered(500).filter_map(std::future::ready).collect().await
}
