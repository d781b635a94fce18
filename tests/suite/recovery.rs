//! Tests connection recovery after disconnects that a `FaultProxy` injects.

use std::{collections::BTreeSet, time::Duration};

use leveret::{
    Channel, Connection, ErrorKind, Event, Events, ExchangeSpec, Outcome, QueueSpec, Settled,
    Status,
};
use leveret_tests::*;

async fn connect_through_proxy(fixture: &TestFixture) -> (Connection, Channel, Events, FaultProxy) {
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.await.unwrap();
    let (channel, events) = (connection.channel().await.unwrap(), connection.events());
    (connection, channel, events, proxy)
}

async fn wait_for_connection_loss(events: &mut Events) {
    wait_for_event(events, |event| matches!(event, Event::Lost(_))).await;
}

#[tokio::test]
async fn handles_stay_usable_across_disconnects_and_no_confirmed_message_is_lost() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let (_connection, channel, _, proxy) = connect_through_proxy(&fixture).await;
    let mut consumer = channel.consume(&queue).prefetch(50).await.unwrap();
    let mut received_bodies = BTreeSet::new();
    let consume = async {
        while received_bodies.len() < 3000 {
            let delivery = receive_next(&mut consumer).await;
            if received_bodies.insert(delivery.text().to_string())
                && received_bodies.len() % 500 == 250
            {
                proxy.disconnect();
            }
            delivery.ack().unwrap();
        }
    };
    tokio::join!(publish_numbers(&channel, &queue, 0..3000), consume);
}

#[tokio::test]
async fn publishes_during_an_outage_wait_and_preserve_order() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let (connection, channel, mut events, proxy) = connect_through_proxy(&fixture).await;
    proxy.refuse_connections();
    wait_for_connection_loss(&mut events).await;
    assert_eq!(connection.status(), Status::Recovering);
    let first = channel.publish("", &queue, "first").pipelined().await.unwrap();
    let second = channel.publish("", &queue, "second").pipelined().await.unwrap();
    proxy.accept_connections();
    tokio::try_join!(second, first).unwrap();
    assert_eq!(fixture.drain_queue(&queue).await, ["first", "second"]);
}

#[tokio::test]
async fn fail_fast_and_no_resend_fail_a_publish_instead_of_waiting_or_resending() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.fail_fast().no_resend().await.unwrap();
    let (channel, mut events) = (connection.channel().await.unwrap(), connection.events());
    let in_flight = channel.publish("", &queue, "m").pipelined().await.unwrap();
    proxy.refuse_connections();
    assert_eq!(await_with_timeout(in_flight).await.unwrap_err().outcome(), Some(Outcome::Unknown));
    let error = channel.publish("", &queue, "m").await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Disconnected, Some(Outcome::NotSent)));
    proxy.accept_connections();
    wait_for_recovery(&mut events).await;
    channel.publish("", &queue, "m").await.unwrap();
}

#[tokio::test]
async fn disconnect_without_recovery_closes_the_connection_and_consumers_with_the_cause() {
    let fixture = TestFixture::start().await;
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.no_recovery().await.unwrap();
    let mut consumer = connection
        .channel()
        .await
        .unwrap()
        .consume(fixture.declare_queue("q").await)
        .await
        .unwrap();
    proxy.disconnect();
    assert_eq!(await_with_timeout(connection.closed()).await.kind(), ErrorKind::Disconnected);
    assert_eq!(consumer.next().await.unwrap().unwrap_err().kind(), ErrorKind::Disconnected);
    assert!(consumer.next().await.is_none());
}

#[tokio::test]
async fn ack_of_a_delivery_from_before_a_disconnect_is_stale_and_not_sent() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 1).await;
    let (connection, channel, _, proxy) = connect_through_proxy(&fixture).await;
    let mut consumer = channel.consume(&queue).await.unwrap();
    let old = receive_next(&mut consumer).await;
    proxy.disconnect();
    // The redelivery has the same delivery tag as `old`.
    let _redelivery = receive_next(&mut consumer).await;
    assert!(old.is_stale());
    assert_eq!(old.ack().unwrap(), Settled::Stale);
    connection.close().await.unwrap();
    fixture.wait_for_ready_count(&queue, 1).await;
}

