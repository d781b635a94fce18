//! Tests the differences between releases that need a paused clock, permissions or a data
//! directory. tests/conformance/test_releases.py tests the others.

use std::time::Duration;

use leveret_broker::{Broker, Permissions, PropertiesBuf, Rules, Value, types::AMQPValue};
use leveret_wire::protocol::AMQPClass;
use tokio::time::Instant;

use crate::client::{
    Delivery, GUEST, Login, ReceivedMethod, TestClient, declare_queue, get_bodies, integer_value,
    method, string_value,
};

const ACK_TIMEOUT: Duration = Duration::from_secs(5);

async fn start_broker(rules: Rules) -> (Broker, TestClient) {
    let builder = Broker::builder().without_tcp().user("app", "secret").ack_timeout(ACK_TIMEOUT);
    let broker = builder.rules(rules).start().await.unwrap();
    let client = TestClient::connect(&broker).await;
    (broker, client)
}

fn quorum_type() -> (&'static str, AMQPValue) {
    ("x-queue-type", string_value("quorum"))
}

/// Returns the `x-acquired-count` and `x-delivery-count` headers of `delivery`.
fn get_counts(delivery: &Delivery) -> [Option<Value<'_>>; 2] {
    ["x-acquired-count", "x-delivery-count"]
        .map(|name| delivery.properties.view().headers().get(name))
}

fn build_reject(delivery_tag: u64) -> AMQPClass {
    method!(basic::Reject { delivery_tag: delivery_tag, requeue: true })
}

