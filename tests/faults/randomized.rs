//! Runs seeded random sequences of calls, dropped futures and faults, and checks the delivery
//! guarantees. Set `SEEDS`, for example to `0..10000`, to select the range of seeds.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use futures::FutureExt;
use leveret::{
    Channel, Confirm, Connection, Consumer, Delivery, ErrorKind, Outcome, QueueSpec, Settled,
};
use leveret_broker::Broker;
use leveret_tests::*;
use tokio::{
    task::yield_now,
    time::{sleep, timeout},
};

use crate::{connect_and_declare_queue, create_builder, start_broker};

/// Longer than every timeout of the client.
const HANG_TIMEOUT: Duration = Duration::from_secs(200);
const QUEUES: [&str; 2] = ["q", "r"];

struct Simulation {
    rng: Rng,
    broker: Broker,
    connection: Connection,
    channels: Vec<Channel>,
    consumers: Vec<Consumer>,
    unsettled_deliveries: Vec<Delivery>,
    /// Message id, expected outcome if the broker responds (`None` for an ack), and confirm.
    confirms: Vec<(u32, Option<Outcome>, Confirm)>,
    last_id: u32,
    confirmed_ids: BTreeSet<u32>,
    not_sent_ids: BTreeSet<u32>,
    acked_ids: BTreeSet<u32>,
}

fn parse_id(text: impl ToString) -> u32 {
    text.to_string().trim().parse().unwrap()
}

async fn await_completion<F: IntoFuture>(future: F) -> F::Output {
    timeout(HANG_TIMEOUT, future).await.expect("the future did not complete within HANG_TIMEOUT")
}

fn remove_random_item<T>(rng: &mut Rng, items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(rng.usize(..items.len())))
}

impl Simulation {
    /// Randomly either awaits `future`, or drops it after one to three polls.
    async fn await_or_drop<F: IntoFuture>(&mut self, future: F) -> Option<F::Output> {
        match self.rng.usize(..8) {
            poll_count @ 1..=3 => {
                poll_then_drop(future, poll_count, async || yield_now().await).await
            }
            _ => Some(await_completion(future).await),
        }
    }

    async fn run_step(&mut self) {
        let channel = self.channels[self.rng.usize(..self.channels.len())].clone();
        let queue = QUEUES[self.rng.usize(..2)];
        match self.rng.u8(..100) {
            0..30 => self.publish_message(&channel, queue).await,
            30..38 => match remove_random_item(&mut self.rng, &mut self.confirms) {
                Some(confirm) if self.rng.bool() => self.await_confirm(confirm).await,
                _ => {}
            },
            38..54 => {
                let Some(mut consumer) = remove_random_item(&mut self.rng, &mut self.consumers)
                else {
                    return;
                };
                match consumer.next().now_or_never() {
                    Some(None) => return,
                    Some(Some(delivery)) => self.unsettled_deliveries.extend(delivery),
                    None => {}
                }
                self.consumers.push(consumer);
            }
            54..68 => self.settle_delivery(),
            68..72 => {
                let prefetch = self.rng.u16(1..5);
                let started = self.await_or_drop(channel.consume(queue).prefetch(prefetch)).await;
                self.consumers.extend(started.and_then(Result::ok));
            }
            72..74 => match remove_random_item(&mut self.rng, &mut self.consumers) {
                Some(consumer) if self.rng.bool() => {
                    drop(self.await_or_drop(consumer.cancel()).await)
                }
                _ => {}
            },
            74..78 => {
                let fetched = self.await_or_drop(channel.get(queue)).await;
                self.unsettled_deliveries.extend(fetched.and_then(Result::ok).flatten());
            }
            78..80 => {
                if let Some(Ok(declared)) =
                    self.await_or_drop(channel.declare(QueueSpec::new(queue))).await
                {
                    assert_eq!(
                        declared.name(),
                        queue,
                        "declare received the reply to another request"
                    );
                }
            }
            80 => assert!(!matches!(
                self.await_or_drop(channel.check_queue("missing")).await,
                Some(Ok(_))
            )),
            81 => drop(self.await_or_drop(channel.recover()).await),
            82..84 => {
                let connection = self.connection.clone();
                if let Some(Ok(new)) = self.await_or_drop(connection.channel()).await {
                    let index = self.rng.usize(..self.channels.len());
                    let old = std::mem::replace(&mut self.channels[index], new);
                    if self.rng.bool() {
                        self.await_or_drop(old.close()).await;
                    }
                }
            }
            84..90 => self.inject_fault().await,
            90..93 => self.broker.faults().clear(),
            93..96 => sleep(Duration::from_millis(self.rng.u64(..3000))).await,
            _ => yield_now().await,
        }
    }

    async fn publish_message(&mut self, channel: &Channel, queue: &str) {
        self.last_id += 1;
        let (id, width) = (self.last_id, if self.rng.u8(..20) == 0 { 20_000 } else { 1 });
        let (exchange, key, expected_outcome) = match self.rng.u8(..30) {
            0 => ("missing", queue, Some(Outcome::Refused)),
            1 | 2 => ("", "nonexistent", Some(Outcome::Returned)),
            _ => ("", queue, None),
        };
        match self
            .await_or_drop(channel.publish(exchange, key, format!("{id:width$}")).pipelined())
            .await
        {
            Some(Ok(confirm)) => self.confirms.push((id, expected_outcome, confirm)),
            _ => drop(self.not_sent_ids.insert(id)),
        }
    }

