//! Tests the store during and after write failures, and after a panic in a storage thread.

use super::*;
use crate::engine::queue::route_dead_letters_with_interruption;

async fn wait_for_alarms(broker: &Broker, expected: &[Alarm]) {
    wait_until("the expected alarms", || broker.admin().status().alarms == expected).await;
}

#[tokio::test]
async fn the_broker_resumes_after_a_full_disk_or_a_failed_sync() {
    for (is_disk_full, is_publish_first) in [(true, true), (true, false), (false, true)] {
        let directory = tempfile::tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        assert_eq!(broker.publish(&create_numbered_message(1, "")).await, Ok(Published::Routed));
        let mut expected = vec![1, 3];
        {
            let mut state = get_disk_simulator(&broker).0.lock();
            (state.remaining_operations, state.fails_syncs) =
                (is_disk_full.then_some(0), !is_disk_full);
        }
        // The write of the previous commit's sync marker may fail first, and raise the alarm.
        if is_publish_first
            && broker.publish(&create_numbered_message(2, "")).await.unwrap_err().code() == 541
        {
            expected.insert(1, 2);
        }
        declare_queue(&broker, "new", &[]);
        assert_eq!(broker.admin().flush().await.unwrap_err().code(), 541);

        {
            let mut state = get_disk_simulator(&broker).0.lock();
            (state.remaining_operations, state.fails_syncs) = (None, false);
        }
        wait_for_alarms(&broker, &[]).await;
        assert_eq!(broker.publish(&create_numbered_message(3, "")).await, Ok(Published::Routed));
        assert!(get_store(&broker).shared.pending.lock().open_segment().get() > 1);
        simulate_power_loss(broker, &mut fastrand::Rng::with_seed(1));
        let broker = start_broker(directory.path()).await;
        assert_eq!(read_numbers(&broker, "consumed"), expected);
        assert!(broker.queue("new").is_some());
    }
}

#[tokio::test]
async fn acks_free_disk_space_during_a_failure_but_a_dead_letter_keeps_its_original() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "source", &DEAD_LETTER_TO_RETAINED);
    // Each of these messages fills a segment.
    for queue in ["source", "consumed", "consumed"] {
        broker
            .publish(&Publication::new("", queue, "0".repeat(65_000) + &"0".repeat(1000)))
            .await
            .unwrap();
    }
    get_disk_simulator(&broker).0.lock().fails_syncs = true;
    broker.get("source", 1, Disposal::Reject).unwrap();
    wait_for_alarms(&broker, &[Alarm::Disk]).await;

    broker.get("consumed", 1, Disposal::Ack).unwrap();
    let acked_segment = directory.path().join("messages/0000000002.log");
    wait_until("the deletion of the acked segment", || !acked_segment.exists()).await;
    simulate_power_loss(broker, &mut fastrand::Rng::with_seed(1));
    let broker = start_broker(directory.path()).await;
    assert_eq!(["source", "consumed"].map(|queue| read_numbers(&broker, queue).len()), [1, 1]);
}

#[tokio::test]
async fn a_panic_in_a_storage_thread_fails_publishers_with_its_message() {
    for thread_name in ["leveret-writer", "leveret-compactor"] {
        let directory = tempfile::tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        broker.publish(&create_numbered_message(1, "")).await.unwrap();
        get_disk_simulator(&broker).0.lock().panicking_thread = Some(thread_name);
        broker.get("consumed", 1, Disposal::Requeue).unwrap();
        let _ = broker.publish(&create_numbered_message(2, "")).await;
        wait_for_alarms(&broker, &[Alarm::Disk]).await;

        let error = broker.publish(&create_numbered_message(3, "")).await.unwrap_err();
        assert!(error.code() == 541 && error.reason().contains("injected fault"), "{error}");
        assert!(broker.stop().await.unwrap_err().to_string().contains("injected fault"));
        assert_eq!(read_numbers(&start_broker(directory.path()).await, "consumed")[0], 1);
    }
}

const DEAD_LETTER_COUNT: usize = 14;

/// Fills the queue `source`, makes syncs fail, and rejects all but `remaining_count` messages,
/// which is more than the retry buffer holds.
async fn overflow_retry_buffer(broker: &Broker, remaining_count: usize) {
    declare_queue(broker, "source", &DEAD_LETTER_TO_RETAINED);
    for _ in 0..DEAD_LETTER_COUNT {
        broker.publish(&Publication::new("", "source", vec![0; 1 << 20])).await.unwrap();
    }
    get_disk_simulator(broker).0.lock().fails_syncs = true;
    broker.get("source", 1, Disposal::Reject).unwrap();
    wait_until("the write failure", || get_store(broker).is_failed()).await;
    for _ in 1..DEAD_LETTER_COUNT - remaining_count {
        broker.get("source", 1, Disposal::Reject).unwrap();
    }
    assert!(broker.queue("retained").unwrap().ready < DEAD_LETTER_COUNT - remaining_count);
}

