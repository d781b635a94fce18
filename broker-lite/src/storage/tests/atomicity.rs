//! Tests power loss during an operation that moves a message or changes several definitions.

use futures::FutureExt;

use super::*;
use crate::{
    admin::VhostAdmin,
    engine::queue::route_dead_letters,
    model::{
        definition::{ExchangeDefinition, ExchangeKind},
        user::{Permissions, User},
    },
};

const RECORD_COUNT: usize = 500;

/// Enqueues a message without waiting for its sync.
fn publish_unconfirmed(broker: &Broker, queue: &str, body: &'static str) {
    let _ = broker.publish(&Publication::new("", queue, body)).now_or_never();
}

#[tokio::test]
async fn a_dead_letter_survives_power_loss_while_its_source_queue_is_deleted() {
    type Trigger = fn(&Broker);
    let reject: Trigger = |broker| drop(broker.get("source", 1, Disposal::Reject).unwrap());
    let cases: [(&[(&str, &str)], Trigger); 4] = [
        (&[], reject),
        (&[("x-max-length", "1")], |broker| publish_unconfirmed(broker, "source", "2")),
        (&[("x-queue-type", "quorum"), ("x-delivery-limit", "0")], |broker| {
            broker.get("source", 1, Disposal::Requeue).unwrap();
        }),
        (&[("x-dead-letter-routing-key", "full")], reject),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for (arguments, trigger) in cases {
        for operation_count in 0..5 {
            let directory = tempfile::tempdir().unwrap();
            let broker = start_broker(directory.path()).await;
            let overflow = [("x-max-length", "0"), ("x-overflow", "reject-publish-dlx")];
            declare_queue(&broker, "full", &[DEAD_LETTER_TO_RETAINED, overflow].concat());
            declare_queue(&broker, "source", &[&DEAD_LETTER_TO_RETAINED, arguments].concat());
            broker.publish(&Publication::new("", "source", "1")).await.unwrap();

            let blocking_transaction = block_writer(&broker);
            trigger(&broker);
            broker.delete_queue("source").unwrap();
            get_disk_simulator(&broker).0.lock().remaining_operations = Some(operation_count);
            drop(blocking_transaction);
            let _ = broker.admin().flush().await;
            simulate_power_loss(broker, &mut rng);

            let broker = start_broker(directory.path()).await;
            let is_in_source =
                broker.queue("source").is_some() && read_numbers(&broker, "source").contains(&1);
            assert!(
                is_in_source || read_numbers(&broker, "retained").contains(&1),
                "the message was lost: arguments={arguments:?}, operation_count={operation_count}"
            );
        }
    }
}

#[tokio::test]
async fn a_queue_removal_waits_for_dead_letters_that_another_task_is_routing() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "source", &DEAD_LETTER_TO_RETAINED);
    broker.publish(&Publication::new("", "source", "1")).await.unwrap();
    let (queue, mut dead_letters) = (broker.find_queue("source").unwrap(), Vec::new());
    let (entry, _) = queue.get_message(false).unwrap().unwrap();
    queue.lock(&mut dead_letters).settle_entries(None, Settlement::Reject, [entry].into_iter());

    broker.delete_queue("source").unwrap();
    assert!(get_store(&broker).shared.pending.lock().has_partial_transaction());
    route_dead_letters(dead_letters);
    broker.admin().flush().await.unwrap();
    simulate_power_loss(broker, &mut fastrand::Rng::with_seed(1));
    let broker = start_broker(directory.path()).await;
    assert_eq!((broker.queue("source"), read_numbers(&broker, "retained")), (None, vec![1]));
}

fn count_definitions(broker: &Broker) -> [usize; 6] {
    let admin = broker.admin();
    let sum_over_vhosts =
        |count: fn(&VhostAdmin) -> usize| admin.list_vhost_admins().iter().map(count).sum();
    [
        admin.vhosts().len(),
        admin.users().len(),
        admin.permissions().len(),
        sum_over_vhosts(|vhost| vhost.exchanges().len()),
        sum_over_vhosts(|vhost| vhost.queues().len()),
        sum_over_vhosts(|vhost| vhost.bindings().len()),
    ]
}

