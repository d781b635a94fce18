//! Tests timeouts, heartbeats and recovery while the broker is down, unresponsive or restarting.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join_all;
use leveret::{
    Credentials, CredentialsProvider, ErrorKind, Event, Outcome, QueueSpec, Received, Status,
};
use leveret_tests::*;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::{connect_and_declare_queue, create_builder, start_broker};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[tokio::test(start_paused = true)]
async fn publishing_and_consuming_continue_after_a_four_second_restart() {
    let broker = start_broker().await;
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let mut consumer = channel.consume("q").await.unwrap();
    let publish = async {
        for index in 0..2000 {
            channel.publish("", "q", index.to_string()).pipelined().await.unwrap();
            sleep(Duration::from_millis(5)).await;
        }
        channel.flush().await.unwrap();
    };
    let consume = async {
        let mut received_bodies = std::collections::BTreeSet::new();
        while received_bodies.len() < 2000 {
            let delivery = receive_next(&mut consumer).await;
            received_bodies.insert(delivery.text().to_string());
            delivery.ack().unwrap();
        }
    };
    let restart = async {
        sleep(seconds(2)).await;
        broker.faults().shut_down().await;
        sleep(seconds(4)).await;
        broker.faults().boot();
    };
    tokio::join!(publish, consume, restart);
}

