//! Tests TTLs, expiry and timeouts under a paused clock.

use std::time::Duration;

use leveret_broker::{Publication, Value};
use tokio::time::Instant;

use crate::client::{
    GUEST, HOUR, Login, ReceivedMethod, TestClient, declare_queue, get_bodies, integer_value,
    method, start_broker_and_client, string_value,
};

#[tokio::test(start_paused = true)]
async fn chained_delay_queues_dead_letter_after_each_ttl() {
    let (broker, mut client) = start_broker_and_client().await;
    for (name, ttl, next) in [("minute", 60_000, "hour"), ("hour", 3_600_000, "jobs")] {
        let target = [
            ("x-dead-letter-exchange", string_value("")),
            ("x-dead-letter-routing-key", string_value(next)),
        ];
        let [exchange, key] = target;
        declare_queue(&broker, name, [("x-message-ttl", integer_value(ttl)), exchange, key]);
    }
    client.consume("jobs", 1).await;
    let started = Instant::now();
    let delivery = client.publish("minute", "a").receive_delivery().await;
    assert_eq!(started.elapsed(), HOUR + Duration::from_secs(60));
    let last = delivery.properties.view().headers().get("x-last-death-queue");
    assert_eq!(last.and_then(Value::as_str), Some("hour"));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_larger_than_one_batch_expires_completely_and_in_order() {
    let (broker, mut client) = start_broker_and_client().await;
    let (exchange, key) = (
        ("x-dead-letter-exchange", string_value("")),
        ("x-dead-letter-routing-key", string_value("jobs")),
    );
    declare_queue(&broker, "waiting", [("x-message-ttl", integer_value(1000)), exchange, key]);
    let sent: Vec<_> = (0..10_000).map(|n| n.to_string()).collect();
    sent.iter()
        .fold(&mut client, |client, body| client.publish("waiting", body))
        .round_trip()
        .await
        .unwrap();
    broker.until_ready("jobs", sent.len()).await.unwrap();
    assert_eq!(get_bodies(&broker, "jobs"), sent);
}

#[tokio::test(start_paused = true)]
async fn an_unused_queue_expires_counted_from_its_last_use() {
    let (broker, mut client) = start_broker_and_client().await;
    declare_queue(&broker, "expiring", [("x-expires", integer_value(3_600_000))]);
    let started = Instant::now();
    tokio::time::sleep(HOUR / 2).await;
    client.call(method!(basic::Get { queue: "expiring" })).await.unwrap();
    broker.until_deleted("expiring").within(2 * HOUR).await.unwrap();
    assert_eq!(started.elapsed(), HOUR + HOUR / 2);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_misses_two_heartbeats_is_dropped_and_its_message_requeued() {
    let (broker, _) = start_broker_and_client().await;
    let mut client = TestClient::open_transport(&broker)
        .await
        .log_in(Login { heartbeat: 60, ..GUEST })
        .await
        .unwrap();
    client.publish("jobs", "a").consume("jobs", 1).await;
    client.receive_delivery().await;
    let started = Instant::now();
    assert_eq!(client.receive().await, ReceivedMethod::Disconnected);
    assert!((120..=180).contains(&started.elapsed().as_secs()));
    assert!(client.heartbeats >= 2);
    assert!(broker.messages("jobs").unwrap()[0].redelivered);
}

#[tokio::test(start_paused = true)]
async fn a_delivery_that_is_not_acked_in_time_closes_its_channel() {
    let (broker, _) = start_broker_and_client().await;
    declare_queue(&broker, "short-timeout", [("x-consumer-timeout", integer_value(60_000))]);
    for (queue, timeout) in [("jobs", 1_800_000), ("short-timeout", 60_000)] {
        let mut client = TestClient::connect(&broker).await;
        client.publish(queue, "a").consume(queue, 1).await;
        client.receive_delivery().await;
        let started = Instant::now();
        let ReceivedMethod::ChannelClosed(406, reason) = client.receive().await else {
            panic!("not closed")
        };
        assert!(
            reason.contains(&format!("timed out. Timeout value used: {timeout} ms")),
            "{reason}"
        );
        assert_eq!(started.elapsed().as_millis(), timeout);
        assert_eq!(get_bodies(&broker, queue), ["a"]);
    }
}

#[tokio::test(start_paused = true)]
async fn at_least_once_dead_lettering_keeps_a_message_until_its_target_exists() {
    let (broker, _) = start_broker_and_client().await;
    let arguments = [
        ("x-queue-type", string_value("quorum")),
        ("x-overflow", string_value("reject-publish")),
        ("x-dead-letter-strategy", string_value("at-least-once")),
        ("x-dead-letter-exchange", string_value("")),
        ("x-dead-letter-routing-key", string_value("target")),
        ("x-message-ttl", integer_value(0)),
    ];
    declare_queue(&broker, "source", arguments);
    broker.publish(&Publication::new("", "source", "a")).await.unwrap();
    tokio::time::sleep(HOUR).await;
    assert_eq!(broker.queue("source").unwrap().pending_dead_letters, 1);

    declare_queue(&broker, "target", []);
    broker.until_empty("source").within(HOUR).await.unwrap();
    assert_eq!(get_bodies(&broker, "target"), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_reads_from_a_time_and_drops_old_segments() {
    let (broker, mut client) = start_broker_and_client().await;
    let (age, segment) =
        (("x-max-age", string_value("3h")), ("x-stream-max-segment-size-bytes", integer_value(1)));
    declare_queue(&broker, "log", [("x-queue-type", string_value("stream")), age, segment]);
    for body in ["a", "b", "c"] {
        client.publish("log", body).round_trip().await.unwrap();
        tokio::time::sleep(HOUR - Duration::from_secs(1)).await;
    }
    let arguments = crate::client::build_table([("x-stream-offset", string_value("2h"))]);
    client.call(method!(basic::Qos { prefetch_count: 1u16 })).await.unwrap();
    client.call(method!(basic::Consume { queue: "log", arguments: arguments })).await.unwrap();
    assert_eq!(client.receive_delivery().await.body, "b");

    tokio::time::sleep(24 * HOUR).await;
    assert_eq!(get_bodies(&broker, "log"), ["c"]);
}
