//! Tests that one client's load neither stalls other clients nor blocks publishers. The tests count
//! the work that the broker does before it yields, on a runtime with one thread.

use std::time::Duration;

use leveret_broker::{Binding, Broker, Destination, Publication, QueueInfo};
use tokio::task::yield_now;

use crate::{
    client::{
        HOUR, declare_queue, get_bodies, integer_value, start_broker_and_client, string_value,
    },
    durability::publish_and_flush,
};

/// Declares `queue_count` queues that are bound to `amq.fanout` and dead-letter to it.
fn declare_fanout_loop(broker: &Broker, queue_count: usize, ttl: i64) {
    for name in (0..queue_count).map(|index| format!("loop-{index}")) {
        let exchange = ("x-dead-letter-exchange", string_value("amq.fanout"));
        declare_queue(broker, &name, [("x-message-ttl", integer_value(ttl)), exchange]);
        broker.bind(&Binding::new("amq.fanout", Destination::Queue(name), "")).unwrap();
    }
}

fn declare_delay_queue(broker: &Broker, name: &str, ttl: i64, target: &str) {
    let arguments = [
        ("x-message-ttl", integer_value(ttl)),
        ("x-dead-letter-exchange", string_value("")),
        ("x-dead-letter-routing-key", string_value(target)),
    ];
    declare_queue(broker, name, arguments);
}

fn sum_over_queues(broker: &Broker, get_value: fn(&QueueInfo) -> usize) -> usize {
    broker.queues().iter().map(get_value).sum()
}

#[tokio::test(start_paused = true)]
async fn a_fanout_loop_is_routed_completely_in_bounded_steps() {
    // One copy for each ordered selection of the seven queues.
    const EXPECTED_COPY_COUNT: usize = 7 + 42 + 210 + 840 + 2520 + 5040 + 5040;
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    declare_fanout_loop(&broker, 7, 0);
    broker.publish(&Publication::new("amq.fanout", "", "a")).await.unwrap();
    let count_copies = || sum_over_queues(&broker, |queue| queue.counts.published as usize);
    assert!(count_copies() < 3000, "{}", count_copies());

    broker.until("the end of the loop", || broker.admin().status().memory == 0).await.unwrap();
    assert_eq!(count_copies(), EXPECTED_COPY_COUNT);
}

#[tokio::test(start_paused = true)]
async fn a_fanout_loop_pauses_below_the_memory_limit() {
    for ttl in [0, 10] {
        let broker = Broker::builder().without_tcp().memory_limit(16 << 20).start().await.unwrap();
        declare_fanout_loop(&broker, 12, ttl);
        broker.publish(&Publication::new("amq.fanout", "", "a")).await.unwrap();
        // The paused clock advances only while the broker is idle.
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(broker.admin().status().alarms, [], "ttl={ttl}");
        assert!(sum_over_queues(&broker, |queue| queue.pending_dead_letters) > 1000);

        for queue in broker.queues() {
            let destination = Destination::Queue(queue.definition.name);
            broker.unbind(&Binding::new("amq.fanout", destination, "")).unwrap();
        }
        let is_empty = || broker.admin().status().memory == 0;
        broker.until("the end of the loop", is_empty).within(HOUR).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_mass_expiry_yields_to_other_tasks() {
    const MESSAGE_COUNT: usize = 10_000;
    let (broker, mut client) = start_broker_and_client().await;
    declare_delay_queue(&broker, "waiting", 1000, "jobs");
    (0..MESSAGE_COUNT).fold(&mut client, |client, _| client.publish("waiting", ""));
    client.round_trip().await.unwrap();

    tokio::time::advance(Duration::from_secs(2)).await;
    let mut previous_count = 0;
    while previous_count < MESSAGE_COUNT {
        let ready_count = broker.queue("jobs").unwrap().ready;
        assert!(ready_count - previous_count <= 2048, "{previous_count} to {ready_count}");
        previous_count = ready_count;
        yield_now().await;
    }
}

#[tokio::test(start_paused = true)]
async fn postponed_dead_letters_keep_their_order() {
    let (broker, mut client) = start_broker_and_client().await;
    declare_delay_queue(&broker, "first", 0, "second");
    declare_delay_queue(&broker, "second", 0, "jobs");
    let bodies: Vec<_> = (0..10_000).map(|number| number.to_string()).collect();
    bodies.iter().fold(&mut client, |client, body| client.publish("first", body));
    client.round_trip().await.unwrap();
    broker.until_ready("jobs", bodies.len()).await.unwrap();
    assert_eq!(get_bodies(&broker, "jobs"), bodies);
}

#[tokio::test]
async fn messages_on_disk_do_not_raise_the_memory_alarm() {
    const MEMORY_LIMIT: u64 = 256 << 10;
    let directory = tempfile::tempdir().unwrap();
    let builder = Broker::builder().without_tcp().data_dir(directory.path());
    let broker = builder.memory_limit(MEMORY_LIMIT).start().await.unwrap();
    let body = "x".repeat(32 << 10);
    let names: Vec<_> = (0..20).map(|index| format!("queue-{index}")).collect();
    for name in &names {
        declare_queue(&broker, name, []);
        broker.bind(&Binding::new("amq.fanout", Destination::Queue(name.clone()), "")).unwrap();
    }
    broker.publish(&Publication::new("amq.fanout", "", body.clone())).await.unwrap();
    for name in &names {
        broker.publish(&Publication::new("", name, body.clone())).await.unwrap();
        assert_eq!(get_bodies(&broker, name), [&*body; 2]);
    }
    let memory = broker.admin().status().memory;
    assert!(memory < MEMORY_LIMIT / 2 + 1024, "{memory}");

    declare_queue(&broker, "log", [("x-queue-type", string_value("stream"))]);
    publish_and_flush(&broker, "log", [""; 1000]).await;
    assert_eq!(broker.admin().status().memory, memory);
}
