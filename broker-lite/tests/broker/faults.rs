//! Tests the effect of each injected fault on a client.

use leveret_broker::{
    Binding, Broker, ConnectionState, Destination, ExchangeDefinition, ExchangeKind, PropertiesBuf,
};
use leveret_wire::protocol::queue::Declare;
use tokio::net::TcpStream;

use crate::client::{
    GUEST, HOUR, Login, ReceivedMethod, TestClient, declare_queue, get_bodies, method,
    start_broker_and_client, string_value,
};

#[tokio::test]
async fn cut_connections_disconnects_and_requeues() {
    let (broker, mut client) = start_broker_and_client().await;
    client.publish("jobs", "a").consume("jobs", 1).await;
    client.receive_delivery().await;
    broker.faults().cut_connections();
    assert_eq!(client.receive().await, ReceivedMethod::Disconnected);
    broker.until_ready("jobs", 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn cut_after_disconnects_at_the_exact_byte_count() {
    async fn run_session(broker: &Broker) -> Option<ReceivedMethod> {
        let mut client = TestClient::open_transport(broker).await.log_in(GUEST).await.ok()?;
        client.call(method!(confirm::Select)).await.ok()?;
        Some(client.publish("jobs", "a").receive().await)
    }
    async fn get_transferred_bytes(broker: &Broker) -> u64 {
        tokio::time::sleep(HOUR).await;
        broker.admin().totals().bytes_received + broker.admin().totals().bytes_sent
    }
    let (broker, _) = start_broker_and_client().await;
    let before = get_transferred_bytes(&broker).await;
    run_session(&broker).await;
    let session_bytes = get_transferred_bytes(&broker).await - before;
    for bytes in 0..=session_bytes {
        let before = get_transferred_bytes(&broker).await;
        broker.faults().cut_after(bytes as usize);
        let confirmed = run_session(&broker).await == Some(ReceivedMethod::Ack(1, false));
        assert_eq!(
            (get_transferred_bytes(&broker).await - before, confirmed),
            (bytes, bytes == session_bytes)
        );
    }
}

#[tokio::test]
async fn a_disconnect_can_count_bytes_in_one_direction() {
    let (broker, mut client) = start_broker_and_client().await;
    client.enable_confirms().await;
    broker.faults().cut_after_sending(0);
    assert_eq!(client.publish("jobs", "taken").receive().await, ReceivedMethod::Disconnected);

    let mut client = TestClient::connect(&broker).await;
    let first = client.publish("jobs", "whole").output.len();
    broker.faults().cut_after_receiving(first + 10);
    assert_eq!(client.publish("jobs", "torn").receive().await, ReceivedMethod::Disconnected);
    assert_eq!(get_bodies(&broker, "jobs"), ["taken", "whole"]);
}

#[tokio::test(start_paused = true)]
async fn go_silent_suspends_traffic_until_it_is_disabled() {
    let (broker, mut client) = start_broker_and_client().await;
    client.enable_confirms().await;
    broker.faults().go_silent(true);
    assert!(client.publish("jobs", "a").receives_nothing().await);
    assert_eq!(broker.queue("jobs").unwrap().ready, 0);
    broker.faults().go_silent(false);
    assert_eq!(client.receive().await, ReceivedMethod::Ack(1, false));
}

#[tokio::test(start_paused = true)]
async fn a_silenced_connection_receives_nothing_and_its_resources_are_released() {
    let (broker, _) = start_broker_and_client().await;
    let mut client = TestClient::open_transport(&broker)
        .await
        .log_in(Login { heartbeat: 5, ..GUEST })
        .await
        .unwrap();
    client
        .declare_queue(Declare { queue: "mine".into(), exclusive: true, ..Declare::default() })
        .await
        .unwrap();
    broker.faults().silence_connections();
    assert!(client.receives_nothing().await);
    assert_eq!((client.heartbeats, broker.queue("mine")), (0, None));
    TestClient::connect(&broker).await.round_trip().await.unwrap();
}

#[tokio::test]
async fn refuse_connections_does_not_affect_open_connections() {
    let broker = Broker::start().await.unwrap();
    let mut existing_client = TestClient::connect(&broker).await;
    let connect_over_tcp = async || {
        TestClient::from_stream(TcpStream::connect(broker.amqp_addr().unwrap()).await.unwrap())
            .log_in(GUEST)
            .await
    };
    broker.faults().refuse_connections(true);
    assert!(broker.in_memory()().await.is_err());
    assert_eq!(connect_over_tcp().await.err(), Some(ReceivedMethod::Disconnected));
    existing_client.round_trip().await.unwrap();
    broker.faults().clear();
    assert!(connect_over_tcp().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn an_alarm_blocks_publishers_and_not_consumers() {
    let (broker, mut publisher) = start_broker_and_client().await;
    publisher.publish("jobs", "before").enable_confirms().await;
    broker.faults().memory_alarm(true);
    let blocked = method!(connection::Blocked { reason: "low on memory" });
    assert_eq!(publisher.publish("jobs", "during").receive().await, ReceivedMethod::Other(blocked));
    assert_eq!(broker.admin().connections()[0].state, ConnectionState::Blocked);

    let mut consumer = TestClient::connect(&broker).await;
    consumer.consume("jobs", 0).await;
    let tag = consumer.receive_delivery().await.tag;
    consumer.output.ack(1, tag, false);
    assert!(consumer.receives_nothing().await);

    broker.faults().memory_alarm(false);
    assert_eq!(publisher.receive().await, ReceivedMethod::Other(method!(connection::Unblocked)));
    assert_eq!(publisher.receive().await, ReceivedMethod::Ack(1, false));
    assert_eq!(consumer.receive_delivery().await.body, "during");
}

#[tokio::test(start_paused = true)]
async fn confirms_are_nacked_held_and_reordered() {
    let (broker, mut client) = start_broker_and_client().await;
    let faults = broker.faults();
    client.enable_confirms().await;
    faults.nack_next(2);
    client.publish("jobs", "1").publish("jobs", "2").publish("jobs", "3");
    assert_eq!(
        [client.receive().await, client.receive().await],
        [ReceivedMethod::Nack(2, true), ReceivedMethod::Ack(3, false)]
    );

    faults.hold_confirms(true);
    assert!(client.publish("jobs", "4").receives_nothing().await);
    assert!(client.publish("jobs", "5").receives_nothing().await);
    assert_eq!(get_bodies(&broker, "jobs"), ["3", "4", "5"]);
    assert_eq!(broker.admin().connections()[0].channels[0].unconfirmed, 2);
    faults.reorder_confirms(true);
    faults.hold_confirms(false);
    assert_eq!(
        [client.receive().await, client.receive().await],
        [ReceivedMethod::Ack(5, false), ReceivedMethod::Ack(4, false)]
    );
}

#[tokio::test]
async fn injected_faults_close_consumers_channels_and_connections() {
    let (broker, mut client) = start_broker_and_client().await;
    client.consume("jobs", 1).await;
    assert_eq!(broker.faults().cancel_consumers("jobs"), 1);
    assert_eq!(client.receive_cancel().await, "jobs");
    assert_eq!(broker.queue("jobs").unwrap().consumers, 0);

    broker.faults().close_channels(406, "injected");
    assert_eq!(
        client.receive().await,
        ReceivedMethod::ChannelClosed(406, "PRECONDITION_FAILED - injected".into())
    );
    broker.faults().close_connections(541, "injected");
    assert_eq!(
        client.receive().await,
        ReceivedMethod::ConnectionClosed(541, "INTERNAL_ERROR - injected".into())
    );
}

#[tokio::test]
async fn a_restart_keeps_the_port_and_only_durable_state() {
    let broker = Broker::start().await.unwrap();
    let connect = async || {
        TestClient::from_stream(TcpStream::connect(broker.amqp_addr().unwrap()).await.unwrap())
            .log_in(GUEST)
            .await
            .unwrap()
    };
    let (mut client, connector) = (connect().await, broker.in_memory());
    declare_queue(&broker, "classic", []);
    declare_queue(&broker, "quorum", [("x-queue-type", string_value("quorum"))]);
    client
        .declare_queue(Declare { queue: "transient".into(), ..Declare::default() })
        .await
        .unwrap();
    for (name, durable) in [("durable", true), ("non-durable", false)] {
        let mut exchange = ExchangeDefinition::new(name, ExchangeKind::Fanout);
        exchange.durable = durable;
        broker.declare_exchange(exchange).unwrap();
        for queue in ["classic", "quorum", "transient"] {
            broker.bind(&Binding::new(name, Destination::Queue(queue.into()), "")).unwrap();
        }
    }
    let (persistent, transient) = (PropertiesBuf::persistent(), PropertiesBuf::default());
    for (body, properties) in
        [("held", &persistent), ("transient", &transient), ("ready", &persistent)]
    {
        client.publish_to("durable", "", properties, body);
    }
    client.consume("classic", 1).await;
    client.receive_delivery().await;

    broker.restart().await;
    assert_eq!(client.receive().await.code(), Some(320));
    let retained: Vec<_> = broker
        .messages("classic")
        .unwrap()
        .iter()
        .map(|message| (message.text().into_owned(), message.redelivered))
        .collect();
    assert_eq!(retained, [("held".into(), true), ("ready".into(), false)]);
    assert_eq!(get_bodies(&broker, "quorum"), ["held", "transient", "ready"]);
    assert_eq!((broker.queue("transient"), broker.exchange("non-durable")), (None, None));
    assert_eq!(broker.bindings().len(), 2);

    let mut client = connect().await;
    broker.faults().crash().await;
    assert_eq!(client.receive().await, ReceivedMethod::Disconnected);
    assert!(connector().await.is_err());
    broker.faults().boot();
    assert!(TestClient::from_stream(connector().await.unwrap()).log_in(GUEST).await.is_ok());
}
