//! Tests that a message is decoded only as its declared type, and that its values are preserved.

use anyhow::Context;
use leveret::{
    BasicProperties, Codec, Envelope, ErrorKind, Failure, Message, Permanent, Queue, Received,
    codec::Json,
};
use leveret_tests::*;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize, Message)]
#[amqp(queue = Payments, aliases("Debit"))]
struct Charge {
    id: u64,
}

#[derive(Serialize, Message)]
#[amqp(routing_key = "payments")]
struct Refund {
    id: u64,
}

#[derive(Queue)]
#[amqp(name = "payments", message = Charge)]
struct Payments;

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[amqp(exchange = "amq.topic", routing_key = "order.created", message_type = "order.created.v1")]
struct CreatedV1 {}

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[amqp(exchange = "amq.topic", routing_key = "order.created", message_type = "order.created.v2")]
struct CreatedV2 {}

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[amqp(exchange = "amq.topic", routing_key = "order.cancelled")]
struct OrderCancelled {}

#[derive(Debug, PartialEq, Message)]
#[amqp(type_header = "schema-version")]
enum OrderEvent {
    #[amqp(aliases("1"))]
    V1(CreatedV1),
    #[amqp(aliases("2"))]
    V2(CreatedV2),
    Cancelled(OrderCancelled),
}

fn create_envelope(exchange: &str, routing_key: &str, message_type: Option<&str>) -> Envelope {
    let properties = message_type
        .into_iter()
        .fold(BasicProperties::default(), |properties, name| properties.with_type(name.into()));
    let envelope = Envelope::new(r#"{"id": 7}"#).with_route(exchange, routing_key).unwrap();
    envelope.with_basic_properties(&properties).unwrap()
}

#[tokio::test]
async fn worker_parks_another_type_with_a_compatible_payload() {
    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Payments).await;
    let (sender, mut charge_ids) = tokio::sync::mpsc::unbounded_channel();
    let handler = async move |charge: Received<Charge>| sender.send(charge.id);
    tokio::spawn(connection.worker(Payments).run(handler));
    channel.send(&Refund { id: 1 }).await.unwrap();
    channel.send(&Charge { id: 2 }).await.unwrap();
    assert_eq!(await_with_timeout(charge_ids.recv()).await, Some(2));
    fixture.wait_for_ready_count(&fixture.register_name("payments.parked"), 1).await;
}

#[test]
fn single_type_accepts_only_its_name_variants_and_aliases() {
    for (message_type, is_accepted) in [
        (None, true),
        (Some(""), true),
        (Some("com.acme.Charge"), true),
        (Some("charge"), true),
        (Some("Debit"), true),
        (Some("Refund"), false),
    ] {
        let result = create_envelope("", "payments", message_type).decode::<Charge>();
        assert_eq!(result.is_ok(), is_accepted, "{message_type:?}: {result:?}");
    }

    #[derive(Deserialize, Message)]
    #[amqp(aliases("*"))]
    struct AnyPayment {}
    assert!(create_envelope("", "payments", Some("Refund")).decode::<AnyPayment>().is_ok());
}

