//! Tests that the data directory survives stops, crashes and corruption.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use leveret_broker::{
    Alarm, Binding, Broker, Destination, Disposal, Error, ExchangeDefinition, ExchangeKind,
    Hashing, Permissions, PropertiesBuf, Property, Publication, QueueDefinition, VhostDefinition,
};
use tempfile::tempdir;

use crate::client::{
    ReceivedMethod, TestClient, build_table, declare_queue, get_bodies, integer_value, method,
    string_value,
};

pub(crate) async fn try_start_broker(directory: &Path) -> Result<Broker, Error> {
    Broker::builder()
        .without_tcp()
        .data_dir(directory)
        .password_hashing(Hashing::Sha256)
        .start()
        .await
}

pub(crate) async fn start_broker(directory: &Path) -> Broker {
    try_start_broker(directory).await.unwrap()
}

pub(crate) async fn reopen_broker(broker: Broker, directory: &Path) -> Broker {
    broker.stop().await.unwrap();
    start_broker(directory).await
}

/// Publishes `bodies` to `queue` as persistent messages, and waits until they are synced.
pub(crate) async fn publish_and_flush(
    broker: &Broker,
    queue: &str,
    bodies: impl IntoIterator<Item = impl AsRef<[u8]>>,
) {
    let mut client = TestClient::connect(broker).await;
    bodies
        .into_iter()
        .fold(&mut client, |client, body| client.publish(queue, body))
        .round_trip()
        .await
        .unwrap();
    broker.admin().flush().await.unwrap();
}

/// Returns the sorted paths in the `messages` subdirectory that end with `extension`.
pub(crate) fn list_files(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let paths =
        fs::read_dir(directory.join("messages")).unwrap().map(|entry| entry.unwrap().path());
    let mut matching_paths: Vec<_> =
        paths.filter(|path| path.to_str().unwrap().ends_with(extension)).collect();
    matching_paths.sort();
    matching_paths
}

/// Polls until `predicate` is true, because background file maintenance signals no completion.
/// Panics with `description` after 60 seconds.
pub(crate) async fn poll_until(description: &str, predicate: impl Fn() -> bool) {
    let polling = async {
        while !predicate() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), polling).await.expect(description);
}

