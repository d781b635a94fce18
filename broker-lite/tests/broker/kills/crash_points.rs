//! SIGKILL during one operation: a stream's delivery, a delete, or the first start.

use std::{collections::BTreeMap, time::Instant};

use leveret_broker::{Binding, Destination};

use super::*;
use crate::{
    client::{build_table, declare_queue, get_bodies, string_value},
    durability::{publish_and_flush, start_broker},
};

/// Kills `broker` after a random delay of up to `max_micros`, finer than tokio's timer allows.
async fn kill_after_delay(mut broker: Child, rng: &mut fastrand::Rng, max_micros: u64) {
    std::thread::sleep(Duration::from_micros(rng.u64(..max_micros)));
    broker.kill().await.unwrap();
}

#[tokio::test]
async fn a_delivered_stream_offset_is_never_reassigned() {
    let directory = tempfile::tempdir().unwrap();
    let mut delivered = BTreeMap::new();
    for round in 0..get_kill_count() {
        let (mut broker, addr) = start_broker_process(directory.path()).await;
        let mut client = connect(&addr).await;
        let arguments = build_table([("x-queue-type", string_value("stream"))]);
        client
            .call(method!(queue::Declare { queue: "stream", durable: true, arguments: arguments }))
            .await
            .unwrap();
        client.call(method!(queue::Declare { queue: "jobs", durable: true })).await.unwrap();
        client.consume("stream", 10).await;
        // The large message keeps the disk busy while the small one is enqueued.
        client.publish("jobs", vec![b'x'; 2 << 20]).publish("stream", round.to_string());
        let delivery = client.receive_delivery().await;
        broker.kill().await.unwrap();
        let offset = delivery.properties.view().headers().get("x-stream-offset").unwrap().as_i64();
        assert_eq!(delivered.insert(offset, delivery.body), None, "offset {offset:?} was reused");
    }
    let expected: Vec<_> = delivered.into_values().collect();
    assert_eq!(get_bodies(&start_broker(directory.path()).await, "stream"), expected);
}

#[tokio::test]
async fn a_rejected_message_survives_the_deletion_of_its_source_queue() {
    let mut rng = fastrand::Rng::with_seed(8);
    for round in 0..get_kill_count() {
        let directory = tempfile::tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        let target = [
            ("x-dead-letter-exchange", string_value("")),
            ("x-dead-letter-routing-key", string_value("dead")),
        ];
        declare_queue(&broker, "source", target);
        declare_queue(&broker, "dead", []);
        publish_and_flush(&broker, "source", ["body"]).await;
        broker.stop().await.unwrap();

        let (broker, addr) = start_broker_process(directory.path()).await;
        let mut client = connect(&addr).await;
        client.send(1, method!(basic::Get { queue: "source" })).receive_delivery().await;
        // The declare keeps the writer busy, so that the reject and the delete share a commit.
        client.send(1, method!(queue::Declare { queue: "other", durable: true, nowait: true }));
        client.output.reject(1, 1, false);
        client.send(1, method!(queue::Delete { queue: "source" })).flush().await.unwrap();
        kill_after_delay(broker, &mut rng, 8000).await;

        let broker = start_broker(directory.path()).await;
        assert!(broker.queues().iter().any(|queue| queue.ready > 0), "lost in round {round}");
    }
}

#[tokio::test]
async fn a_queue_returns_with_all_of_its_bindings_or_not_at_all() {
    const BINDING_COUNT: usize = 1000;
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(9));
    let mut broker = start_broker(directory.path()).await;
    for round in 0..get_kill_count() {
        declare_queue(&broker, "jobs", []);
        for key in 0..BINDING_COUNT {
            broker
                .bind(&Binding::new(
                    "amq.direct",
                    Destination::Queue("jobs".into()),
                    key.to_string(),
                ))
                .unwrap();
        }
        broker.stop().await.unwrap();
        let (process, addr) = start_broker_process(directory.path()).await;
        let mut client = connect(&addr).await;
        client.send(1, method!(queue::Delete { queue: "jobs" })).flush().await.unwrap();
        kill_after_delay(process, &mut rng, 60_000).await;

        broker = start_broker(directory.path()).await;
        assert_eq!(broker.bindings().len(), broker.queues().len() * BINDING_COUNT, "round {round}");
    }
}

#[tokio::test]
async fn a_directory_starts_after_a_kill_during_its_first_start() {
    let mut rng = fastrand::Rng::with_seed(10);
    for _ in 0..get_kill_count() {
        let directory = tempfile::tempdir().unwrap();
        let (process, spawned_at) = (spawn_broker(directory.path()), Instant::now());
        // `format` is the first file that a start creates.
        while !directory.path().join("format").exists() {
            assert!(spawned_at.elapsed() < Duration::from_secs(60), "the broker did not start");
            std::thread::sleep(Duration::from_micros(100));
        }
        kill_after_delay(process, &mut rng, 15_000).await;
        assert!(start_broker(directory.path()).await.admin().user("guest").is_some());
    }
}
