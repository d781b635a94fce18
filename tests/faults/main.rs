//! Tests the client against faults injected by the embedded broker, mostly over in-memory
//! connections with a paused clock.

mod alarms;
mod disconnect_offsets;
mod main_thread;
mod operator_settings;
mod outages;
mod randomized;
mod rpc;
mod streams;
mod tls;
mod write_coalescing;

use leveret::{Channel, Connection, ConnectionBuilder, QueueSpec};
use leveret_broker::Broker;
use leveret_tests::create_broker_builder;

async fn start_broker() -> Broker {
    create_broker_builder().without_tcp().start().await.unwrap()
}

fn create_builder(broker: &Broker) -> ConnectionBuilder {
    Connection::builder(broker.url()).connector(broker.in_memory())
}

/// Connects, opens a channel and declares the queue "q".
async fn connect_and_declare_queue(builder: ConnectionBuilder) -> (Connection, Channel) {
    let connection = builder.await.unwrap();
    let channel = connection.channel().await.unwrap();
    channel.declare(QueueSpec::new("q")).await.unwrap();
    (connection, channel)
}
