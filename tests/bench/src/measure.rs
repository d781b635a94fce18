//! Times interleaved samples, computes their medians, and formats the result tables.

use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use tokio::runtime::Builder;

use crate::{Options, Result};

pub struct Stopwatch(Instant, ProcessTime);

pub struct Sample {
    count: usize,
    wall_time: Duration,
    cpu_time: Duration,
    /// Latency of each message, for workloads that send one message at a time.
    pub latencies: Vec<Duration>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now(), ProcessTime::now())
    }

    pub fn stop(self, count: usize) -> Sample {
        Sample {
            count,
            wall_time: self.0.elapsed(),
            cpu_time: self.1.elapsed(),
            latencies: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Medians {
    pub per_second: f64,
    pub cpu_nanos: f64,
    /// The median and the 99th percentile, in microseconds.
    pub latency: Option<(f64, f64)>,
}

/// The runtime and thread that run a workload.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// In a task of the multi-thread runtime.
    Spawned,
    /// In `block_on` on the main thread, outside the multi-thread runtime's workers.
    Main,
    /// In a task of the current-thread runtime.
    CurrentThread,
}

impl Placement {
    pub fn run<T: Send + 'static>(
        self,
        workload: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let mut builder = match self {
            Self::CurrentThread => Builder::new_current_thread(),
            _ => Builder::new_multi_thread(),
        };
        builder.enable_all().build()?.block_on(async {
            if self == Self::Main { workload.await } else { tokio::spawn(workload).await? }
        })
    }
}

/// Runs a workload with the given message count, and returns its sample.
pub type BenchmarkFn<'a> = Box<dyn Fn(usize) -> Result<Sample> + 'a>;

/// Calibrates each benchmark's message count to `options.millis`, up to `max_count`, and then runs
/// `options.rounds` interleaved rounds. Returns the medians in the order of `benchmarks`.
pub fn run_interleaved(
    options: &Options,
    label: &str,
    max_count: usize,
    benchmarks: &[BenchmarkFn<'_>],
) -> Result<Vec<Medians>> {
    eprint!("{label} ");
    let target_duration = Duration::from_millis(options.millis);
    let mut counts = Vec::new();
    for run in benchmarks {
        let mut count = max_count.min(500);
        counts.push(loop {
            let scale = target_duration.div_duration_f64(run(count)?.wall_time);
            count =
                ((count as f64 * scale.min(20.0)) as usize).clamp(max_count.min(100), max_count);
            if scale < 4.0 || count == max_count {
                break count;
            }
        });
    }
    let mut samples: Vec<Vec<Sample>> = benchmarks.iter().map(|_| Vec::new()).collect();
    for _ in 0..options.rounds {
        eprint!(".");
        for ((run, count), samples) in benchmarks.iter().zip(&counts).zip(&mut samples) {
            samples.push(run(*count)?);
        }
    }
    eprintln!();
    Ok(samples.iter().map(|samples| compute_medians(samples)).collect())
}

fn compute_medians(samples: &[Sample]) -> Medians {
    let compute_median = |get_metric: fn(&Sample) -> f64| {
        compute_percentile(samples.iter().map(get_metric).collect(), 50).unwrap_or(0.0)
    };
    let collect_latency_micros = || {
        samples
            .iter()
            .flat_map(|sample| &sample.latencies)
            .map(|latency| latency.as_secs_f64() * 1e6)
            .collect()
    };
    Medians {
        per_second: compute_median(|sample| sample.count as f64 / sample.wall_time.as_secs_f64()),
        cpu_nanos: compute_median(|sample| sample.cpu_time.as_nanos() as f64 / sample.count as f64),
        latency: compute_percentile(collect_latency_micros(), 50)
            .zip(compute_percentile(collect_latency_micros(), 99)),
    }
}

fn compute_percentile(mut values: Vec<f64>, percent: usize) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() * percent / 100).copied()
}

pub fn format_rate(per_second: f64) -> String {
    match per_second {
        1e6.. => format!("{:.2}M", per_second / 1e6),
        1e4.. => format!("{:.0}k", per_second / 1e3),
        _ => format!("{per_second:.0}"),
    }
}

pub fn format_size(bytes: usize) -> String {
    match bytes {
        0x10_0000.. if bytes.is_multiple_of(1 << 20) => format!("{}MiB", bytes >> 20),
        1024.. if bytes.is_multiple_of(1024) => format!("{}KiB", bytes >> 10),
        _ => format!("{bytes}B"),
    }
}

/// Prints a Markdown table, or nothing if `rows` is empty.
pub fn print_table(header: &str, rows: &[String]) {
    if !rows.is_empty() {
        println!("\n| {header} |\n|{}", "---|".repeat(header.split('|').count()));
        rows.iter().for_each(|row| println!("| {row} |"));
    }
}
