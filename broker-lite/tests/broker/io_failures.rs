//! Tests temporary read and write failures in the data directory.

use std::{fs, io::Write, path::Path};

use leveret_broker::{Broker, Disposal};
use tempfile::tempdir;

use crate::{
    client::{ReceivedMethod, TestClient, declare_queue, get_bodies, method, string_value},
    durability::{list_files, poll_until, publish_and_flush, reopen_broker, start_broker},
};

/// Replaces `file` with a directory, so that opening it fails. The returned closure restores the
/// file.
fn replace_with_directory(file: &Path) -> impl FnOnce() + use<> {
    let (file, backup) = (file.to_owned(), file.with_extension("backup"));
    fs::rename(&file, &backup).unwrap();
    fs::create_dir(&file).unwrap();
    move || {
        fs::remove_dir(&file).unwrap();
        fs::rename(backup, file).unwrap();
    }
}

/// Starts a broker whose queue `jobs` has three messages that are only on disk.
async fn start_with_backlog(directory: &Path) -> Broker {
    let broker = start_broker(directory).await;
    declare_queue(
        &broker,
        "jobs",
        [
            ("x-dead-letter-exchange", string_value("")),
            ("x-dead-letter-routing-key", string_value("dead")),
        ],
    );
    declare_queue(&broker, "dead", []);
    publish_and_flush(&broker, "jobs", ["a", "b", "c"]).await;
    reopen_broker(broker, directory).await
}

#[tokio::test]
async fn a_temporarily_unreadable_message_stays_in_its_queue() {
    let directory = tempdir().unwrap();
    let broker = start_with_backlog(directory.path()).await;
    let restore_file = replace_with_directory(&list_files(directory.path(), ".log")[0]);

    let (mut getter, mut consumer) =
        (TestClient::connect(&broker).await, TestClient::connect(&broker).await);
    let get_reply = getter.call(method!(basic::Get { queue: "jobs" })).await.unwrap_err();
    consumer.consume("jobs", 2).await;
    for received in [get_reply, consumer.receive().await] {
        let ReceivedMethod::ConnectionClosed(541, reason) = received else {
            panic!("{received:?}")
        };
        assert!(reason.contains("0000000001.log"), "{reason}");
    }
    assert_eq!(broker.get("jobs", 3, Disposal::Ack).unwrap_err().code(), 541);
    restore_file();
    assert_eq!(get_bodies(&broker, "jobs"), ["a", "b", "c"]);
    assert!(broker.messages("jobs").unwrap().iter().all(|message| !message.redelivered));
}

#[tokio::test]
async fn dead_lettering_is_retried_after_a_read_failure() {
    let directory = tempdir().unwrap();
    let broker = start_with_backlog(directory.path()).await;
    let mut client = TestClient::connect(&broker).await;
    client.send(1, method!(basic::Get { queue: "jobs" })).receive_delivery().await;
    let restore_file = replace_with_directory(&list_files(directory.path(), ".log")[0]);
    client.output.reject(1, 1, false);
    client.round_trip().await.unwrap();
    assert_eq!(broker.queue("jobs").unwrap().pending_dead_letters, 1);
    restore_file();

    tokio::time::pause();
    broker.until_ready("dead", 1).await.unwrap();
    assert_eq!(broker.queue("jobs").unwrap().pending_dead_letters, 0);
    assert_eq!(get_bodies(&broker, "dead"), ["a"]);
}

#[tokio::test]
async fn acks_survive_a_failed_or_torn_write_of_the_ack_file() {
    let directory = tempdir().unwrap();
    let broker = start_with_backlog(directory.path()).await;
    broker.get("jobs", 1, Disposal::Ack).unwrap();
    let is_non_empty = |file: &Path| fs::metadata(file).is_ok_and(|file| file.len() > 0);
    let ack_file = list_files(directory.path(), ".log")[0].with_extension("ack");
    poll_until("an ack record", || is_non_empty(&ack_file)).await;
    fs::File::options().append(true).open(&ack_file).unwrap().write_all(b"torn").unwrap();

    let restore_file = replace_with_directory(&ack_file);
    broker.get("jobs", 1, Disposal::Ack).unwrap();
    // Ack records are written in order, so once a later record exists, the write for `b` has been
    // attempted.
    publish_and_flush(&broker, "dead", ["later"]).await;
    broker.get("dead", 1, Disposal::Requeue).unwrap();
    let later_ack_file = list_files(directory.path(), ".log")[1].with_extension("ack");
    poll_until("a later ack record", || is_non_empty(&later_ack_file)).await;
    restore_file();
    assert_eq!(get_bodies(&reopen_broker(broker, directory.path()).await, "jobs"), ["c"]);
}
