//! Tests the store against power loss and disk errors, with a simulator that intercepts its writes
//! and syncs.

mod atomicity;
mod lifecycle;
mod migration;
mod write_failures;

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use leveret_wire::types::AMQPValue;
use parking_lot::Mutex;

use super::{
    AckRecord, DefinitionsTransaction, RecordLocation, Store,
    compactor::{CommitReport, Compactor},
    data_directory::FileKind,
};
use crate::{
    admin::{Disposal, Publication, Published},
    engine::queue::Settlement,
    model::{
        definition::{Binding, Destination, QueueDefinition, VhostDefinition},
        resource_monitor::Alarm,
    },
    server::broker::Broker,
};

/// Tracks the synced length of each file, and injects errors into writes and syncs.
#[derive(Debug, Default)]
pub(super) struct DiskSimulator(Mutex<SimulatorState>);

#[derive(Debug, Default)]
struct SimulatorState {
    /// The length of each file at its last sync.
    synced_lens: HashMap<PathBuf, u64>,
    /// The number of writes and syncs that still succeed. `None` means no limit.
    remaining_operations: Option<u32>,
    /// Whether every file sync fails.
    fails_syncs: bool,
    /// Whether every commit to the definitions database fails.
    fails_definition_commits: bool,
    /// The thread of this name panics at its next write or sync.
    panicking_thread: Option<&'static str>,
    /// The entries of each directory at its last sync.
    synced_entries: HashMap<PathBuf, BTreeSet<PathBuf>>,
}

fn list_entries(directory: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

impl SimulatorState {
    /// Counts one write or sync, and injects the configured error or panic.
    fn count_operation(&mut self) -> io::Result<()> {
        if self.panicking_thread.is_some_and(|name| std::thread::current().name() == Some(name)) {
            panic!("injected fault");
        }
        match &mut self.remaining_operations {
            Some(0) => return Err(io::ErrorKind::StorageFull.into()),
            Some(remaining_count) => *remaining_count -= 1,
            None => {}
        }
        Ok(())
    }
}

impl DiskSimulator {
    pub(super) fn intercept_write(&self, path: &Path, write_offset: u64) -> io::Result<()> {
        let mut state = self.0.lock();
        let synced_len = state.synced_lens.entry(path.into()).or_insert(write_offset);
        *synced_len = write_offset.min(*synced_len);
        state.count_operation()
    }

    pub(super) fn intercept_sync(&self, path: &Path, written_len: u64) -> io::Result<()> {
        let mut state = self.0.lock();
        state.count_operation()?;
        if state.fails_syncs {
            return Err(io::Error::other("injected sync failure"));
        }
        state.synced_lens.insert(path.into(), written_len);
        Ok(())
    }

    pub(super) fn intercept_directory_sync(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        state.count_operation()?;
        state.synced_entries.insert(path.into(), list_entries(path));
        Ok(())
    }

    pub(super) fn intercept_definitions_commit(&self) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.fails_definition_commits {
            return Err(io::ErrorKind::StorageFull.into());
        }
        state.count_operation()
    }

    pub(super) fn record_rename(&self, source_path: &Path, target_path: &Path) {
        let synced_lens = &mut self.0.lock().synced_lens;
        synced_lens.remove(target_path);
        if let Some(synced_len) = synced_lens.remove(source_path) {
            synced_lens.insert(target_path.into(), synced_len);
        }
    }

    pub(super) fn record_removal(&self, path: &Path) {
        self.0.lock().synced_lens.remove(path);
    }

    /// Truncates the unsynced bytes of each file to a random length, and zeroes random blocks of
    /// the remainder. Deletes the files under `root` whose directory entries were not synced.
    fn discard_unsynced_data(&self, root: &Path, rng: &mut fastrand::Rng) {
        let state = self.0.lock();
        for (path, synced_len) in &state.synced_lens {
            let (mut bytes, synced_len) = (fs::read(path).unwrap(), *synced_len as usize);
            bytes.truncate(if rng.bool() {
                synced_len
            } else {
                rng.usize(synced_len..=bytes.len())
            });
            for block in bytes[synced_len..].chunks_mut(512).filter(|_| rng.u8(..4) == 0) {
                block.fill(0);
            }
            fs::write(path, bytes).unwrap();
        }
        for directory in [root.into(), root.join("messages"), root.join("manifest")] {
            for path in list_entries(&directory).difference(&state.synced_entries[&directory]) {
                fs::remove_file(path).unwrap();
            }
        }
    }
}

