//! Tests the broker process under SIGKILL and file descriptor exhaustion. `LEVERET_KILLS` sets the
//! number of kills; the default is 8.

mod crash_points;

use std::{collections::BTreeSet, path::Path, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use crate::client::{GUEST, ReceivedMethod, TestClient, method};

const BROKER_BINARY: &str = env!("CARGO_BIN_EXE_leveret-broker");
const MAX_IN_FLIGHT: u64 = 200;
const MAX_FILE_DESCRIPTORS: usize = 64;

fn get_kill_count() -> u64 {
    std::env::var("LEVERET_KILLS").map_or(8, |kill_count| kill_count.parse().unwrap())
}

fn spawn_broker(directory: &Path) -> Child {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("ulimit -n {MAX_FILE_DESCRIPTORS} && exec \"$@\""),
        "sh",
        BROKER_BINARY,
    ]);
    command.args(["serve", "--amqp", "127.0.0.1:0", "--no-http", "--data-dir"]).arg(directory);
    command.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}

async fn start_broker_process(directory: &Path) -> (Child, String) {
    let mut child = spawn_broker(directory);
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).await.unwrap();
    (child, line.trim().split_once("amqp://").expect("the broker did not start").1.into())
}

async fn connect(addr: &str) -> TestClient {
    TestClient::from_stream(TcpStream::connect(addr).await.unwrap()).log_in(GUEST).await.unwrap()
}

/// Publishes sequence numbers from `next_sequence` until the broker is killed, and adds the
/// confirmed ones to `confirmed`.
async fn publish_until_killed(
    mut client: TestClient,
    next_sequence: &mut u64,
    confirmed: &mut BTreeSet<u64>,
) {
    let (base_sequence, mut acked) = (*next_sequence - 1, 0);
    loop {
        while *next_sequence <= base_sequence + acked + MAX_IN_FLIGHT {
            client.publish(
                "jobs",
                format!("{next_sequence:0width$}", width = *next_sequence as usize % 4000),
            );
            *next_sequence += 1;
        }
        match client.receive().await {
            ReceivedMethod::Ack(tag, _) => confirmed.extend(
                base_sequence + std::mem::replace(&mut acked, tag) + 1..=base_sequence + tag,
            ),
            other => return assert_eq!(other, ReceivedMethod::Disconnected),
        }
    }
}

/// Acks deliveries until the broker is killed or the number `last` arrives, and asserts their
/// order.
async fn consume_in_order(
    mut client: TestClient,
    delivered: &mut BTreeSet<u64>,
    last: Option<u64>,
) {
    let mut previous = 0;
    while Some(previous) != last
        && let ReceivedMethod::Message(delivery) = client.receive().await
    {
        let number = delivery.body.parse().unwrap();
        assert!(number > previous, "{number} was delivered after {previous}");
        assert!(
            delivered.insert(number) || delivery.redelivered,
            "{number} was delivered again without the redelivered flag"
        );
        previous = number;
        client.output.ack(1, delivery.tag, false);
    }
}

#[tokio::test]
async fn no_confirmed_message_is_lost() {
    let kill_count = get_kill_count();
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(7));
    let (mut next_sequence, mut confirmed, mut delivered) = (1, BTreeSet::new(), BTreeSet::new());
    for round in 0..=kill_count {
        let (mut broker, addr) = start_broker_process(directory.path()).await;
        let (mut publisher, mut consumer) = (connect(&addr).await, connect(&addr).await);
        publisher
            .call(method!(queue::Declare { queue: "jobs", durable: true, passive: round > 0 }))
            .await
            .unwrap();
        publisher.enable_confirms().await;
        consumer.consume("jobs", 50).await;
        if round == kill_count {
            assert_eq!(
                publisher.publish("jobs", next_sequence.to_string()).receive().await,
                ReceivedMethod::Ack(1, false)
            );
            consume_in_order(consumer, &mut delivered, Some(next_sequence)).await;
            break;
        }
        let kill = async {
            tokio::time::sleep(Duration::from_millis(rng.u64(10..200))).await;
            broker.kill().await.unwrap();
        };
        tokio::join!(
            publish_until_killed(publisher, &mut next_sequence, &mut confirmed),
            consume_in_order(consumer, &mut delivered, None),
            kill
        );
    }
    println!("{kill_count} kills, {} messages confirmed", confirmed.len());
    assert!(!confirmed.is_empty());
    assert_eq!(confirmed.difference(&delivered).next(), None, "a confirmed message is lost");
}

#[tokio::test]
async fn file_descriptor_exhaustion_by_clients_does_not_block_log_writes() {
    let directory = tempfile::tempdir().unwrap();
    let (_broker, addr) = start_broker_process(directory.path()).await;
    let mut publisher = connect(&addr).await;
    publisher.call(method!(queue::Declare { queue: "jobs", durable: true })).await.unwrap();
    publisher.enable_confirms().await;
    let connect_futures = (0..MAX_FILE_DESCRIPTORS).map(|_| TcpStream::connect(&addr));
    let _idle_connections = futures::future::try_join_all(connect_futures).await.unwrap();
    // The last publish starts a new segment.
    for tag in 1..=3 {
        let received = publisher.publish("jobs", vec![b'x'; 8 << 20]).receive().await;
        assert_eq!(received, ReceivedMethod::Ack(tag, false));
    }
}
