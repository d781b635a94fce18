//! Tests the client from a thread outside the multi-thread runtime's workers, such as `main`.

use std::collections::BTreeSet;

use leveret::{Channel, Connection, ErrorKind};
use leveret_tests::*;
use tokio::runtime::Runtime;

use crate::connect_and_declare_queue;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn single_publishes_bursts_and_acks_recover_from_disconnects() {
    let broker = create_broker_builder().start().await.unwrap();
    let (connection, channel) = connect_and_declare_queue(Connection::builder(broker.url())).await;
    let mut events = connection.events();
    for first in (0..400).step_by(100) {
        broker.faults().cut_after_receiving(300 + 10 * first);
        for number in first..first + 10 {
            await_with_timeout(channel.publish("", "q", number.to_string())).await.unwrap();
        }
        await_with_timeout(publish_numbers(&channel, "q", first + 10..first + 100)).await;
        wait_for_recovery(&mut events).await;
    }
    let mut consumer = channel.consume("q").prefetch(1).await.unwrap();
    broker.faults().cut_after_receiving(1000);
    let mut missing: BTreeSet<_> = (0..400).map(|number| number.to_string()).collect();
    while !missing.is_empty() {
        let delivery = receive_next(&mut consumer).await;
        missing.remove(&delivery.text().to_string());
        delivery.ack().unwrap();
    }
    wait_for_recovery(&mut events).await;
    await_with_timeout(connection.close()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn main_thread_and_task_share_a_connection_and_each_preserves_its_order() {
    let broker = create_broker_builder().start().await.unwrap();
    let (_connection, channel) = connect_and_declare_queue(Connection::builder(broker.url())).await;
    let publish = async |channel: Channel, publisher_id: u8| {
        for number in 0..200_u8 {
            // Every 50th body is larger than the socket accepts in one write.
            let mut body = vec![number; if number % 50 == 7 { 6 << 20 } else { 2 }];
            body[0] = publisher_id;
            channel.publish("", "q", body).await.unwrap();
        }
    };
    let task = tokio::spawn(publish(channel.clone(), 0));
    await_with_timeout(publish(channel, 1)).await;
    await_with_timeout(task).await.unwrap();
    let messages = broker.messages("q").unwrap();
    for publisher_id in [0, 1] {
        let bodies =
            messages.iter().map(|message| &message.body).filter(|body| body[0] == publisher_id);
        assert!(bodies.map(|body| body[body.len() - 1]).eq(0..200));
    }
}

#[test]
fn publish_after_runtime_shutdown_fails_immediately() {
    let (first, second) = (Runtime::new().unwrap(), Runtime::new().unwrap());
    let broker = second.block_on(create_broker_builder().start()).unwrap();
    let (_connection, channel) =
        first.block_on(connect_and_declare_queue(Connection::builder(broker.url())));
    second.block_on(channel.publish("", "q", "from another runtime").into_future()).unwrap();
    drop(first);
    let error = second.block_on(channel.publish("", "q", "m").into_future()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed);
    assert_eq!(broker.messages("q").unwrap().len(), 1);
}
