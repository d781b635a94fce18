//! Tests the library's guarantees to a program that embeds it.

use std::{fmt::Debug, time::Duration};

use futures::executor::block_on;
use leveret_broker::{
    Admin, Broker, Builder, Definitions, Error, Faults, Publication, QueueDefinition, Recording,
    Refusal, TimedOut, VhostAdmin,
};

#[test]
fn another_executor_can_publish_wait_import_and_stop() {
    assert!(matches!(block_on(Broker::start()), Err(Error::NoRuntime)));
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::builder().data_dir(directory.path()).start_blocking().unwrap();
    block_on(async {
        let file = Definitions::parse(r#"{"queues": [{"name": "q"}]}"#).unwrap();
        broker.admin().import_definitions(file).await.unwrap();
        broker.publish(&Publication::new("", "q", "")).await.unwrap();
        broker.until_ready("q", 1).await.unwrap();
        broker.until_empty("q").within(Duration::from_millis(1)).await.unwrap_err();
        broker.restart().await;
        let pending_wait = broker.until_deleted("q");
        broker.stop().await.unwrap();
        pending_wait.await.unwrap_err();
    });
}

#[tokio::test]
async fn handles_and_errors_are_send_and_sync() {
    fn assert_shareable<T: Clone + Debug + Send + Sync + 'static>() {}
    assert_shareable::<(
        Admin,
        VhostAdmin,
        Faults,
        Recording,
        Builder,
        Definitions,
        Refusal,
        TimedOut,
    )>();
    let task = tokio::spawn(async {
        let broker = Broker::start().await?;
        broker.declare_queue(QueueDefinition::new("q"))?;
        broker.publish(&Publication::new("", "q", "")).await?;
        broker.until_ready("q", 1).await?;
        broker.restart().await;
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(broker.stop().await?)
    });
    task.await.unwrap().unwrap();
}

#[tokio::test]
async fn without_tcp_the_url_has_an_unresolvable_host() {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    let url: lapin::uri::AMQPUri = broker.url().parse().unwrap();
    assert_eq!((broker.amqp_addr(), &*url.authority.host), (None, "in-memory..invalid"));
}

#[tokio::test]
async fn definitions_recreate_a_deleted_default_vhost() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Broker::builder().data_dir(directory.path());
    let broker = builder.clone().start().await.unwrap();
    broker.admin().delete_vhost("/").unwrap();
    broker.stop().await.unwrap();
    let file = Definitions::parse(r#"{"vhosts": [{"name": "/"}], "queues": [{"name": "q"}]}"#);
    assert!(builder.definitions(file.unwrap()).start().await.unwrap().queue("q").is_some());
}
