//! Tests recovery from missing and incomplete files, and the size of the files read at startup.

use std::{
    fs,
    path::{Path, PathBuf},
};

use leveret_broker::{Alarm, Broker, Disposal, Error};
use tempfile::tempdir;

use crate::{
    client::{
        ReceivedMethod, TestClient, declare_queue, get_bodies, integer_value, method, string_value,
    },
    durability::{
        list_files, poll_until, publish_and_flush, reopen_broker, start_broker, try_start_broker,
    },
};

/// Fills segment 1 through `queue`. Segment 2 fails until the returned directory is removed.
async fn block_next_segment(broker: &Broker, data_directory: &Path, queue: &str) -> PathBuf {
    publish_and_flush(broker, queue, [vec![b'x'; 16 << 20]]).await;
    let blocking_directory = data_directory.join("messages/0000000002.tmp");
    fs::create_dir(&blocking_directory).unwrap();
    blocking_directory
}

#[tokio::test]
async fn a_missing_segment_fails_the_start_until_it_is_restored_or_unlisted() {
    for (missing_index, remaining_body) in [(0, "second"), (1, "first")] {
        let directory = tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        declare_queue(&broker, "jobs", []);
        publish_and_flush(&broker, "jobs", ["first"]).await;
        let broker = reopen_broker(broker, directory.path()).await;
        publish_and_flush(&broker, "jobs", ["second"]).await;
        broker.stop().await.unwrap();
        let segment = list_files(directory.path(), ".log").remove(missing_index);
        let bytes = fs::read(&segment).unwrap();
        fs::remove_file(&segment).unwrap();

        let error = try_start_broker(directory.path()).await.unwrap_err();
        assert!(error.to_string().contains(segment.to_str().unwrap()), "{error}");
        let Error::MissingSegment { manifest_entry, .. } = error else { panic!("{error}") };
        fs::write(&segment, bytes).unwrap();
        assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), ["first", "second"]);

        fs::remove_file(&segment).unwrap();
        fs::remove_file(manifest_entry).unwrap();
        assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), [remaining_body]);
    }
}

#[tokio::test]
async fn a_segment_that_goes_missing_at_run_time_fails_the_read_and_drops_nothing() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["first"]).await;
    let broker = reopen_broker(broker, directory.path()).await;
    let (segment, backup) =
        (list_files(directory.path(), ".log").remove(0), directory.path().join("backup"));
    fs::rename(&segment, &backup).unwrap();
    let error = broker.get("jobs", 1, Disposal::Ack).unwrap_err();
    assert!(error.reason().contains("0000000001.log is missing"), "{error}");
    fs::rename(&backup, &segment).unwrap();
    assert_eq!(get_bodies(&broker, "jobs"), ["first"]);
}

#[tokio::test]
async fn the_files_of_an_interrupted_first_start_are_replaced() {
    for name in ["definitions.redb", "definitions.tmp", "format"] {
        let directory = tempdir().unwrap();
        fs::write(directory.path().join(name), [0; 4096]).unwrap();
        let broker = reopen_broker(start_broker(directory.path()).await, directory.path()).await;
        assert!(broker.admin().user("guest").is_some(), "{name}");
    }
}

#[tokio::test]
async fn zeroed_definitions_beside_segments_are_not_replaced() {
    let directory = tempdir().unwrap();
    start_broker(directory.path()).await.stop().await.unwrap();
    let path = directory.path().join("definitions.redb");
    fs::write(&path, [0; 4096]).unwrap();
    assert!(try_start_broker(directory.path()).await.is_err());
    assert_eq!(fs::read(path).unwrap(), [0; 4096]);
}

#[tokio::test]
async fn requeues_keep_the_ack_file_small_and_their_count_survives() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(
        &broker,
        "jobs",
        [("x-queue-type", string_value("quorum")), ("x-delivery-limit", integer_value(1000))],
    );
    publish_and_flush(&broker, "jobs", ["body"; 100]).await;
    broker.get("jobs", 1, Disposal::Ack).unwrap();
    for _ in 0..200 {
        broker.get("jobs", 99, Disposal::Requeue).unwrap();
    }
    broker.stop().await.unwrap();
    let file_size = fs::metadata(&list_files(directory.path(), ".ack")[0]).unwrap().len();
    assert!(file_size < 20_000, "{file_size} bytes");

    let messages = start_broker(directory.path()).await.messages("jobs").unwrap();
    let counts = messages
        .iter()
        .map(|message| message.properties().headers().get("x-delivery-count")?.as_i64());
    assert_eq!(counts.collect::<Vec<_>>(), [Some(200); 99]);
}

#[tokio::test]
async fn the_acks_of_a_failed_transaction_are_not_stored_without_its_publishes() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    for queue in ["input", "output", "other"] {
        declare_queue(&broker, queue, []);
    }
    publish_and_flush(&broker, "input", ["moved"]).await;
    let blocking_directory = block_next_segment(&broker, directory.path(), "other").await;

    let mut client = TestClient::connect(&broker).await;
    client.call(method!(tx::Select)).await.unwrap();
    client.send(1, method!(basic::Get { queue: "input" })).receive_delivery().await;
    client.publish("output", "moved").output.ack(1, 1, false);
    let reply = client.call(method!(tx::Commit)).await.unwrap_err();
    assert!(matches!(reply, ReceivedMethod::ConnectionClosed(541, _)), "{reply:?}");
    assert_eq!(broker.admin().status().alarms, [Alarm::Disk]);
    broker.get("other", 1, Disposal::Ack).unwrap();
    poll_until("the independent ack", || !list_files(directory.path(), ".ack").is_empty()).await;
    assert!(broker.stop().await.is_err());

    fs::remove_dir(blocking_directory).unwrap();
    let broker = start_broker(directory.path()).await;
    assert_eq!(["input", "other"].map(|queue| broker.queue(queue).unwrap().ready), [1, 0]);
}

#[tokio::test]
async fn a_redeclare_during_a_failure_succeeds_only_for_a_stored_queue() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "stored", []);
    let blocking_directory = block_next_segment(&broker, directory.path(), "stored").await;
    let mut publisher = TestClient::connect(&broker).await;
    publisher.enable_confirms().await;
    assert_eq!(
        publisher.publish("stored", "nacked").receive().await,
        ReceivedMethod::Nack(1, true)
    );

    let declare_queue = async |name: &str| {
        let method = method!(queue::Declare { queue: name, durable: true });
        TestClient::connect(&broker).await.call(method).await.err().and_then(|reply| reply.code())
    };
    for (name, expected_code) in [("new", Some(541)), ("new", Some(541)), ("stored", None)] {
        assert_eq!(declare_queue(name).await, expected_code, "{name}");
    }

    let blocked = method!(connection::Blocked { reason: "low on disk" });
    assert_eq!(publisher.publish("new", "resumed").receive().await, ReceivedMethod::Other(blocked));
    fs::remove_dir(blocking_directory).unwrap();
    assert_eq!(publisher.receive().await, ReceivedMethod::Other(method!(connection::Unblocked)));
    assert_eq!(publisher.receive().await, ReceivedMethod::Ack(2, false));
    assert_eq!(declare_queue("new").await, None);
    drop(publisher);
    assert_eq!(get_bodies(&reopen_broker(broker, directory.path()).await, "new"), ["resumed"]);
}