    async fn await_confirm(
        &mut self,
        (id, expected_outcome, confirm): (u32, Option<Outcome>, Confirm),
    ) {
        let outcome = await_completion(confirm).await.err().map(|error| error.outcome().unwrap());
        match outcome {
            Some(Outcome::NotSent) => drop(self.not_sent_ids.insert(id)),
            Some(Outcome::Unknown | Outcome::Nacked) => {}
            actual_outcome => assert_eq!(actual_outcome, expected_outcome, "message {id}"),
        }
        if outcome.is_none() {
            self.confirmed_ids.insert(id);
        }
    }

    fn settle_delivery(&mut self) {
        let Some(delivery) = remove_random_item(&mut self.rng, &mut self.unsettled_deliveries)
        else {
            return;
        };
        let id = parse_id(delivery.text());
        match self.rng.u8(..5) {
            0 => drop(delivery),
            1 => drop(delivery.requeue()),
            _ if matches!(delivery.ack(), Ok(Settled::Queued)) => drop(self.acked_ids.insert(id)),
            _ => {}
        }
    }

    async fn inject_fault(&mut self) {
        let faults = self.broker.faults();
        match self.rng.u8(..20) {
            0..4 => faults.cut_connections(),
            4..10 => faults.cut_after(self.rng.usize(..2000)),
            10 => self.broker.restart().await,
            11 => faults.crash().await,
            12 => faults.silence_connections(),
            13 => faults.memory_alarm(true),
            14 => faults.hold_confirms(true),
            15 => faults.reorder_confirms(true),
            16 => faults.nack_next(2),
            17 => faults.close_channels(406, "injected fault"),
            18 => faults.close_connections(320, "injected fault"),
            _ => drop(faults.cancel_consumers("q")),
        }
    }

    async fn verify_guarantees(mut self) {
        self.broker.faults().clear();
        for confirm in std::mem::take(&mut self.confirms) {
            self.await_confirm(confirm).await;
        }
        self.consumers.clear();
        self.unsettled_deliveries.clear();
        sleep(HANG_TIMEOUT).await;

        // The connection and its channels are still open, so closing them cannot be what released
        // the deliveries and consumers.
        let mut queued_ids = BTreeSet::new();
        for name in QUEUES {
            let queue = self.broker.queue(name).unwrap();
            assert_eq!((queue.unacked, queue.consumers), (0, 0), "{:?}", self.broker);
            queued_ids.extend(
                self.broker.messages(name).unwrap().iter().map(|message| parse_id(message.text())),
            );
        }
        let delivered_ids = &queued_ids | &self.acked_ids;
        assert_eq!(
            &self.confirmed_ids - &delivered_ids,
            BTreeSet::new(),
            "confirmed messages were lost, or removed by the ack of another delivery"
        );
        assert_eq!(
            &self.not_sent_ids & &delivered_ids,
            BTreeSet::new(),
            "messages reported as NotSent reached the broker"
        );
        // If the buffer's byte accounting leaked, one of these publishes would block.
        let new_channel = self.connection.channel().await.unwrap();
        for _ in 0..2 {
            new_channel.publish("", "q", vec![0; 60_000]).await.unwrap();
        }
        self.channels.clear();
        wait_for_at_most_two_channels(&self.broker).await;
        let _unawaited_failures = await_completion(self.connection.close()).await;
        assert_eq!(self.connection.closed().await.kind(), ErrorKind::Closed);
    }
}

async fn wait_for_at_most_two_channels(broker: &Broker) {
    let count_open_channels = || {
        broker
            .admin()
            .connections()
            .iter()
            .map(|connection| connection.channels.len())
            .sum::<usize>()
    };
    broker.until("dropped channels are closed", || count_open_channels() <= 2).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn random_calls_drops_and_faults_violate_no_guarantee() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..150".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let result = std::panic::AssertUnwindSafe(run_simulation(seed)).catch_unwind().await;
        assert!(result.is_ok(), "reproduce with SEEDS={seed}..{}", seed + 1);
    }
}

async fn run_simulation(seed: u64) {
    // The jitter of the client's backoff comes from here.
    fastrand::seed(seed);
    let broker = start_broker().await;
    let settings = create_builder(&broker).max_in_flight(16).buffer_size(50_000);
    let (connection, channel) =
        connect_and_declare_queue(if seed % 5 == 4 { settings.no_resend() } else { settings })
            .await;
    channel.declare(QueueSpec::new("r")).await.unwrap();
    let mut simulation = Simulation {
        rng: Rng::with_seed(seed),
        channels: vec![channel, connection.channel().await.unwrap()],
        broker,
        connection,
        consumers: Vec::new(),
        unsettled_deliveries: Vec::new(),
        confirms: Vec::new(),
        last_id: 0,
        confirmed_ids: BTreeSet::new(),
        not_sent_ids: BTreeSet::new(),
        acked_ids: BTreeSet::new(),
    };
    for _ in 0..300 {
        simulation.run_step().await;
    }
    simulation.verify_guarantees().await;
}
