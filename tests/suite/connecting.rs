//! Tests connecting, authentication, failover between hosts, channel limits and closing.

use std::time::Duration;

use leveret::{Connection, ErrorKind, Event, Outcome, QueueSpec, Status};
use leveret_tests::*;
use tokio::{io::AsyncWriteExt, net::TcpListener};

#[tokio::test]
async fn wrong_password_is_reported_and_not_retried() {
    let fixture = TestFixture::start().await;
    let builder = Connection::builder(&fixture.url)
        .credentials(leveret::Credentials::new("guest", "s3cret"))
        .wait_for_broker(Duration::from_secs(3600));
    assert!(!format!("{builder:?}").contains("s3cret"));
    let error = await_with_timeout(builder).await.unwrap_err();
    assert_eq!(error.code(), Some(403));
    assert!(error.to_string().contains("Login was refused"), "{error}");
    assert!(!format!("{error:?}").contains("s3cret"));
}

#[tokio::test]
async fn unknown_vhost_is_reported_and_not_retried() {
    let fixture = TestFixture::start().await;
    let builder = Connection::builder(&fixture.url)
        .vhost("nonexistent")
        .wait_for_broker(Duration::from_secs(3600));
    let error = await_with_timeout(builder).await.unwrap_err();
    assert!(error.to_string().contains("vhost nonexistent not found"), "{error}");
}

#[tokio::test]
async fn equivalent_urls_connect_to_the_same_vhost() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let authority = fixture.url.split('/').nth(2).unwrap();
    for url in [
        "amqp://_",
        "amqp://_/",
        "amqp://_/%2f",
        "amqp://_/%2F",
        " AMQP://_ \n",
        "amqp://_?heartbeat=5",
    ] {
        let url = url.replace('_', &authority.replace(":guest@", ":%67uest@"));
        let connection = Connection::connect(&url).await.unwrap();
        assert_eq!(
            connection.channel().await.unwrap().check_queue(&queue).await.unwrap().name(),
            queue
        );
    }
    let error = Connection::connect(format!("amqp://{authority}?hartbeat=5")).await.unwrap_err();
    assert!(error.to_string().contains("`hartbeat`"), "{error}");
}

#[tokio::test]
async fn connect_fails_over_when_the_first_host_is_unreachable() {
    let fixture = TestFixture::start().await;
    // Bound but not listening, so that no other test can take the port.
    let unlistening_socket = tokio::net::TcpSocket::new_v4().unwrap();
    unlistening_socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let unreachable_address = unlistening_socket.local_addr().unwrap();
    let connection =
        Connection::connect(fixture.url.replace('@', &format!("@{unreachable_address},")))
            .await
            .unwrap();
    assert_eq!(connection.status(), Status::Connected);

    let error = Connection::connect(format!("amqp://{unreachable_address}")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Disconnected);
    assert!(error.to_string().contains(&unreachable_address.to_string()), "{error}");
}

#[tokio::test]
async fn non_amqp_or_unresponsive_server_is_reported() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://{}", listener.local_addr().unwrap());
    let serve = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        socket
    };
    let (result, _socket) = tokio::join!(Connection::connect(&url), serve);
    assert!(result.unwrap_err().to_string().contains("HTTP"));

    let short_timeout_builder =
        Connection::builder(&url).connect_timeout(Duration::from_millis(20));
    assert_eq!(short_timeout_builder.await.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_tasks_and_channels_share_one_connection() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let mut tasks = tokio::task::JoinSet::new();
    for index in 0..40 {
        let (connection, shared_channel, queue) =
            (fixture.connection.clone(), fixture.channel.clone(), queue.clone());
        tasks.spawn(async move {
            let channel =
                if index % 2 == 0 { shared_channel } else { connection.channel().await.unwrap() };
            for _ in 0..10 {
                channel.publish("", &queue, "m").await.unwrap();
                assert_eq!(channel.check_queue(&queue).await.unwrap().name(), queue);
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(fixture.get_queue_counts(&queue).await, Some((400, 0)));
}

#[tokio::test]
async fn exceeding_channel_max_is_a_local_error_and_channel_ids_are_reused() {
    let fixture = TestFixture::start().await;
    let connection = Connection::builder(&fixture.url).channel_max(3).await.unwrap();
    let _first = connection.channel().await.unwrap();
    for _ in 0..20 {
        let _second = connection.channel().await.unwrap();
        assert_eq!(connection.channel().await.unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[tokio::test]
async fn close_flushes_publishes_and_acks_and_invalidates_every_handle() {
    let fixture = TestFixture::start().await;
    let (source, destination) =
        (fixture.declare_populated_queue("from", 3).await, fixture.declare_queue("to").await);
    let connection = Connection::connect(&fixture.url).await.unwrap();
    let (channel, mut events) = (connection.channel().await.unwrap(), connection.events());
    let mut consumer = channel.consume(&source).await.unwrap();
    receive_next(&mut consumer).await.ack().unwrap();
    let unacked_delivery = receive_next(&mut consumer).await;
    for _ in 0..500 {
        channel.publish("", &destination, "m").pipelined().await.unwrap();
    }
    connection.close().await.unwrap();

    assert_eq!(fixture.get_queue_counts(&destination).await, Some((500, 0)));
    fixture.wait_for_ready_count(&source, 2).await;
    assert!(consumer.next().await.is_none());
    assert_eq!(unacked_delivery.ack().unwrap_err().kind(), ErrorKind::Closed);
    let error_after_close = channel.publish("", &destination, "m").await.unwrap_err();
    assert_eq!(
        (error_after_close.kind(), error_after_close.outcome()),
        (ErrorKind::Closed, Some(Outcome::NotSent))
    );
    assert_eq!(connection.status(), Status::Closed);
    assert!(matches!(events.next().await, Some(Event::Connected)));
    assert!(matches!(events.next().await, Some(Event::Closed(_))));
    assert!(events.next().await.is_none());
    connection.close().await.unwrap();
}

#[tokio::test]
async fn dropping_every_handle_closes_the_connection_after_the_last_publish() {
    let fixture = TestFixture::start().await;
    let (queue, exclusive_queue) =
        (fixture.declare_queue("q").await, fixture.register_name("private"));
    let channel = Connection::connect(&fixture.url).await.unwrap().channel().await.unwrap();
    channel.declare(QueueSpec::new(&exclusive_queue).exclusive()).await.unwrap();
    channel.publish("", &queue, "last message").pipelined().await.unwrap();
    drop(channel);
    fixture.wait_for_ready_count(&queue, 1).await;
    wait_until(
        async || fixture.channel.check_queue(&exclusive_queue).await.unwrap_err().code(),
        Some(404),
    )
    .await;
}

#[test]
fn handles_are_send_and_sync() {
    fn assert_send_sync<T: Send + Sync + std::fmt::Debug + 'static>() {}
    assert_send_sync::<(
        Connection,
        leveret::Channel,
        leveret::Consumer,
        leveret::Delivery,
        leveret::Confirm,
    )>();
    assert_send_sync::<(leveret::Error, leveret::Rpc, leveret::DeclaredQueue, leveret::Topology)>();
    assert_eq!(size_of::<leveret::Result<()>>(), size_of::<usize>());
}
