//! Tests starting the store after a rollback to an earlier release, and stopping it.

use super::*;
use crate::{
    model::error::Error,
    storage::{
        Definition, DefinitionChange, StopMode, data_directory::DataDirectory,
        definition_record::DefinitionRecord, definitions::DefinitionsDatabase,
    },
};

#[tokio::test]
async fn the_manifest_is_rebuilt_after_a_run_of_a_release_that_does_not_maintain_it() {
    let directory = tempfile::tempdir().unwrap();
    for number in 1..=2 {
        let broker = start_broker(directory.path()).await;
        broker.publish(&create_numbered_message(number, "")).await.unwrap();
        broker.stop().await.unwrap();
    }
    // Release 0.1.0 writes this row, and deletes a segment without its manifest entry.
    let run_row = r#"{"run":{"stopped_cleanly":true,"in_doubt_below":1}}"#;
    let run = Definition::from(serde_json::from_str::<DefinitionRecord>(run_row).unwrap());
    {
        let (data_directory, _lock) = DataDirectory::open(directory.path()).unwrap();
        let (mut database, _) = DefinitionsDatabase::open(&data_directory, true).unwrap();
        database.commit_changes(&data_directory, &[DefinitionChange::Put(run)]).unwrap();
    }
    fs::remove_file(directory.path().join("messages/0000000001.log")).unwrap();

    let broker = start_broker(directory.path()).await;
    assert_eq!(read_numbers(&broker, "consumed"), [2]);
    simulate_power_loss(broker, &mut fastrand::Rng::with_seed(1));
    fs::remove_file(directory.path().join("messages/0000000002.log")).unwrap();
    let result = Broker::builder().without_tcp().data_dir(directory.path()).start().await;
    let Err(Error::MissingSegment { path, .. }) = result else { panic!("{result:?}") };
    assert!(path.ends_with("0000000002.log"), "{path:?}");
}

/// Requests a clean stop as `Store::stop` does when its wait for transactions has ended.
fn request_clean_stop(broker: &Broker) {
    let shared = &get_store(broker).shared;
    shared.request_stop(&mut shared.pending.lock(), StopMode::Clean);
}

#[tokio::test]
async fn a_stop_that_discards_an_open_transaction_returns_an_error() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    let _transaction = block_writer(&broker);
    request_clean_stop(&broker);
    let error = broker.stop().await.unwrap_err();
    assert!(error.to_string().contains("were discarded"), "{error}");
}

#[tokio::test]
async fn a_transaction_that_begins_after_a_stop_request_discards_no_earlier_change() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    broker.admin().flush().await.unwrap();
    // A segment's sync marker is written after its flush returns, but before the next commit.
    drop(block_writer(&broker));
    broker.admin().flush().await.unwrap();
    let _transaction = {
        // The writer blocks on this lock in its next commit, so `second` stays buffered.
        let _simulator_guard = get_disk_simulator(&broker).0.lock();
        declare_queue(&broker, "first", &[]);
        while !get_store(&broker).shared.pending.lock().changes.is_empty() {
            std::thread::yield_now();
        }
        declare_queue(&broker, "second", &[]);
        request_clean_stop(&broker);
        get_store(&broker).begin_transaction()
    };
    broker.stop().await.unwrap();
    assert!(start_broker(directory.path()).await.queue("second").is_some());
}
