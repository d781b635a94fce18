//! Tests transactional channels: commit, rollback, returns and disconnects.

use leveret::{ErrorKind, Outcome};
use leveret_tests::*;

#[tokio::test]
async fn publishes_and_acks_take_effect_only_at_commit() {
    let fixture = TestFixture::start().await;
    let (source, destination) =
        (fixture.declare_populated_queue("from", 1).await, fixture.declare_queue("to").await);
    let channel = fixture.connection.channel().transactional().await.unwrap();
    let mut consumer = channel.consume(&source).await.unwrap();

    receive_next(&mut consumer).await.ack().unwrap();
    channel.publish("", &destination, "rolled back").await.unwrap();
    channel.rollback().await.unwrap();

    let redelivery = receive_next(&mut consumer).await;
    assert!(redelivery.redelivered());
    redelivery.ack().unwrap();
    channel.publish("", &destination, "committed").await.unwrap();
    assert_eq!(channel.check_queue(&destination).await.unwrap().message_count(), 0);
    channel.commit().await.unwrap();
    channel.close().await.unwrap();
    assert_eq!(
        [fixture.drain_queue(&source).await, fixture.drain_queue(&destination).await],
        [vec![], vec!["committed"]]
    );
}

#[tokio::test]
async fn dropped_delivery_is_requeued_without_committing_the_transaction() {
    let fixture = TestFixture::start().await;
    let (source, destination) =
        (fixture.declare_populated_queue("from", 1).await, fixture.declare_queue("to").await);
    let channel = fixture.connection.channel().transactional().await.unwrap();
    drop(channel.get(&source).await.unwrap());
    fixture.wait_for_ready_count(&source, 1).await;

    let delivery = channel.get(&source).await.unwrap();
    channel.publish("", &destination, "never").await.unwrap();
    drop(delivery);
    channel.rollback().await.unwrap();
    fixture.wait_for_ready_count(&source, 1).await;
    assert_eq!(fixture.get_queue_counts(&destination).await, Some((0, 0)));
}

#[tokio::test]
async fn commit_reports_a_returned_message() {
    let fixture = TestFixture::start().await;
    let channel = fixture.connection.channel().transactional().await.unwrap();
    channel.publish("", fixture.register_name("nonexistent"), "m").await.unwrap();
    assert_eq!(channel.commit().await.unwrap_err().kind(), ErrorKind::Returned);
    channel.commit().await.unwrap();
}

#[tokio::test]
async fn open_transaction_fails_atomically_on_a_disconnect() {
    let fixture = TestFixture::start().await;
    let (source, destination) =
        (fixture.declare_populated_queue("from", 1).await, fixture.declare_queue("to").await);
    let (builder, proxy) = fixture.create_proxied_builder();
    let connection = builder.await.unwrap();
    let (channel, mut events) =
        (connection.channel().transactional().await.unwrap(), connection.events());

    channel.publish("", &destination, "before").await.unwrap();
    proxy.disconnect();
    wait_for_recovery(&mut events).await;
    assert!(channel.publish("", &destination, "after").await.is_err());
    assert_eq!(channel.commit().await.unwrap_err().outcome(), Some(Outcome::NotSent));

    // The message will be redelivered, so the publish derived from it must not be committed.
    let delivery = channel.get(&source).await.unwrap().unwrap();
    proxy.disconnect();
    wait_for_recovery(&mut events).await;
    channel.publish("", &destination, "made from a stale delivery").await.unwrap();
    delivery.ack().unwrap();
    assert!(channel.commit().await.is_err());

    channel.publish("", &destination, "next").await.unwrap();
    channel.commit().await.unwrap();
    assert_eq!(fixture.drain_queue(&destination).await, ["next"]);
}
