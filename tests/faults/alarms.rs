//! Tests publishers and workers while a memory alarm blocks publishing.

use std::time::Duration;

use leveret::{ErrorKind, Event, Outcome, Received, Status};
use leveret_tests::*;
use tokio::time::Instant;

use crate::{connect_and_declare_queue, create_builder, start_broker};

#[tokio::test(start_paused = true)]
async fn publish_and_close_time_out_and_report_the_alarm() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    broker.faults().memory_alarm(true);
    let start = Instant::now();
    let publish = channel.publish("", "q", "m").await.unwrap_err();
    assert_eq!((start.elapsed().as_secs(), publish.outcome()), (30, Some(Outcome::Unknown)));
    assert_eq!(connection.status(), Status::Blocked);
    let close = connection.close().await.unwrap_err();
    assert_eq!(start.elapsed().as_secs(), 40);
    for error in [publish, close] {
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().contains("low on memory"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn late_confirm_is_not_matched_to_the_next_publish() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let mut events = connection.events();
    broker.faults().memory_alarm(true);
    channel.publish("", "q", "late").await.unwrap_err();
    wait_for_event(&mut events, |event| matches!(event, Event::Blocked(_))).await;
    let unroutable_confirm = channel.publish("", "nonexistent", "m").pipelined().await.unwrap();
    broker.faults().memory_alarm(false);
    wait_for_event(&mut events, |event| matches!(event, Event::Unblocked)).await;
    assert_eq!(unroutable_confirm.await.unwrap_err().kind(), ErrorKind::Returned);
}

#[tokio::test(start_paused = true)]
async fn worker_keeps_acking_while_publishers_are_blocked() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    publish_numbers(&channel, "q", 0..50).await;
    broker.faults().memory_alarm(true);
    let _blocked = channel.publish("", "elsewhere", "m").pipelined().await.unwrap();
    wait_for_event(&mut connection.events(), |event| matches!(event, Event::Blocked(_))).await;
    tokio::spawn(connection.worker("q").run(async |_: Received| ()));
    broker.until_empty("q").within(Duration::from_secs(1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn worker_that_declares_its_queue_starts_while_publishers_are_blocked() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    publish_numbers(&channel, "q", 0..50).await;
    broker.faults().memory_alarm(true);
    let _blocked = channel.publish("", "elsewhere", "m").pipelined().await.unwrap();
    wait_for_event(&mut connection.events(), |event| matches!(event, Event::Blocked(_))).await;
    tokio::spawn(connection.worker(leveret::QueueSpec::new("q")).run(async |_: Received| ()));
    broker.until_empty("q").within(Duration::from_secs(1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn late_return_is_not_matched_to_a_later_publish() {
    let broker = start_broker().await;
    let (_connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    broker.faults().memory_alarm(true);
    let publish = |body| channel.publish("", "nonexistent", body);
    publish("a").await.unwrap_err();
    let later_confirms =
        [publish("b").pipelined().await.unwrap(), publish("a").pipelined().await.unwrap()];
    broker.faults().memory_alarm(false);
    for confirm in later_confirms {
        assert_eq!(confirm.await.unwrap_err().kind(), ErrorKind::Returned);
    }
}

#[tokio::test(start_paused = true)]
async fn handler_failures_during_an_alarm_neither_stop_the_worker_nor_duplicate_messages() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    channel.declare(leveret::QueueSpec::new("q.parked")).await.unwrap();
    publish_numbers(&channel, "q", 0..30).await;
    broker.faults().memory_alarm(true);
    let handler = async |job: Received| {
        if job.body().ends_with(b"5") { Err("handler failed") } else { Ok(()) }
    };
    tokio::spawn(connection.worker("q").run(handler));
    broker.until_queue("q", |queue| (queue.ready, queue.unacked) == (0, 3)).await.unwrap();
    tokio::time::sleep(Duration::from_secs(600)).await;
    broker.faults().memory_alarm(false);
    broker.until_empty("q").await.unwrap();
    assert_eq!(broker.queue("q.parked").unwrap().ready, 3);
}

#[tokio::test(start_paused = true)]
async fn handler_failures_during_an_alarm_cause_no_redeliveries() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    channel
        .declare(leveret::QueueSpec::new("jobs").quorum().default_delivery_limit())
        .await
        .unwrap();
    publish_numbers(&channel, "jobs", 0..500).await;
    broker.faults().memory_alarm(true);
    let (sender, mut completed) = tokio::sync::mpsc::unbounded_channel();
    let worker = connection.worker("jobs").prefetch(100).retry([Duration::from_secs(1)]);
    tokio::spawn(worker.run(async move |job: Received| {
        tokio::time::sleep(Duration::from_millis(10)).await;
        let number: u32 = job.text().to_str()?.parse()?;
        if number.is_multiple_of(2) && job.attempt() == 1 {
            return Err("failed".into());
        }
        leveret::ok(sender.send(job.envelope().redelivered())?)
    }));
    for count in 1..=500 {
        assert_eq!(
            await_with_timeout(completed.recv()).await,
            Some(false),
            "message {count} was redelivered"
        );
        if count == 250 {
            broker.faults().memory_alarm(false);
        }
    }
}