#[test]
fn unknown_type_is_accepted_only_if_the_routing_key_determines_the_variant() {
    let decode = |routing_key, message_type| {
        create_envelope("amq.topic", routing_key, Some(message_type)).decode::<OrderEvent>()
    };
    assert_eq!(decode("order.created", "order_created_v2").unwrap(), OrderEvent::V2(CreatedV2 {}));
    assert_eq!(decode("order.cancelled", "x").unwrap(), OrderEvent::Cancelled(OrderCancelled {}));
    let error = decode("order.created", "order.created.v3").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Undecodable);
    assert!(error.to_string().contains(r#"type="order.created.v3""#), "{error}");
}

#[test]
fn spring_type_header_selects_a_variant_and_is_checked_against_an_explicit_type() {
    let create_spring_envelope = |class_name| {
        create_envelope("", "queue", None).with_header("__TypeId__", class_name).unwrap()
    };
    let (second_version, refund) =
        (create_spring_envelope("com.acme.OrderCreatedV2"), create_spring_envelope("a.Refund"));
    assert_eq!(second_version.decode::<OrderEvent>().unwrap(), OrderEvent::V2(CreatedV2 {}));
    assert!(second_version.decode::<CreatedV2>().is_ok());
    assert!(second_version.decode::<CreatedV1>().is_err());
    assert!(refund.decode::<OrderEvent>().is_err());
    assert!(create_spring_envelope("com.acme.ChargeDto").decode::<Charge>().is_ok());
}

#[tokio::test]
async fn type_header_selects_a_variant_and_is_sent_with_it() {
    let decode = |version: i32, message_type| {
        let envelope = create_envelope("", "queue", message_type);
        envelope.with_header("schema-version", version).unwrap().decode::<OrderEvent>().ok()
    };
    assert_eq!(decode(2, None), Some(OrderEvent::V2(CreatedV2 {})));
    assert_eq!((decode(3, None), decode(1, Some("Refund"))), (None, None));

    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    for (event, expected) in [
        (OrderEvent::V1(CreatedV1 {}), "1"),
        (OrderEvent::Cancelled(OrderCancelled {}), "OrderCancelled"),
    ] {
        fixture.channel.send(&event).queue(&queue).await.unwrap();
        let envelope = fixture.channel.get(&queue).auto_ack().await.unwrap().unwrap();
        assert_eq!(envelope.header("schema-version").unwrap().as_str(), Some(expected));
        assert_eq!(envelope.decode::<OrderEvent>().unwrap(), event);
    }
}

#[test]
fn json_preserves_floats_and_refuses_those_it_cannot_represent() {
    let prices: Vec<(f64, f32)> = (1..=1000).map(|n| (n as f64 * 1.19, n as f32 * 1.19)).collect();
    let decoded: Vec<(f64, f32)> = Json::decode(&Json::encode(&prices).unwrap()).unwrap();
    assert_eq!(decoded, prices);

    assert_eq!(Json::encode(&vec![None, Some(1.5)]).unwrap(), b"[null,1.5]");
    let error = Json::encode(&vec![Some(1.5), Some(f64::NAN)]).unwrap_err();
    assert!(error.to_string().contains("NaN"), "{error}");
}

#[test]
fn permanent_is_found_anywhere_in_an_anyhow_error() {
    let create_io_error = || Err::<(), _>(std::io::Error::other("refused"));
    let create_permanent = || Permanent::new("invalid card");
    for (error, is_permanent) in [
        (create_io_error().context(create_permanent()).unwrap_err(), true),
        (create_io_error().context(create_permanent()).context("charging").unwrap_err(), true),
        (None::<()>.with_context(create_permanent).unwrap_err(), true),
        (anyhow::Error::new(create_permanent()), true),
        (anyhow::Error::new(create_permanent()).context("charging"), true),
        (create_io_error().context("charging").unwrap_err(), false),
    ] {
        let failure = Failure::from(error);
        assert_eq!(failure.is_permanent(), is_permanent, "{failure}");
    }
}

#[test]
fn routing_key_does_not_override_another_version_or_a_different_spring_class() {
    let create = |message_type| create_envelope("amq.topic", "order.created", message_type);
    assert!(create(Some("purchase")).decode::<CreatedV1>().is_ok());
    assert!(create(Some("order.created.v2")).decode::<CreatedV1>().is_err());
    assert!(
        create(None).with_header("__TypeId__", "a.Refund").unwrap().decode::<CreatedV1>().is_err()
    );
}

#[tokio::test]
async fn envelope_from_a_message_equals_what_a_channel_sends() {
    let fixture = TestFixture::start().await;
    let (_connection, channel) = fixture.declare_topology(Payments).await;
    let queue = fixture.register_name("payments");
    let prefix = queue.strip_suffix("payments").unwrap();
    let envelope = Envelope::from_prefixed_message(prefix, &Charge { id: 7 }).unwrap();
    channel.send(&Charge { id: 7 }).message_id("id").await.unwrap();
    channel.send(&envelope).message_id("id").await.unwrap();
    let expected = channel.get(&queue).auto_ack().await.unwrap().unwrap();
    assert_eq!(channel.get(&queue).auto_ack().await.unwrap(), Some(expected));
    assert_eq!(Envelope::from_message(&Charge { id: 7 }).unwrap().routing_key(), "payments");
}

#[test]
fn envelope_from_a_message_refuses_an_invalid_routing_key() {
    #[derive(Serialize, Message)]
    #[amqp(exchange = "amq.topic", routing_key = "order.{region}")]
    struct Order {
        region: String,
    }
    for region in ["e.u".to_owned(), "x".repeat(256)] {
        assert_eq!(
            Envelope::from_message(&Order { region }).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
}

#[test]
fn error_returns_its_cause_as_source_and_includes_it_in_its_text() {
    fn assert_unwind_safe(_: &(impl std::panic::UnwindSafe + std::panic::RefUnwindSafe)) {}
    let error = Envelope::new("{").decode::<Charge>().unwrap_err();
    let source = std::error::Error::source(&error).unwrap();
    assert!(source.downcast_ref::<serde_json::Error>().unwrap().is_eof());
    assert!(error.to_string().ends_with(&source.to_string()), "{error}");
    assert_unwind_safe(&error);
}