pub(crate) fn copy_directory(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_directory(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// Creates one item of every storable kind. This function generated the fixture `format-1`.
async fn populate(broker: &Broker) {
    let admin = broker.admin();
    admin.put_vhost(VhostDefinition::new("../other")).unwrap();
    admin
        .put_user(leveret_broker::User::new(
            "../app",
            Some(leveret_broker::PasswordHash::new("secret", Hashing::Sha256).unwrap()),
        ))
        .unwrap();
    admin.set_permissions("../app", "../other", Permissions::new("^a", "", ".*")).unwrap();
    admin.vhost("../other").unwrap().declare_queue(QueueDefinition::new("../../jobs")).unwrap();

    broker.declare_exchange(ExchangeDefinition::new("events", ExchangeKind::Headers)).unwrap();
    declare_queue(broker, "classic", [("x-max-priority", integer_value(5))]);
    declare_queue(broker, "quorum", [("x-queue-type", string_value("quorum"))]);
    declare_queue(broker, "stream", [("x-queue-type", string_value("stream"))]);
    declare_queue(broker, "deleted", []);
    let mut transient_queue = QueueDefinition::new("transient");
    transient_queue.durable = false;
    broker.declare_queue(transient_queue).unwrap();
    for queue in ["classic", "quorum", "stream", "deleted", "transient"] {
        let mut binding = Binding::new("events", Destination::Queue(queue.into()), "");
        binding.arguments = build_table([("kind", string_value("order"))]);
        broker.bind(&binding).unwrap();
    }
    for (body, mode, priority) in
        [("acked", 2, 4), ("returned", 2, 3), ("low", 2, 0), ("transient", 1, 0), ("high", 2, 1)]
    {
        // The routing key is long enough for the message to be stored once and referenced by the
        // other queues.
        let mut message = Publication::new("events", "key".repeat(50), body);
        message.properties.set_header(b"kind", "order").unwrap();
        message.properties.set(Property::DeliveryMode, &[mode]).unwrap();
        message.properties.set(Property::Priority, &[priority]).unwrap();
        broker.publish(&message).await.unwrap();
    }
    broker.delete_queue("deleted").unwrap();
    for queue in ["classic", "quorum"] {
        for disposal in [Disposal::Ack, Disposal::Requeue, Disposal::Requeue] {
            broker.get(queue, 1, disposal).unwrap();
        }
    }
}

pub(crate) async fn assert_populated(broker: &Broker) {
    let admin = broker.admin();
    assert!(admin.user("../app").unwrap().password.unwrap().verify("secret"));
    assert_eq!(admin.permissions()[0].permissions, Permissions::new("^a", "", ".*"));
    assert!(admin.vhost("../other").unwrap().queue("../../jobs").is_some());
    assert_eq!(broker.queues().len(), 3);
    let mut order = Publication::new("events", "", "");
    order.properties.set_header(b"kind", "order").unwrap();
    assert_eq!(broker.route_of(&order).unwrap().queues, ["classic", "quorum", "stream"]);

    assert_eq!(get_bodies(broker, "classic"), ["returned", "high", "low"]);
    assert_eq!(get_bodies(broker, "quorum"), ["returned", "low", "transient", "high"]);
    assert_eq!(get_bodies(broker, "stream"), ["acked", "returned", "low", "transient", "high"]);
    let redelivered: Vec<_> =
        broker.messages("classic").unwrap().iter().map(|message| message.redelivered).collect();
    assert_eq!(redelivered, [true, false, false]);
    let get_header = |queue, index: usize, name| {
        broker.messages(queue).unwrap()[index].properties().headers().get(name)?.as_i64()
    };
    assert_eq!(get_header("quorum", 0, "x-delivery-count"), Some(2));
    assert_eq!(get_header("stream", 4, "x-stream-offset"), Some(4));
}

#[tokio::test]
async fn durable_state_survives_restarts_and_names_cause_no_path_traversal() {
    let parent_directory = tempdir().unwrap();
    let directory = parent_directory.path().join("a/data");
    let broker = start_broker(&directory).await;
    populate(&broker).await;
    let broker = reopen_broker(broker, &directory).await;
    assert_populated(&broker).await;
    assert_populated(&reopen_broker(broker, &directory).await).await;

    let count_entries = |directory: &Path| fs::read_dir(directory).unwrap().count();
    assert_eq!(
        [parent_directory.path(), &parent_directory.path().join("a"), &directory]
            .map(count_entries),
        [1, 1, 4]
    );
}

#[tokio::test]
async fn deletions_of_the_default_user_and_vhost_are_persisted() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    populate(&broker).await;
    broker.admin().delete_user("guest").unwrap();
    broker.admin().delete_vhost("/").unwrap();
    let broker = reopen_broker(broker, directory.path()).await;
    let admin = broker.admin();
    assert_eq!((admin.users().len(), admin.vhosts().len(), admin.permissions().len()), (1, 1, 1));
    assert_eq!(broker.declare_queue(QueueDefinition::new("jobs")).unwrap_err().code(), 404);
}

#[tokio::test]
async fn a_new_queue_does_not_inherit_from_a_deleted_one() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["old"]).await;
    broker.delete_queue("jobs").unwrap();
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["new"]).await;
    broker.stop().await.unwrap();
    // Simulate a crash that lost the ack files.
    list_files(directory.path(), ".ack")
        .iter()
        .for_each(|ack_file| fs::remove_file(ack_file).unwrap());
    assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), ["new"]);
}

#[tokio::test]
async fn all_messages_are_marked_redelivered_after_an_unclean_stop() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    let mut client = TestClient::connect(&broker).await;
    client.publish("jobs", "held").consume("jobs", 1).await;
    client.receive_delivery().await;
    drop(broker);
    let broker = start_broker(directory.path()).await;
    publish_and_flush(&broker, "jobs", ["fresh"]).await;
    let messages = reopen_broker(broker, directory.path()).await.messages("jobs").unwrap();
    assert_eq!(
        messages.iter().map(|message| message.redelivered).collect::<Vec<_>>(),
        [true, false]
    );
}

#[tokio::test]
async fn a_confirm_or_a_commit_follows_the_write_and_a_transient_confirm_does_not_wait() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    let is_written = |body: &str| {
        let log = fs::read(&list_files(directory.path(), ".log")[0]).unwrap();
        log.windows(body.len()).any(|window| window == body.as_bytes())
    };
    let (mut confirmed, mut committed) =
        (TestClient::connect(&broker).await, TestClient::connect(&broker).await);
    confirmed.enable_confirms().await;
    committed.call(method!(tx::Select)).await.unwrap();
    for n in 1..=50 {
        assert_eq!(
            confirmed.publish("jobs", format!("confirmed {n}")).receive().await,
            ReceivedMethod::Ack(n, false)
        );
        assert!(is_written(&format!("confirmed {n}")));
        committed
            .publish("jobs", format!("committed {n}"))
            .call(method!(tx::Commit))
            .await
            .unwrap();
        assert!(is_written(&format!("committed {n}")));
    }
    confirmed.publish("jobs", "stored").publish_to(
        "",
        "jobs",
        &PropertiesBuf::default(),
        "transient",
    );
    let acks = [confirmed.receive().await, confirmed.receive().await];
    assert!(
        acks.contains(&ReceivedMethod::Ack(51, false))
            && acks.contains(&ReceivedMethod::Ack(52, false)),
        "{acks:?}"
    );
    assert!(is_written("stored") && !is_written("transient"));
}

