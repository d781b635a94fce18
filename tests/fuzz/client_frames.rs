//! Checks that arbitrary broker frames neither panic the client nor make a call hang.
#![no_main]

use std::{future::ready, sync::Mutex, time::Duration};

use leveret::Connection;
use leveret_wire::protocol::{AMQPClass::*, basic, channel, confirm, connection};
use support::{FrameScript, encode_frames, encode_method, run};
use tokio::{
    io::{AsyncWriteExt, duplex},
    time::sleep,
};

libfuzzer_sys::fuzz_target!(|script: FrameScript| run(async {
    let (client_stream, mut broker_stream) = duplex(1 << 20);
    let start = connection::Start { mechanisms: "PLAIN".into(), ..Default::default() };
    let tune = connection::Tune { channel_max: 4, frame_max: 8192, heartbeat: 0 };
    let consume_ok = basic::ConsumeOk { consumer_tag: "c".into() };
    let replies = [
        encode_method(0, Connection(connection::AMQPMethod::Start(start))),
        encode_method(0, Connection(connection::AMQPMethod::Tune(tune))),
        encode_method(0, Connection(connection::AMQPMethod::OpenOk(Default::default()))),
        encode_method(2, Channel(channel::AMQPMethod::OpenOk(Default::default()))),
        encode_method(2, Confirm(confirm::AMQPMethod::SelectOk(Default::default()))),
        encode_method(2, Basic(basic::AMQPMethod::QosOk(Default::default()))),
        encode_method(2, Basic(basic::AMQPMethod::ConsumeOk(consume_ok))),
        encode_frames(&script),
    ];
    tokio::spawn(async move {
        for reply in replies {
            sleep(Duration::from_millis(1)).await;
            let _ = broker_stream.write_all(&reply).await;
        }
        sleep(Duration::from_millis(20)).await;
    });
    let transport = Mutex::new(Some(client_stream));
    let connect_once =
        move || ready(transport.lock().unwrap().take().ok_or(std::io::ErrorKind::NotFound.into()));
    let timeout = Duration::from_millis(30);
    let builder = Connection::builder("amqp://").connector(connect_once).close_timeout(timeout);
    let connection = builder.call_timeout(timeout).publish_timeout(timeout).await.unwrap();
    let channel = connection.channel().await.unwrap();
    let mut consumer = channel.consume("q").tag("c").await.unwrap();
    let consume = async {
        while let Some(delivery) = consumer.next().await {
            let Ok(delivery) = delivery else { continue };
            std::hint::black_box((format!("{delivery:?}"), delivery.headers().to_field_table()));
            let _ = channel.send(delivery.envelope()).header("seen", true).pipelined().await;
            let _ = delivery.ack();
        }
    };
    let call = async {
        let publish = || channel.publish("", "", "");
        let _ = tokio::join!(publish(), publish(), channel.get("q"));
        let _ = connection.close().await;
    };
    let scenario = async { tokio::join!(consume, call) };
    tokio::time::timeout(Duration::from_secs(1), scenario)
        .await
        .expect("a call did not complete in 1 s");
}));
