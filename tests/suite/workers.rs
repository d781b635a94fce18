//! Tests workers: retries, parking, concurrency, batches and shutdown.

use std::{future::pending, sync::Arc, time::Duration};

use leveret::{
    Envelope, ErrorKind, Exchange, Failure, Handler, Message, Queue, Received, async_trait,
};
use leveret_tests::*;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc, oneshot};

#[derive(Exchange)]
#[amqp(name = "jobs", kind = topic)]
struct Jobs;

#[derive(Debug, Serialize, Deserialize, Message)]
#[amqp(exchange = Jobs, routing_key = "job.{0}")]
struct Job(String);

#[derive(Queue)]
#[amqp(name = "work", quorum, message = Job, retry("10ms", "20ms"), bind(exchange = Jobs, key = "job.*"))]
struct Work;

fn create_job(name: &str) -> Job {
    Job(name.into())
}

async fn receive_parked_message(fixture: &TestFixture, queue: &str) -> Envelope {
    let queue = fixture.register_name(&format!("{queue}.parked"));
    wait_until(async || fixture.get_queue_counts(&queue).await.is_some(), true).await;
    receive_next(&mut fixture.channel.consume(&queue).prefetch(1).auto_ack().await.unwrap()).await
}

fn get_header_text(envelope: &Envelope, name: &str) -> String {
    let value = envelope
        .header(name)
        .unwrap_or_else(|| panic!("header {name} is missing from {envelope:?}"));
    value.as_str().map_or_else(|| value.as_i64().unwrap().to_string(), str::to_owned)
}

#[tokio::test]
async fn failing_message_is_parked_intact_after_its_last_attempt() {
    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Work).await;
    let (sender, mut attempts) = mpsc::unbounded_channel();
    let worker = tokio::spawn(connection.worker(Work).run(async move |job: Received<Job>| {
        sender.send((job.attempt(), job.envelope().routing_key().to_string())).unwrap();
        Err("handler failed")
    }));
    let minute = Duration::from_secs(60);
    channel
        .send(&create_job("a"))
        .header("custom", 1)
        .message_id("m")
        .expiration(minute)
        .transient()
        .await
        .unwrap();

    let message = receive_parked_message(&fixture, "work").await;
    assert_eq!(message.text(), "\"a\"");
    let names =
        ["custom", "leveret-attempts", "leveret-error", "leveret-exchange", "leveret-routing-key"];
    assert_eq!(
        names.map(|name| get_header_text(&message, name)),
        ["1", "3", "handler failed", &fixture.register_name("jobs"), "job.a"]
    );
    let properties = message.properties();
    assert_eq!(properties.message_id().unwrap(), "m");
    assert_eq!(
        (properties.expiration(), properties.delivery_mode()),
        (None, Some(2)),
        "a parked message must be persistent and have no expiration"
    );

    connection.close().await.unwrap();
    await_with_timeout(worker).await.unwrap().unwrap();
    let mut recorded_attempts = Vec::new();
    attempts.recv_many(&mut recorded_attempts, 10).await;
    assert_eq!(recorded_attempts, [1, 2, 3].map(|attempt| (attempt, "job.a".to_owned())));
}

#[tokio::test]
async fn handler_that_panics_or_hangs_is_retried_without_blocking_other_messages() {
    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Work).await;
    let (sender, mut completed) = mpsc::unbounded_channel();
    let worker = connection.worker(Work).concurrency(2).timeout(Duration::from_millis(200));
    tokio::spawn(worker.run(async move |job: Received<Job>| {
        match (job.0.as_str(), job.attempt()) {
            ("panics", 1) => std::panic::resume_unwind(Box::new("injected panic")),
            ("hangs", 1) => pending().await,
            (name, attempt) => sender.send(format!("{name} {attempt}")).unwrap(),
        }
    }));
    for name in ["hangs", "panics", "succeeds"] {
        channel.send(&create_job(name)).await.unwrap();
    }
    let mut finished = Vec::new();
    while finished.len() < 3 {
        finished.push(await_with_timeout(completed.recv()).await.unwrap());
    }
    finished.sort();
    assert_eq!(finished, ["hangs 2", "panics 2", "succeeds 1"]);
}

#[tokio::test]
async fn undecodable_messages_and_permanent_failures_are_parked_without_retry() {
    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Work).await;
    tokio::spawn(
        connection
            .worker(Work)
            .run(async |_: Received<Job>| Err(Failure::permanent("invalid job"))),
    );
    channel.publish(Jobs, "job.x", b"\xff{").await.unwrap();
    let message = receive_parked_message(&fixture, "work").await;
    assert_eq!(
        (&message.body()[..], get_header_text(&message, "leveret-attempts")),
        (&b"\xff{"[..], "1".into())
    );
    assert!(
        get_header_text(&message, "leveret-error").contains("not a valid `suite::workers::Job`")
    );

    channel.send(&create_job("a")).await.unwrap();
    let message = receive_parked_message(&fixture, "work").await;
    assert_eq!(
        ["leveret-attempts", "leveret-error"].map(|name| get_header_text(&message, name)),
        ["1", "invalid job"]
    );
}

