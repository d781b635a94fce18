//! Tests features that need a RabbitMQ node: alarms, TLS, definition imports, MQTT and STOMP.

use std::time::Duration;

use leveret::{
    Connection, ErrorKind, Event, ExchangeSpec, QueueSpec, Received, Selector, Tls, Topology,
};
use leveret_tests::*;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::node::Node;

#[tokio::test]
async fn memory_alarm_is_reported_and_does_not_stop_workers() {
    let node = Node::start(5811).await;
    let timeout = Duration::from_secs(3);
    let connection = Connection::builder(node.url())
        .publish_timeout(timeout)
        .close_timeout(timeout)
        .await
        .unwrap();
    let (channel, mut events) = (connection.channel().await.unwrap(), connection.events());
    channel.declare(QueueSpec::new("q")).await.unwrap();
    publish_numbers(&channel, "q", 0..100).await;
    node.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.0001"]).await;
    let publish = async {
        loop {
            channel.publish("", "", "m").allow_unroutable().await?;
        }
    };
    let failure: leveret::Result<()> = await_with_timeout(publish).await;
    assert!(failure.unwrap_err().to_string().contains("low on memory"));
    wait_for_event(&mut events, |event| matches!(event, Event::Blocked(_))).await;

    let (sender, mut completed) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(
        connection.worker(QueueSpec::new("q")).run(async move |_: Received| sender.send(())),
    );
    for _ in 0..100 {
        await_with_timeout(completed.recv()).await.unwrap();
    }
    assert!(
        await_with_timeout(connection.close())
            .await
            .unwrap_err()
            .to_string()
            .contains("low on memory")
    );
}

#[tokio::test]
async fn client_certificate_authenticates_over_tls() {
    let pki = Pki::new("guest");
    let files = [("cacertfile", "ca.pem"), ("certfile", "server.pem"), ("keyfile", "server.key")];
    let files = files
        .map(|(option, file)| format!("ssl_options.{option} = {}\n", pki.get_path(file).display()));
    let extra_config = "listeners.ssl.1 = 127.0.0.1:5813\nssl_options.verify = verify_peer\n\
        ssl_options.fail_if_no_peer_cert = true\nauth_mechanisms.1 = EXTERNAL\nssl_cert_login_from = common_name\n";
    let _node = Node::start_with_config(
        5812,
        "rabbitmq_auth_mechanism_ssl",
        &(files.concat() + extra_config),
    )
    .await;

    let create_tls_builder = || {
        Connection::builder("amqps://localhost:5813").external_auth().wait_for_broker(TEST_TIMEOUT)
    };
    let channel =
        create_tls_builder().tls(pki.create_client_tls()).await.unwrap().channel().await.unwrap();
    channel.declare(QueueSpec::new("q")).await.unwrap();
    channel.publish("", "q", vec![7; 1 << 20]).user_id("guest").await.unwrap();
    assert_eq!(channel.get("q").await.unwrap().unwrap().body().len(), 1 << 20);
    assert_eq!(create_tls_builder().tls(Tls::new()).await.unwrap_err().kind(), ErrorKind::Tls);
}

#[tokio::test]
async fn declare_changes_nothing_after_exported_definitions_are_imported() {
    let (node, minute) = (Node::start(5814).await, Duration::from_secs(60));
    let header_selector =
        Selector::any_header().header("size", 1).header("urgent", true).header("region", "eu");
    let topology = Topology::of(ExchangeSpec::topic("orders").alternate("unrouted"))
        .with(ExchangeSpec::headers("unrouted").internal().bind("amq.topic", "#"))
        .with(QueueSpec::new("billing").quorum().retry([minute]).bind("orders", "order.*"))
        .with(
            QueueSpec::new("urgent")
                .max_priority(5)
                .message_ttl(minute)
                .single_active_consumer()
                .bind("unrouted", header_selector),
        )
        .with(QueueSpec::new("history").stream().max_age(minute).max_bytes(1 << 33));
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(&file, topology.to_definitions("/").unwrap()).unwrap();
    node.run_rabbitmqctl(&["import_definitions", file.path().to_str().unwrap()]).await;

    let connection = Connection::connect(node.url()).await.unwrap();
    wait_until(async || connection.verify(&topology).await.unwrap(), vec![]).await;
    let count_bindings =
        async || node.run_rabbitmqctl(&["list_bindings", "--silent"]).await.lines().count();
    // Five default-exchange bindings (one per queue), three explicit ones, and two for retries.
    wait_until(count_bindings, 10).await;
    connection.declare(&topology).await.unwrap();
    assert_eq!(count_bindings().await, 10);
}

