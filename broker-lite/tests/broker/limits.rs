//! Tests malformed input, the documented limits, and slow or misbehaving clients.

use std::time::Duration;

use bytes::Buf;
use leveret_broker::{
    Alarm, Binding, Broker, Destination, PropertiesBuf, Publication, Rules, types::AMQPValue,
};
use leveret_wire::{Body, MAX_NESTING, Publish, protocol::queue::Declare};

use crate::client::{
    GUEST, ReceivedMethod, TestClient, build_table, declare_queue, get_bodies, integer_value,
    method, start_broker_and_client, string_value,
};

/// Sends `basic.publish` and a content header with a body size of `size`, but no body frames.
fn send_content_header(client: &mut TestClient, channel: u8, size: u64) {
    client.output.publish(channel.into(), &Publish::default()).unwrap();
    let (head, size) = ([2, 0, channel, 0, 0, 0, 14, 0, 60, 0, 0], size.to_be_bytes());
    client.output.put(&[&head[..], &size, &[0, 0, 0xCE]].concat());
}

#[tokio::test]
async fn a_body_above_the_limit_is_refused_from_its_header() {
    let (broker, mut client) = start_broker_and_client().await;
    client.publish("jobs", vec![b'x'; 16 << 20]).round_trip().await.unwrap();
    send_content_header(&mut client, 1, (16 << 20) + 1);
    let reason =
        "PRECONDITION_FAILED - message size 16777217 is larger than configured max size 16777216";
    assert_eq!(client.receive().await, ReceivedMethod::ChannelClosed(406, reason.into()));
    assert_eq!(broker.queue("jobs").unwrap().ready_bytes, 16 << 20);
}

#[tokio::test]
async fn the_unfinished_messages_of_a_connection_are_bounded() {
    let (_broker, mut client) = start_broker_and_client().await;
    for channel in 2..=19 {
        client.send(channel, method!(channel::Open)).receive().await;
    }
    client.publish("jobs", "finished, so it no longer counts");
    (2..=18).for_each(|channel| send_content_header(&mut client, channel, 16 << 20));
    client.round_trip().await.unwrap();
    send_content_header(&mut client, 19, 1);
    let ReceivedMethod::ChannelClosed(406, reason) = client.receive().await else {
        panic!("not refused")
    };
    assert!(reason.contains("unfinished messages"), "{reason}");
}

