//! Tests that a resumed stream consumer skips no message, or reports that it cannot continue.

use leveret::{Consumer, ErrorKind, Event, Events, QueueSpec};
use leveret_tests::*;

/// Consumes `stream` by name, on a connection through a `FaultProxy`.
async fn start_consumer(
    fixture: &TestFixture,
    stream: &str,
    offset: Option<&str>,
) -> (Consumer, Events, FaultProxy) {
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.await.unwrap();
    let channel = connection.channel().await.unwrap();
    let consume = offset
        .into_iter()
        .fold(channel.consume(stream), |consume, offset| consume.stream_offset(offset));
    (consume.await.unwrap(), connection.events(), proxy)
}

async fn disconnect(proxy: &FaultProxy, events: &mut Events) {
    proxy.refuse_connections();
    wait_for_event(events, |event| matches!(event, Event::Lost(_))).await;
}

#[tokio::test]
async fn consumer_with_no_delivery_receives_what_was_published_during_the_outage() {
    for (offset, old_count) in
        [(None, 0), (None, 3), (Some("next"), 3), (Some("last"), 0), (Some("1s"), 0)]
    {
        let fixture = TestFixture::start().await;
        let stream = fixture.declare_queue_with("s", |spec| spec.stream()).await;
        publish_numbers(&fixture.channel, &stream, 0..old_count).await;
        let (mut consumer, mut events, proxy) = start_consumer(&fixture, &stream, offset).await;
        disconnect(&proxy, &mut events).await;
        for number in old_count..old_count + 3 {
            publish_numbers(&fixture.channel, &stream, number..number + 1).await;
        }
        proxy.accept_connections();
        let first_offset = receive_next(&mut consumer).await.stream_offset().unwrap();
        assert!(first_offset <= old_count as u64, "from {offset:?}");
        for expected in first_offset + 1..old_count as u64 + 3 {
            assert_eq!(receive_next(&mut consumer).await.stream_offset(), Some(expected));
        }
    }
}

#[tokio::test]
async fn idle_consumer_of_another_queue_type_resumes_without_a_channel_error() {
    for create_spec in [QueueSpec::classic, QueueSpec::quorum] {
        let fixture = TestFixture::start().await;
        let queue = fixture.declare_queue_with("q", create_spec).await;
        let (mut consumer, mut events, proxy) = start_consumer(&fixture, &queue, None).await;
        disconnect(&proxy, &mut events).await;
        fixture.channel.publish("", &queue, "m").header("x-stream-offset", 7).await.unwrap();
        proxy.accept_connections();
        assert!(matches!(await_with_timeout(events.next()).await, Some(Event::Recovered)));
        assert_eq!(receive_next(&mut consumer).await.text(), "m");
    }
}

#[tokio::test]
async fn consumer_reports_a_stream_that_was_recreated() {
    let fixture = TestFixture::start().await;
    let stream = fixture.declare_queue_with("s", |spec| spec.stream()).await;
    publish_numbers(&fixture.channel, &stream, 0..1).await;
    let (mut consumer, mut events, proxy) = start_consumer(&fixture, &stream, Some("first")).await;
    receive_next(&mut consumer).await.ack().unwrap();
    disconnect(&proxy, &mut events).await;
    fixture.channel.delete_queue(&stream).await.unwrap();
    fixture.declare_queue_with("s", |spec| spec.stream()).await;
    publish_numbers(&fixture.channel, &stream, 0..3).await;
    proxy.accept_connections();
    let error = await_with_timeout(consumer.next()).await.unwrap().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Cancelled && error.to_string().contains("recreated"),
        "{error}"
    );
    assert!(consumer.next().await.is_none());
}

#[tokio::test]
async fn refused_stream_offset_does_not_requeue_other_deliveries_on_a_shared_channel() {
    let fixture = TestFixture::start().await;
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.await.unwrap();
    // The consumers of a transactional channel share one AMQP channel.
    let channel = connection.channel().transactional().await.unwrap();
    let queue = fixture.declare_queue_with("busy", QueueSpec::quorum).await;
    publish_numbers(&fixture.channel, &queue, 0..1).await;
    let mut consumer = channel.consume(&queue).await.unwrap();
    let _unsettled = receive_next(&mut consumer).await;
    let mut idle_consumers = Vec::new();
    for name in ["idle1", "idle2", "idle3"] {
        idle_consumers.push(channel.consume(fixture.declare_queue(name).await).await.unwrap());
    }
    let mut events = connection.events();
    proxy.disconnect();
    wait_for_event(&mut events, |event| matches!(event, Event::Recovered)).await;
    let redelivery = receive_next(&mut consumer).await;
    assert_eq!(redelivery.header("x-delivery-count").unwrap().as_i64(), Some(1));
}

#[tokio::test]
async fn stream_delivery_is_not_stale_after_a_disconnect() {
    let fixture = TestFixture::start().await;
    let stream = fixture.declare_queue_with("s", |spec| spec.stream()).await;
    publish_numbers(&fixture.channel, &stream, 0..1).await;
    let (mut consumer, mut events, proxy) = start_consumer(&fixture, &stream, Some("first")).await;
    let delivery = receive_next(&mut consumer).await;
    disconnect(&proxy, &mut events).await;
    assert!(!delivery.is_stale());
}