fn encode_mqtt_packet(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    [&[kind, body.len() as u8], &body[..]].concat()
}

async fn read_mqtt_packet(socket: &mut TcpStream) -> Vec<u8> {
    let [_kind, len] = await_with_timeout(socket.read_u16()).await.unwrap().to_be_bytes();
    let mut body = vec![0; len.into()];
    socket.read_exact(&mut body).await.unwrap();
    body
}

async fn read_stomp_frame(socket: &mut BufReader<TcpStream>) -> String {
    let mut frame = Vec::new();
    await_with_timeout(socket.read_until(0, &mut frame)).await.unwrap();
    String::from_utf8(frame).unwrap().trim_start().to_owned()
}

#[tokio::test]
async fn messages_are_exchanged_with_mqtt_and_stomp_clients() {
    let extra_config =
        "mqtt.listeners.tcp.1 = 127.0.0.1:5816\nstomp.listeners.tcp.1 = 127.0.0.1:5817";
    let node = Node::start_with_config(5815, "rabbitmq_mqtt,rabbitmq_stomp", extra_config).await;
    node.run_rabbitmqctl(&["await_startup"]).await;
    let channel = Connection::connect(node.url()).await.unwrap().channel().await.unwrap();
    let mut consumer =
        channel.consume(QueueSpec::server_named().bind("amq.topic", "in.*")).await.unwrap();

    let mut mqtt = TcpStream::connect("127.0.0.1:5816").await.unwrap();
    let connect_packet = encode_mqtt_packet(
        0x10,
        &[b"\0\x04MQTT\x04\xc2\0\0", b"\0\x01c", b"\0\x05guest", b"\0\x05guest"],
    );
    for packet in [connect_packet, encode_mqtt_packet(0x82, &[b"\0\x01", b"\0\x08out/mqtt\0"])] {
        mqtt.write_all(&packet).await.unwrap();
        assert_eq!(
            read_mqtt_packet(&mut mqtt).await.last(),
            Some(&0),
            "expected MQTT return code 0"
        );
    }
    mqtt.write_all(&encode_mqtt_packet(0x30, &[b"\0\x07in/mqtt", b"\xff\0binary"])).await.unwrap();
    let message = receive_next(&mut consumer).await;
    assert_eq!(
        (message.routing_key().as_bytes(), &message.body()[..]),
        (&b"in.mqtt"[..], &b"\xff\0binary"[..])
    );
    channel.publish("amq.topic", "out.mqtt", "reply").await.unwrap();
    assert_eq!(read_mqtt_packet(&mut mqtt).await, b"\0\x08out/mqttreply");

    let mut stomp = BufReader::new(TcpStream::connect("127.0.0.1:5817").await.unwrap());
    for (frame, expected_command) in [
        ("CONNECT\naccept-version:1.2\nhost:/\nlogin:guest\npasscode:guest\n\n\0", "CONNECTED"),
        ("SUBSCRIBE\nid:1\ndestination:/topic/out.stomp\nreceipt:1\n\n\0", "RECEIPT"),
        ("SEND\ndestination:/topic/in.stomp\ntenant:a\nreceipt:2\n\ngrüße\0", "RECEIPT"),
    ] {
        stomp.write_all(frame.as_bytes()).await.unwrap();
        assert!(read_stomp_frame(&mut stomp).await.starts_with(expected_command));
    }
    let from_stomp = receive_next(&mut consumer).await;
    assert_eq!(
        (from_stomp.text(), from_stomp.header("tenant").unwrap().as_str()),
        ("grüße".into(), Some("a"))
    );
    channel.publish("amq.topic", "out.stomp", "reply").header("tenant", "b").await.unwrap();
    let frame = read_stomp_frame(&mut stomp).await;
    assert!(frame.contains("\ntenant:b\n") && frame.ends_with("\n\nreply\0"), "{frame}");
}