#[tokio::test]
async fn server_named_queue_is_redeclared_without_leaks_after_each_disconnect() {
    let fixture = TestFixture::start().await;
    let exchange = fixture.register_name("x");
    let (_connection, channel, mut events, proxy) = connect_through_proxy(&fixture).await;
    channel.declare(ExchangeSpec::fanout(&exchange).auto_delete()).await.unwrap();
    let queue = channel.declare(QueueSpec::server_named().bind(&exchange, "")).await.unwrap();
    let mut consumer = channel.consume(&queue).await.unwrap();
    for iteration in 0..10 {
        let old = queue.name();
        proxy.disconnect();
        wait_for_recovery(&mut events).await;
        assert_ne!(queue.name(), old);
        wait_until(async || fixture.channel.check_queue(&old).await.unwrap_err().code(), Some(404))
            .await;
        fixture.channel.publish(&exchange, "", iteration.to_string()).await.unwrap();
        assert_eq!(receive_next(&mut consumer).await.text(), iteration.to_string());
        assert_eq!(channel.check_queue(queue.name()).await.unwrap().consumer_count(), 1);
    }
    channel.delete_queue(queue.name()).await.unwrap();
    assert!(await_with_timeout(consumer.next()).await.is_some());
}

#[tokio::test]
async fn durable_server_named_queue_keeps_its_name_and_messages() {
    let fixture = TestFixture::start().await;
    let (_connection, channel, mut events, proxy) = connect_through_proxy(&fixture).await;
    let queue = channel.declare(QueueSpec::new("")).await.unwrap();
    channel.publish("", queue.name(), "kept").await.unwrap();
    proxy.disconnect();
    wait_for_recovery(&mut events).await;
    assert_eq!(channel.delete_queue(&queue).await.unwrap(), 1);
}

#[tokio::test]
async fn recovery_restores_declared_entities_but_not_deleted_ones() {
    let fixture = TestFixture::start().await;
    let [exchange, kept, deleted, auto_deleted] =
        ["x", "kept", "deleted", "auto-deleted"].map(|label| fixture.register_name(label));
    let (connection, channel, mut events, proxy) = connect_through_proxy(&fixture).await;
    let temporary_channel = connection.channel().await.unwrap();
    temporary_channel.declare(ExchangeSpec::direct(&exchange)).await.unwrap();
    temporary_channel
        .declare(QueueSpec::new(&kept).bind(&exchange, "kept").bind(&exchange, "unbound"))
        .await
        .unwrap();
    temporary_channel.declare(QueueSpec::new(&deleted).bind(&exchange, "deleted")).await.unwrap();
    temporary_channel.declare(QueueSpec::new(&auto_deleted).auto_delete()).await.unwrap();
    temporary_channel.close().await.unwrap();
    channel.unbind(&kept, &exchange, "unbound").await.unwrap();
    channel.delete_queue(&deleted).await.unwrap();
    channel.consume(&auto_deleted).await.unwrap().cancel().await.unwrap();

    proxy.refuse_connections();
    wait_for_connection_loss(&mut events).await;
    fixture.channel.delete_queue(&kept).await.unwrap();
    fixture.channel.delete_exchange(&exchange).await.unwrap();
    proxy.accept_connections();
    wait_for_recovery(&mut events).await;
    for (key, is_routed) in [("kept", true), ("unbound", false), ("deleted", false)] {
        assert_eq!(channel.publish(&exchange, key, "m").await.is_ok(), is_routed, "{key}");
    }
    assert_eq!(
        (fixture.get_queue_counts(&deleted).await, fixture.get_queue_counts(&auto_deleted).await),
        (None, None)
    );
}

