//! Tests that no confirmed message is lost when connections, nodes or workers fail.

use std::time::{Duration, Instant};

use leveret::{Connection, QueueSpec};
use leveret_tests::*;
use tokio::process::{Child, Command};

use crate::{
    node::Node,
    traffic::{TrafficGenerator, set_outage_timeouts},
};

#[tokio::test(flavor = "multi_thread")]
async fn no_confirmed_message_is_lost_across_a_restart_and_a_sigkill() {
    let node = Node::start(5801).await;
    let connection = set_outage_timeouts(Connection::builder(node.url())).await.unwrap();
    let mut traffic =
        TrafficGenerator::start(&connection, QueueSpec::new("q").quorum(), &["q"]).await;
    for action in ["stop", "kill"] {
        traffic.wait_for_messages(5000).await;
        traffic.publish_limit.send_modify(|limit| *limit += 20_000);
        node.run_action(action).await;
        node.run_action("start").await;
    }
    traffic.verify_no_loss().await;
}

/// `DISCONNECT_COUNT` sets the number of disconnects, with 1,000 messages for each.
#[tokio::test(flavor = "multi_thread")]
async fn no_confirmed_message_is_lost_across_many_disconnects() {
    let disconnect_count: u32 = std::env::var("DISCONNECT_COUNT")
        .map_or(30, |disconnect_count| disconnect_count.parse().unwrap());
    let (node, proxy) = (Node::start(5802).await, FaultProxy::default());
    let connection = Connection::builder(node.url()).connector(proxy.clone()).await.unwrap();
    let mut traffic = TrafficGenerator::start(&connection, QueueSpec::new("q"), &["q"]).await;
    let (mut rng, mut events) = (fastrand::Rng::with_seed(1), connection.events());
    for iteration in 1..=disconnect_count {
        traffic.publish_limit.send_replace(iteration * 1000);
        let target_count = (iteration * 1000 - rng.u32(300..1000)) as usize;
        await_with_timeout(
            traffic.received.wait_for(|received| received.ids.len() >= target_count),
        )
        .await
        .unwrap();
        proxy.disconnect();
        wait_for_recovery(&mut events).await;
    }
    traffic.verify_no_loss().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_confirmed_message_is_lost_when_each_cluster_node_is_killed() {
    let nodes = [Node::start(5803).await, Node::start(5804).await, Node::start(5805).await];
    for node in &nodes[1..] {
        node.run_rabbitmqctl(&["join_cluster", "node5803@localhost"]).await;
    }
    let url = "amqp://guest:guest@127.0.0.1:5803,127.0.0.1:5804,127.0.0.1:5805";
    let connection = set_outage_timeouts(Connection::builder(url)).await.unwrap();
    let mut traffic =
        TrafficGenerator::start(&connection, QueueSpec::new("q").quorum(), &["q"]).await;
    for node in &nodes {
        traffic.wait_for_messages(2000).await;
        node.run_action("kill").await;
        traffic.wait_for_messages(4000).await;
        node.run_action("start").await;
    }
    traffic.verify_no_loss().await;
}

fn spawn_worker_process(node: &Node) -> Child {
    Command::new(env!("CARGO_BIN_EXE_flaky-worker"))
        .arg(node.url())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_job_is_handled_or_parked_when_workers_and_the_broker_are_killed() {
    let node = Node::start(5806).await;
    let connection = set_outage_timeouts(Connection::builder(node.url())).await.unwrap();
    connection.declare(QueueSpec::new("done").quorum()).await.unwrap();
    let jobs = QueueSpec::new("jobs").quorum().retry([Duration::from_millis(100); 2]);
    let mut traffic = TrafficGenerator::start(&connection, jobs, &["done", "jobs.parked"]).await;
    // RabbitMQ may fail to recover a quorum queue if it is killed shortly after declaring it.
    node.run_action("stop").await;
    node.run_action("start").await;
    let (mut workers, mut rng) =
        ([spawn_worker_process(&node), spawn_worker_process(&node)], fastrand::Rng::with_seed(1));
    for iteration in 1..=20 {
        traffic.wait_for_messages(rng.u32(20..200)).await;
        workers[rng.usize(..2)] = spawn_worker_process(&node);
        if iteration % 8 == 0 {
            node.run_action("kill").await;
            node.run_action("start").await;
        }
    }
    traffic.verify_no_loss().await;

    let channel = connection.channel().await.unwrap();
    wait_until(async || channel.check_queue("jobs").await.unwrap().consumer_count(), 2).await;
    node.run_action("kill").await;
    let (start, pid) = (Instant::now(), workers[0].id().unwrap().to_string());
    assert!(
        Command::new("sh").args(["-c", "kill -TERM $0", &pid]).status().await.unwrap().success()
    );
    assert!(
        await_with_timeout(workers[0].wait()).await.unwrap().success(),
        "the worker exited with an error {:?} after SIGTERM during an outage",
        start.elapsed()
    );
}
