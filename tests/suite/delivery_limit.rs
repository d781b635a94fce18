//! Tests that a quorum queue's delivery limit drops no message, and that the client causes no
//! redeliveries that count toward it.

use std::time::Duration;

use leveret::{Connection, QueueSpec};
use leveret_tests::*;

/// More than RabbitMQ 4's default delivery limit.
const REQUEUE_COUNT: usize = 25;

#[tokio::test]
async fn quorum_queue_and_its_retry_and_parked_queues_survive_many_requeues() {
    let fixture = TestFixture::start().await;
    fixture
        .declare_topology(QueueSpec::new("work").quorum().retry([Duration::from_secs(3600)]))
        .await;
    let queue_without_retry = fixture.declare_queue_with("plain", |spec| spec.quorum()).await;
    for queue in [
        queue_without_retry,
        fixture.register_name("work.retry.1h"),
        fixture.register_name("work.parked"),
    ] {
        fixture.channel.publish("", &queue, "m").await.unwrap();
        for _ in 0..REQUEUE_COUNT {
            receive_next(&mut fixture.channel.consume(&queue).await.unwrap())
                .await
                .requeue()
                .unwrap();
        }
        fixture.wait_for_ready_count(&queue, 1).await;
    }
}

#[tokio::test]
async fn existing_quorum_queue_is_accepted_with_or_without_retry() {
    let fixture = TestFixture::start().await;
    let variants: [fn(QueueSpec) -> QueueSpec; 3] = [
        |spec| spec.default_delivery_limit(),
        |spec| spec,
        |spec| spec.retry([Duration::from_secs(1)]),
    ];
    for (index, create_existing) in variants.into_iter().enumerate() {
        let spec = QueueSpec::new(format!("q{index}")).quorum();
        let (connection, channel) = fixture.declare_topology(create_existing(spec.clone())).await;
        for create_variant in variants {
            channel.declare(fixture.register_topology(create_variant(spec.clone()))).await.unwrap();
            assert_eq!(connection.verify(create_variant(spec.clone())).await.unwrap(), []);
        }
        let error = channel.declare(spec.delivery_limit(3)).await.unwrap_err();
        assert_eq!(error.code(), Some(406));
    }
}

#[tokio::test]
async fn requeued_message_is_parked_if_an_existing_queue_has_the_default_limit() {
    let fixture = TestFixture::start().await;
    let queue =
        fixture.declare_queue_with("q", |spec| spec.quorum().default_delivery_limit()).await;
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.await.unwrap();
    connection.declare(QueueSpec::new(&queue).quorum()).await.unwrap();
    let mut events = connection.events();
    proxy.disconnect();
    let is_recovery_result =
        |event: &_| matches!(event, leveret::Event::Recovered | leveret::Event::RestoreFailed(_));
    assert!(matches!(
        wait_for_event(&mut events, is_recovery_result).await,
        leveret::Event::Recovered
    ));

    fixture.channel.publish("", &queue, "m").await.unwrap();
    let mut consumer = connection.channel().await.unwrap().consume(&queue).await.unwrap();
    tokio::spawn(async move {
        while let Some(Ok(delivery)) = consumer.next().await {
            delivery.requeue().unwrap();
        }
    });
    fixture.wait_for_ready_count(&fixture.register_name("q.parked"), 1).await;
}

#[tokio::test]
async fn channel_errors_cause_no_redeliveries_to_the_channels_consumers() {
    let fixture = TestFixture::start().await;
    let queue =
        fixture.declare_queue_with("q", |spec| spec.quorum().default_delivery_limit()).await;
    publish_numbers(&fixture.channel, &queue, 0..100).await;
    let channel = Connection::connect(&fixture.url).await.unwrap().channel().await.unwrap();
    let fetched = channel.get(&queue).await.unwrap().unwrap();
    let (mut consumer, missing) =
        (channel.consume(&queue).await.unwrap(), fixture.register_name("missing"));
    for _ in 0..REQUEUE_COUNT {
        assert_eq!(channel.publish(&missing, "", "m").await.unwrap_err().code(), Some(404));
        assert_eq!(channel.check_queue(&missing).await.unwrap_err().code(), Some(404));
        assert_eq!(channel.consume(&missing).await.unwrap_err().code(), Some(404));
    }
    assert!(!fetched.is_stale());
    assert_eq!(channel.get(&missing).await.unwrap_err().code(), Some(404));
    for number in 1..100 {
        let delivery = receive_next(&mut consumer).await;
        assert!(!delivery.redelivered() && delivery.text() == number.to_string(), "{delivery:?}");
        delivery.ack().unwrap();
    }
}

#[tokio::test]
async fn methods_are_ordered_after_earlier_publishes_acks_and_cancels() {
    let fixture = TestFixture::start().await;
    let (queue, channel) = (
        fixture.declare_queue("q").await,
        fixture.connection.channel().unconfirmed().await.unwrap(),
    );
    for _ in 0..20 {
        channel.publish("", &queue, "m").await.unwrap();
        channel.get(&queue).await.unwrap().unwrap().requeue().unwrap();
        assert_eq!(channel.purge(&queue).await.unwrap(), 1);
        drop(channel.consume(&queue).await.unwrap());
        assert_eq!(channel.check_queue(&queue).await.unwrap().consumer_count(), 0);
    }
}
