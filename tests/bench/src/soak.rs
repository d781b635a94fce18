//! Soak test: runs the client and the broker in one process with injected faults, and fails if
//! resource usage grows. Linux only.

use std::{fs, time::Duration};

use leveret::{Connection, Envelope, QueueSpec, Received};
use leveret_broker::Broker;
use tokio::time::{Instant, sleep, timeout};

use crate::Result;

const SAMPLE_COUNT: u32 = 20;

/// Returns the resident memory in KiB, the task count and the file handle count.
fn read_resource_usage() -> Result<[usize; 3]> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    Ok([
        kib.ok_or("VmRSS is missing from /proc/self/status")?.parse()?,
        tasks,
        fs::read_dir("/proc/self/fd")?.count(),
    ])
}

#[tokio::main]
pub async fn run_soak_test(duration: Duration) -> Result {
    let data_directory = tempfile::tempdir()?;
    let broker = Broker::builder().data_dir(data_directory.path()).start().await?;
    let connection = Connection::builder(broker.url()).heartbeat(Duration::from_secs(1)).await?;
    let jobs = QueueSpec::new("jobs").quorum().retry([Duration::from_millis(20)]);
    connection.declare([&jobs, &QueueSpec::new("echo")]).await?;
    tokio::spawn(connection.worker(jobs).concurrency(16).run(async |job: Received| {
        if job.body().len().is_multiple_of(10) && job.attempt() == 1 {
            Err("first attempt failed")
        } else {
            Ok(())
        }
    }));
    tokio::spawn(
        connection
            .worker("echo")
            .serve(async |request: Received| Ok::<_, &str>(request.body().to_vec())),
    );
    let (rpc, request) = (connection.rpc().await?, Envelope::new("ping").with_route("", "echo")?);

    let (mut rng, mut round_count, mut samples) = (fastrand::Rng::with_seed(1), 0, Vec::new());
    println!("| Minute | Rounds | Resident KiB | Tasks | File handles |\n|---|---|---|---|---|");
    let start = Instant::now();
    for sample_number in 1..=SAMPLE_COUNT {
        while start.elapsed() < duration * sample_number / SAMPLE_COUNT {
            round_count += 1;
            let channel = connection.channel().await?;
            let _temporary_consumer =
                channel.consume(QueueSpec::server_named().auto_delete()).await?;
            for _ in 0..200 {
                channel.publish("", "jobs", vec![7; rng.usize(..2000)]).pipelined().await?;
            }
            inject_fault(&broker, rng.u8(..30)).await;
            let _result_or_timeout =
                timeout(Duration::from_millis(rng.u64(..20)), rpc.call(&request)).await;
            channel.flush().await?;
            drop(Connection::connect(broker.url()).await);
            sleep(Duration::from_millis(100)).await;
        }
        broker.until_empty("jobs").await?;
        let usage @ [kib, tasks, handles] = read_resource_usage()?;
        samples.push(usage);
        println!(
            "| {:.1} | {round_count} | {kib} | {tasks} | {handles} |",
            start.elapsed().as_secs_f64() / 60.0
        );
    }
    let (first_half, second_half) = samples.split_at(samples.len() / 2);
    for (column, name) in ["memory", "tasks", "file handles"].into_iter().enumerate() {
        let find_peak =
            |samples: &[[usize; 3]]| samples.iter().map(|sample| sample[column]).max().unwrap_or(0);
        if find_peak(second_half) > find_peak(first_half) * 5 / 4 + 4 {
            return Err(format!(
                "{name} grew from {} to {}",
                find_peak(first_half),
                find_peak(second_half)
            )
            .into());
        }
    }
    Ok(())
}

async fn inject_fault(broker: &Broker, fault_index: u8) {
    let faults = broker.faults();
    match fault_index {
        0 => faults.cut_connections(),
        1 => faults.cut_after(50_000),
        2 => faults.close_channels(406, "injected fault"),
        3 => drop(faults.cancel_consumers("jobs")),
        4 => broker.restart().await,
        5 => faults.silence_connections(),
        6 => {
            faults.memory_alarm(true);
            sleep(Duration::from_millis(200)).await;
            faults.memory_alarm(false);
        }
        _ => {}
    }
}
