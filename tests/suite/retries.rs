//! Tests that a retried or parked message keeps its routing key and gets all of its attempts.

use std::time::Duration;

use leveret::{Channel, Connection, ExchangeSpec, Overflow, QueueSpec, Received};
use leveret_tests::*;
use tokio::sync::mpsc;

const DELAY: Duration = Duration::from_millis(10);

/// Returns the queue "work", and the queue "dead" that receives its dead letters whose routing key
/// matches `invoice.*`.
fn create_topology() -> (QueueSpec, QueueSpec) {
    let dead_letter_exchange = ExchangeSpec::topic("dlx");
    let work = QueueSpec::new("work").bind(ExchangeSpec::topic("in"), "#");
    (
        work.dead_letter_exchange(&dead_letter_exchange),
        QueueSpec::new("dead").bind(dead_letter_exchange, "invoice.*"),
    )
}

async fn publish_invoice(channel: &Channel) {
    channel.publish(ExchangeSpec::topic("in"), "invoice.paid", "m").await.unwrap();
}

/// Starts a worker that always fails, and returns the number of each attempt.
fn spawn_failing_worker(connection: &Connection, queue: QueueSpec) -> mpsc::UnboundedReceiver<u32> {
    let (sender, attempts) = mpsc::unbounded_channel();
    tokio::spawn(connection.worker(queue).run(async move |message: Received| {
        sender.send(message.attempt()).unwrap();
        Err("failed")
    }));
    attempts
}

#[tokio::test]
async fn retried_message_reaches_a_topic_dead_letter_exchange() {
    for has_released_delay_queue in [false, true] {
        let fixture = TestFixture::start().await;
        let (work, dead_letter_queue) = create_topology();
        if has_released_delay_queue {
            // The delay queue as version 0.1 declared it. Its dead-lettering replaces the routing
            // key.
            let released = QueueSpec::new("work.retry.10ms").quorum().message_ttl(DELAY);
            let released = released.argument("x-dead-letter-strategy", "at-least-once");
            fixture.register_name("work.retry.10ms.v2");
            fixture
                .declare_topology(
                    released.overflow(Overflow::RejectPublish).dead_letter_queue("work"),
                )
                .await;
        }
        let work = work.retry([DELAY]);
        let (connection, channel) = fixture.declare_topology((&work, dead_letter_queue)).await;
        assert_eq!(connection.verify(&work).await.unwrap(), []);
        let worker = connection.worker(work).reject_instead_of_parking();
        tokio::spawn(worker.run(async |_: Received| Err("failed")));
        publish_invoice(&channel).await;
        let message =
            receive_next(&mut channel.consume(fixture.register_name("dead")).await.unwrap()).await;
        assert_eq!(message.header("leveret-attempts").unwrap().as_i64(), Some(1));
    }
}

#[tokio::test]
async fn message_keeps_its_routing_key_and_id_through_retry_parked() {
    let fixture = TestFixture::start().await;
    let (work, dead_letter_queue) = create_topology();
    let (connection, channel) = fixture.declare_topology((&work, dead_letter_queue)).await;
    fixture.register_name("work.retry.due");
    let recording_queue = channel.declare(QueueSpec::server_named().bind("in", "#")).await.unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let worker = connection.worker(&work).shutdown_on(stopped);
    let worker = tokio::spawn(worker.run(async |_: Received| Err("failed")));
    publish_invoice(&channel).await;
    fixture.wait_for_ready_count(&fixture.register_name("work.parked"), 1).await;
    drop(stop);
    worker.await.unwrap().unwrap();

    assert_eq!(connection.retry_parked(&work).await.unwrap(), 1);
    channel.get(&work).await.unwrap().unwrap().reject().unwrap();
    let message =
        receive_next(&mut channel.consume(fixture.register_name("dead")).await.unwrap()).await;
    let original = channel.get(recording_queue).await.unwrap().unwrap();
    assert_eq!(
        message.properties().message_id().unwrap(),
        original.properties().message_id().unwrap()
    );
}

#[tokio::test]
async fn parked_message_that_is_moved_back_manually_gets_all_attempts() {
    let fixture = TestFixture::start().await;
    let work = QueueSpec::new("work").quorum().retry([DELAY, DELAY]);
    let (connection, channel) = fixture.declare_topology(&work).await;
    let mut attempts = spawn_failing_worker(&connection, work.clone());
    let mut parked =
        channel.consume(fixture.register_name("work.parked")).auto_ack().await.unwrap();
    let mut message = leveret::Envelope::new("m");
    for _ in 0..2 {
        channel.send(&message).queue(&work).await.unwrap();
        message = receive_next(&mut parked).await;
        let mut attempt_numbers = Vec::new();
        attempts.recv_many(&mut attempt_numbers, 10).await;
        assert_eq!(attempt_numbers, [1, 2, 3]);
    }
}

#[tokio::test]
async fn retry_parked_fails_for_a_missing_queue() {
    let fixture = TestFixture::start().await;
    assert_eq!(
        fixture.connection.retry_parked(fixture.register_name("typo")).await.unwrap_err().code(),
        Some(404)
    );
    assert_eq!(fixture.connection.retry_parked(fixture.declare_queue("q").await).await.unwrap(), 0);
}
