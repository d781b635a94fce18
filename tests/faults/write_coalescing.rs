//! Tests which writes are coalesced during a burst, and for how long. The clock is paused, so
//! elapsed time is nonzero only if the client waited for a timer.

use std::time::Duration;

use leveret::Channel;
use leveret_tests::*;
use tokio::{task::yield_now, time::Instant};

use crate::{connect_and_declare_queue, create_builder, start_broker};

const MAX_COALESCE_DELAY: Duration = Duration::from_millis(2);

/// Publishes `count` messages and yields after each, so that the driver task runs as it would with
/// a publisher on another thread.
async fn publish_with_yields(channel: &Channel, count: usize) {
    for _ in 0..count {
        channel.publish("", "q", "m").pipelined().await.unwrap();
        yield_now().await;
    }
}

#[tokio::test(start_paused = true)]
async fn few_pipelined_publishes_are_written_immediately_and_a_burst_within_the_delay() {
    let broker = start_broker().await;
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let start = Instant::now();
    publish_with_yields(&channel, 20).await;
    broker.until_ready("q", 20).await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);

    publish_with_yields(&channel, 200).await;
    assert!(broker.messages("q").unwrap().len() < 100, "the writes were not coalesced");
    broker.until_ready("q", 220).await.unwrap();
    assert!(start.elapsed() <= MAX_COALESCE_DELAY);
}

#[tokio::test(start_paused = true)]
async fn awaited_operation_during_a_burst_flushes_without_waiting_for_the_timer() {
    let broker = start_broker().await;
    let (connection, channel) =
        connect_and_declare_queue(create_builder(&broker).max_in_flight(150)).await;
    let start = Instant::now();
    publish_with_yields(&channel, 400).await;
    channel.publish("", "q", "awaited").await.unwrap();
    channel.publish("", "q", "awaited later").pipelined().await.unwrap().await.unwrap();
    publish_with_yields(&channel, 10).await;
    channel.flush().await.unwrap();
    publish_with_yields(&channel, 10).await;
    channel.close().await.unwrap();
    publish_with_yields(&connection.channel().await.unwrap(), 10).await;
    connection.close().await.unwrap();
    assert_eq!((broker.messages("q").unwrap().len(), start.elapsed()), (432, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn ack_coalescing_is_bounded_and_never_starves_a_consumer() {
    for prefetch in [1, 3, 8, 1000] {
        let broker = start_broker().await;
        let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
        let mut consumer = channel.consume("q").prefetch(prefetch).await.unwrap();
        let publisher = connect_and_declare_queue(create_builder(&broker)).await.1;
        let start = Instant::now();
        for _ in 0..200 {
            publisher.publish("", "q", "m").await.unwrap();
            receive_next(&mut consumer).await.ack().unwrap();
        }
        assert_eq!(start.elapsed(), Duration::ZERO, "at a prefetch of {prefetch}");
        broker.until_empty("q").await.unwrap();
        assert!(start.elapsed() <= MAX_COALESCE_DELAY);
        assert!(
            prefetch < 1000 || start.elapsed() > Duration::ZERO,
            "the writes were not coalesced"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn close_flushes_coalesced_acks() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    publish_numbers(&channel, "q", 0..200).await;
    let mut consumer = channel.consume("q").prefetch(1000).await.unwrap();
    for _ in 0..200 {
        receive_next(&mut consumer).await.ack().unwrap();
        yield_now().await;
    }
    connection.close().await.unwrap();
    assert!(broker.messages("q").unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn unconfirmed_publishes_are_coalesced_only_in_a_large_burst() {
    let broker = start_broker().await;
    let (connection, _) = connect_and_declare_queue(create_builder(&broker)).await;
    let channel = connection.channel().unconfirmed().await.unwrap();
    let start = Instant::now();
    publish_with_yields(&channel, 400).await;
    broker.until_ready("q", 400).await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);

    publish_with_yields(&channel, 400).await;
    broker.until_ready("q", 800).await.unwrap();
    assert!(start.elapsed() > Duration::ZERO && start.elapsed() <= MAX_COALESCE_DELAY);
}
