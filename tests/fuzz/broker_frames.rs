//! Checks that arbitrary client frames neither panic the broker nor stop it serving other clients.
#![no_main]

use std::time::Duration;

use leveret_broker::Broker;
use leveret_wire::{
    PROTOCOL_HEADER,
    protocol::{AMQPClass::*, channel, connection, queue},
};
use support::{FrameScript, encode_frames, encode_method, run};
use tokio::io::AsyncWriteExt;

libfuzzer_sys::fuzz_target!(|script: FrameScript| run(async {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    let (mechanism, response) = ("PLAIN".into(), "\0guest\0guest".into());
    let login = connection::StartOk { mechanism, response, ..Default::default() };
    let tune = connection::TuneOk { channel_max: 9, frame_max: 8192, heartbeat: 0 };
    let declare = queue::Declare { queue: "q".into(), ..Default::default() };
    let open = connection::Open { virtual_host: "/".into() };
    let bytes = [
        PROTOCOL_HEADER.to_vec(),
        encode_method(0, Connection(connection::AMQPMethod::StartOk(login))),
        encode_method(0, Connection(connection::AMQPMethod::TuneOk(tune))),
        encode_method(0, Connection(connection::AMQPMethod::Open(open))),
        encode_method(1, Channel(channel::AMQPMethod::Open(Default::default()))),
        encode_method(2, Channel(channel::AMQPMethod::Open(Default::default()))),
        encode_method(1, Queue(queue::AMQPMethod::Declare(declare))),
        encode_frames(&script),
    ];
    let (mut reader, mut writer) = tokio::io::split(broker.in_memory()().await.unwrap());
    let exchange_frames = async {
        let _ = writer.write_all(&bytes.concat()).await;
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(Duration::from_millis(20), exchange_frames).await;

    let other_client = leveret::Connection::builder(broker.url()).connector(broker.in_memory());
    other_client.await.unwrap().close().await.unwrap();
}));
