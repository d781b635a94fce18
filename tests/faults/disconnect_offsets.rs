//! Repeats a scenario with a disconnect injected at each byte offset of its traffic.

use std::collections::BTreeSet;

use leveret::{ErrorKind, ExchangeSpec, QueueSpec, Received, Settled, Topology};
use leveret_broker::Broker;
use leveret_tests::*;

use crate::{create_builder, start_broker};

/// Runs `scenario` once to count the bytes transferred, and then once per byte offset with a
/// disconnect at that offset.
async fn run_with_disconnect_at_each_offset(scenario: impl AsyncFn(&Broker, Option<usize>)) {
    let baseline_broker = start_broker().await;
    scenario(&baseline_broker, None).await;
    let totals = baseline_broker.admin().totals();
    let byte_count = (totals.bytes_received + totals.bytes_sent) as usize;
    assert!(byte_count > 1000);
    for offset in 0..byte_count {
        println!("disconnect at byte offset {offset}");
        let broker = start_broker().await;
        broker.faults().cut_after(offset);
        scenario(&broker, Some(offset)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn publish_consume_and_recovery_tolerate_a_disconnect_at_any_offset() {
    run_with_disconnect_at_each_offset(async |broker, disconnect_offset| {
        let connection = create_builder(broker).wait_for_broker(TEST_TIMEOUT).await.unwrap();
        let channel = connection.channel().await.unwrap();
        let topology =
            Topology::of(ExchangeSpec::fanout("x")).with(QueueSpec::new("q").bind("x", ""));
        channel.declare(topology).await.unwrap();
        let mut exclusive_consumer =
            channel.consume(QueueSpec::server_named().bind("amq.direct", "k")).await.unwrap();
        let mut consumer = channel.consume("q").prefetch(2).await.unwrap();
        for body in ["a", "b", "c"] {
            channel.publish("x", "", body).pipelined().await.unwrap();
        }
        assert_eq!(
            channel.publish("", "nonexistent", "m").await.unwrap_err().kind(),
            ErrorKind::Returned
        );
        channel.flush().await.unwrap();
        let unacked_delivery = receive_next(&mut consumer).await;

        // Force a recovery, so that the injected disconnect can also occur during one.
        let mut events = connection.events();
        broker.faults().cut_connections();
        wait_for_recovery(&mut events).await;
        assert_eq!(unacked_delivery.ack().unwrap(), Settled::Stale);

        let mut received_bodies = BTreeSet::new();
        let consume = async {
            loop {
                let delivery = receive_next(&mut consumer).await;
                received_bodies.insert(delivery.text().to_string());
                delivery.ack().unwrap();
            }
        };
        tokio::select! {
            _ = consume => {}
            empty = broker.until_empty("q") => empty.unwrap(),
        }
        assert_eq!(
            received_bodies,
            ["a", "b", "c"].map(String::from).into(),
            "disconnect at byte offset {disconnect_offset:?}"
        );

        // A disconnect deletes the exclusive queue and its messages, so a second publish may be
        // needed.
        for _ in 0..2 {
            channel.publish("amq.direct", "k", "m").await.unwrap();
            if let Ok(delivery) =
                tokio::time::timeout(TEST_TIMEOUT / 10, exclusive_consumer.next()).await
            {
                delivery.unwrap().unwrap().ack().unwrap();
                assert!(broker.queues().len() <= 2);
                return connection.close().await.unwrap();
            }
        }
        panic!("the server-named queue is not consumed");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn failed_message_is_parked_despite_a_disconnect_at_any_offset() {
    run_with_disconnect_at_each_offset(async |broker, _| {
        let connection = create_builder(broker).wait_for_broker(TEST_TIMEOUT).await.unwrap();
        connection.declare(QueueSpec::new("q")).await.unwrap();
        connection.channel().await.unwrap().publish("", "q", "m").await.unwrap();
        let worker =
            tokio::spawn(connection.worker("q").run(async |_: Received| Err("handler failed")));
        broker.until_empty("q").await.unwrap();
        assert_eq!(
            broker.messages("q.parked").unwrap()[0].text(),
            "m",
            "the message was acked before it was parked"
        );
        connection.close().await.unwrap();
        worker.await.unwrap().unwrap();
    })
    .await;
}
