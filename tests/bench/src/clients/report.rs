//! Runs one row with every client in every placement, and formats the results.

use std::sync::Arc;

use super::{WorkloadConfig, with_amqprs, with_lapin, with_leveret, with_socket};
use crate::{
    Options, Result,
    measure::{BenchmarkFn, Medians, Placement, format_rate, print_table, run_interleaved},
};

const PLACEMENTS: [Placement; 3] = [Placement::Spawned, Placement::Main, Placement::CurrentThread];

#[derive(Clone, Copy, PartialEq)]
enum Client {
    Leveret,
    Lapin,
    Amqprs,
    Socket,
}

#[derive(Default)]
pub(super) struct Report {
    throughput_rows: Vec<String>,
    baseline_rows: Vec<String>,
    latency_rows: Vec<String>,
}

fn create_benchmark(
    config: &WorkloadConfig,
    is_rabbitmq: bool,
    client: Client,
    placement: Placement,
) -> BenchmarkFn<'_> {
    Box::new(move |count| {
        let prepared =
            with_leveret::prepare_queue(WorkloadConfig { count, ..config.clone() }, is_rabbitmq);
        let config = Arc::new(Placement::Spawned.run(prepared)?);
        let cleanup = with_leveret::delete_queue(config.clone(), is_rabbitmq);
        let sample = match client {
            Client::Leveret => placement.run(with_leveret::run_workload(config)),
            Client::Lapin => placement.run(with_lapin::run_workload(config)),
            Client::Amqprs => placement.run(with_amqprs::run_workload(config)),
            Client::Socket => placement.run(with_socket::run_workload(config)),
        };
        Placement::Spawned.run(cleanup)?;
        sample
    })
}

fn format_placements(placements: &[Medians], format_cell: impl Fn(&Medians) -> String) -> String {
    placements.iter().map(format_cell).collect::<Vec<_>>().join(" / ")
}

fn find_fastest(placements: &[Medians]) -> Medians {
    placements
        .iter()
        .copied()
        .max_by(|a, b| a.per_second.total_cmp(&b.per_second))
        .unwrap_or_default()
}

fn find_min_cpu_nanos(placements: &[Medians]) -> f64 {
    placements.iter().map(|placement| placement.cpu_nanos).reduce(f64::min).unwrap_or(0.0)
}

impl Report {
    pub(super) fn measure_row(
        &mut self,
        options: &Options,
        label: &str,
        config: &WorkloadConfig,
        is_rabbitmq: bool,
    ) -> Result {
        let mut clients = vec![Client::Leveret];
        if !options.alone {
            clients.extend([Client::Lapin, Client::Amqprs]);
            clients.extend(
                with_socket::has_baseline_for(config, is_rabbitmq).then_some(Client::Socket),
            );
        }
        let benchmarks: Vec<_> = clients
            .iter()
            .flat_map(|client| {
                PLACEMENTS
                    .map(|placement| create_benchmark(config, is_rabbitmq, *client, placement))
            })
            .collect();
        // Limit the total bytes, to stay below RabbitMQ's memory alarm and to bound the other
        // clients' unbounded buffers.
        let max_count =
            if is_rabbitmq { 200 << 20 } else { 2000 << 20 } / (config.body.len() + 200);
        let results = run_interleaved(options, label, max_count, &benchmarks)?;
        let mut by_client = results.chunks(PLACEMENTS.len());
        let [leveret, lapin, amqprs, socket] =
            [(); 4].map(|()| by_client.next().unwrap_or_default());

        let best_competitor_rate =
            find_fastest(lapin).per_second.max(find_fastest(amqprs).per_second);
        let format_rates =
            |placements| format_placements(placements, |medians| format_rate(medians.per_second));
        let format_ratios = |placements| {
            format_placements(placements, |medians| {
                format!("{:.1}", medians.per_second / best_competitor_rate)
            })
        };
        let format_cpu = |placements| {
            format_placements(placements, |medians| format!("{:.0}", medians.cpu_nanos))
        };
        self.throughput_rows.push(format!(
            "{label} | {} | {} | {} | {} | {} | {:.0}",
            format_rates(leveret),
            format_rate(find_fastest(lapin).per_second),
            format_rate(find_fastest(amqprs).per_second),
            format_ratios(leveret),
            format_cpu(leveret),
            find_min_cpu_nanos(lapin).min(find_min_cpu_nanos(amqprs)),
        ));
        if leveret[0].latency.is_some() {
            let format_latency_cell = |placements: &[Medians], index: usize| {
                let latency = placements.get(index).and_then(|placement| placement.latency);
                latency.map_or("-".into(), |(median, p99)| format!("{median:.0} / {p99:.0}"))
            };
            for (index, name) in ["spawned", "main", "current-thread"].into_iter().enumerate() {
                let cells = [leveret, lapin, amqprs, socket]
                    .map(|placements| format_latency_cell(placements, index));
                self.latency_rows.push(format!("{label}, {name} | {}", cells.join(" | ")));
            }
        } else if !socket.is_empty() {
            self.baseline_rows.push(format!(
                "{label} | {} | {} | {}",
                format_rates(socket),
                format_ratios(socket),
                format_cpu(socket)
            ));
        }
        Ok(())
    }

    pub(super) fn print(&self) {
        print_table(
            "Work | Leveret: spawned / main / current-thread | lapin | amqprs | Ratio | CPU ns per message | The leaner peer's",
            &self.throughput_rows,
        );
        print_table(
            "Work | Bare socket: spawned / main / current-thread | Ratio | CPU ns per message",
            &self.baseline_rows,
        );
        print_table(
            "Median / p99, µs | Leveret | lapin | amqprs | Bare socket",
            &self.latency_rows,
        );
    }
}
