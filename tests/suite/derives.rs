//! Tests the derive macros, typed messages, and topology declaration, verification and export.

use std::time::Duration;

use leveret::{
    Difference, Entity, ErrorKind, Exchange, ExchangeKind, ExchangeSpec, Message, Overflow, Queue,
    QueueSpec, Selector, Topology,
};
use leveret_tests::*;
use serde::{Deserialize, Serialize};

/// Order lifecycle events.
#[derive(Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

/// A customer has paid.
#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[amqp(exchange = Orders, routing_key = "order.{region}.created")]
struct OrderCreated {
    #[amqp(message_id)]
    id: u64,
    region: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[amqp(exchange = Orders, routing_key = "order.cancelled", message_type = "order.cancelled")]
struct OrderCancelled {
    #[amqp(correlation_id, header = "order")]
    id: u64,
    #[amqp(priority)]
    urgency: Option<u8>,
}

#[derive(Debug, PartialEq, Message)]
enum OrderEvent {
    Created(OrderCreated),
    Cancelled(OrderCancelled),
}

#[derive(Queue)]
#[amqp(name = "billing", quorum, message = OrderCreated, retry("1s", "10s", "1m"))]
#[amqp(bind(exchange = Orders, key = "order.*.created"))]
struct Billing;

#[derive(Queue)]
#[amqp(name = "audit", message = OrderEvent, bind(exchange = Orders, key = "#"))]
struct Audit;

fn ack_and_get_message<M: Message>(decoded: leveret::Delivery<M>) -> M {
    let (message, delivery) = decoded.into_parts();
    delivery.ack().unwrap();
    message
}

fn create_order(id: u64, region: &str) -> OrderCreated {
    OrderCreated { id, region: region.into() }
}

#[tokio::test]
async fn typed_message_round_trips_from_send_to_a_typed_consumer() {
    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology(Billing).await;
    channel.send(&create_order(7, "eu")).await.unwrap();
    let order = receive_next(&mut channel.consume(Billing).await.unwrap()).await;
    assert_eq!(*order, create_order(7, "eu"));
    let (envelope, properties) = (order.envelope(), order.envelope().properties());
    assert_eq!(envelope.exchange(), fixture.register_name("orders"));
    assert_eq!(
        [
            envelope.routing_key(),
            properties.message_id().unwrap(),
            properties.content_type().unwrap()
        ],
        ["order.eu.created", "7", "application/json"]
    );
    order.ack().unwrap();
}

#[tokio::test]
async fn field_that_is_not_one_valid_routing_key_word_is_rejected() {
    #[derive(Queue)]
    #[amqp(name = "tenant", bind(exchange = Orders, key = "order.{0}.*"))]
    struct Tenant(&'static str);

    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Audit).await;
    for (region, expected_text) in
        [("eu.created".to_owned(), "`region` contains '.'"), ("x".repeat(250), "255")]
    {
        let error = channel.send(&create_order(1, &region)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains(expected_text), "{error}");
    }
    assert_eq!(connection.declare(Tenant("#")).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(
        (
            fixture.get_queue_counts(&fixture.register_name("audit")).await,
            fixture.get_queue_counts(&fixture.register_name("tenant")).await
        ),
        (Some((0, 0)), None)
    );
}

#[tokio::test]
async fn enum_decodes_variants_published_by_leveret_or_other_clients() {
    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology(Audit).await;
    fixture.register_name("audit.parked");
    let mut events = channel.consume(Audit).await.unwrap();
    let create_cancellation = |urgency| OrderEvent::Cancelled(OrderCancelled { id: 2, urgency });

    channel.send(&create_order(1, "eu")).await.unwrap();
    assert_eq!(
        ack_and_get_message(receive_next(&mut events).await),
        OrderEvent::Created(create_order(1, "eu"))
    );
    channel.send(&create_cancellation(Some(4))).await.unwrap();
    let event = receive_next(&mut events).await;
    let properties = event.envelope().properties();
    assert_eq!(
        (properties.priority(), event.envelope().header("order").unwrap().as_i64()),
        (Some(4), Some(2))
    );
    assert_eq!(
        [properties.message_type().unwrap(), properties.correlation_id().unwrap()],
        ["order.cancelled", "2"]
    );
    event.ack().unwrap();

    // This payload is also valid for the first variant, so the routing key must select the variant.
    let foreign_payload = "\u{feff}{\"id\": 2, \"region\": \"eu\"}\r\n";
    channel
        .publish(Orders, "order.cancelled", foreign_payload)
        .content_type("text/plain")
        .await
        .unwrap();
    assert_eq!(ack_and_get_message(receive_next(&mut events).await), create_cancellation(None));
    channel.publish(Orders, "order.shipped", foreign_payload).await.unwrap();
    assert_eq!(
        await_with_timeout(events.next()).await.unwrap().unwrap_err().kind(),
        ErrorKind::Undecodable
    );
}

#[tokio::test]
async fn undecodable_payload_is_parked_and_reported_once_and_the_consumer_continues() {
    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology(Billing).await;
    let mut orders = channel.consume(Billing).prefetch(1).await.unwrap();
    channel.publish(Orders, "order.eu.created", "not json").await.unwrap();
    channel.send(&create_order(2, "eu")).await.unwrap();

    let error = await_with_timeout(orders.next()).await.unwrap().unwrap_err();
    assert_eq!(error.envelope().unwrap().text(), "not json");
    assert_eq!(receive_next(&mut orders).await.id, 2);
    assert_eq!(fixture.drain_queue(&fixture.register_name("billing.parked")).await, ["not json"]);
}

#[tokio::test]
async fn text_bytes_and_custom_codecs_round_trip() {
    #[derive(Debug, PartialEq, Message)]
    #[amqp(routing_key = "inbox", text)]
    struct Line(String);

    #[derive(Debug, PartialEq, Message)]
    #[amqp(routing_key = "inbox", bytes)]
    struct Blob {
        data: Vec<u8>,
    }

    #[derive(Debug, PartialEq, Message)]
    #[amqp(routing_key = "inbox", codec = OneByte)]
    struct Level(u8);

    struct OneByte;
    impl leveret::Codec<Level> for OneByte {
        const CONTENT_TYPE: &'static str = "application/x-level";
        fn encode(level: &Level) -> Result<Vec<u8>, leveret::BoxError> {
            Ok(vec![level.0])
        }
        fn decode(body: &[u8]) -> Result<Level, leveret::BoxError> {
            Ok(Level(*body.first().ok_or("empty")?))
        }
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
    #[amqp(routing_key = "nonexistent")]
    enum SingleMessageEnum<T> {
        #[amqp(routing_key = "{destination}")]
        Moved { destination: String, payload: T },
    }

    async fn assert_round_trip<M: Message + leveret::Encode + PartialEq + std::fmt::Debug>(
        channel: &leveret::Channel,
        message: M,
        body: &str,
    ) {
        channel.send(&message).await.unwrap();
        let envelope = channel.get(QueueSpec::new("inbox")).auto_ack().await.unwrap().unwrap();
        assert_eq!(envelope.text(), body);
        assert_eq!(envelope.decode::<M>().unwrap(), message);
    }
    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology(QueueSpec::new("inbox")).await;
    assert_round_trip(&channel, Line("plain".into()), "plain").await;
    assert_round_trip(&channel, Blob { data: b"raw".into() }, "raw").await;
    assert_round_trip(&channel, Level(b'7'), "7").await;
    assert_round_trip(
        &channel,
        SingleMessageEnum::Moved { destination: "inbox".into(), payload: 1 },
        r#"{"Moved":{"destination":"inbox","payload":1}}"#,
    )
    .await;
}

#[derive(Exchange)]
#[amqp(name = "events.{tenant}", kind = headers, transient, auto_delete, alternate = Unrouted, args("x-note" = 1))]
#[amqp(bind(exchange = "amq.topic", key = "{tenant}.#"))]
struct Events {
    tenant: String,
}

#[derive(Exchange)]
#[amqp(name = "unrouted", kind = fanout, internal)]
struct Unrouted;

#[derive(Queue)]
#[amqp(
    name = "work.{tenant}",
    classic,
    message_ttl = "1m 30s",
    expires = "2d",
    max_length = 10,
    max_bytes = "10MiB"
)]
#[amqp(overflow = reject_publish_dlx, max_priority = 5, single_active_consumer, dead_letter = Wait { tenant: tenant.clone() })]
#[amqp(bind(exchange = Events { tenant: tenant.clone() }, any(size = 1, "x-urgent" = true)))]
struct Work {
    tenant: String,
}

#[derive(Queue)]
#[amqp(name = "wait.{tenant}", quorum, delivery_limit = 3, dead_letter = Work { tenant: tenant.clone() })]
struct Wait {
    tenant: String,
}

#[derive(Queue)]
#[amqp(name = "history", stream, max_age = "7d", bind(exchange = Unrouted))]
struct History;

#[derive(Topology)]
#[amqp(include(History))]
struct Shop {
    tenants: Vec<Work>,
    #[amqp(skip)]
    _note: (),
}

fn create_shop() -> Shop {
    Shop { tenants: vec![Work { tenant: "a".into() }], _note: () }
}

#[tokio::test]
async fn derived_topology_with_cycles_equals_the_manually_built_one() {
    let events = ExchangeSpec::headers("events.a").transient().auto_delete().alternate("unrouted");
    let work = QueueSpec::new("work.a").classic().message_ttl(Duration::from_secs(90));
    let work = work.expires(Duration::from_secs(2 * 86_400)).max_length(10).max_bytes(10 << 20);
    let work = work.overflow(Overflow::RejectPublishDlx).max_priority(5).single_active_consumer();
    let urgent_selector = Selector::any_header().header("size", 1).header("x-urgent", true);
    let manual_topology = Topology::of(events.argument("x-note", 1).bind("amq.topic", "a.#"))
        .with(ExchangeSpec::fanout("unrouted").internal())
        .with(work.dead_letter_queue("wait.a").bind("events.a", urgent_selector))
        .with(QueueSpec::new("wait.a").quorum().delivery_limit(3).dead_letter_queue("work.a"))
        .with(
            QueueSpec::new("history")
                .stream()
                .max_age(Duration::from_secs(7 * 86_400))
                .bind("unrouted", ""),
        );
    assert_eq!(Topology::of(create_shop()), manual_topology);

    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(create_shop()).await;
    assert_eq!(connection.verify(manual_topology).await.unwrap(), []);
    channel.publish(Events { tenant: "a".into() }, "", "m").header("x-urgent", true).await.unwrap();
    channel.get(Work { tenant: "a".into() }).await.unwrap().unwrap().reject().unwrap();
    fixture.wait_for_ready_count(&fixture.register_name("wait.a"), 1).await;
}

#[test]
fn plugin_exchange_type_is_accepted_as_a_string_literal() {
    #[derive(Exchange)]
    #[amqp(name = "shards", kind = "x-consistent-hash")]
    struct Shards;
    assert_eq!(
        Shards.spec(),
        ExchangeSpec::new("shards", ExchangeKind::Plugin("x-consistent-hash".into()))
    );
}

#[tokio::test]
async fn verify_lists_every_difference_and_creates_nothing() {
    let fixture = TestFixture::start().await;
    let seconds = Duration::from_secs;
    let existing_spec = QueueSpec::new("q")
        .message_ttl(seconds(1))
        .max_length(5)
        .dead_letter_exchange("amq.fanout");
    let (connection, _) = fixture
        .declare_topology(Topology::of(ExchangeSpec::direct("x").transient()).with(existing_spec))
        .await;
    let expected = QueueSpec::new("q")
        .auto_delete()
        .message_ttl(seconds(2))
        .max_priority(3)
        .dead_letter_exchange("amq.fanout");
    let expected =
        Topology::of(ExchangeSpec::topic("x")).with(expected).with(QueueSpec::new("absent"));

    let differences = connection.verify(expected).await.unwrap();
    assert!(
        differences.contains(&Difference::Missing(Entity::Queue(fixture.register_name("absent"))))
    );
    let mut lines: Vec<String> =
        differences.iter().map(|line| line.to_string().replace(&fixture.prefix, "")).collect();
    lines.sort();
    assert_eq!(
        lines,
        [
            "exchange 'x': durable is false, and should be true",
            "exchange 'x': type is direct, and should be topic",
            "queue 'absent' is missing",
            "queue 'q': auto_delete is false, and should be true",
            "queue 'q': x-max-length is 5, and should be unset",
            "queue 'q': x-max-priority is unset, and should be 3",
            "queue 'q': x-message-ttl is 1000, and should be 2000",
        ]
    );
    assert_eq!(fixture.get_queue_counts(&fixture.register_name("absent")).await, None);
}

#[tokio::test]
async fn conflict_error_includes_the_entity_the_argument_and_both_values() {
    let fixture = TestFixture::start().await;
    let create_spec_with_ttl =
        |millis| QueueSpec::new("q").message_ttl(Duration::from_millis(millis));
    let (connection, _) = fixture.declare_topology(create_spec_with_ttl(111)).await;
    let broker_conflict =
        connection.declare(create_spec_with_ttl(222)).await.unwrap_err().to_string();
    let local_conflict = connection
        .declare([create_spec_with_ttl(111), create_spec_with_ttl(222)])
        .await
        .unwrap_err()
        .to_string();
    for error in [broker_conflict, local_conflict] {
        assert!(
            ["q'", "x-message-ttl", "111", "222"].iter().all(|part| error.contains(part)),
            "{error}"
        );
    }
}

#[test]
fn exports_contain_the_topology_and_its_doc_comments() {
    let spec_with_markup = QueueSpec::new("a\"] --> x[\"<b>").bind(Orders, "#");
    let topology =
        Topology::of(Billing).with(Audit).with(spec_with_markup).with(QueueSpec::server_named());

    let definitions: serde_json::Value =
        serde_json::from_str(&topology.to_definitions("/").unwrap()).unwrap();
    assert_eq!(definitions["queues"].as_array().unwrap().len(), 7);
    assert_eq!(
        definitions["queues"][2]["arguments"]["x-dead-letter-routing-key"],
        "billing.parked"
    );
    assert_eq!(definitions["bindings"][3]["routing_key"], "order.*.created");

    let diagram = topology.to_mermaid();
    assert!(diagram.contains("Order lifecycle events.") && !diagram.contains("<b>"), "{diagram}");

    let api: serde_json::Value =
        serde_json::from_str(&topology.prefixed("p.").to_asyncapi("Shop", "1")).unwrap();
    assert_eq!(
        api["components"]["messages"]["OrderCreated"]["description"],
        "A customer has paid."
    );
    let channels = api["channels"].as_object().unwrap();
    let order_channel =
        channels.values().find(|channel| channel["address"] == "order.{region}.created").unwrap();
    assert_eq!(order_channel["bindings"]["amqp"]["exchange"]["name"], "p.orders");
}

#[tokio::test]
async fn other_message_type_from_a_wildcard_binding_fails_to_decode() {
    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology((Orders, Audit)).await;
    channel.send(&create_order(1, "eu")).await.unwrap();
    let envelope = channel.get(Audit).auto_ack().await.unwrap().unwrap();
    assert_eq!(envelope.decode::<OrderCancelled>().unwrap_err().kind(), ErrorKind::Undecodable);
}

#[tokio::test]
async fn header_field_without_an_amqp_type_is_sent_as_a_string() {
    #[derive(Serialize, Deserialize, Message)]
    #[amqp(routing_key = "inbox")]
    struct Login {
        #[amqp(header)]
        from: std::net::Ipv4Addr,
    }
    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology(QueueSpec::new("inbox")).await;
    channel.send(&Login { from: std::net::Ipv4Addr::LOCALHOST }).correlation_id(7).await.unwrap();
    let login = channel.get(fixture.register_name("inbox")).await.unwrap().unwrap();
    assert_eq!(login.header("from").unwrap().as_str(), Some("127.0.0.1"));
    assert_eq!(login.properties().correlation_id().unwrap(), "7");
}

#[tokio::test]
async fn constants_are_accepted_as_names_and_keys_and_a_typed_queue_supports_a_raw_worker() {
    mod names {
        pub const EXCHANGE: &str = "audit";
        pub const QUEUE: &str = "audit.log";
        pub const KEY: &str = "audit.entry";
    }
    #[derive(Exchange)]
    #[amqp(name = names::EXCHANGE, kind = direct)]
    struct Audit;
    #[derive(Serialize, Deserialize, Message)]
    #[amqp(exchange = Audit, routing_key = names::KEY)]
    struct Entry(u8);
    #[derive(Queue)]
    #[amqp(name = names::QUEUE, message = Entry, bind(exchange = Audit, key = names::KEY))]
    struct Log;

    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Log).await;
    channel.send(&Entry(7)).await.unwrap();
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(connection.worker(Log).raw().run(async move |raw: leveret::Received| {
        sender.send(serde_json::json!([raw.routing_key(), raw.text()]))
    }));
    assert_eq!(
        await_with_timeout(receiver.recv()).await.unwrap(),
        serde_json::json!(["audit.entry", "7"])
    );
}

