//! Tests the storage of policies, and their effects that need a paused clock.

use std::time::Duration;

use leveret_broker::{Broker, Policy, PolicyKind, Publication, VhostDefinition};
use tokio::time::{Instant, sleep};

use crate::client::{
    HOUR, declare_queue, get_bodies, integer_value, start_broker_and_client, string_value,
};

async fn publish_bodies(broker: &Broker, queue: &str, bodies: &[&'static str]) {
    for body in bodies {
        broker.publish(&Publication::new("", queue, *body)).await.unwrap();
    }
}

#[tokio::test]
async fn policies_are_stored_and_deleted_with_their_vhost() {
    let directory = tempfile::tempdir().unwrap();
    let start_broker = || Broker::builder().data_dir(directory.path()).start();
    let expected = [
        Policy::new("limit", "^jobs$").key("max-length", 3).priority(-2),
        Policy::operator("limit", "").key("max-length", 2),
    ];
    let broker = start_broker().await.unwrap();
    let admin = broker.admin();
    declare_queue(&broker, "jobs", []);
    admin.put_vhost(VhostDefinition::new("deleted")).unwrap();
    for policy in &expected {
        assert!(admin.set_policy("/", policy.clone()).unwrap());
        assert!(admin.set_policy("deleted", policy.clone()).unwrap());
    }
    admin.set_policy("/", Policy::new("cleared", "").key("max-length", 0)).unwrap();
    assert!(admin.clear_policy("/", PolicyKind::Regular, "cleared").unwrap());
    admin.delete_vhost("deleted").unwrap();
    broker.stop().await.unwrap();

    let broker = start_broker().await.unwrap();
    assert_eq!(broker.admin().policies("/").unwrap(), expected);
    publish_bodies(&broker, "jobs", &["a", "b", "c"]).await;
    assert_eq!(get_bodies(&broker, "jobs"), ["b", "c"]);
    broker.admin().put_vhost(VhostDefinition::new("deleted")).unwrap();
    assert_eq!(broker.admin().policies("deleted").unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn consumer_timeout_applies_to_an_existing_consumer() {
    let (broker, mut client) = start_broker_and_client().await;
    client.consume("jobs", 1).await;
    broker
        .admin()
        .set_policy("/", Policy::new("p", "jobs").key("consumer-timeout", 90_000))
        .unwrap();
    client.publish("jobs", "a").receive_delivery().await;
    let delivered_at = Instant::now();
    assert_eq!(client.receive().await.code(), Some(406));
    assert_eq!(delivered_at.elapsed(), Duration::from_secs(90));
}

#[tokio::test(start_paused = true)]
async fn max_age_drops_the_existing_segments_of_a_stream() {
    let broker = Broker::start().await.unwrap();
    let segment_size = ("x-stream-max-segment-size-bytes", integer_value(1));
    declare_queue(&broker, "log", [("x-queue-type", string_value("stream")), segment_size]);
    publish_bodies(&broker, "log", &["a", "b"]).await;
    sleep(2 * HOUR).await;
    publish_bodies(&broker, "log", &["c", "d"]).await;
    let policy = Policy::new("p", "log").key("max-age", "1h");
    broker.admin().set_policy("/", policy.clone().key("max-length", 1)).unwrap();
    assert_eq!(broker.queue("log").unwrap().policies.policy, None);
    broker.admin().set_policy("/", policy).unwrap();
    assert_eq!(get_bodies(&broker, "log"), ["c", "d"]);
}

#[tokio::test(start_paused = true)]
async fn clearing_the_dead_letter_policy_releases_pending_dead_letters() {
    let broker = Broker::start().await.unwrap();
    let policy = Policy::new("p", "source")
        .key("message-ttl", 1000)
        .key("overflow", "reject-publish")
        .key("dead-letter-strategy", "at-least-once")
        .key("dead-letter-exchange", "missing");
    broker.admin().set_policy("/", policy).unwrap();
    declare_queue(&broker, "source", [("x-queue-type", string_value("quorum"))]);
    publish_bodies(&broker, "source", &["a"]).await;
    sleep(HOUR).await;
    assert_eq!(broker.queue("source").unwrap().pending_dead_letters, 1);
    broker.admin().clear_policy("/", PolicyKind::Regular, "p").unwrap();
    broker.until_empty("source").await.unwrap();
    assert_eq!(broker.queue("source").unwrap().memory, 0);
}