#[tokio::test]
async fn a_torn_tail_is_truncated_at_any_offset() {
    let original = tempdir().unwrap();
    let broker = start_broker(original.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["first", "second"]).await;
    broker.stop().await.unwrap();
    let log = fs::read(&list_files(original.path(), ".log")[0]).unwrap();
    let find_end_offset = |body: &[u8]| {
        log.windows(body.len()).position(|window| window == body).unwrap() + body.len()
    };
    let (first, second) = (find_end_offset(b"first"), find_end_offset(b"second"));

    for (len, garbage_length) in [
        (0, 0),
        (10, 0),
        (first - 1, 0),
        (first, 0),
        (first + 9, 4096),
        (second, 0),
        (log.len(), 100),
    ] {
        let directory = tempdir().unwrap();
        copy_directory(original.path(), directory.path());
        fs::write(
            &list_files(directory.path(), ".log")[0],
            [&log[..len], &vec![0xAB; garbage_length]].concat(),
        )
        .unwrap();
        let broker = start_broker(directory.path()).await;
        publish_and_flush(&broker, "jobs", ["third"]).await;
        let complete_records = [("first", first), ("second", second), ("third", 0)]
            .into_iter()
            .filter(|(_, end)| *end <= len);
        let expected: Vec<_> = complete_records.map(|(body, _)| body).collect();
        assert_eq!(
            get_bodies(&reopen_broker(broker, directory.path()).await, "jobs"),
            expected,
            "cut at {len}"
        );
    }
}

#[tokio::test]
async fn corruption_is_reported_with_file_and_offset_and_nothing_is_deleted() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["first", "second"]).await;
    broker.stop().await.unwrap();
    let file = list_files(directory.path(), ".log").remove(0);
    let log = fs::read(&file).unwrap();

    for index in [9, 45, log.len() - 20] {
        let mut damaged = log.clone();
        damaged[index] ^= 1;
        fs::write(&file, &damaged).unwrap();
        let error = try_start_broker(directory.path()).await.unwrap_err();
        let Error::Damaged { path, offset } = &error else { panic!("{error}") };
        assert!(
            *path == file && (index.saturating_sub(100)..=index).contains(&(*offset as usize)),
            "{error}"
        );
        assert_eq!(fs::read(&file).unwrap(), damaged);
    }
    fs::write(&file, &log).unwrap();
    let (definitions, backup) =
        (directory.path().join("definitions.redb"), directory.path().join("backup"));
    fs::rename(&definitions, &backup).unwrap();
    assert!(
        try_start_broker(directory.path())
            .await
            .unwrap_err()
            .to_string()
            .contains("definitions are missing")
    );
    fs::rename(&backup, &definitions).unwrap();
    assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), ["first", "second"]);
}

#[tokio::test]
async fn a_locked_or_newer_format_directory_is_refused() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    assert!(matches!(try_start_broker(directory.path()).await, Err(Error::FolderInUse { .. })));
    broker.stop().await.unwrap();
    fs::write(directory.path().join("format"), "3\n").unwrap();
    assert!(matches!(
        try_start_broker(directory.path()).await,
        Err(Error::NewerFormat { found: 3, .. })
    ));
}