#[tokio::test]
async fn undeclared_entity_error_suggests_declare() {
    let fixture = TestFixture::start().await;
    let channel = fixture.connection.prefixed(&fixture.prefix).channel().await.unwrap();
    let missing_queue_error = channel.consume(QueueSpec::new("missing")).await.unwrap_err();
    let missing_exchange_error = channel.publish(Orders, "key", "").await.unwrap_err();
    for error in [missing_queue_error, missing_exchange_error] {
        assert!(error.to_string().ends_with("`declare` it first"), "{error}");
    }
}

#[tokio::test]
async fn message_needs_only_serialize_to_publish_or_deserialize_to_consume() {
    #[derive(Serialize, Message)]
    #[amqp(routing_key = "signups")]
    struct OutgoingSignup<'a> {
        email: &'a str,
    }
    #[derive(Deserialize, Message)]
    struct IncomingSignup {
        email: String,
    }
    #[derive(Message)]
    enum IncomingEvent {
        IncomingSignup(IncomingSignup),
    }

    let fixture = TestFixture::start().await;
    let (_connection, channel) = fixture.declare_topology(QueueSpec::new("signups")).await;
    let email = String::from("a@example.org");
    channel.send(&OutgoingSignup { email: &email }).message_type("IncomingSignup").await.unwrap();
    let mut consumer =
        channel.consume(fixture.register_name("signups")).typed::<IncomingEvent>().await.unwrap();
    let delivery = receive_next(&mut consumer).await;
    let IncomingEvent::IncomingSignup(signup) = &*delivery;
    assert_eq!(signup.email, email);
    assert_eq!(delivery.envelope().decode::<serde_json::Value>().unwrap()["email"], email);
}

