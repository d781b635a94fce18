//! Tests the client under operator settings: a default queue type, permissions and a size limit.

use std::time::Duration;

use leveret::{Credentials, Envelope, ErrorKind, QueueSpec, Received};
use leveret_broker::{Permissions, QueueKind, VhostDefinition};
use leveret_tests::*;

use crate::{connect_and_declare_queue, create_builder, start_broker};

#[tokio::test(start_paused = true)]
async fn untyped_queue_in_a_quorum_vhost_discards_no_message() {
    let broker = start_broker().await;
    let mut vhost = VhostDefinition::new("/");
    vhost.default_queue_type = QueueKind::Quorum;
    broker.admin().put_vhost(vhost).unwrap();
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    channel.declare(QueueSpec::new("retried").retry([Duration::from_secs(1)])).await.unwrap();
    for queue in ["q", "retried"] {
        channel.publish("", queue, "m").await.unwrap();
        for _ in 0..25 {
            channel.get(queue).await.unwrap().unwrap().requeue().unwrap();
        }
        broker.until_ready(queue, 1).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn worker_without_permission_for_the_retry_exchanges_uses_an_existing_delay_queue() {
    let broker = create_broker_builder().without_tcp().user("app", "secret").start().await.unwrap();
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let delay = Duration::from_secs(1);
    channel
        .declare(QueueSpec::new("q.retry.1s").message_ttl(delay).dead_letter_queue("q"))
        .await
        .unwrap();
    let permissions = Permissions::new("^$", "^amq\\.default$", "^q$");
    broker.admin().set_permissions("app", "/", permissions).unwrap();
    let restricted =
        create_builder(&broker).credentials(Credentials::new("app", "secret")).await.unwrap();
    let (sender, mut attempts) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(restricted.worker("q").retry([delay]).run(async move |message: Received| {
        sender.send(message.attempt()).unwrap();
        if message.attempt() == 1 { Err("failed") } else { Ok(()) }
    }));
    channel.publish("", "q", "m").await.unwrap();
    assert_eq!(
        [await_with_timeout(attempts.recv()).await, await_with_timeout(attempts.recv()).await],
        [Some(1), Some(2)]
    );
}

#[tokio::test(start_paused = true)]
async fn refused_reply_fails_its_call_and_parks_the_request() {
    let broker =
        create_broker_builder().without_tcp().max_message_size(1000).start().await.unwrap();
    let (connection, _channel) = connect_and_declare_queue(create_builder(&broker)).await;
    tokio::spawn(
        connection.worker("q").concurrency(2).serve(async |request: Received| {
            leveret::ok(vec![0; request.text().to_str()?.parse()?])
        }),
    );
    let rpc = connection.rpc().await.unwrap();
    let [large, small] =
        ["2000", "10"].map(|size| Envelope::new(size).with_route("", "q").unwrap());
    let (large, small) =
        await_with_timeout(async { tokio::join!(rpc.call(&large), rpc.call(&small)) }).await;
    let error = large.unwrap_err();
    assert!(error.kind() == ErrorKind::Remote && error.to_string().contains("size"), "{error}");
    assert_eq!(small.unwrap().len(), 10);
    broker.until_ready("q.parked", 1).await.unwrap();
}