fn get_store(broker: &Broker) -> &Store {
    broker.node.context.store.as_ref().unwrap()
}

/// Stops `broker` without any further write, and discards what it had not synced.
fn simulate_power_loss(broker: Broker, rng: &mut fastrand::Rng) {
    get_disk_simulator(&broker).0.lock().remaining_operations = Some(0);
    let shared = get_store(&broker).shared.clone();
    drop(broker);
    shared.data_directory.disk_simulator.discard_unsynced_data(&shared.data_directory.root, rng);
}

/// Prevents the writer from committing until the returned transaction is dropped.
fn block_writer(broker: &Broker) -> DefinitionsTransaction {
    let transaction = get_store(broker).begin_transaction();
    broker.admin().put_vhost(VhostDefinition::new("/")).unwrap();
    transaction
}

fn declare_queue(broker: &Broker, name: &str, arguments: &[(&str, &str)]) {
    let mut queue = QueueDefinition::new(name);
    for (key, text) in arguments {
        let value = text
            .parse()
            .map_or_else(|_| AMQPValue::LongString((*text).into()), AMQPValue::LongLongInt);
        queue.arguments.insert((*key).into(), value);
    }
    broker.declare_queue(queue).unwrap();
}

const DEAD_LETTER_TO_RETAINED: [(&str, &str); 2] =
    [("x-dead-letter-exchange", ""), ("x-dead-letter-routing-key", "retained")];

/// Polls `condition`, because the storage threads send no notification of maintenance work.
async fn wait_until(description: &str, condition: impl Fn() -> bool) {
    let polling = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), polling).await.expect(description);
}

fn get_disk_simulator(broker: &Broker) -> &DiskSimulator {
    &get_store(broker).shared.data_directory.disk_simulator
}

/// Starts a broker with the queues `consumed` and `retained`, both bound to `amq.fanout`.
async fn start_broker(directory: &Path) -> Broker {
    let broker = Broker::builder().without_tcp().data_dir(directory).start().await.unwrap();
    for name in ["consumed", "retained"] {
        broker.declare_queue(QueueDefinition::new(name)).unwrap();
        broker.bind(&Binding::new("amq.fanout", Destination::Queue(name.into()), "")).unwrap();
    }
    broker
}

/// Creates a message with the routing key `consumed`, whose body is `number` padded with zeros to a
/// length that varies with `number`.
fn create_numbered_message(number: u32, exchange: &str) -> Publication {
    Publication::new(
        exchange,
        "consumed",
        format!("{number:0width$}", width = 1 + number as usize % 3000),
    )
}

/// Parses the body of each message in `queue` as a number.
fn read_numbers(broker: &Broker, queue: &str) -> Vec<u32> {
    broker.messages(queue).unwrap().iter().map(|message| message.text().parse().unwrap()).collect()
}

