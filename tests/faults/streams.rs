//! Tests a stream consumer that resumes after a long outage during which the stream changed.

use std::time::Duration;

use leveret::{Event, QueueSpec};
use leveret_tests::*;
use tokio::time::sleep;

use crate::{connect_and_declare_queue, create_builder, start_broker};

const OUTAGE_DURATION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum StreamChange {
    Appended,
    Truncated,
    RecreatedShorter,
}

#[tokio::test(start_paused = true)]
async fn resumed_consumer_skips_no_message_or_reports_the_cause() {
    use StreamChange::*;
    for (change, has_delivery, expected) in [
        (Appended, false, Ok(5)),
        (Appended, true, Ok(6)),
        (Truncated, false, Err("retention has removed")),
        (Truncated, true, Err("retention has removed")),
        (RecreatedShorter, true, Err("recreated")),
    ] {
        let broker = start_broker().await;
        let (_, publisher) = connect_and_declare_queue(create_builder(&broker)).await;
        let spec = QueueSpec::new("s").stream().max_bytes(5000);
        let spec = spec.argument("x-stream-max-segment-size-bytes", 4096);
        publisher.declare(&spec).await.unwrap();
        publish_numbers(&publisher, "s", 0..5).await;
        sleep(OUTAGE_DURATION).await;

        let (connection, channel) = connect_and_declare_queue(
            create_builder(&broker).backoff(2 * OUTAGE_DURATION, 2 * OUTAGE_DURATION),
        )
        .await;
        let mut consumer = channel.consume("s").await.unwrap();
        if has_delivery {
            publish_numbers(&publisher, "s", 5..6).await;
            receive_next(&mut consumer).await.ack().unwrap();
        }
        broker.faults().cut_connections();
        let mut events = connection.events();
        wait_for_event(&mut events, |event| matches!(event, Event::Lost(_))).await;
        if change == RecreatedShorter {
            publisher.delete_queue("s").await.unwrap();
            publisher.declare(&spec).await.unwrap();
        }
        publish_numbers(&publisher, "s", 0..if change == Truncated { 200 } else { 2 }).await;
        wait_for_recovery(&mut events).await;

        match (await_with_timeout(consumer.next()).await.unwrap(), expected) {
            (Ok(delivery), Ok(offset)) => assert_eq!(delivery.stream_offset(), Some(offset)),
            (Err(error), Err(reason)) => assert!(error.to_string().contains(reason), "{error}"),
            (item, _) => panic!("{change:?}, has_delivery={has_delivery}: {item:?}"),
        }
    }
}
