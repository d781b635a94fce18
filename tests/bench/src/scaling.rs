//! Measures how the time per operation scales, at one size and at ten times that size, with a new
//! embedded broker for each measurement.

use std::time::{Duration, Instant};

use futures::StreamExt;
use leveret::{Channel, Connection, Event, ExchangeSpec, QueueSpec, Topology};
use tokio::{io::copy_bidirectional, net::TcpStream, sync::broadcast};

use crate::{
    Options, Result,
    measure::{Placement, print_table},
    servers::ServerRole,
};

#[derive(Clone, Copy)]
enum ScalingDimension {
    Queues,
    Bindings,
    Connections,
    Channels,
    Backlog,
    Unacked,
    Recovery,
}

pub fn measure_scaling(options: &Options) -> Result {
    let mut rows = Vec::new();
    for (name, dimension, full_size) in [
        ("queues declared and published to", ScalingDimension::Queues, 100_000),
        ("bindings made and published through", ScalingDimension::Bindings, 100_000),
        ("connections opened and published on", ScalingDimension::Connections, 10_000),
        ("channels opened and published on", ScalingDimension::Channels, 2_000),
        ("backlog filled and drained", ScalingDimension::Backlog, 10_000_000),
        ("unacked settled in random order", ScalingDimension::Unacked, 65_000),
        ("entities recovered", ScalingDimension::Recovery, 5_000),
    ] {
        let label = format!("growth {name}");
        if !options.matches_filter(&label) {
            continue;
        }
        eprintln!("{label}");
        let measure_at_size = |size: usize| -> Result<(f64, f64)> {
            let broker = ServerRole::Broker.start()?;
            let elapsed = Placement::CurrentThread
                .run(dimension.measure_duration(broker.url.clone(), size))?;
            Ok((
                elapsed.as_secs_f64() * 1e6 / size as f64,
                broker.read_peak_memory_mib().unwrap_or(f64::NAN),
            ))
        };
        let ((small_micros, small_memory), (full_micros, full_memory)) =
            (measure_at_size(full_size / 10)?, measure_at_size(full_size)?);
        rows.push(format!("{label} | {full_size} | {small_micros:.2} | {full_micros:.2} | {:.1} | {small_memory:.0} / {full_memory:.0}", full_micros / small_micros));
    }
    print_table(
        "Growth | Size | µs each at a tenth | µs each | Ratio | Broker's peak MiB at a tenth / in full",
        &rows,
    );
    Ok(())
}

async fn publish_messages(channel: &Channel, count: usize) -> Result {
    for _ in 0..count {
        channel.publish("", "q", "0123456789abcdef").pipelined().await?;
    }
    Ok(channel.flush().await?)
}

impl ScalingDimension {
    async fn measure_duration(self, url: String, size: usize) -> Result<Duration> {
        let connection = Connection::connect(&url).await?;
        let channel = connection.channel().await?;
        // Use exclusive and transient entities, so that fsync time does not dominate the result.
        let create_exclusive_spec = |index: usize| QueueSpec::new(format!("q{index}")).exclusive();
        channel
            .declare(Topology::of(QueueSpec::new("q")).with(ExchangeSpec::topic("x").transient()))
            .await?;
        let (mut start, mut open_channels) = (Instant::now(), Vec::new());
        match self {
            Self::Queues | Self::Bindings => {
                for index in 0..size {
                    match self {
                        Self::Queues => drop(channel.declare(create_exclusive_spec(index)).await?),
                        _ => channel.bind("q", "x", format!("q{index}.#")).await?,
                    }
                }
                let exchange = if matches!(self, Self::Queues) { "" } else { "x" };
                for index in 0..size {
                    channel
                        .publish(exchange, format!("q{index}"), "m")
                        .transient()
                        .pipelined()
                        .await?;
                }
                channel.flush().await?;
            }
            Self::Connections | Self::Channels => {
                for _ in 0..size {
                    open_channels.push(match self {
                        Self::Connections => Connection::connect(&url).await?.channel().await?,
                        _ => connection.channel().await?,
                    });
                }
                for channel in &open_channels {
                    channel.publish("", "q", "m").transient().await?;
                }
            }
            Self::Backlog => {
                publish_messages(&channel, size).await?;
                let consumer = channel.consume("q").prefetch(1000).auto_ack().await?;
                consumer.take(size).count().await;
            }
            Self::Unacked => {
                publish_messages(&channel, size).await?;
                let mut deliveries: Vec<_> =
                    channel.consume("q").prefetch(u16::MAX).await?.take(size).collect().await;
                fastrand::Rng::with_seed(1).shuffle(&mut deliveries);
                start = Instant::now();
                for delivery in deliveries {
                    delivery?.ack()?;
                    tokio::task::coop::consume_budget().await;
                }
                channel.check_queue("q").await?;
            }
            Self::Recovery => {
                let (builder, disconnect_sender) = create_proxied_builder(&url);
                let connection = builder.await?;
                connection
                    .declare(
                        (0..size / 2)
                            .map(|index| create_exclusive_spec(index).bind("x", "k"))
                            .collect::<Vec<_>>(),
                    )
                    .await?;
                let mut events = connection.events();
                disconnect_sender.send(())?;
                start = Instant::now();
                while !matches!(
                    events.next().await.ok_or("the connection ended")?,
                    Event::Recovered
                ) {}
            }
        }
        Ok(start.elapsed())
    }
}

/// Returns a connection builder, and a sender that closes the builder's connections on each send.
fn create_proxied_builder(url: &str) -> (leveret::ConnectionBuilder, broadcast::Sender<()>) {
    let address =
        url.rsplit('@').next().and_then(|rest| rest.split('/').next()).unwrap_or(url).to_owned();
    let disconnect_sender = broadcast::Sender::new(1);
    let disconnect_signal = disconnect_sender.clone();
    let connector = move || {
        let (address, mut disconnect_signal) = (address.clone(), disconnect_signal.subscribe());
        async move {
            let (mut socket, (client, mut proxy_stream)) =
                (TcpStream::connect(address).await?, tokio::io::duplex(1 << 16));
            socket.set_nodelay(true)?;
            tokio::spawn(async move {
                tokio::select! {
                    _ = disconnect_signal.recv() => {}
                    _ = copy_bidirectional(&mut proxy_stream, &mut socket) => {}
                }
            });
            Ok(client)
        }
    };
    (Connection::builder(url).connector(connector), disconnect_sender)
}
