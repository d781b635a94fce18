//! Tests data directories in format 1, which every later release must open. Never regenerate them.

use std::{fs, path::Path};

use leveret_broker::{
    Binding, Broker, Destination, Disposal, Error, ExchangeDefinition, ExchangeKind, Hashing,
    PasswordHash, Property, Publication, QueueKind, User, Value, VhostDefinition,
};
use tempfile::{TempDir, tempdir};

use crate::{
    client::{TestClient, build_table, declare_queue, get_bodies, string_value},
    durability::{
        assert_populated, copy_directory, list_files, poll_until, reopen_broker, start_broker,
        try_start_broker,
    },
};

fn copy_fixture(name: &str) -> TempDir {
    let directory = tempdir().unwrap();
    copy_directory(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name),
        directory.path(),
    );
    directory
}

/// Writes a compacted segment with its index, followed by a segment with a torn final record. This
/// function generated the fixture `format-1-worn`.
async fn write_compacted_and_torn_segments(directory: &Path) {
    let broker = start_broker(directory).await;
    let admin = broker.admin();
    let mut vhost = VhostDefinition::new("shop");
    (vhost.description, vhost.tags) = ("orders".into(), vec!["eu".into()]);
    vhost.default_queue_type = QueueKind::Quorum;
    admin.put_vhost(vhost).unwrap();
    for (name, hashing) in [("argon2", Hashing::Argon2), ("sha512", Hashing::Sha512)] {
        admin
            .put_user(User::new(name, Some(PasswordHash::new("secret", hashing).unwrap())))
            .unwrap();
    }
    admin.put_user(User::new("certified", None)).unwrap();

    let mut front = ExchangeDefinition::new("front", ExchangeKind::Topic);
    front.arguments = build_table([("alternate-exchange", string_value("amq.fanout"))]);
    let mut back = ExchangeDefinition::new("back", ExchangeKind::Direct);
    back.internal = true;
    for exchange in [front, back] {
        broker.declare_exchange(exchange).unwrap();
    }
    declare_queue(&broker, "jobs", [("x-dead-letter-exchange", string_value("amq.fanout"))]);
    declare_queue(&broker, "dead", []);
    declare_queue(&broker, "stream", [("x-queue-type", string_value("stream"))]);
    for binding in [
        Binding::new("front", Destination::Exchange("back".into()), "a.#"),
        Binding::new("back", Destination::Queue("jobs".into()), "a.b"),
        Binding::new("amq.fanout", Destination::Queue("dead".into()), ""),
    ] {
        broker.bind(&binding).unwrap();
    }

    let mut copied = Publication::new("", "jobs", "copied");
    copied.properties.set_header(b"CC", ["seen"]).unwrap();
    copied.properties.set_header(b"BCC", ["stream"]).unwrap();
    copied.properties.set(Property::Expiration, b"3600000").unwrap();
    let build_publication = |body: &str| Publication::new("front", "a.b", body.to_owned());
    for message in [build_publication(&"x".repeat(30_000)), copied, build_publication("compacted")]
    {
        broker.publish(&message).await.unwrap();
    }
    for disposal in [Disposal::Ack, Disposal::Reject] {
        broker.get("jobs", 1, disposal).unwrap();
    }
    poll_until("compaction", || !list_files(directory, ".idx").is_empty()).await;
    broker.publish(&build_publication("last")).await.unwrap();
    let _connected = TestClient::connect(&broker).await;
    drop(broker);
    let last = list_files(directory, ".log").pop().unwrap();
    let log = fs::read(&last).unwrap();
    fs::write(last, [&log[..], &log[24..60]].concat()).unwrap();
}

async fn assert_compacted_state(broker: &Broker) {
    let admin = broker.admin();
    let shop = admin.vhosts().pop().unwrap();
    assert_eq!(
        (&*shop.description, shop.tags, shop.default_queue_type),
        ("orders", vec!["eu".to_owned()], QueueKind::Quorum)
    );
    for name in ["argon2", "sha512"] {
        assert!(admin.user(name).unwrap().password.unwrap().verify("secret"), "{name}");
    }
    assert!(admin.user("certified").unwrap().password.is_none());
    assert_eq!(broker.route("front", "a.b").unwrap().queues, ["jobs"]);
    assert_eq!(broker.route("front", "other").unwrap().queues, ["dead"]);
    assert_eq!(broker.route("back", "a.b").unwrap_err().code(), 403);

    assert_eq!(get_bodies(broker, "jobs"), ["compacted", "last"]);
    assert!(broker.messages("jobs").unwrap().iter().all(|message| message.redelivered));
    assert_eq!(broker.messages("stream").unwrap()[0].properties().expiration().unwrap(), "3600000");

    let dead = broker.messages("dead").unwrap().remove(0);
    assert_eq!((&*dead.text(), &*dead.exchange), ("copied", "amq.fanout"));
    let first_queue = dead.properties().headers().get("x-first-death-queue");
    assert_eq!(first_queue.and_then(Value::as_str), Some("jobs"));
}

#[tokio::test]
async fn a_directory_opens_after_a_clean_stop() {
    let directory = copy_fixture("format-1");
    assert_populated(&start_broker(directory.path()).await).await;
}

#[tokio::test]
async fn a_directory_is_migrated_only_after_its_recovery_and_stays_locked() {
    let directory = copy_fixture("format-1");
    let read_version = || fs::read_to_string(directory.path().join("format")).unwrap();
    let segment = list_files(directory.path(), ".log").remove(0);
    let intact_bytes = fs::read(&segment).unwrap();
    let mut damaged_bytes = intact_bytes.clone();
    damaged_bytes[40] ^= 1;
    fs::write(&segment, damaged_bytes).unwrap();
    assert!(matches!(try_start_broker(directory.path()).await, Err(Error::Damaged { .. })));
    assert_eq!(read_version(), "1\n");

    fs::write(&segment, intact_bytes).unwrap();
    let broker = start_broker(directory.path()).await;
    assert!(matches!(try_start_broker(directory.path()).await, Err(Error::FolderInUse { .. })));
    broker.stop().await.unwrap();
    assert_eq!(read_version(), "2\n");
    assert_populated(&start_broker(directory.path()).await).await;
}

#[tokio::test]
async fn a_directory_opens_after_compaction_and_a_crash() {
    let (stored, fresh) = (copy_fixture("format-1-worn"), tempdir().unwrap());
    write_compacted_and_torn_segments(fresh.path()).await;
    for directory in [stored, fresh] {
        assert_compacted_state(&start_broker(directory.path()).await).await;
    }
}

/// If the encoding of a row's key changed, the row could not be deleted and would reappear on
/// restart.
#[tokio::test]
async fn all_stored_users_and_vhosts_can_be_deleted_permanently() {
    for directory in ["format-1", "format-1-worn"].map(copy_fixture) {
        let broker = start_broker(directory.path()).await;
        let admin = broker.admin();
        admin.users().iter().for_each(|user| admin.delete_user(&user.name).unwrap());
        admin.vhosts().iter().for_each(|vhost| admin.delete_vhost(&vhost.name).unwrap());
        let broker = reopen_broker(broker, directory.path()).await;
        assert_eq!((broker.admin().users().len(), broker.admin().vhosts().len()), (0, 0));
    }
}