#[tokio::test(start_paused = true)]
async fn timed_out_consumer_is_removed_10_seconds_after_an_unanswered_cancel() {
    let (broker, mut client) = start_broker(Rules::RabbitMq4_3).await;
    declare_queue(&broker, "jobs", [quorum_type()]);
    client.consume("jobs", 1).await;
    let (start, tag) = (Instant::now(), client.publish("jobs", "a").receive_delivery().await.tag);
    assert_eq!((client.receive_cancel().await, start.elapsed()), ("jobs".into(), ACK_TIMEOUT));
    tokio::time::advance(Duration::from_millis(9_999)).await;
    client.round_trip().await.unwrap();
    assert_eq!(broker.queue("jobs").unwrap().consumers, 1);
    tokio::time::advance(Duration::from_millis(1)).await;
    // The late ack is valid, and does not remove the requeued message.
    client.round_trip().await.unwrap();
    client.send(1, method!(basic::Ack { delivery_tag: tag })).round_trip().await.unwrap();
    let queue = broker.queue("jobs").unwrap();
    assert_eq!((queue.consumers, queue.ready, queue.unacked), (0, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn timed_out_consumer_resumes_when_it_settles_the_delivery() {
    let (broker, mut client) = start_broker(Rules::RabbitMq4_3).await;
    let single_active = ("x-single-active-consumer", AMQPValue::Boolean(true));
    declare_queue(&broker, "jobs", [quorum_type(), single_active]);
    client.consume("jobs", 1).await;
    let tag = client.publish("jobs", "a").receive_delivery().await.tag;
    client.receive_cancel().await;
    let delivery = client.send(1, build_reject(tag)).receive_delivery().await;
    assert_eq!(get_counts(&delivery), [Some(Value::I64(1)), None]);
}

#[tokio::test(start_paused = true)]
async fn classic_queue_has_no_ack_timeout() {
    let (broker, mut client) = start_broker(Rules::RabbitMq4_3).await;
    declare_queue(&broker, "jobs", []);
    client.consume("jobs", 1).await;
    client.publish("jobs", "a").receive_delivery().await;
    assert!(client.receives_nothing().await);
}

#[tokio::test(start_paused = true)]
async fn retry_delay_grows_with_the_delivery_count_up_to_its_maximum() {
    let cases =
        [("all", [1, 1, 2, 3, 3]), ("failed", [0, 1, 2, 3, 3]), ("returned", [1, 0, 0, 0, 0])];
    for (retry_type, expected_delays) in cases {
        let (broker, mut client) = start_broker(Rules::RabbitMq4_3).await;
        let arguments = [
            quorum_type(),
            ("x-delayed-retry-type", string_value(retry_type)),
            ("x-delayed-retry-min", integer_value(1000)),
            ("x-delayed-retry-max", integer_value(3000)),
        ];
        declare_queue(&broker, "jobs", arguments);
        client.consume("jobs", 1).await;
        client.publish("jobs", "a").receive_delivery().await;
        let nack = method!(basic::Nack { delivery_tag: 1u64, requeue: true });
        let mut delays = Vec::new();
        for settlement in [nack].into_iter().chain((2..=5).map(build_reject)) {
            let start = Instant::now();
            client.send(1, settlement).receive_delivery().await;
            delays.push(start.elapsed().as_secs());
        }
        assert_eq!(delays, expected_delays, "{retry_type}");
    }
}

#[tokio::test(start_paused = true)]
async fn delayed_messages_count_towards_the_length_limit_and_are_purged() {
    let (broker, mut client) = start_broker(Rules::RabbitMq4_4).await;
    declare_queue(
        &broker,
        "jobs",
        [
            quorum_type(),
            ("x-max-length", integer_value(2)),
            ("x-delayed-retry-type", string_value("all")),
            ("x-delayed-retry-min", integer_value(1000)),
        ],
    );
    client
        .publish("jobs", "a")
        .send(1, method!(basic::Get { queue: "jobs" }))
        .receive_delivery()
        .await;
    client
        .send(1, build_reject(1))
        .publish("jobs", "b")
        .publish("jobs", "c")
        .round_trip()
        .await
        .unwrap();
    assert_eq!(
        (get_bodies(&broker, "jobs"), broker.queue("jobs").unwrap().delayed),
        (vec!["c".into()], 1)
    );
    client.call(method!(queue::Purge { queue: "jobs" })).await.unwrap();
    let queue = broker.queue("jobs").unwrap();
    assert_eq!((queue.ready, queue.delayed, queue.memory), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn passive_declare_and_update_secret_check_permissions_from_4_3() {
    for (rules, expected_code) in [(Rules::RabbitMq4_2, None), (Rules::RabbitMq4_3, Some(403))] {
        let (broker, _) = start_broker(rules).await;
        declare_queue(&broker, "jobs", []);
        let set_read_pattern = |pattern| {
            broker.admin().set_permissions("app", "/", Permissions::new("", "", pattern)).unwrap()
        };
        let connect = async || {
            let login = Login { user: "app", password: "secret", ..GUEST };
            TestClient::open_transport(&broker).await.log_in(login).await.unwrap()
        };
        set_read_pattern("jobs|amq.direct");
        let declarations = [
            method!(queue::Declare { queue: "jobs", passive: true }),
            method!(exchange::Declare { exchange: "amq.direct", passive: true }),
        ];
        let mut client = connect().await;
        for declaration in declarations.clone() {
            client.call(declaration).await.unwrap();
        }
        client.consume("jobs", 1).await;

        set_read_pattern("");
        for declaration in declarations {
            let reply = connect().await.call(declaration).await;
            assert_eq!(reply.err().and_then(|received| received.code()), expected_code);
        }
        client.send(0, method!(connection::UpdateSecret));
        if expected_code.is_some() {
            assert_eq!(client.receive_cancel().await, "jobs");
        }
        let expected_reply = ReceivedMethod::Other(method!(connection::UpdateSecretOk));
        assert_eq!(client.receive().await, expected_reply);
    }
}

#[tokio::test]
async fn stored_quorum_messages_keep_their_order_when_the_rules_change() {
    let data_directory = tempfile::tempdir().unwrap();
    let mut expected_bodies = Vec::new();
    for rules in [Rules::RabbitMq4_2, Rules::RabbitMq4_4, Rules::RabbitMq4_2] {
        let builder = Broker::builder().without_tcp().data_dir(data_directory.path());
        let broker = builder.rules(rules).start().await.unwrap();
        declare_queue(&broker, "jobs", [quorum_type()]);
        let (mut client, body) =
            (TestClient::connect(&broker).await, expected_bodies.len().to_string());
        client.publish_to("", "jobs", &PropertiesBuf::default(), &body).round_trip().await.unwrap();
        expected_bodies.push(body);
        assert_eq!(get_bodies(&broker, "jobs"), expected_bodies);
        drop(client);
        broker.stop().await.unwrap();
    }
}