#[tokio::test]
async fn stream_consumer_resumes_at_the_next_offset() {
    let fixture = TestFixture::start().await;
    let stream = fixture.declare_queue_with("s", |spec| spec.stream()).await;
    publish_numbers(&fixture.channel, &stream, 0..100).await;
    let (_connection, channel, _, proxy) = connect_through_proxy(&fixture).await;
    let mut consumer = channel.consume(&stream).stream_offset("first").prefetch(7).await.unwrap();
    for offset in 0..100 {
        let delivery = receive_next(&mut consumer).await;
        assert_eq!(delivery.stream_offset(), Some(offset));
        if offset % 30 == 5 {
            proxy.disconnect();
        }
    }
}

#[tokio::test]
async fn exclusive_queue_locked_by_a_half_open_connection_is_restored_after_it_closes() {
    let fixture = TestFixture::start().await;
    let (exclusive_queue, shared_queue) =
        (fixture.register_name("private"), fixture.declare_queue("shared").await);
    let (_connection, channel, mut events, proxy) = connect_through_proxy(&fixture).await;
    channel.declare(QueueSpec::new(&exclusive_queue).exclusive()).await.unwrap();
    let mut consumer = channel.consume(&exclusive_queue).await.unwrap();
    proxy.disconnect_half_open();
    wait_for_recovery(&mut events).await;
    channel.publish("", &shared_queue, "other queues stay usable").await.unwrap();
    proxy.accept_connections();
    let publish_repeatedly = async {
        loop {
            let _ = fixture
                .channel
                .publish("", &exclusive_queue, "m")
                .expiration(Duration::from_secs(1))
                .await;
        }
    };
    tokio::select! {
        delivery = receive_next(&mut consumer) => assert_eq!(delivery.text(), "m"),
        _ = publish_repeatedly => {}
    }
}

#[tokio::test]
async fn channel_error_does_not_cancel_consumers_even_on_an_auto_delete_queue() {
    let fixture = TestFixture::start().await;
    let exchange = fixture.register_name("x");
    fixture.channel.declare(ExchangeSpec::fanout(&exchange)).await.unwrap();
    let queue =
        fixture.declare_queue_with("q", |spec| spec.auto_delete().bind(&exchange, "")).await;
    let mut consumer = fixture.channel.consume(&queue).await.unwrap();
    assert_eq!(
        fixture.channel.check_queue(fixture.register_name("missing")).await.unwrap_err().code(),
        Some(404)
    );
    fixture.wait_for_consumer_count(&queue, 1).await;
    fixture.channel.publish(&exchange, "", "m").await.unwrap();
    assert_eq!(receive_next(&mut consumer).await.text(), "m");
}

#[tokio::test]
async fn consumer_whose_queue_was_deleted_during_the_outage_ends_with_not_found() {
    let fixture = TestFixture::start().await;
    let (deleted_queue, remaining_queue) = (
        fixture.declare_queue("deleted due to timeout").await,
        fixture.declare_queue("remaining").await,
    );
    let (_connection, channel, mut events, proxy) = connect_through_proxy(&fixture).await;
    let (mut remaining_consumer, mut cancelled_consumer) = (
        channel.consume(&remaining_queue).await.unwrap(),
        channel.consume(&deleted_queue).await.unwrap(),
    );
    proxy.refuse_connections();
    wait_for_connection_loss(&mut events).await;
    fixture.channel.delete_queue(&deleted_queue).await.unwrap();
    proxy.accept_connections();
    assert_eq!(
        await_with_timeout(cancelled_consumer.next()).await.unwrap().unwrap_err().code(),
        Some(404)
    );
    assert!(cancelled_consumer.next().await.is_none());
    channel.publish("", &remaining_queue, "m").await.unwrap();
    assert_eq!(receive_next(&mut remaining_consumer).await.text(), "m");
}