#[tokio::test]
async fn power_loss_at_any_write_or_sync_loses_no_confirmed_message() {
    for seed in 0..4 {
        let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let (mut expected_consumed, mut expected_retained) = (BTreeSet::new(), BTreeSet::new());
        let mut next_number = 0;
        for _ in 0..25 {
            let broker = start_broker(directory.path()).await;
            for (queue, expected) in
                [("consumed", &expected_consumed), ("retained", &expected_retained)]
            {
                let actual = read_numbers(&broker, queue);
                let is_ordered = actual.is_sorted_by(|left, right| left < right);
                assert!(is_ordered, "seed {seed}: queue '{queue}' is out of order");
                let missing: Vec<_> = expected
                    .iter()
                    .filter(|number| actual.binary_search(number).is_err())
                    .collect();
                assert!(missing.is_empty(), "seed {seed}: queue '{queue}' lost {missing:?}");
            }

            get_disk_simulator(&broker).0.lock().remaining_operations = Some(rng.u32(..80));
            while broker.admin().status().alarms.is_empty() {
                // One message in 16 also goes to `retained`, so that segments need compaction.
                let batch: Vec<_> = (next_number..next_number + 16)
                    .map(|number| (number, rng.u8(..16) == 0))
                    .collect();
                next_number += 16;
                let publishes = batch.iter().map(async |&(number, is_retained)| {
                    let exchange = if is_retained { "amq.fanout" } else { "" };
                    broker.publish(&create_numbered_message(number, exchange)).await
                });
                for (&(number, is_retained), result) in
                    batch.iter().zip(futures::future::join_all(publishes).await)
                {
                    if result == Ok(Published::Routed) {
                        expected_consumed.insert(number);
                        expected_retained.extend(is_retained.then_some(number));
                    }
                }
                for message in broker.get("consumed", rng.usize(..48), Disposal::Ack).unwrap() {
                    expected_consumed.remove(&message.text().parse().unwrap());
                }
                // Sometimes the disk recovers, and fails again during or after the retry.
                if !broker.admin().status().alarms.is_empty() && rng.u8(..4) == 0 {
                    get_disk_simulator(&broker).0.lock().remaining_operations = Some(rng.u32(..40));
                    wait_until("the retry of the failed commit", || {
                        broker.admin().status().alarms.is_empty()
                            || get_disk_simulator(&broker).0.lock().remaining_operations == Some(0)
                    })
                    .await;
                }
            }
            simulate_power_loss(broker, &mut rng);
        }
        let confirmed_count = expected_retained.len();
        assert!(
            confirmed_count > 50,
            "seed {seed}: only {confirmed_count} messages were confirmed"
        );
    }
}

#[tokio::test]
async fn a_full_disk_or_a_failed_sync_confirms_nothing_and_lets_consumers_drain() {
    for is_disk_full in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        assert_eq!(broker.publish(&create_numbered_message(1, "")).await, Ok(Published::Routed));
        *get_disk_simulator(&broker).0.lock() = SimulatorState {
            remaining_operations: is_disk_full.then_some(0),
            fails_syncs: !is_disk_full,
            ..SimulatorState::default()
        };

        assert_ne!(broker.publish(&create_numbered_message(2, "")).await, Ok(Published::Routed));
        assert_eq!(broker.admin().status().alarms, [Alarm::Disk]);
        broker.declare_queue(QueueDefinition::new("new")).unwrap();
        assert_eq!(broker.admin().flush().await.unwrap_err().code(), 541);
        assert_eq!(broker.get("consumed", 1, Disposal::Ack).unwrap()[0].text(), "01");
        assert!(broker.stop().await.is_err());
    }
}

