//! Tests cancel safety: any handle or future may be dropped at any point.

use std::{cell::OnceCell, thread};

use leveret::{Channel, Connection, Event, QueueSpec};
use leveret_tests::*;
use tokio::{runtime::Handle, task::yield_now};

#[tokio::test]
async fn dropped_unsettled_delivery_is_requeued_and_the_consumer_continues() {
    let fixture = TestFixture::start().await;
    let mut consumer = fixture
        .channel
        .consume(fixture.declare_populated_queue("q", 2).await)
        .prefetch(1)
        .await
        .unwrap();
    drop(receive_next(&mut consumer).await);
    let redelivery = receive_next(&mut consumer).await;
    assert!(redelivery.redelivered() && redelivery.text() == "0");
    redelivery.ack().unwrap();
    assert_eq!(receive_next(&mut consumer).await.text(), "1");
}

#[tokio::test]
async fn dropped_consumer_requeues_buffered_deliveries_but_not_yielded_ones() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 50).await;
    let channel = fixture.connection.channel().await.unwrap();
    let mut consumer = channel.consume(&queue).prefetch(20).await.unwrap();
    let retained = receive_next(&mut consumer).await;
    drop((consumer, channel));
    wait_until(async || fixture.get_queue_counts(&queue).await, Some((49, 0))).await;
    retained.ack().unwrap();
    assert_eq!(
        fixture.drain_queue(&queue).await,
        (1..50).map(|n| n.to_string()).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn futures_dropped_at_any_await_point_leak_no_consumer_or_delivery() {
    let fixture = TestFixture::start().await;
    let (queue, destination, other_queue) = (
        fixture.declare_populated_queue("q", 5).await,
        fixture.declare_queue("sink").await,
        fixture.register_name("other"),
    );
    let (channel, round_trip_channel) =
        (&fixture.channel, fixture.connection.channel().await.unwrap());
    let body = vec![7; 300_000];
    // Drop each future before its request is sent, while it is in flight, and after its reply has
    // arrived.
    for (poll_count, wait_mode) in [(1, 0), (1, 1), (1, 2), (2, 1), (2, 2), (3, 1)] {
        let wait_between_polls = async || match wait_mode {
            0 => {}
            1 => yield_now().await,
            _ => round_trip_channel.check_exchange("amq.direct").await.unwrap(),
        };
        poll_then_drop(channel.get(&queue), poll_count, wait_between_polls).await;
        poll_then_drop(
            channel.consume(&queue).prefetch(poll_count as u16),
            poll_count,
            wait_between_polls,
        )
        .await;
        poll_then_drop(
            channel.declare(QueueSpec::new(&other_queue)),
            poll_count,
            wait_between_polls,
        )
        .await;
        poll_then_drop(channel.publish("", &destination, &body), poll_count, wait_between_polls)
            .await;
        poll_then_drop(fixture.connection.channel(), poll_count, wait_between_polls).await;

        assert_eq!(
            channel.check_queue(&queue).await.unwrap().name(),
            queue,
            "check_queue received the reply to a dropped request"
        );
        wait_until(async || fixture.get_queue_counts(&queue).await, Some((5, 0))).await;
    }
    while let Some(message) = channel.get(&destination).auto_ack().await.unwrap() {
        assert!(*message.body() == body);
    }
    fixture.connection.close().await.unwrap();
}

#[tokio::test]
async fn repeatedly_unsettled_quorum_message_is_parked_instead_of_discarded() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue_with("q", |spec| spec.quorum()).await;
    fixture.channel.publish("", &queue, "m").await.unwrap();
    let mut consumer = fixture.channel.consume(&queue).await.unwrap();
    tokio::spawn(async move { while consumer.next().await.is_some() {} });
    fixture.wait_for_ready_count(&fixture.register_name("q.parked"), 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn connection_in_a_thread_local_closes_when_its_thread_exits() {
    thread_local!(static CHANNEL: OnceCell<Channel> = const { OnceCell::new() });
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let connection = Connection::connect(&fixture.url).await.unwrap();
    let (mut events, channel) = (connection.events(), connection.channel().await.unwrap());
    drop(connection);
    let (runtime, name) = (Handle::current(), queue.clone());
    let owner_thread = thread::spawn(move || {
        CHANNEL.with(|retained| {
            // tokio's thread-local is initialized after `CHANNEL`, so it is destroyed first.
            let publish = retained.get_or_init(|| channel).publish("", &name, "m");
            runtime.block_on(publish.into_future()).unwrap();
        });
    });
    wait_for_event(&mut events, |event| matches!(event, Event::Closed(_))).await;
    owner_thread.join().unwrap();
    fixture.wait_for_ready_count(&queue, 1).await;
}
