//! AMQP publishes, transactions and `VhostAdmin::publish` apply the same checks.

use leveret_broker::{Broker, Property, Publication, Published};
use leveret_wire::protocol::{AMQPClass, tx};

use crate::client::{TestClient, declare_queue, get_bodies, string_value};

fn build_publication(
    exchange: &str,
    routing_key: &str,
    property: Property,
    value: &[u8],
) -> Publication {
    let mut publication = Publication::new(exchange, routing_key, "body");
    publication.properties.set(property, value).unwrap();
    publication
}

async fn get_amqp_reply_code(
    broker: &Broker,
    publication: &Publication,
    is_transactional: bool,
) -> Option<u16> {
    let Publication { exchange, routing_key, properties, body, .. } = publication;
    let mut client = TestClient::connect(broker).await;
    if is_transactional {
        client.call(AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {}))).await.unwrap();
    }
    client.publish_to(exchange, routing_key, properties, body).round_trip().await.err()?.code()
}

#[tokio::test]
async fn every_publish_path_refuses_the_same_messages() {
    let broker = Broker::builder().without_tcp().max_message_size(100).start().await.unwrap();
    declare_queue(&broker, "stream", [("x-queue-type", string_value("stream"))]);
    declare_queue(&broker, "classic", []);
    let recording = broker.record();
    let boolean_filter_value = b"\x15x-stream-filter-valuet\x01";
    for (publication, expected_code) in [
        (build_publication("", "stream", Property::Headers, boolean_filter_value), 541),
        (build_publication("", "stream", Property::ReplyTo, b"\xff"), 541),
        (build_publication("", "classic", Property::Expiration, b"-1"), 406),
        (build_publication("", "classic", Property::Headers, b"\x02CCt\x01"), 406),
        (build_publication("missing", "classic", Property::Expiration, b"-1"), 404),
        (Publication::new("amq.rabbitmq.trace", "", "body"), 403),
        (Publication::new("missing", "", vec![0; 101]), 406),
    ] {
        let codes = [
            get_amqp_reply_code(&broker, &publication, false).await,
            get_amqp_reply_code(&broker, &publication, true).await,
            broker.publish(&publication).await.err().map(|refusal| refusal.code()),
        ];
        assert_eq!(codes, [Some(expected_code); 3], "{publication:?}");
    }
    assert!(get_bodies(&broker, "stream").is_empty() && get_bodies(&broker, "classic").is_empty());
    assert_eq!(recording.published(), []);

    let to_classic = build_publication("", "classic", Property::Headers, boolean_filter_value);
    assert_eq!(broker.publish(&to_classic).await, Ok(Published::Routed));
}

#[tokio::test]
async fn a_direct_reply_to_a_disconnected_requester_counts_as_routed() {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    let address = format!("amq.rabbitmq.reply-to.{}", "a".repeat(22));
    TestClient::connect(&broker).await.publish(&address, "body").round_trip().await.unwrap();
    assert_eq!(broker.publish(&Publication::new("", address, "body")).await, Ok(Published::Routed));
    assert_eq!(broker.admin().totals().dropped, 0);
}

#[tokio::test]
async fn an_exchange_name_over_255_bytes_is_not_truncated() {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    let publication = Publication::new(format!("amq.topic{}", "x".repeat(256)), "", "body");
    assert_eq!(broker.publish(&publication).await.unwrap_err().code(), 404);
}