/// Runs `apply_change` on a disk that fails after one commit, and asserts that the whole change is
/// stored. `populate` creates the initial definitions.
async fn assert_single_commit(
    populate: impl FnOnce(&Broker),
    apply_change: impl AsyncFnOnce(&Broker),
) {
    let directory = tempfile::tempdir().unwrap();
    let open_broker = || Broker::builder().without_tcp().data_dir(directory.path()).start();
    let broker = open_broker().await.unwrap();
    populate(&broker);
    broker.admin().flush().await.unwrap();
    // A segment's sync marker is written after its flush returns, but before the next commit.
    drop(block_writer(&broker));
    broker.admin().flush().await.unwrap();
    let counts_before = count_definitions(&broker);

    get_disk_simulator(&broker).0.lock().remaining_operations = Some(1);
    apply_change(&broker).await;
    let _ = broker.admin().flush().await;
    let expected_counts = count_definitions(&broker);
    assert_ne!(expected_counts, counts_before);
    simulate_power_loss(broker, &mut fastrand::Rng::with_seed(1));
    assert_eq!(count_definitions(&open_broker().await.unwrap()), expected_counts);
}

fn declare_bindings(broker: &Broker) {
    broker.declare_exchange(ExchangeDefinition::new("events", ExchangeKind::Direct)).unwrap();
    declare_queue(broker, "jobs", &[]);
    for index in 0..RECORD_COUNT {
        broker
            .bind(&Binding::new("events", Destination::Queue("jobs".into()), index.to_string()))
            .unwrap();
    }
}

#[tokio::test]
async fn deleting_a_queue_or_an_exchange_is_atomic() {
    assert_single_commit(declare_bindings, async |broker| {
        broker.delete_queue("jobs").unwrap();
    })
    .await;
    assert_single_commit(declare_bindings, async |broker| {
        broker.delete_exchange("events").unwrap();
    })
    .await;
}

#[tokio::test]
async fn deleting_a_vhost_is_atomic() {
    let populate = |broker: &Broker| {
        declare_bindings(broker);
        (0..RECORD_COUNT).for_each(|index| declare_queue(broker, &index.to_string(), &[]));
    };
    let change = async |broker: &Broker| broker.admin().delete_vhost("/").unwrap();
    assert_single_commit(populate, change).await;
}

#[tokio::test]
async fn an_auto_delete_cascade_is_atomic() {
    let create_binding = |index: usize| {
        let destination = if index == 0 { "amq.fanout".into() } else { (index - 1).to_string() };
        Binding::new(index.to_string(), Destination::Exchange(destination), "")
    };
    let populate = |broker: &Broker| {
        for index in 0..RECORD_COUNT {
            let exchange = ExchangeDefinition::new(index.to_string(), ExchangeKind::Fanout);
            broker.declare_exchange(ExchangeDefinition { auto_delete: true, ..exchange }).unwrap();
            broker.bind(&create_binding(index)).unwrap();
        }
    };
    let change = async |broker: &Broker| assert!(broker.unbind(&create_binding(0)).unwrap());
    assert_single_commit(populate, change).await;
}

#[tokio::test]
async fn deleting_a_user_is_atomic() {
    let populate = |broker: &Broker| {
        let admin = broker.admin();
        admin.put_user(User::new("app", None)).unwrap();
        for vhost in (0..RECORD_COUNT).map(|index| index.to_string()) {
            admin.put_vhost(VhostDefinition::new(&vhost)).unwrap();
            admin.set_permissions("app", &vhost, Permissions::all()).unwrap();
        }
    };
    let change = async |broker: &Broker| broker.admin().delete_user("app").unwrap();
    assert_single_commit(populate, change).await;
}

#[cfg(feature = "http")]
#[tokio::test]
async fn an_import_is_atomic() {
    let source = Broker::builder().without_tcp().start().await.unwrap();
    declare_bindings(&source);
    let change = async |broker: &Broker| {
        let definitions = crate::Definitions::parse(source.admin().export_definitions()).unwrap();
        let _ = broker.admin().import_definitions(definitions).await;
    };
    assert_single_commit(|_| {}, change).await;
}

#[tokio::test]
async fn a_stream_exposes_no_offset_before_it_is_synced() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "stream", &[("x-queue-type", "stream")]);
    broker.publish(&Publication::new("", "stream", "1")).await.unwrap();
    let blocking_transaction = block_writer(&broker);
    publish_unconfirmed(&broker, "stream", "2");
    assert_eq!(read_numbers(&broker, "stream"), [1]);
    drop(blocking_transaction);
    broker.admin().flush().await.unwrap();
    assert_eq!(read_numbers(&broker, "stream"), [1, 2]);
}

#[cfg(unix)]
#[tokio::test]
async fn the_first_start_syncs_every_directory_entry_that_it_creates() {
    let directory = tempfile::tempdir().unwrap();
    let parent = directory.path().canonicalize().unwrap();
    let broker = start_broker(&parent.join("new/data")).await;
    let state = get_disk_simulator(&broker).0.lock();
    for name in ["new", "new/data", "new/data/definitions.redb", "new/data/format"] {
        let path = parent.join(name);
        assert!(
            state.synced_entries[path.parent().unwrap()].contains(&path),
            "the directory entry of {name} is not synced"
        );
    }
}