#[tokio::test(start_paused = true)]
async fn every_operation_times_out_during_a_long_outage_and_reports_the_outage() {
    let broker = start_broker().await;
    let (connection, channel) =
        connect_and_declare_queue(create_builder(&broker).max_in_flight(2)).await;
    broker.faults().crash().await;
    wait_for_event(&mut connection.events(), |event| matches!(event, Event::Lost(_))).await;

    let start = Instant::now();
    let publishes = join_all((0..5).map(async |index| {
        sleep(seconds(index)).await;
        let error = channel.publish("", "q", "m").await.unwrap_err();
        assert_eq!(start.elapsed().as_secs(), 30 + index, "publish {index}");
        assert_eq!(error.outcome(), Some(Outcome::NotSent));
        error
    }));
    let (mut errors, get, consume, open) =
        tokio::join!(publishes, channel.get("q"), channel.consume("q"), connection.channel());
    errors.extend([get.unwrap_err(), consume.unwrap_err(), open.unwrap_err()]);
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains("the connection is down"), "{error}");
    }

    broker.faults().boot();
    channel.publish("", "q", "after recovery").await.unwrap();
    let queue = broker.queue("q").unwrap();
    assert_eq!((queue.ready, queue.consumers), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn close_during_an_outage_is_immediate_unless_publishes_are_pending() {
    for has_pending_publish in [false, true] {
        let broker = start_broker().await;
        let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
        broker.faults().crash().await;
        wait_for_event(&mut connection.events(), |event| matches!(event, Event::Lost(_))).await;
        if has_pending_publish {
            channel.publish("", "q", "m").pipelined().await.unwrap();
        }
        let start = Instant::now();
        assert_eq!(connection.close().await.is_err(), has_pending_publish);
        assert_eq!(start.elapsed().as_secs(), if has_pending_publish { 10 } else { 0 });
    }
}

#[tokio::test(start_paused = true)]
async fn unresponsive_connection_is_detected_within_two_heartbeats_and_an_idle_one_stays_open() {
    let broker = start_broker().await;
    let (connection, channel) =
        connect_and_declare_queue(create_builder(&broker).heartbeat(seconds(5))).await;
    let mut events = connection.events();
    events.next().await;
    assert!(tokio::time::timeout(seconds(3600), events.next()).await.is_err());

    broker.faults().silence_connections();
    let (start, confirm) =
        (Instant::now(), channel.publish("", "q", "m").pipelined().await.unwrap());
    let Some(Event::Lost(error)) = events.next().await else { panic!("expected Event::Lost") };
    assert!(start.elapsed() <= seconds(10) && error.to_string().contains("silent"), "{error}");
    confirm.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn heartbeats_continue_while_a_no_ack_consumer_is_not_polled() {
    let broker = start_broker().await;
    let (connection, channel) =
        connect_and_declare_queue(create_builder(&broker).no_recovery()).await;
    for _ in 0..40 {
        channel.publish("", "q", vec![0; 1 << 20]).await.unwrap();
    }
    let mut consumer = channel.consume("q").no_ack().await.unwrap();
    sleep(seconds(600)).await;
    assert_eq!(connection.status(), Status::Connected);
    assert!(broker.queue("q").unwrap().ready > 25, "the client buffered more than its limit");
    for _ in 0..40 {
        receive_next(&mut consumer).await;
    }
}

#[tokio::test(start_paused = true)]
async fn reordered_confirms_and_nacks_are_matched_to_their_publishes() {
    let broker = start_broker().await;
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    broker.faults().hold_confirms(true);
    broker.faults().reorder_confirms(true);
    broker.faults().nack_next(2);
    let mut confirms = Vec::new();
    for _ in 0..5 {
        confirms.push(channel.publish("", "q", "m").pipelined().await.unwrap());
    }
    broker.until_ready("q", 3).await.unwrap();
    broker.faults().hold_confirms(false);
    let acked: Vec<bool> = join_all(confirms).await.iter().map(Result::is_ok).collect();
    assert_eq!(acked, [false, false, true, true, true]);
}

#[tokio::test(start_paused = true)]
async fn ack_timeout_is_reported_and_the_consumer_continues() {
    let broker =
        create_broker_builder().without_tcp().ack_timeout(seconds(5)).start().await.unwrap();
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    channel.publish("", "q", "m").await.unwrap();
    let mut consumer = channel.consume("q").await.unwrap();
    let _unacked_delivery = receive_next(&mut consumer).await;
    let error = consumer.next().await.unwrap().unwrap_err();
    assert!(error.code() == Some(406) && error.to_string().contains("timed out"), "{error}");
    assert!(receive_next(&mut consumer).await.redelivered());
}

#[tokio::test(start_paused = true)]
async fn worker_resumes_after_a_cancel_a_channel_close_and_a_restart() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let (sender, mut completed) = mpsc::unbounded_channel();
    tokio::spawn(
        connection.worker("q").run(async move |job: Received| sender.send(job.text().to_string())),
    );
    for fault in ["cancel", "channel", "restart"] {
        broker.until_consumers("q", 1).await.unwrap();
        match fault {
            "cancel" => assert_eq!(broker.faults().cancel_consumers("q"), 1),
            "channel" => broker.faults().close_channels(406, "injected fault"),
            _ => broker.restart().await,
        }
        channel.publish("", "q", fault).await.unwrap();
        while await_with_timeout(completed.recv()).await.unwrap() != fault {}
    }
}

#[tokio::test(start_paused = true)]
async fn worker_exits_within_its_shutdown_timeout_during_an_outage() {
    for is_unresponsive in [false, true] {
        let broker = start_broker().await;
        let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
        publish_numbers(&channel, "q", 0..2).await;
        let start = Instant::now();
        let worker = connection
            .worker("q")
            .concurrency(2)
            .shutdown_on(sleep(seconds(3)))
            .shutdown_timeout(seconds(5));
        let worker = tokio::spawn(worker.run(async |job: Received| {
            if job.text() == "0" {
                pending().await
            } else {
                sleep(seconds(2)).await
            };
            Err("handler failed during the outage")
        }));
        broker.until_unacked("q", 2).await.unwrap();
        if is_unresponsive {
            broker.faults().go_silent(true)
        } else {
            broker.faults().crash().await
        };
        worker.await.unwrap().unwrap();
        assert!(start.elapsed() <= seconds(8), "{:?}", start.elapsed());
        broker.faults().clear();
        broker.until_ready("q", 2).within(seconds(60)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn long_retry_delays_are_preserved_across_a_restart() {
    let broker = start_broker().await;
    let connection = create_builder(&broker).await.unwrap();
    let queue = QueueSpec::new("jobs").quorum().retry([seconds(60), seconds(3600)]);
    connection.declare(&queue).await.unwrap();
    connection.channel().await.unwrap().publish("", "jobs", "m").await.unwrap();
    let (start, (sender, mut attempts)) = (Instant::now(), mpsc::unbounded_channel());
    tokio::spawn(connection.worker(queue).run(async move |_: Received| {
        sender.send(start.elapsed().as_secs()).unwrap();
        Err("handler failed")
    }));
    broker.until_ready("jobs.retry.1h", 1).within(seconds(100)).await.unwrap();
    broker.restart().await;
    broker.until_ready("jobs.parked", 1).within(seconds(4000)).await.unwrap();
    let mut attempt_seconds = Vec::new();
    attempts.recv_many(&mut attempt_seconds, 9).await;
    assert_eq!(attempt_seconds, [0, 60, 3660]);
}

#[tokio::test(start_paused = true)]
async fn revoked_credentials_close_the_connection_with_access_refused() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    broker.admin().delete_user("guest").unwrap();
    assert_eq!(await_with_timeout(connection.closed()).await.code(), Some(403));
    assert_eq!(channel.publish("", "q", "m").await.unwrap_err().code(), Some(403));
}

#[tokio::test(start_paused = true)]
async fn initial_connect_is_retried_only_with_wait_for_broker() {
    let broker = start_broker().await;
    broker.faults().refuse_connections(true);
    assert_eq!(create_builder(&broker).await.unwrap_err().kind(), ErrorKind::Disconnected);
    let boot = async {
        sleep(seconds(20)).await;
        broker.faults().clear();
    };
    tokio::join!(create_builder(&broker).wait_for_broker(seconds(60)), boot).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn token_is_refreshed_before_it_expires() {
    struct TokenProvider(Arc<AtomicU32>);
    #[leveret::async_trait]
    impl CredentialsProvider for TokenProvider {
        async fn credentials(&self) -> Result<Credentials, leveret::BoxError> {
            match self.0.fetch_add(1, Relaxed) {
                1 => Err("the token service is down".into()),
                _ => Ok(Credentials::new("guest", "guest").expires_in(seconds(100))),
            }
        }
    }
    let (broker, request_count) = (start_broker().await, Arc::new(AtomicU32::new(0)));
    let settings = create_builder(&broker)
        .credentials(TokenProvider(request_count.clone()))
        .heartbeat(Duration::ZERO)
        .no_recovery();
    let (_connection, channel) = connect_and_declare_queue(settings).await;
    let initial_bytes_received = broker.admin().totals().bytes_received;
    sleep(seconds(99)).await;
    assert_eq!(request_count.load(Relaxed), 3);
    // Frame overhead, class and method ids, the secret, and the reason.
    assert_eq!(
        broker.admin().totals().bytes_received - initial_bytes_received,
        8 + 4 + (4 + 5) + (1 + 7)
    );
    channel.publish("", "q", "m").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn pending_publishes_are_reframed_for_a_smaller_frame_max() {
    let (large_frame_broker, small_frame_broker) = (
        start_broker().await,
        create_broker_builder().without_tcp().frame_max(8192).start().await.unwrap(),
    );
    let (first, second) = (large_frame_broker.in_memory(), small_frame_broker.in_memory());
    let connect_count = AtomicU32::new(0);
    let connector =
        move || if connect_count.fetch_add(1, Relaxed) == 0 { first() } else { second() };
    let (_connection, channel) =
        connect_and_declare_queue(create_builder(&large_frame_broker).connector(connector)).await;
    large_frame_broker.faults().hold_confirms(true);
    let body = channel.publish("", "q", vec![7; 100_000]).pipelined().await.unwrap();
    let headers =
        channel.publish("", "q", "m").header("big", "x".repeat(20_000)).pipelined().await.unwrap();
    large_frame_broker.faults().crash().await;
    body.await.unwrap();
    assert_eq!(headers.await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(small_frame_broker.messages("q").unwrap()[0].body, vec![7; 100_000]);
}

#[tokio::test(start_paused = true)]
async fn dropping_a_consumer_that_applies_backpressure_resumes_reads() {
    for no_ack in [false, true] {
        let broker = start_broker().await;
        let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
        for _ in 0..20 {
            channel.publish("", "q", vec![0; 1 << 20]).await.unwrap();
        }
        let unlimited = channel.consume("q").prefetch(0);
        let consumer =
            if no_ack { unlimited.no_ack() } else { unlimited.auto_ack() }.await.unwrap();
        sleep(seconds(1)).await;
        drop(consumer);
        assert_eq!(channel.check_queue("q").await.unwrap().consumer_count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn displaced_exclusive_consumer_retries_without_affecting_its_channel() {
    let broker = start_broker().await;
    let (connection, channel) =
        connect_and_declare_queue(create_builder(&broker).backoff(seconds(2), seconds(2))).await;
    channel.declare(QueueSpec::new("other")).await.unwrap();
    let mut displaced_consumer = channel.consume("q").exclusive().await.unwrap();
    let mut events = connection.events();
    broker.faults().cut_connections();
    broker.until_consumers("q", 0).await.unwrap();
    let standby_consumer = connect_and_declare_queue(create_builder(&broker))
        .await
        .1
        .consume("q")
        .exclusive()
        .await
        .unwrap();
    wait_for_recovery(&mut events).await;

    channel.publish("", "other", "m").await.unwrap();
    let unacked_delivery = channel.get("other").await.unwrap().unwrap();
    sleep(seconds(60)).await;
    assert!(!unacked_delivery.is_stale());
    drop(standby_consumer);
    broker.until_connections(1).await.unwrap();
    channel.publish("", "q", "m").await.unwrap();
    receive_next(&mut displaced_consumer).await;
}

#[tokio::test(start_paused = true)]
async fn publish_in_flight_during_repeated_internal_errors_fails_with_an_unknown_outcome() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let mut events = connection.events();
    broker.faults().hold_confirms(true);
    let confirm = channel.publish("", "q", "m").pipelined().await.unwrap();
    for copy_count in 1..=2 {
        broker.until_ready("q", copy_count).await.unwrap();
        broker.faults().close_connections(541, "INTERNAL_ERROR");
        wait_for_recovery(&mut events).await;
    }
    let error = confirm.await.unwrap_err();
    assert_eq!((error.code(), error.outcome()), (Some(541), Some(Outcome::Unknown)));
}

#[tokio::test(start_paused = true)]
async fn dropped_publish_is_not_sent_after_recovery() {
    for is_outage_detected in [true, false] {
        let broker = start_broker().await;
        let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
        if is_outage_detected {
            broker.faults().crash().await;
            wait_for_event(&mut connection.events(), |event| matches!(event, Event::Lost(_))).await;
        } else {
            broker.faults().silence_connections();
        }
        channel.publish("", "q", "pipelined").pipelined().await.unwrap();
        tokio::time::timeout(seconds(1), channel.publish("", "q", "dropped")).await.unwrap_err();
        broker.faults().boot();
        channel.publish("", "q", "awaited").await.unwrap();
        connection.close().await.unwrap();
        let messages = broker.messages("q").unwrap();
        assert_eq!(
            messages.iter().map(|message| message.text()).collect::<Vec<_>>(),
            ["pipelined", "awaited"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn resent_publish_keeps_its_generated_message_id() {
    let broker = start_broker().await;
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    broker.faults().hold_confirms(true);
    let confirm = channel.publish("", "q", "m").pipelined().await.unwrap();
    broker.until_ready("q", 1).await.unwrap();
    broker.faults().cut_connections();
    broker.until_ready("q", 2).await.unwrap();
    broker.faults().hold_confirms(false);
    confirm.await.unwrap();
    let copies = broker.messages("q").unwrap();
    assert_eq!(
        copies[0].properties().message_id().unwrap(),
        copies[1].properties().message_id().unwrap()
    );
}

#[tokio::test(start_paused = true)]
async fn timed_out_handler_is_dropped_before_its_message_can_be_parked() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    channel.publish("", "q", "m").await.unwrap();
    broker.faults().hold_confirms(true);
    let (sender, mut receivers) = tokio::sync::mpsc::unbounded_channel();
    let worker = connection.worker("q").timeout(Duration::from_secs(1));
    tokio::spawn(worker.run(async move |_: leveret::Received| {
        let (_drop_guard, receiver) = tokio::sync::oneshot::channel::<()>();
        sender.send(receiver).unwrap();
        std::future::pending::<()>().await;
    }));
    let receiver = await_with_timeout(receivers.recv()).await.unwrap();
    assert!(await_with_timeout(receiver).await.is_err());
    assert_eq!(broker.queue("q").unwrap().unacked, 1);
}
