//! Benchmark entry point: compares Leveret with lapin and amqprs, and the embedded broker with
//! RabbitMQ.

mod brokers;
mod clients;
mod measure;
mod scaling;
mod servers;
mod soak;
mod stub_broker;
mod tls_stream;

use clap::{Parser, builder::RangedU64ValueParser};

use crate::servers::ServerRole;

type Result<T = ()> = std::result::Result<T, leveret::BoxError>;

/// Prints Markdown tables. Progress goes to standard error.
#[derive(Parser)]
struct Options {
    /// Run only the rows whose label contains all of these words, such as `peer 16B` or `broker`.
    filter: Vec<String>,
    /// Number of interleaved samples per median.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Target duration of one sample, in milliseconds.
    #[arg(long, default_value_t = 300)]
    millis: u64,
    /// Body size in bytes for every row.
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(1..=16 << 20))]
    size: Option<usize>,
    /// Maximum number of unconfirmed publishes, and the prefetch count.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..))]
    window: u16,
    /// Number of concurrent tasks that each await their own confirm.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(2..=2000))]
    tasks: u16,
    /// URL of the RabbitMQ node. If unset, one is started with tests/bin/rabbitmq-node.
    #[arg(long, env = "AMQP_URL", hide_env_values = true)]
    rabbitmq: Option<String>,
    /// Skip the other clients and RabbitMQ, for profiling.
    #[arg(long)]
    alone: bool,
    /// Run a soak test with injected faults for this many minutes instead, and fail if memory, task
    /// count or file handle count grows.
    #[arg(long)]
    soak: Option<u64>,
    #[arg(long, hide = true)]
    serve: Option<ServerRole>,
}

impl Options {
    /// Returns the `--size` option if it is set, and otherwise `default_sizes`.
    fn get_body_sizes(&self, default_sizes: &[usize]) -> Vec<usize> {
        self.size.map_or(default_sizes.into(), |size| vec![size])
    }

    fn matches_filter(&self, label: &str) -> bool {
        self.filter
            .iter()
            .all(|filter_word| label.split([' ', ',']).any(|word| word == filter_word))
    }
}

fn main() -> Result {
    let options = Options::parse();
    if let Some(role) = options.serve {
        return role.serve();
    }
    if let Some(minutes) = options.soak {
        return soak::run_soak_test(std::time::Duration::from_mins(minutes));
    }
    #[cfg(feature = "telemetry")]
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let rabbitmq = servers::RabbitMq::new(&options);
    clients::compare_clients(&options, &rabbitmq)?;
    brokers::compare_brokers(&options, &rabbitmq)?;
    scaling::measure_scaling(&options)
}