#[tokio::test]
async fn stale_records_in_a_reused_file_are_never_read_or_recovered() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    let mut stream = QueueDefinition::new("stream");
    stream
        .arguments
        .insert("x-queue-type".into(), leveret_wire::types::AMQPValue::LongString("stream".into()));
    broker.declare_queue(stream).unwrap();
    let open_log_is_longer_than_its_records = || {
        let shared = &get_store(&broker).shared;
        let (segment, end_offset) = shared
            .pending
            .lock()
            .unsynced_chunks()
            .last()
            .map(|chunk| (chunk.segment, chunk.end_offset()))
            .unwrap();
        let path = shared.data_directory.get_path(segment, FileKind::Log);
        fs::metadata(path).is_ok_and(|metadata| metadata.len() > end_offset as u64 + 20_000)
    };
    // The messages have equal sizes, so that a stale record starts where the new records end.
    let create_fixed_size_message =
        |queue, number: u32| Publication::new("", queue, format!("{number:04000}"));
    for number in 0.. {
        assert!(number < 5000, "no segment file was reused within 5000 messages");
        broker.publish(&create_fixed_size_message("consumed", number)).await.unwrap();
        broker.get("consumed", 1, Disposal::Ack).unwrap();
        if open_log_is_longer_than_its_records() {
            break;
        }
    }
    // A stream's messages are read from the file, so the read-ahead range covers stale records.
    let (queue, mut reader) =
        (broker.find_queue("stream").unwrap(), super::SegmentReader::default());
    for number in 0..3 {
        broker.publish(&create_fixed_size_message("stream", number)).await.unwrap();
        assert!(
            queue
                .load_message(&queue.peek_entries(9)[number as usize], &mut reader)
                .unwrap()
                .is_some()
        );
    }
    get_store(&broker).stop(super::StopMode::Abrupt).unwrap();

    let broker = start_broker(directory.path()).await;
    assert_eq!(
        (read_numbers(&broker, "consumed"), read_numbers(&broker, "stream")),
        (vec![], vec![0, 1, 2])
    );
}

#[tokio::test]
async fn a_failed_segment_deletion_does_not_cause_the_deletion_of_a_live_segment() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    let shared = get_store(&broker).shared.clone();
    broker.admin().flush().await.unwrap();
    fs::create_dir(shared.data_directory.get_path(NonZeroU32::MIN, FileKind::TemporaryLog))
        .unwrap();

    // The first report closes the empty first segment, and also covers the next two segments.
    let [first, second, third, fourth] =
        [1, 2, 3, 4].map(|number| NonZeroU32::new(number).unwrap());
    let location = RecordLocation { segment: third, id: 34, expanded_len: 10 };
    let (report_sender, report_receiver) = std::sync::mpsc::channel();
    for (written_chunks, ack_records) in [
        (vec![(first, 24, 0), (second, 34, 10), (third, 34, 10)], vec![]),
        (vec![(third, 44, 10), (fourth, 24, 0)], vec![AckRecord::settled(location)]),
    ] {
        report_sender.send(CommitReport { written_chunks, ack_records }).unwrap();
    }
    drop(report_sender);
    let log_path = shared.data_directory.get_path(third, FileKind::Log);
    fs::write(&log_path, "a live message").unwrap();
    let (segment_usages, last_deletion_at) = (Default::default(), std::time::Instant::now());
    Compactor { shared: &shared, segment_usages, open_segment: first, last_deletion_at }
        .run(&report_receiver);
    assert!(log_path.exists());
}

#[tokio::test]
async fn dead_lettering_a_large_backlog_blocks_until_the_writer_has_capacity() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "source", &DEAD_LETTER_TO_RETAINED);
    for _ in 0..40 {
        broker.publish(&Publication::new("", "source", vec![0; 1 << 20])).await.unwrap();
    }
    let queue = broker.find_queue("source").unwrap();
    let entries: Vec<_> =
        std::iter::from_fn(|| Some(queue.get_message(false).unwrap()?.0)).collect();

    let shared = &get_store(&broker).shared;
    let simulator_guard = get_disk_simulator(&broker).0.lock();
    std::thread::scope(|scope| {
        let reject_thread = scope.spawn(|| {
            queue.with_locked_state(|queue| {
                queue.settle_entries(None, Settlement::Reject, entries.into_iter())
            })
        });
        while !shared.pending_released.notify_one() {
            assert!(
                !reject_thread.is_finished(),
                "all dead letters were buffered without backpressure"
            );
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        drop(simulator_guard);
    });
    assert_eq!(broker.queue("retained").unwrap().ready, 40);
}
