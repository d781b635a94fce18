//! Tests consumers: settlement, prefetch, cancellation and queue operations.

use futures::StreamExt;
use leveret::{Connection, ErrorKind, QueueSpec, Settled};
use leveret_tests::*;

#[tokio::test]
async fn ack_removes_requeue_redelivers_and_reject_dead_letters() {
    let fixture = TestFixture::start().await;
    let dead_letter_queue = fixture.declare_queue("dead").await;
    let queue =
        fixture.declare_queue_with("q", |spec| spec.dead_letter_queue(&dead_letter_queue)).await;
    publish_numbers(&fixture.channel, &queue, 0..3).await;
    let mut consumer = fixture.channel.consume(&queue).await.unwrap();
    let [first, second, third] = [
        receive_next(&mut consumer).await,
        receive_next(&mut consumer).await,
        receive_next(&mut consumer).await,
    ];
    assert_eq!(
        [first.requeue().unwrap(), second.reject().unwrap(), third.ack().unwrap()],
        [Settled::Queued; 3]
    );
    let redelivery = receive_next(&mut consumer).await;
    assert!(redelivery.redelivered() && redelivery.text() == "0");
    redelivery.ack().unwrap();
    fixture.wait_for_ready_count(&dead_letter_queue, 1).await;
    drop(consumer);
    fixture.channel.recover().await.unwrap();
    assert_eq!(
        (fixture.drain_queue(&queue).await, fixture.drain_queue(&dead_letter_queue).await),
        (vec![], vec!["1".to_owned()])
    );
}

#[tokio::test]
async fn merged_acks_never_include_an_unsettled_delivery() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 600).await;
    let connection = Connection::connect(&fixture.url).await.unwrap();
    let channel = connection.channel().await.unwrap();
    let consumer = channel.consume(&queue).prefetch(600).await.unwrap();
    let mut deliveries: Vec<_> = consumer.take(600).map(Result::unwrap).collect().await;
    fastrand::Rng::with_seed(7).shuffle(&mut deliveries[100..]);
    let mut unacked_deliveries = deliveries.split_off(580);
    for (index, delivery) in deliveries.into_iter().enumerate() {
        delivery.ack().unwrap();
        if index % 50 == 0 {
            tokio::task::yield_now().await;
        }
    }
    connection.close().await.unwrap();
    fixture.wait_for_ready_count(&queue, 20).await;
    unacked_deliveries.sort_by_key(|delivery| delivery.text().to_string().parse::<u32>().unwrap());
    assert_eq!(
        unacked_deliveries.iter().map(|delivery| delivery.text()).collect::<Vec<_>>(),
        fixture.drain_queue(&queue).await
    );
}

#[tokio::test]
async fn consumers_on_one_channel_keep_their_own_prefetch() {
    let fixture = TestFixture::start().await;
    let (first, second) = (
        fixture.declare_populated_queue("a", 10).await,
        fixture.declare_populated_queue("b", 10).await,
    );
    let _consumers = tokio::try_join!(
        fixture.channel.consume(&first).prefetch(2),
        fixture.channel.consume(&second).prefetch(5)
    )
    .unwrap();
    fixture.wait_for_ready_count(&first, 8).await;
    fixture.wait_for_ready_count(&second, 5).await;
}

#[tokio::test]
async fn prefetch_one_dispatches_to_the_idle_consumer_and_unlimited_prefetch_is_round_robin() {
    for (prefetch, expected) in [(1, ["1", "2", "3"]), (0, ["1", "3", "5"])] {
        let fixture = TestFixture::start().await;
        let queue = fixture.declare_queue("q").await;
        let mut slow_consumer = fixture.channel.consume(&queue).prefetch(prefetch).await.unwrap();
        let mut fast_consumer = fixture.channel.consume(&queue).prefetch(prefetch).await.unwrap();
        publish_numbers(&fixture.channel, &queue, 0..6).await;
        let _unacked_delivery = receive_next(&mut slow_consumer).await;
        for body in expected {
            let job = receive_next(&mut fast_consumer).await;
            assert_eq!(job.text(), body);
            job.ack().unwrap();
        }
    }
}

#[tokio::test]
async fn cancelled_consumer_yields_its_buffered_deliveries_and_ends() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 10).await;
    let consumer = fixture.channel.consume(&queue).prefetch(4).await.unwrap();
    fixture.wait_for_ready_count(&queue, 6).await;
    consumer.cancel().await.unwrap();
    assert_eq!(
        await_with_timeout(consumer.map(|delivery| delivery.unwrap().ack()).count()).await,
        4
    );
    assert_eq!(fixture.drain_queue(&queue).await.len(), 6);
}

#[tokio::test]
async fn deleting_the_queue_ends_the_consumer_with_a_cancelled_error() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let mut consumer = fixture.channel.consume(&queue).await.unwrap();
    fixture.channel.delete_queue(&queue).await.unwrap();
    let error = await_with_timeout(consumer.next()).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert!(error.to_string().contains(&format!("'{queue}' was deleted")), "{error}");
    assert!(consumer.next().await.is_none());
}

#[tokio::test]
async fn slow_auto_ack_consumer_buffers_at_most_its_prefetch_and_loses_no_message() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 1000).await;
    let mut consumer = fixture.channel.consume(&queue).auto_ack().await.unwrap();
    assert_eq!(receive_next(&mut consumer).await.text(), "0");
    fixture.wait_for_ready_count(&queue, 1000 - 256 - 1).await;
    drop(consumer);
    fixture.wait_for_ready_count(&queue, 999).await;
}

