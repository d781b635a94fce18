//! Another client on the broker, over TCP.

use futures::StreamExt;
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer, options::*,
    types::FieldTable,
};
use leveret_broker::Broker;

use crate::client::{declare_queue, get_bodies};

async fn connect(url: &str) -> (Connection, Channel) {
    let connection = Connection::connect(url, ConnectionProperties::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    (connection, channel)
}

async fn publish_and_confirm(
    channel: &Channel,
    exchange: &str,
    key: &str,
    body: &str,
) -> Confirmation {
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let publish_future = channel.basic_publish(
        exchange.into(),
        key.into(),
        options,
        body.as_bytes(),
        BasicProperties::default(),
    );
    publish_future.await.unwrap().await.unwrap()
}

async fn start_consumer(connection: &Connection, prefetch: u16) -> (Channel, Consumer) {
    let channel = connection.create_channel().await.unwrap();
    channel.basic_qos(prefetch, BasicQosOptions::default()).await.unwrap();
    let consumer =
        channel.basic_consume("jobs".into(), "".into(), Default::default(), FieldTable::default());
    let consumer = consumer.await.unwrap();
    (channel, consumer)
}

async fn receive_and_ack(consumer: &mut Consumer) -> String {
    let delivery = consumer.next().await.unwrap().unwrap();
    delivery.ack(BasicAckOptions::default()).await.unwrap();
    String::from_utf8(delivery.data).unwrap()
}

#[tokio::test]
async fn topics_route_as_in_the_tutorial() {
    let broker = Broker::start().await.unwrap();
    let (_connection, channel) = connect(&broker.url()).await;
    for (queue, pattern) in [
        ("Q1", "*.orange.*"),
        ("Q2", "*.*.rabbit"),
        ("Q2", "lazy.#"),
        ("usa", "usa.#"),
        ("news", "#.news"),
        ("weather", "#.weather"),
    ] {
        channel.queue_declare(queue.into(), Default::default(), Default::default()).await.unwrap();
        let bind = channel.queue_bind(
            queue.into(),
            "amq.topic".into(),
            pattern.into(),
            Default::default(),
            Default::default(),
        );
        bind.await.unwrap();
    }
    let both = ["quick.orange.rabbit", "lazy.orange.elephant"];
    let (first, second) = (["quick.orange.fox"], ["lazy.pink.rabbit", "lazy.orange.male.rabbit"]);
    for key in [&both[..], &first, &second, &["usa.news"]].concat() {
        assert_eq!(
            publish_and_confirm(&channel, "amq.topic", key, key).await,
            Confirmation::Ack(None)
        );
    }
    let returned =
        publish_and_confirm(&channel, "amq.topic", "quick.brown.fox", "").await.take_message();

    assert_eq!(returned.unwrap().reply_code, 312);
    assert_eq!(get_bodies(&broker, "Q1"), [&both[..], &first].concat());
    assert_eq!(get_bodies(&broker, "Q2"), [both, second].concat());
    assert_eq!(["usa", "news", "weather"].map(|queue| get_bodies(&broker, queue).len()), [1, 1, 0]);
}

#[tokio::test]
async fn dispatch_is_round_robin_unless_prefetch_limits_the_slow_consumer() {
    for (prefetch, expected_fast_bodies) in
        [(0, &["1", "3", "5"][..]), (1, &["1", "2", "3", "4", "5"])]
    {
        let broker = Broker::start().await.unwrap();
        declare_queue(&broker, "jobs", []);
        let (connection, channel) = connect(&broker.url()).await;
        let (mut slow, mut fast) = (
            start_consumer(&connection, prefetch).await,
            start_consumer(&connection, prefetch).await,
        );
        for job in 0..6 {
            publish_and_confirm(&channel, "", "jobs", &job.to_string()).await;
        }
        for job in expected_fast_bodies {
            assert_eq!(receive_and_ack(&mut fast.1).await, *job);
        }
        assert_eq!(receive_and_ack(&mut slow.1).await, "0");
    }
}

#[test]
fn a_broker_on_its_own_thread_serves_blocking_code_and_stops_on_drop() {
    use std::{
        io::{Read, Write},
        net::TcpStream,
    };
    let broker = Broker::builder().start_blocking().unwrap();
    let (addr, mut start) = (broker.amqp_addr().unwrap(), [0; 11]);
    let mut socket = TcpStream::connect(addr).unwrap();
    socket.write_all(leveret_wire::PROTOCOL_HEADER).unwrap();
    socket.read_exact(&mut start).unwrap();
    assert_eq!(start[7..], [0, 10, 0, 10]);

    drop(broker);
    assert!(socket.read_to_end(&mut Vec::new()).is_ok());
}
