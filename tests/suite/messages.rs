//! Tests that bodies, properties and headers are delivered unchanged.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use leveret::{
    BasicProperties, Bytes, Connection, ExchangeSpec, Value,
    types::{AMQPValue, DecimalValue, FieldTable},
};
use leveret_tests::*;

#[tokio::test]
async fn every_property_round_trips() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let publish = fixture
        .channel
        .publish("", &queue, "body")
        .cluster_id("cluster")
        .app_id("app")
        .user_id("guest");
    let publish = publish
        .message_type("kind")
        .timestamp(UNIX_EPOCH + Duration::from_secs(7))
        .message_id("id");
    let publish = publish
        .expiration(Duration::from_secs(60))
        .reply_to("back")
        .correlation_id("c")
        .priority(3);
    publish
        .transient()
        .header("h", "v")
        .content_encoding("gzip")
        .content_type("text/plain")
        .await
        .unwrap();

    let message = fixture.channel.get(&queue).await.unwrap().unwrap();
    let properties = message.properties();
    let string_properties = [
        properties.content_type(),
        properties.content_encoding(),
        properties.correlation_id(),
        properties.reply_to(),
        properties.expiration(),
        properties.message_id(),
        properties.message_type(),
        properties.user_id(),
        properties.app_id(),
        properties.cluster_id(),
    ];
    assert_eq!(
        string_properties.map(Option::unwrap),
        ["text/plain", "gzip", "c", "back", "60000", "id", "kind", "guest", "app", "cluster"]
    );
    assert_eq!(
        (properties.delivery_mode(), properties.priority(), properties.timestamp()),
        (Some(1), Some(3), Some(7))
    );
    assert_eq!(message.header("h").unwrap().as_str(), Some("v"));
    assert_eq!([message.exchange(), message.routing_key()], ["", &queue]);
}

#[tokio::test]
async fn every_header_type_round_trips() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let scalars = [
        Value::Bool(true),
        Value::I8(-1),
        Value::U8(255),
        Value::I16(-2),
        Value::U16(65535),
        Value::I32(-3),
        Value::U32(u32::MAX),
        Value::I64(i64::MIN),
        Value::F32(1.5),
        Value::F64(0.1),
        Value::Decimal(DecimalValue { scale: 2, value: 12345 }),
        Value::String("grüße".into()),
        Value::Bytes(b"\0\xff"),
        Value::Timestamp(7),
        Value::Void,
    ];
    let nested = BTreeMap::from([("list", scalars)]);
    fixture.channel.publish("", &queue, "").header("nested", nested).await.unwrap();

    let message = fixture.channel.get(&queue).await.unwrap().unwrap();
    let Some(Value::Table(nested)) = message.header("nested") else { panic!("{message:?}") };
    let Some(Value::Array(list)) = nested.get("list") else { panic!("{message:?}") };
    assert_eq!(list.iter().collect::<Vec<_>>(), scalars);
}

#[tokio::test]
async fn short_string_header_is_encoded_as_a_long_string() {
    let fixture = TestFixture::start().await;
    let create_short_string = || AMQPValue::ShortString("text".into());
    let queue = fixture
        .declare_queue_with("q", |spec| spec.argument("x-note", create_short_string()))
        .await;
    let mut headers = FieldTable::default();
    headers.insert("short".into(), create_short_string());
    let properties = BasicProperties::default().with_headers(headers);
    fixture.channel.publish("", &queue, "").basic_properties(&properties).await.unwrap();

    let message = fixture.channel.get(&queue).await.unwrap().unwrap();
    assert_eq!(message.header("short"), Some(Value::String("text".into())));
    assert_eq!(message.properties().delivery_mode(), Some(2));
}

#[tokio::test]
async fn non_utf8_short_strings_are_delivered_and_republished_unchanged() {
    let fixture = TestFixture::start().await;
    let exchange = fixture.register_name("x");
    fixture.channel.declare(ExchangeSpec::fanout(&exchange)).await.unwrap();
    let queue = fixture.declare_queue_with("q", |spec| spec.bind(&exchange, "")).await;
    let mut consumer = fixture.channel.consume(&queue).await.unwrap();
    let invalid_utf8 = b"\xff\xfe\0";
    fixture
        .channel
        .publish(&exchange, invalid_utf8, invalid_utf8)
        .correlation_id(invalid_utf8)
        .header(invalid_utf8, 1)
        .await
        .unwrap();

    let first = receive_next(&mut consumer).await;
    assert_eq!(first.routing_key().as_bytes(), invalid_utf8);
    assert_eq!(first.properties().correlation_id().unwrap().as_bytes(), invalid_utf8);
    assert_eq!(first.header(invalid_utf8), Some(Value::I32(1)));
    fixture.channel.send(first.envelope()).await.unwrap();
    let second = receive_next(&mut consumer).await;
    assert_eq!(format!("{second:?}"), format!("{first:?}"));
    first.ack().unwrap();
}

#[tokio::test]
async fn bodies_of_any_size_are_delivered_unchanged() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let small_frame_connection = Connection::builder(&fixture.url).frame_max(8192).await.unwrap();
    let channels = [fixture.channel.clone(), small_frame_connection.channel().await.unwrap()];
    let mut rng = fastrand::Rng::with_seed(1);
    for [sender, receiver] in [[0, 1], [1, 0], [0, 0]] {
        let mut consumer = channels[receiver].consume(&queue).await.unwrap();
        for size in [0, 1, 8183, 8184, 8185, 131_064, 131_065, 3_000_000] {
            let mut body = vec![0; size];
            rng.fill(&mut body);
            let body = Bytes::from(body);
            channels[sender].publish("", &queue, &body).pipelined().await.unwrap();
            channels[sender].publish("", &queue, &body[..]).pipelined().await.unwrap();
            for _ in 0..2 {
                let delivery = receive_next(&mut consumer).await;
                assert!(*delivery.body() == body, "the body of {size} bytes differs");
                delivery.ack().unwrap();
            }
        }
        consumer.cancel().await.unwrap();
    }
}

#[tokio::test]
async fn headers_larger_than_the_receivers_frame_max_do_not_close_its_connection() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    fixture.channel.publish("", &queue, "m").header("big", "x".repeat(100_000)).await.unwrap();
    let small_frame_connection =
        Connection::builder(&fixture.url).frame_max(8192).no_recovery().await.unwrap();
    let message =
        small_frame_connection.channel().await.unwrap().get(&queue).await.unwrap().unwrap();
    assert_eq!(message.header("big").unwrap().as_bytes().unwrap().len(), 100_000);
}
