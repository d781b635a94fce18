//! Tests that the test kit's restarts recover a data directory as a new process would.

use std::fs;

use leveret_broker::{
    Binding, Broker, Destination, Disposal, ExchangeDefinition, ExchangeKind, PropertiesBuf,
    Publication,
};
use tempfile::tempdir;

use crate::{
    client::{TestClient, declare_queue, get_bodies, string_value},
    durability::{list_files, publish_and_flush, reopen_broker, start_broker},
};

fn get_redelivered_flags(broker: &Broker) -> Vec<bool> {
    broker.messages("jobs").unwrap().iter().map(|message| message.redelivered).collect()
}

#[tokio::test]
async fn a_restart_and_a_crash_recover_the_data_directory() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    declare_queue(&broker, "log", [("x-queue-type", string_value("stream"))]);
    broker.declare_exchange(ExchangeDefinition::new("events", ExchangeKind::Fanout)).unwrap();
    for queue in ["jobs", "log"] {
        broker.bind(&Binding::new("events", Destination::Queue(queue.into()), "")).unwrap();
    }
    publish_and_flush(&broker, "jobs", ["acked", "delivered", "ready"]).await;
    broker.get("jobs", 1, Disposal::Ack).unwrap();
    let mut client = TestClient::connect(&broker).await;
    client.publish_to("", "jobs", &PropertiesBuf::default(), "transient").consume("jobs", 1).await;
    client.receive_delivery().await;

    broker.restart().await;
    assert_eq!(get_bodies(&broker, "jobs"), ["delivered", "ready"]);
    assert_eq!(get_redelivered_flags(&broker), [true, false]);

    broker.publish(&Publication::new("events", "", "routed")).await.unwrap();
    broker.faults().crash().await;
    broker.faults().boot();
    assert_eq!(get_redelivered_flags(&broker), [true; 3]);

    broker.get("jobs", 1, Disposal::Ack).unwrap();
    publish_and_flush(&broker, "jobs", ["last"]).await;
    let broker = reopen_broker(broker, directory.path()).await;
    assert_eq!(get_bodies(&broker, "jobs"), ["ready", "routed", "last"]);
    assert_eq!(get_bodies(&broker, "log"), ["routed"]);
}

#[tokio::test]
async fn a_broker_whose_recovery_fails_refuses_connections_and_deletes_nothing() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["a"]).await;
    broker.restart().await;
    let (segment, backup) =
        (list_files(directory.path(), ".log").remove(0), directory.path().join("backup"));
    fs::rename(&segment, &backup).unwrap();

    broker.restart().await;
    assert!(broker.in_memory()().await.is_err());
    assert!(broker.admin().flush().await.is_err());
    fs::rename(backup, segment).unwrap();
    assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), ["a"]);
}

#[tokio::test]
async fn a_restart_does_not_reopen_the_data_directory_of_a_stopped_broker() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    let faults = broker.faults();
    broker.stop().await.unwrap();
    faults.crash().await;
    start_broker(directory.path()).await;
}