#[tokio::test]
async fn failure_without_retry_delays_is_parked_and_retry_parked_requeues_it() {
    let fixture = TestFixture::start().await;
    let (queue, cc_queue) =
        (fixture.declare_queue("plain").await, fixture.declare_queue("copied").await);
    let success_permits = Arc::new(Semaphore::new(0));
    let (sender, mut completed) = mpsc::unbounded_channel();
    let handler_permits = success_permits.clone();
    tokio::spawn(fixture.connection.worker(&queue).run(async move |message: Received| {
        let _permit = handler_permits.try_acquire()?;
        Ok::<_, Failure>(sender.send((message.text().to_string(), message.attempt()))?)
    }));
    fixture.channel.publish("", &queue, "m").header("CC", [&cc_queue]).await.unwrap();
    fixture.wait_for_ready_count(&fixture.register_name("plain.parked"), 1).await;

    success_permits.add_permits(1);
    assert_eq!(fixture.connection.retry_parked(&queue).await.unwrap(), 1);
    assert_eq!(await_with_timeout(completed.recv()).await, Some(("m".into(), 1)));
    assert_eq!(
        fixture.drain_queue(&cc_queue).await,
        ["m"],
        "the CC header must not route additional copies"
    );
}

#[tokio::test]
async fn message_without_capacity_for_failure_headers_is_parked_unchanged() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("plain").await;
    tokio::spawn(fixture.connection.worker(&queue).run(async |_: Received| Err("handler failed")));
    fixture.channel.publish("", &queue, "m").header("big", "x".repeat(131_000)).await.unwrap();
    fixture.wait_for_ready_count(&fixture.register_name("plain.parked"), 1).await;
    assert_eq!(fixture.connection.retry_parked(&queue).await.unwrap(), 1);
    assert_eq!(
        get_header_text(&receive_parked_message(&fixture, "plain").await, "big").len(),
        131_000
    );
}

#[tokio::test]
async fn busy_worker_prefetches_no_more_than_its_concurrency() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 20).await;
    tokio::spawn(
        fixture
            .connection
            .worker(&queue)
            .concurrency(3)
            .run(async |_: Received| pending::<()>().await),
    );
    fixture.wait_for_ready_count(&queue, 17).await;
    let (sender, mut completed) = mpsc::unbounded_channel();
    tokio::spawn(fixture.connection.worker(&queue).run(async move |_: Received| sender.send(())));
    for _ in 0..17 {
        await_with_timeout(completed.recv()).await.unwrap();
    }
}

#[tokio::test]
async fn shutdown_waits_for_running_handlers_and_requeues_unfinished_messages() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_populated_queue("q", 6).await;
    let (stop, stopped) = oneshot::channel::<()>();
    let (finish_permits, (sender, mut started)) =
        (Arc::new(Semaphore::new(0)), mpsc::unbounded_channel());
    let worker = fixture.connection.worker(&queue).concurrency(2).prefetch(4).shutdown_on(stopped);
    let handler_permits = finish_permits.clone();
    let worker = tokio::spawn(worker.shutdown_timeout(Duration::from_secs(2)).run(
        async move |job: Received| {
            sender.send(()).unwrap();
            if job.text() == "0" { drop(handler_permits.acquire().await) } else { pending().await }
        },
    ));
    started.recv().await;
    started.recv().await;
    stop.send(()).unwrap();
    fixture.wait_for_consumer_count(&queue, 0).await;
    finish_permits.add_permits(1);
    await_with_timeout(worker).await.unwrap().unwrap();
    fixture.wait_for_ready_count(&queue, 5).await;
    assert_eq!(fixture.drain_queue(&queue).await, ["1", "2", "3", "4", "5"]);
}

#[tokio::test]
async fn messages_of_a_batch_are_settled_together() {
    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Work).await;
    for name in ["a", "b", "c", "d"] {
        channel.send(&create_job(name)).await.unwrap();
    }
    let (sender, mut batches) = mpsc::unbounded_channel();
    let batch_timeout = Duration::from_millis(500);
    tokio::spawn(connection.worker(Work).run_batches(
        3,
        batch_timeout,
        async move |jobs: Vec<Received<Job>>| {
            sender
                .send(
                    jobs.iter()
                        .map(|job| format!("{}{}", job.0, job.attempt()))
                        .collect::<Vec<_>>(),
                )
                .unwrap();
            if jobs[0].0 == "a" && jobs[0].attempt() == 1 {
                Err("first attempt failed")
            } else {
                Ok(())
            }
        },
    ));
    assert_eq!(await_with_timeout(batches.recv()).await.unwrap(), ["a1", "b1", "c1"]);
    let mut later_jobs = Vec::new();
    while later_jobs.len() < 4 {
        later_jobs.extend(await_with_timeout(batches.recv()).await.unwrap());
    }
    later_jobs.sort();
    assert_eq!(later_jobs, ["a2", "b2", "c2", "d1"]);
}