#[tokio::test]
async fn declaring_a_spec_also_declares_the_entities_that_it_references() {
    let fixture = TestFixture::start().await;
    let unrouted = ExchangeSpec::fanout("unrouted");
    let dead_letter_queue =
        QueueSpec::new("dead").bind(ExchangeSpec::direct("dlx").alternate(unrouted), "key");
    let work = QueueSpec::new("work").bind(Orders, "#").dead_letter_queue(dead_letter_queue);
    let (_connection, channel) = fixture.declare_topology(work).await;
    channel.check_exchange(fixture.register_name("unrouted")).await.unwrap();
    channel.publish(Orders, "key", "m").await.unwrap();
    fixture.wait_for_ready_count(&fixture.register_name("work"), 1).await;
    channel.get(fixture.register_name("work")).await.unwrap().unwrap().reject().unwrap();
    fixture.wait_for_ready_count(&fixture.register_name("dead"), 1).await;
}

#[test]
fn other_message_type_fails_to_decode_when_the_exchange_is_a_string_literal() {
    #[derive(Deserialize, Message)]
    #[amqp(exchange = "amq.topic", routing_key = "user.created")]
    struct Created {}
    let create_properties = |name: &str| leveret::BasicProperties::default().with_type(name.into());
    let envelope = leveret::Envelope::new("{}").with_route("amq.topic", "user.deleted").unwrap();
    assert!(
        envelope
            .clone()
            .with_basic_properties(&create_properties("Created"))
            .unwrap()
            .decode::<Created>()
            .is_ok()
    );
    assert!(
        envelope
            .with_basic_properties(&create_properties("Deleted"))
            .unwrap()
            .decode::<Created>()
            .is_err()
    );
}