/// Ends the write failure, and expects each dead letter in `retained`, before and after a restart.
async fn assert_dead_letters_arrive(broker: Broker, directory: &Path) {
    get_disk_simulator(&broker).0.lock().fails_syncs = false;
    let has_all = || broker.queue("retained").unwrap().ready == DEAD_LETTER_COUNT;
    wait_until("the deferred dead letters", has_all).await;
    broker.stop().await.unwrap();
    assert_eq!(start_broker(directory).await.queue("retained").unwrap().ready, DEAD_LETTER_COUNT);
}

#[tokio::test]
async fn deferred_dead_letters_are_routed_when_a_write_failure_ends() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    overflow_retry_buffer(&broker, 0).await;
    assert_dead_letters_arrive(broker, directory.path()).await;
}

#[tokio::test]
async fn deleting_a_queue_routes_its_deferred_and_in_flight_dead_letters() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    overflow_retry_buffer(&broker, 1).await;
    let (queue, mut dead_letters) = (broker.find_queue("source").unwrap(), Vec::new());
    let (entry, _) = queue.get_message(false).unwrap().unwrap();
    queue.lock(&mut dead_letters).settle_entries(None, Settlement::Reject, [entry].into_iter());

    route_dead_letters_with_interruption(&queue, dead_letters, || {
        broker.delete_queue("source").unwrap();
        assert_eq!(broker.queue("retained").unwrap().ready, DEAD_LETTER_COUNT - 1);
    });
    assert_dead_letters_arrive(broker, directory.path()).await;
}

/// Publishes a message that fills a segment, with `number` as its zero-padded body.
async fn publish_full_segment(broker: &Broker, queue: &str, number: u32) -> bool {
    let body = "0".repeat(66_000) + &number.to_string();
    broker.publish(&Publication::new("", queue, body)).await == Ok(Published::Routed)
}

#[tokio::test]
async fn stream_retention_frees_disk_space_during_a_failure_and_keeps_the_newest_synced_record() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    let arguments = [
        ("x-queue-type", "stream"),
        ("x-max-length-bytes", "150000"),
        ("x-stream-max-segment-size-bytes", "1000"),
    ];
    declare_queue(&broker, "stream", &arguments);
    for number in 0..2 {
        assert!(publish_full_segment(&broker, "stream", number).await);
    }
    get_disk_simulator(&broker).0.lock().fails_syncs = true;
    // This message exceeds the limit, so retention drops both synced messages.
    broker.publish(&Publication::new("", "stream", vec![b'0'; 140_000])).await.unwrap_err();

    let oldest_segment = directory.path().join("messages/0000000001.log");
    wait_until("the deletion of the oldest segment", || !oldest_segment.exists()).await;
    broker.stop().await.unwrap_err();
    assert_eq!(read_numbers(&start_broker(directory.path()).await, "stream"), [1]);
}

#[tokio::test]
async fn a_queue_whose_removal_cannot_be_committed_keeps_its_messages() {
    for is_vhost_deleted in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let broker = start_broker(directory.path()).await;
        declare_queue(&broker, "stream", &[("x-queue-type", "stream")]);
        for number in 0..3 {
            assert!(publish_full_segment(&broker, "stream", number).await);
        }
        get_disk_simulator(&broker).0.lock().fails_definition_commits = true;
        if is_vhost_deleted {
            broker.admin().delete_vhost("/").unwrap();
        } else {
            broker.delete_queue("stream").unwrap();
        }
        broker.admin().flush().await.unwrap_err();
        broker.stop().await.unwrap_err();
        assert_eq!(read_numbers(&start_broker(directory.path()).await, "stream"), [0, 1, 2]);
    }
}

#[tokio::test]
async fn deleting_a_queue_during_a_failure_commits_the_removal_and_frees_disk_space() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "stream", &[("x-queue-type", "stream")]);
    for number in 0..2 {
        assert!(publish_full_segment(&broker, "stream", number).await);
    }
    get_disk_simulator(&broker).0.lock().fails_syncs = true;
    assert!(!publish_full_segment(&broker, "stream", 2).await);

    broker.delete_queue("stream").unwrap();
    let oldest_segment = directory.path().join("messages/0000000001.log");
    wait_until("the deletion of the oldest segment", || !oldest_segment.exists()).await;
    simulate_power_loss(broker, &mut fastrand::Rng::with_seed(1));
    assert_eq!(start_broker(directory.path()).await.queue("stream"), None);
}

#[tokio::test]
async fn a_removal_during_a_failure_is_not_committed_before_the_queues_dead_letters() {
    let directory = tempfile::tempdir().unwrap();
    let broker = start_broker(directory.path()).await;
    declare_queue(&broker, "source", &DEAD_LETTER_TO_RETAINED);
    for number in 0..2 {
        assert!(publish_full_segment(&broker, "source", number).await);
    }
    get_disk_simulator(&broker).0.lock().fails_syncs = true;
    broker.get("source", 1, Disposal::Reject).unwrap();
    broker.delete_queue("source").unwrap();
    broker.stop().await.unwrap_err();
    assert_eq!(read_numbers(&start_broker(directory.path()).await, "source"), [0, 1]);
}