#[tokio::test]
async fn worker_resumes_after_its_queue_is_deleted() {
    let fixture = TestFixture::start().await;
    let (connection, channel) = fixture.declare_topology(Work).await;
    let (sender, mut completed) = mpsc::unbounded_channel();
    tokio::spawn(
        connection
            .worker(Work)
            .run(async move |job: Received<Job>| sender.send(job.into_inner().0)),
    );
    fixture.wait_for_consumer_count(&fixture.register_name("work"), 1).await;
    channel.delete_queue(Work).await.unwrap();
    wait_until(async || channel.send(&create_job("a")).await.is_ok(), true).await;
    assert_eq!(await_with_timeout(completed.recv()).await.unwrap(), "a");
}

#[tokio::test]
async fn worker_fails_at_startup_if_its_queue_is_missing() {
    let fixture = TestFixture::start().await;
    let error = await_with_timeout(
        fixture.connection.worker(fixture.register_name("missing")).run(async |_: Received| ()),
    )
    .await
    .unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Refused, Some(404)));
}

#[tokio::test]
async fn message_that_is_never_settled_is_parked_instead_of_discarded() {
    #[derive(Queue)]
    #[amqp(name = "limited", quorum, delivery_limit = 3, retry())]
    struct Limited;

    let fixture = TestFixture::start().await;
    let (_, channel) = fixture.declare_topology(Limited).await;
    // With `retry`, the broker dead-letters the message to the parked queue. Without it, the next
    // worker parks the message before it reaches the delivery limit.
    let queue_without_retry = fixture.declare_queue_with("plain", |spec| spec.quorum()).await;
    for (queue, drop_count) in
        [(fixture.register_name("limited"), 4), (queue_without_retry.clone(), 15)]
    {
        channel.publish("", &queue, "poison").await.unwrap();
        for _ in 0..drop_count {
            wait_until(async || channel.get(&queue).await.unwrap().is_some(), true).await;
        }
    }
    assert_eq!(receive_parked_message(&fixture, "limited").await.text(), "poison");
    tokio::spawn(
        fixture
            .connection
            .worker(&queue_without_retry)
            .run(async |_: Received| pending::<()>().await),
    );
    assert!(
        get_header_text(&receive_parked_message(&fixture, "plain").await, "leveret-error")
            .contains("never settled")
    );
}

struct ForwardingHandler(mpsc::UnboundedSender<String>);

#[async_trait]
impl Handler<Job> for ForwardingHandler {
    async fn handle(&self, job: Received<Job>) -> Result<(), Failure> {
        Ok(self.0.send(job.into_inner().0)?)
    }
}

#[tokio::test]
async fn stateful_handler_runs_when_called_directly_and_on_an_exclusive_queue() {
    let (sender, mut completed) = mpsc::unbounded_channel();
    let handler = ForwardingHandler(sender);
    handler.handle(Received::new(create_job("direct call"))).await.unwrap();
    assert_eq!(completed.recv().await.unwrap(), "direct call");

    let fixture = TestFixture::start().await;
    let queue = fixture.connection.declare(leveret::QueueSpec::server_named()).await.unwrap();
    tokio::spawn(fixture.connection.worker(&queue).run(handler));
    fixture.channel.send(&create_job("from the broker")).queue(&queue).await.unwrap();
    assert_eq!(await_with_timeout(completed.recv()).await.unwrap(), "from the broker");
}

#[tokio::test]
async fn reject_instead_of_parking_uses_the_queues_dead_letter_exchange() {
    let fixture = TestFixture::start().await;
    let dead_letter_queue = fixture.declare_queue("dead").await;
    let queue =
        fixture.declare_queue_with("q", |spec| spec.dead_letter_queue(&dead_letter_queue)).await;
    let worker = fixture.connection.worker(&queue).retry([Duration::from_secs(3600)]);
    tokio::spawn(worker.reject_instead_of_parking().run(async |_: Received| {
        Err(std::io::Error::other(leveret::Permanent::new("invalid job")))?;
        leveret::ok(())
    }));
    fixture.channel.publish("", &queue, "m").await.unwrap();
    fixture.wait_for_ready_count(&dead_letter_queue, 1).await;
}
