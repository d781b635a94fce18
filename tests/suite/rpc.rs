//! Tests RPC calls: replies, remote errors, timeouts and reconnects.

use std::{future::pending, time::Duration};

use futures::future::try_join_all;
use leveret::{Envelope, ErrorKind, Message, Queue, Received};
use leveret_tests::*;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

#[derive(Serialize, Deserialize, Message)]
#[amqp(queue = Divisions, reply = i32)]
struct Divide(i32, i32);

#[derive(Queue)]
#[amqp(name = "divisions", message = Divide)]
struct Divisions;

async fn divide(request: Received<Divide>) -> Result<i32, &'static str> {
    request.0.checked_div(request.1).ok_or("division by zero")
}

#[tokio::test]
async fn concurrent_calls_each_receive_their_own_reply_or_error() {
    let fixture = TestFixture::start().await;
    let (connection, _) = fixture.declare_topology(Divisions).await;
    tokio::spawn(connection.worker(Divisions).concurrency(8).serve(divide));
    let rpc = connection.rpc().await.unwrap();
    let quotients =
        try_join_all((0..300).map(async |n| rpc.call(&Divide(2 * n, 2)).await)).await.unwrap();
    assert_eq!(quotients, (0..300).collect::<Vec<_>>());

    let error = rpc.call(&Divide(1, 0)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Remote);
    assert!(error.to_string().contains("division by zero"), "{error}");

    fixture.register_name("divisions.parked");
    let create_raw_request =
        |body| Envelope::new(body).with_route("", fixture.register_name("divisions")).unwrap();
    assert_eq!(rpc.call(&create_raw_request("[6, 3]")).await.unwrap(), b"2");
    assert_eq!(rpc.call(&create_raw_request("six")).await.unwrap_err().kind(), ErrorKind::Remote);
}

#[tokio::test]
async fn unroutable_request_fails_immediately() {
    let fixture = TestFixture::start().await;
    let rpc = fixture.connection.prefixed(&fixture.prefix).rpc().await.unwrap();
    assert_eq!(
        await_with_timeout(rpc.call(&Divide(1, 1))).await.unwrap_err().kind(),
        ErrorKind::Returned
    );
}

#[tokio::test]
async fn timed_out_and_dropped_calls_leak_no_pending_state() {
    let fixture = TestFixture::start().await;
    let (connection, _) = fixture.declare_topology(Divisions).await;
    let rpc = connection.rpc().await.unwrap();
    let error = rpc.call(&Divide(1, 1)).timeout(Duration::from_millis(30)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    fixture.wait_for_ready_count(&fixture.register_name("divisions"), 0).await;
    poll_then_drop(rpc.call(&Divide(1, 1)), 2, async || tokio::task::yield_now().await).await;
    assert_eq!(format!("{rpc:?}"), "Rpc { waiting: 0, .. }");
}

#[tokio::test]
async fn call_completes_across_a_reconnect() {
    let fixture = TestFixture::start().await;
    let (server, _) = fixture.declare_topology(Divisions).await;
    let (builder, proxy) = fixture.create_proxied_builder();
    let rpc = builder.await.unwrap().prefixed(&fixture.prefix).rpc().await.unwrap();
    let (started_sender, mut started_receiver) = mpsc::channel(1);
    tokio::spawn(server.worker(Divisions).concurrency(2).serve(
        async move |request: Received<Divide>| {
            if started_sender.send(()).await.is_ok() {
                pending::<()>().await;
            }
            divide(request).await
        },
    ));
    let disconnect = async move {
        started_receiver.recv().await;
        proxy.disconnect();
        proxy
    };
    let (reply, _proxy) = tokio::join!(await_with_timeout(rpc.call(&Divide(8, 2))), disconnect);
    assert_eq!(reply.unwrap(), 4);
}