#[tokio::test]
async fn a_backlog_is_paged_to_disk_and_compaction_keeps_old_messages() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "old", []);
    declare_queue(&broker, "jobs", []);
    let body = |n: usize| format!("{n:0>50000}");
    for batch_index in 0..4 {
        publish_and_flush(&broker, "old", [batch_index.to_string()]).await;
        publish_and_flush(&broker, "jobs", (batch_index * 250..batch_index * 250 + 250).map(body))
            .await;
    }
    assert!(broker.admin().status().memory < 20 << 20);
    poll_until("indexes", || list_files(directory.path(), ".idx").len() >= 2).await;
    let broker = reopen_broker(broker, directory.path()).await;
    assert!(broker.admin().status().memory < 1 << 20);

    let mut client = TestClient::connect(&broker).await;
    client.consume("jobs", 100).await;
    for n in 0..1000 {
        let delivery = client.receive_delivery().await;
        assert!(delivery.body == body(n), "message {n}");
        client.output.ack(1, delivery.tag, false);
    }
    client.round_trip().await.unwrap();
    let size = || {
        list_files(directory.path(), "")
            .iter()
            .flat_map(fs::metadata)
            .map(|file| file.len())
            .sum::<u64>()
    };
    poll_until("compaction", || size() < 4096).await;
    assert_eq!(get_bodies(&broker, "old"), ["0", "1", "2", "3"]);
    let broker = reopen_broker(broker, directory.path()).await;
    assert_eq!((get_bodies(&broker, "old").len(), get_bodies(&broker, "jobs").len()), (4, 0));
}

#[tokio::test]
async fn corruption_in_an_indexed_segment_skips_one_delivery_and_deletes_nothing() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["first", "corrupt", "third"]).await;
    let broker = reopen_broker(broker, directory.path()).await;
    poll_until("an index", || !list_files(directory.path(), ".idx").is_empty()).await;
    broker.stop().await.unwrap();
    let file = list_files(directory.path(), ".log").remove(0);
    let original_bytes = fs::read(&file).unwrap();
    let mut damaged = original_bytes.clone();
    damaged[original_bytes.windows(7).position(|window| window == b"corrupt").unwrap()] ^= 1;
    fs::write(&file, damaged).unwrap();

    let broker = start_broker(directory.path()).await;
    let mut client = TestClient::connect(&broker).await;
    client.consume("jobs", 1).await;
    for body in ["first", "third"] {
        let delivery = client.receive_delivery().await;
        assert_eq!(delivery.body, body);
        client.output.ack(1, delivery.tag, false);
    }
    client.round_trip().await.unwrap();
    drop(client);
    broker.stop().await.unwrap();
    fs::write(&file, original_bytes).unwrap();
    assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), ["corrupt"]);
}

#[tokio::test]
async fn too_little_free_space_blocks_publishers() {
    let directory = tempdir().unwrap();
    let broker =
        Broker::builder().data_dir(directory.path()).min_free_disk(u64::MAX).start().await.unwrap();
    assert_eq!(broker.admin().status().alarms, [Alarm::Disk]);
    let blocked = method!(connection::Blocked { reason: "low on disk" });
    assert_eq!(
        TestClient::connect(&broker).await.publish("jobs", "a").receive().await,
        ReceivedMethod::Other(blocked)
    );
}

#[tokio::test]
async fn a_message_is_stored_once_for_all_its_queues_however_large() {
    for (count, size) in [(1, 16 << 20), (20, 1 << 20)] {
        let directory = tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        for queue in ["a", "b", "c"] {
            declare_queue(&broker, queue, []);
            broker.bind(&Binding::new("amq.fanout", Destination::Queue(queue.into()), "")).unwrap();
        }
        let mut client = TestClient::connect(&broker).await;
        client.call(method!(tx::Select)).await.unwrap();
        for _ in 0..count {
            client.publish_to("amq.fanout", "", &PropertiesBuf::persistent(), vec![b'x'; size]);
        }
        client.call(method!(tx::Commit)).await.unwrap();
        let logs = list_files(directory.path(), ".log").into_iter().flat_map(fs::metadata);
        let stored: u64 = logs.map(|log| log.len()).sum();
        assert!((stored as usize) < count * size + 65_536, "{stored} bytes for {count} of {size}");
        assert_eq!(broker.queue("c").unwrap().ready, count);
    }
}

#[tokio::test]
async fn requeued_and_unacked_messages_keep_their_order_after_a_crash() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["held", "requeued", "fresh"]).await;
    let mut client = TestClient::connect(&broker).await;
    client.consume("jobs", 1).await;
    client.receive_delivery().await;
    broker.get("jobs", 1, Disposal::Requeue).unwrap();
    drop(broker);
    assert_eq!(
        get_bodies(&start_broker(directory.path()).await, "jobs"),
        ["held", "requeued", "fresh"]
    );
}

#[tokio::test]
async fn a_segment_copy_with_a_noncanonical_name_is_ignored() {
    let directory = tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "jobs", []);
    publish_and_flush(&broker, "jobs", ["once"]).await;
    broker.stop().await.unwrap();
    let log = list_files(directory.path(), ".log").remove(0);
    fs::copy(&log, log.with_file_name("1.log")).unwrap();
    assert_eq!(get_bodies(&start_broker(directory.path()).await, "jobs"), ["once"]);
}