#[tokio::test(start_paused = true)]
async fn concurrent_large_publishes_stop_at_the_memory_limit() {
    let broker = Broker::builder().without_tcp().memory_limit(8 << 20).start().await.unwrap();
    declare_queue(&broker, "jobs", []);
    let mut publishers = tokio::task::JoinSet::new();
    for _ in 0..12 {
        let mut client = TestClient::connect(&broker).await;
        publishers.spawn(async move {
            client.publish("jobs", vec![0; 2 << 20]).flush().await.map(|()| client)
        });
    }
    // The paused clock advances only while the broker is idle.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(broker.queue("jobs").unwrap().ready, 4);
    assert!(broker.admin().totals().bytes_received < 12 << 20);
    for _ in 0..2 {
        broker.purge("jobs").unwrap();
        broker.until_ready("jobs", 4).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_body_delays_only_large_publishes_and_only_for_ten_seconds() {
    let broker = Broker::builder().without_tcp().memory_limit(8 << 20).start().await.unwrap();
    declare_queue(&broker, "jobs", []);
    let (mut stalled_client, mut client) =
        (TestClient::connect(&broker).await, TestClient::connect(&broker).await);
    stalled_client.send(2, method!(channel::Open)).receive().await;
    send_content_header(&mut stalled_client, 2, 2 << 20);
    stalled_client.round_trip().await.unwrap();

    let started = tokio::time::Instant::now();
    client.publish("jobs", "small").round_trip().await.unwrap();
    assert_eq!(started.elapsed(), Duration::ZERO);
    client.publish("jobs", vec![0; 2 << 20]).round_trip().await.unwrap();
    assert_eq!(started.elapsed(), Duration::from_secs(10));
}

#[tokio::test]
async fn tables_nest_up_to_the_limit() {
    let build_nested_table = |depth| {
        let prefix_length =
            |entries: Vec<u8>| [&(entries.len() as u32).to_be_bytes()[..], &entries].concat();
        (1..depth).fold(prefix_length(Vec::new()), |inner, _| {
            prefix_length([b"\x01kF", &inner[..]].concat())
        })
    };
    for (depth, code) in [(MAX_NESTING, None), (MAX_NESTING + 1, Some(501)), (5000, Some(501))] {
        let (broker, mut client) = start_broker_and_client().await;
        client.output.publish(1, &Publish { routing_key: b"jobs", ..Publish::default() }).unwrap();
        client.output.content(
            1,
            &[&[0x20, 0][..], &build_nested_table(depth)].concat(),
            Body::Borrowed(b""),
            131_072,
        );
        assert_eq!(
            client.round_trip().await.err().and_then(|received| received.code()),
            code,
            "headers, {depth}"
        );

        let mut client = TestClient::connect(&broker).await;
        let payload = [&b"\0\x32\0\x0a\0\0\x01q\x10"[..], &build_nested_table(depth)].concat();
        client.output.put(
            &[&[1, 0, 1][..], &(payload.len() as u32).to_be_bytes(), &payload, &[0xCE]].concat(),
        );
        assert_eq!(
            client.round_trip().await.err().and_then(|received| received.code()),
            code,
            "arguments, {depth}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_handshake_times_out_after_ten_seconds() {
    let (broker, _) = start_broker_and_client().await;
    let (mut slow, started) =
        (TestClient::open_transport(&broker).await, tokio::time::Instant::now());
    slow.output.put(b"AMQP");
    assert_eq!(slow.receive().await, ReceivedMethod::Disconnected);
    assert_eq!(started.elapsed(), Duration::from_secs(10));
}

/// A backtracking matcher would try about 10^20 alternatives here, and would not terminate.
#[tokio::test]
async fn matching_many_wildcards_against_a_long_key_terminates() {
    let (broker, _) = start_broker_and_client().await;
    for pattern in ["#.#.#.#.#.#.a".into(), "#.".repeat(60) + "a", "#.b.".repeat(30) + "a"] {
        broker
            .bind(&Binding::new("amq.topic", Destination::Queue("jobs".into()), pattern))
            .unwrap();
    }
    assert_eq!(broker.route("amq.topic", &("b.".repeat(119) + "b")).unwrap().bindings.len(), 0);
    assert_eq!(broker.route("amq.topic", &("b.".repeat(119) + "a")).unwrap().bindings.len(), 3);
}

/// Each case takes minutes if matching is repeated for every routing key or header.
#[tokio::test]
async fn routing_a_message_with_thousands_of_keys_or_headers_terminates() {
    let (broker, _) = start_broker_and_client().await;
    let build_binding =
        |source, key: &str| Binding::new(source, Destination::Queue("jobs".into()), key);
    let mut any = build_binding("amq.match", "");
    let mut headers = Publication::new("amq.match", "", "");
    let name = |n: usize| format!("{n:05}");
    any.arguments.insert("x-match".into(), string_value("any"));
    for n in 0..12_000 {
        any.arguments.insert(name(n).into(), AMQPValue::Void);
    }
    let entries: Vec<_> =
        (6000..12_000).flat_map(|n| format!("\x05{}V", name(n)).into_bytes()).collect();
    headers.properties.set(leveret_broker::Property::Headers, &entries).unwrap();
    broker.bind(&any).unwrap();

    broker.bind(&build_binding("amq.topic", &("#.".repeat(127) + "a"))).unwrap();
    let mut hashes = Publication::new("amq.topic", "a", "");
    hashes.properties.set_header(b"CC", &vec![".".repeat(255); 480][..]).unwrap();

    for n in 0..2000 {
        let mut binding = build_binding("amq.direct", "");
        binding.arguments.insert("n".into(), integer_value(n));
        broker.bind(&binding).unwrap();
    }
    let mut repeats = Publication::new("amq.direct", "", "");
    repeats.properties.set_header(b"CC", &vec![""; 25_000][..]).unwrap();

    for (message, matched) in [(headers, 1), (hashes, 1), (repeats, 2000)] {
        assert_eq!(broker.route_of(&message).unwrap().bindings.len(), matched);
    }
}

#[tokio::test]
async fn headers_count_towards_the_buffer_limit_of_a_stalled_consumer() {
    let (broker, mut stalled) = start_broker_and_client().await;
    let mut message = Publication::new("", "jobs", "");
    message.properties.set_header(b"long", "x".repeat(100_000)).unwrap();
    for _ in 0..100 {
        broker.publish(&message).await.unwrap();
    }
    stalled.consume("jobs", 0).await;
    let unacked_count = broker.queue("jobs").unwrap().unacked;
    assert!((1..30).contains(&unacked_count), "{unacked_count}");
}

#[tokio::test]
async fn a_stalled_consumer_has_few_unacked_messages_and_blocks_no_other_client() {
    let (broker, mut stalled) = start_broker_and_client().await;
    stalled.consume("jobs", 0).await;
    let (mut publisher, mut consumer) =
        (TestClient::connect(&broker).await, TestClient::connect(&broker).await);
    (0..20_000)
        .fold(&mut publisher, |client, _| client.publish("jobs", [b'x'; 1024]))
        .round_trip()
        .await
        .unwrap();
    let unacked_count = broker.queue("jobs").unwrap().unacked;
    assert!(unacked_count < 2000, "{unacked_count}");

    consumer.consume("jobs", 0).await;
    for _ in unacked_count..20_000 {
        consumer.receive_delivery().await;
    }
    drop(stalled);
    for _ in 0..unacked_count {
        consumer.receive_delivery().await;
    }
}

#[tokio::test]
async fn the_memory_limit_blocks_publishers_until_consumers_drain() {
    let broker = Broker::builder().memory_limit(1 << 20).start().await.unwrap();
    declare_queue(&broker, "jobs", []);
    let (mut publisher, mut consumer) =
        (TestClient::connect(&broker).await, TestClient::connect(&broker).await);
    (0..4000).fold(&mut publisher, |client, _| client.publish("jobs", [b'x'; 1024]));
    let publish_task = tokio::spawn(async move { (publisher.receive().await, publisher) });
    broker.until("the alarm", || broker.admin().status().alarms == [Alarm::Memory]).await.unwrap();
    assert!(broker.admin().status().memory < 2 << 20);

    consumer.consume("jobs", 100).await;
    for _ in 0..4000 {
        let tag = consumer.receive_delivery().await.tag;
        consumer.output.ack(1, tag, false);
    }
    consumer.round_trip().await.unwrap();
    let blocked = method!(connection::Blocked { reason: "low on memory" });
    assert_eq!(publish_task.await.unwrap().0, ReceivedMethod::Other(blocked));
    assert_eq!(broker.admin().status().memory, 0);
}

/// A panic would end the connection's task without releasing its messages properly. This test
/// detects one as a disconnect without `connection.close`.
#[tokio::test(start_paused = true)]
async fn corruption_of_any_byte_of_a_session_affects_only_its_connection() {
    let (broker, mut unaffected_client) = start_broker_and_client().await;
    let mut properties = PropertiesBuf::persistent();
    properties.set_header(b"CC", ["other"]).unwrap();
    let arguments = build_table([
        ("x-max-length", integer_value(1)),
        ("x-dead-letter-exchange", string_value("amq.topic")),
    ]);
    let mut script = TestClient::open_transport(&broker).await;
    script.send(1, method!(queue::Declare { queue: "q", exclusive: true, arguments: arguments }));
    script.send(1, method!(queue::Bind { exchange: "amq.topic", routing_key: "#" }));
    script.send(1, method!(confirm::Select)).publish_to("amq.topic", "a.b", &properties, "body");
    script.publish("q", "more").send(1, method!(basic::Get)).output.nack(1, 1, true, false);
    script.send(1, method!(basic::Consume));
    let script = script.output.copy_to_bytes(script.output.len());

    let mut rng = fastrand::Rng::with_seed(3);
    for index in (0..script.len()).flat_map(|index| [index; 4]) {
        let (mut corrupted, mut client) = (script.to_vec(), TestClient::connect(&broker).await);
        corrupted[index] =
            [0, 1, 255, rng.u8(..), corrupted[index] ^ 1 << rng.u8(..8)][rng.usize(..5)];
        client.output.put(&corrupted);
        while let Ok(received) =
            tokio::time::timeout(Duration::from_secs(1), client.receive()).await
        {
            assert_ne!(
                received,
                ReceivedMethod::Disconnected,
                "byte {index} as {}",
                corrupted[index]
            );
            if matches!(received, ReceivedMethod::ConnectionClosed(..)) {
                break;
            }
        }
        drop(client);
        broker.until_connections(1).await.unwrap();
    }
    unaffected_client.publish("jobs", "fine").round_trip().await.unwrap();
    assert_eq!(get_bodies(&broker, "jobs"), ["fine"]);
}

#[tokio::test]
async fn the_rules_of_4_3_refuse_what_4_2_only_deprecates() {
    let build_declare = |durable, arguments| {
        let declare = Declare { queue: "q".into(), durable, arguments, ..Declare::default() };
        crate::client::IntoClass::into_class(leveret_wire::protocol::queue::AMQPMethod::Declare(
            declare,
        ))
    };
    for (method, code) in [
        (build_declare(false, build_table([])), Some(541)),
        (build_declare(true, build_table([("x-queue-mode", string_value("lazy"))])), None),
        (build_declare(true, build_table([("x-queue-version", integer_value(1))])), Some(406)),
        (
            build_declare(
                true,
                build_table([("x-queue-master-locator", string_value("client-local"))]),
            ),
            Some(541),
        ),
        (method!(basic::Qos { prefetch_count: 1u16, global: true }), None),
        (method!(queue::Declare { exclusive: true }), None),
        (build_declare(true, build_table([])), None),
    ] {
        for (rules, code) in [(Rules::RabbitMq4_2, None), (Rules::RabbitMq4_3, code)] {
            let broker = Broker::builder().rules(rules).start().await.unwrap();
            let reply = TestClient::connect(&broker).await.call(method.clone()).await;
            assert_eq!(
                reply.err().and_then(|received| received.code()),
                code,
                "{rules:?}, {method:?}"
            );
        }
    }
}

#[tokio::test]
async fn invalid_limits_are_refused_at_start() {
    for builder in [
        Broker::builder().frame_max(4096),
        Broker::builder().channel_max(0),
        Broker::builder().max_message_size(1 << 30),
        Broker::builder().vhost(""),
    ] {
        assert!(builder.start().await.is_err());
    }
    let broker = Broker::builder().frame_max(8192).start().await.unwrap();
    assert_eq!(
        TestClient::open_transport(&broker).await.log_in(GUEST).await.err(),
        Some(ReceivedMethod::Disconnected)
    );
}