#[tokio::test]
async fn no_ack_consumer_receives_a_backlog_larger_than_its_buffer_limit() {
    let fixture = TestFixture::start().await;
    let (queue, body) = (fixture.declare_queue("q").await, leveret::Bytes::from(vec![0; 500_000]));
    for _ in 0..40 {
        fixture.channel.publish("", &queue, &body).transient().await.unwrap();
    }
    let channel = Connection::connect(&fixture.url).await.unwrap().channel().await.unwrap();
    let consumer = channel.consume(&queue).no_ack().await.unwrap();
    assert_eq!(await_with_timeout(consumer.take(40).map(Result::unwrap).count()).await, 40);
    channel.close().await.unwrap();
    assert_eq!(fixture.get_queue_counts(&queue).await, Some((0, 0)));
}

#[tokio::test]
async fn exclusive_consumer_causes_other_consumers_to_be_refused() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let _exclusive_consumer =
        fixture.channel.consume(&queue).exclusive().priority(5).await.unwrap();
    let other_channel = fixture.connection.channel().await.unwrap();
    assert_eq!(other_channel.consume(&queue).await.unwrap_err().code(), Some(403));
}

#[tokio::test]
async fn recover_requeues_and_makes_earlier_deliveries_stale() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 2).await;
    let mut consumer = fixture.channel.consume(&queue).await.unwrap();
    let stale_delivery = receive_next(&mut consumer).await;
    fixture.channel.recover().await.unwrap();
    assert_eq!(stale_delivery.ack().unwrap(), Settled::Stale);
    let redelivery = receive_next(&mut consumer).await;
    assert!(redelivery.redelivered() && redelivery.text() == "0");
    assert_eq!(redelivery.ack().unwrap(), Settled::Queued);
}

#[tokio::test]
async fn queues_are_counted_purged_and_deleted() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 3).await;
    assert_eq!(fixture.channel.declare(QueueSpec::new(&queue)).await.unwrap().message_count(), 3);
    assert_eq!(
        fixture.channel.delete_queue(&queue).if_empty().await.unwrap_err().code(),
        Some(406)
    );
    assert_eq!(fixture.channel.purge(&queue).await.unwrap(), 3);
    assert!(fixture.channel.get(&queue).await.unwrap().is_none());
    fixture.channel.publish("", &queue, "m").await.unwrap();
    assert_eq!(fixture.channel.delete_queue(&queue).if_unused().await.unwrap(), 1);
    assert_eq!(fixture.channel.check_queue(&queue).await.unwrap_err().code(), Some(404));
}

#[tokio::test]
async fn deprecated_global_prefetch_is_shared_by_the_channel() {
    let fixture = TestFixture::start().await;
    let (first, second) = (
        fixture.declare_populated_queue("a", 2).await,
        fixture.declare_populated_queue("b", 5).await,
    );
    fixture.channel.global_prefetch(3).await.unwrap();
    let _first = fixture.channel.consume(&first).await.unwrap();
    fixture.wait_for_ready_count(&first, 0).await;
    let _second = fixture.channel.consume(&second).prefetch(10).await.unwrap();
    fixture.wait_for_ready_count(&second, 4).await;
}

#[tokio::test]
async fn close_loses_none_of_a_burst_of_acks_to_a_quorum_queue() {
    for cancel_first in [false, true] {
        let fixture = TestFixture::start().await;
        let queue = fixture.declare_queue_with("q", |spec| spec.quorum()).await;
        publish_numbers(&fixture.channel, &queue, 0..200).await;
        let connection = Connection::connect(&fixture.url).await.unwrap();
        let mut consumer = connection.channel().await.unwrap().consume(&queue).await.unwrap();
        let mut deliveries: Vec<_> =
            consumer.by_ref().take(200).map(Result::unwrap).collect().await;
        if cancel_first {
            consumer.cancel().await.unwrap();
        }
        // The first delivery stays unacked, so that the other acks cannot be merged.
        deliveries.drain(1..).for_each(|delivery| drop(delivery.ack()));
        connection.close().await.unwrap();
        fixture.wait_for_ready_count(&queue, 1).await;
    }
}

#[tokio::test]
async fn server_named_queue_is_deleted_with_the_consumer_that_declared_it() {
    let fixture = TestFixture::start().await;
    let key = fixture.register_name("key");
    let consumer =
        fixture.channel.consume(QueueSpec::server_named().bind("amq.direct", &key)).await.unwrap();
    fixture.channel.publish("amq.direct", &key, "m").await.unwrap();
    drop(consumer);
    wait_until(async || fixture.channel.publish("amq.direct", &key, "m").await.is_err(), true)
        .await;
}

#[tokio::test]
async fn refused_get_does_not_requeue_messages_from_other_queues() {
    let fixture = TestFixture::start().await;
    let (channel, queue) = (&fixture.channel, fixture.declare_queue("q").await);
    publish_numbers(channel, &queue, 0..1).await;
    let delivery = channel.get(&queue).await.unwrap().unwrap();
    let error = channel.get(fixture.register_name("missing")).await.unwrap_err();
    assert_eq!(error.code(), Some(404));
    assert_eq!(delivery.ack().unwrap(), leveret::Settled::Queued);
    assert!(channel.get(&queue).await.unwrap().is_none());
}
