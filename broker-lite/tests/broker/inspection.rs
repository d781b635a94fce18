//! Tests starting a broker, inspecting its state and waiting for conditions.

use std::{collections::HashSet, io, time::Duration};

use leveret_broker::{Binding, Broker, Destination, Disposal, Error, Publication, Published};

use crate::client::{
    TestClient, declare_queue, get_bodies, integer_value, method, start_broker_and_client,
    string_value,
};

#[tokio::test]
async fn a_thousand_brokers_run_concurrently_and_share_no_state() {
    let mut brokers = Vec::new();
    for n in 0..1000 {
        // Most brokers have no TCP listener, to stay under the usual limit of 1,024 file
        // descriptors.
        let builder = if n % 10 == 0 { Broker::builder() } else { Broker::builder().without_tcp() };
        brokers.push(builder.start().await.unwrap());
        declare_queue(&brokers[n], "jobs", []);
        TestClient::connect(&brokers[n])
            .await
            .publish("jobs", n.to_string())
            .round_trip()
            .await
            .unwrap();
    }
    for (n, broker) in brokers.iter().enumerate() {
        assert_eq!(get_bodies(broker, "jobs"), [n.to_string()]);
    }
    let ports: HashSet<_> =
        brokers.iter().step_by(10).map(|broker| broker.amqp_addr().unwrap().port()).collect();
    assert_eq!(ports.len(), 100);
    assert!(brokers[1].url().contains(".invalid/"));
}

#[tokio::test]
async fn a_dropped_broker_closes_and_refuses_connections() {
    let (broker, mut client) = start_broker_and_client().await;
    let connector = broker.in_memory();
    drop(broker);
    assert_eq!(client.receive().await, crate::client::ReceivedMethod::Disconnected);
    assert_eq!(connector().await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn a_listen_error_reports_the_address() {
    let first = Broker::start().await.unwrap();
    let error = Broker::builder().amqp(first.amqp_addr().unwrap()).start().await.unwrap_err();
    assert!(
        matches!(error, Error::Listen { addr, .. } if addr == first.amqp_addr().unwrap()),
        "{error}"
    );
}

#[tokio::test]
async fn inspection_has_no_side_effects() {
    let (broker, mut client) = start_broker_and_client().await;
    client.publish("jobs", "a").publish("jobs", "b").publish("jobs", "c").consume("jobs", 1).await;
    let first = client.receive_delivery().await;
    for _ in 0..2 {
        let jobs = broker.queue("jobs").unwrap();
        assert_eq!((jobs.ready, jobs.unacked, jobs.consumers, jobs.ready_bytes), (2, 1, 1, 2));
        assert_eq!(get_bodies(&broker, "jobs"), ["b", "c"]);
    }
    let (consumer, connection) = (&broker.consumers()[0], &broker.admin().connections()[0]);
    assert_eq!((&*consumer.tag, consumer.unacked, consumer.connection), ("jobs", 1, connection.id));
    assert_eq!(
        (connection.client_name().unwrap(), connection.channels[0].unacked),
        ("peer".into(), 1)
    );

    client.output.ack(1, first.tag, false);
    let second = client.receive_delivery().await;
    assert_eq!((&*second.body, second.redelivered), ("b", false));
    let (counts, totals) = (broker.queue("jobs").unwrap().counts, broker.admin().totals());
    assert_eq!((counts.published, counts.delivered, counts.acked), (3, 2, 1));
    assert_eq!((totals.published, totals.delivered, totals.acked), (3, 2, 1));
}

#[tokio::test]
async fn a_recording_reports_each_route_or_why_a_message_was_unroutable() {
    let (broker, mut client) = start_broker_and_client().await;
    broker.bind(&Binding::new("amq.topic", Destination::Queue("jobs".into()), "order.*")).unwrap();
    let recording = broker.record();
    for (exchange, key) in
        [("amq.topic", "order.new"), ("amq.topic", "order.eu.new"), ("", "job"), ("amq.fanout", "")]
    {
        client.publish_to(exchange, key, &Default::default(), key);
    }
    client.flush().await.unwrap();
    recording.until_published(4).await.unwrap();

    let published = recording.published();
    assert_eq!(published[1].message.text(), "order.eu.new");
    assert_eq!(
        published.iter().map(|recorded| recorded.route.to_string()).collect::<Vec<_>>(),
        [
            "routed to 'jobs'",
            "not routed: no binding of topic exchange 'amq.topic' matches the key 'order.eu.new' \
             (it has 'amq.topic' -> queue 'jobs' by 'order.*')",
            "not routed: the default exchange finds no queue named 'job'",
            "not routed: exchange 'amq.fanout' has no bindings",
        ]
    );
    assert_eq!(broker.route("amq.topic", "order.old").unwrap().queues, ["jobs"]);
    assert_eq!(broker.route("nowhere", "").unwrap_err().code(), 404);
    assert_eq!(get_bodies(&broker, "jobs"), ["order.new"]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_completes_on_the_change_or_times_out_with_the_broker_state() {
    let (broker, mut client) = start_broker_and_client().await;
    client.publish("jobs", "a").consume("jobs", 5).await;
    let tag = client.receive_delivery().await.tag;
    let error = broker.until_empty("jobs").within(Duration::from_secs(3)).await.unwrap_err();
    for expected in ["waited 3s until queue 'jobs' is empty", "0 ready, 1 unacked", "prefetch 5"] {
        assert!(format!("{error:?}").contains(expected), "{error:?}");
    }

    let started = tokio::time::Instant::now();
    client.output.ack(1, tag, false);
    let (wait_result, _) = tokio::join!(broker.until_empty("jobs").into_future(), client.flush());
    wait_result.unwrap();
    client.send(1, method!(queue::Delete { queue: "jobs" })).flush().await.unwrap();
    broker.until_deleted("jobs").await.unwrap();
    drop(client);
    broker.until_connections(0).await.unwrap();
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test]
async fn one_peek_or_get_stops_at_64_mib() {
    let (broker, _) = start_broker_and_client().await;
    let message = Publication::new("", "jobs", vec![0; 16 << 20]);
    for _ in 0..5 {
        broker.publish(&message).await.unwrap();
    }
    assert!(broker.messages("jbos").unwrap_err().to_string().contains("no queue 'jbos'"));
    assert_eq!(
        (broker.peek("jobs", 9).unwrap().len(), broker.messages("jobs").unwrap().len()),
        (4, 5)
    );
    assert_eq!(broker.get("jobs", 9, Disposal::Ack).unwrap().len(), 4);
}

#[tokio::test]
async fn publishing_and_getting_without_a_client_follow_the_same_rules() {
    let broker = Broker::start().await.unwrap();
    declare_queue(
        &broker,
        "one",
        [("x-max-length", integer_value(1)), ("x-overflow", string_value("reject-publish"))],
    );
    for (key, outcome) in
        [("one", Published::Routed), ("one", Published::Nacked), ("two", Published::Unrouted)]
    {
        assert_eq!(broker.publish(&Publication::new("", key, "a")).await, Ok(outcome));
    }
    assert_eq!(
        broker.publish(&Publication::new("", "k".repeat(256), "")).await.unwrap_err().code(),
        406
    );
    assert!(!broker.get("one", 9, Disposal::Requeue).unwrap()[0].redelivered);
    assert!(broker.get("one", 9, Disposal::Ack).unwrap()[0].redelivered);
    assert_eq!(broker.admin().status().memory, 0);
}
