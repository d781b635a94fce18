//! Runs the workloads with Leveret, and creates and deletes the queue for every client.

use std::{
    collections::VecDeque,
    hint::black_box,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use leveret::{Channel, Connection, Envelope, Publish, QueueSpec, Received, Tls};
use tokio::sync::Notify;

use super::*;

async fn connect(config: &WorkloadConfig) -> Result<Connection> {
    let builder = Connection::builder(&config.url);
    Ok(config
        .ca_file
        .iter()
        .fold(builder, |builder, ca| builder.tls(Tls::new().ca_file(ca)))
        .await?)
}

#[inline]
fn build_publish<'a>(channel: &'a Channel, config: &'a WorkloadConfig) -> Publish<'a> {
    match config.payload {
        Payload::Json => channel.send(&config.order),
        Payload::Headers => {
            let publish = channel.publish("", &config.queue, &config.body);
            HEADERS.iter().fold(publish, |publish, name| publish.header(name, HEADER_VALUE))
        }
        Payload::Slice => channel.publish("", &config.queue, &config.body[..]),
        _ => channel.publish("", &config.queue, &config.body),
    }
}

/// Declares the queue, and publishes its messages if the workload consumes.
pub(super) async fn prepare_queue(
    mut config: WorkloadConfig,
    is_rabbitmq: bool,
) -> Result<WorkloadConfig> {
    let connection = connect(&config).await?;
    let channel = connection.channel().await?;
    let is_consuming = matches!(config.workload, Workload::Consume | Workload::Worker);
    if is_rabbitmq {
        config.queue = format!("leveret-bench-{:08x}", fastrand::u32(..));
        channel.declare(QueueSpec::new(&config.queue)).await?;
        for _ in 0..if is_consuming { config.count } else { 0 } {
            build_publish(&channel, &config).pipelined().await?;
        }
    } else if is_consuming {
        build_publish(&channel, &config).routing_key("keep").await?;
        config.queue = format!("replay.{}", config.count);
    }
    connection.close().await?;
    Ok(config)
}

pub(super) async fn delete_queue(config: Arc<WorkloadConfig>, is_rabbitmq: bool) -> Result {
    if is_rabbitmq {
        connect(&config).await?.channel().await?.delete_queue(&config.queue).await?;
    }
    Ok(())
}

pub(super) async fn run_workload(config: Arc<WorkloadConfig>) -> Result<Sample> {
    let connection = connect(&config).await?;
    let channel = match config.workload {
        Workload::Publish => connection.channel().unconfirmed().await?,
        _ => connection.channel().await?,
    };
    let sample = match config.workload {
        Workload::Tasks { tasks, channels: count } => {
            let channels = futures::future::try_join_all(
                (0..count).map(|_| connection.channel().into_future()),
            )
            .await?;
            measure_concurrent(tasks, config.count, |index, count_per_task| {
                let (channel, config) = (channels[index % count].clone(), config.clone());
                async move {
                    for _ in 0..count_per_task {
                        build_publish(&channel, &config).await?;
                    }
                    Ok(())
                }
            })
            .await?
        }
        Workload::SingleConfirm => {
            measure_sequential(config.count, |_| async {
                Ok(build_publish(&channel, &config).await?)
            })
            .await?
        }
        Workload::SingleRpc => {
            let (rpc, request) = (
                connection.rpc().await?,
                Envelope::new(config.body.clone()).with_route("", &config.queue)?,
            );
            measure_sequential(config.count, |_| async { Ok(rpc.call(&request).await.map(drop)?) })
                .await?
        }
        workload => {
            let stopwatch = Stopwatch::start();
            match workload {
                Workload::Publish => publish_messages(&channel, &config).await?,
                Workload::Confirm => publish_with_confirms(&channel, &config).await?,
                Workload::Consume => consume_messages(&channel, &config).await?,
                _ => run_worker(&connection, &config).await?,
            }
            // The reply shows that the server has read all preceding frames.
            channel.check_queue(&config.queue).await?;
            stopwatch.stop(config.count)
        }
    };
    connection.close().await?;
    Ok(sample)
}

async fn publish_messages(channel: &Channel, config: &WorkloadConfig) -> Result {
    for _ in 0..config.count {
        build_publish(channel, config).await?;
    }
    Ok(())
}

async fn publish_with_confirms(channel: &Channel, config: &WorkloadConfig) -> Result {
    let mut in_flight = VecDeque::with_capacity(config.window.into());
    for _ in 0..config.count {
        if in_flight.len() == usize::from(config.window)
            && let Some(oldest) = in_flight.pop_front()
        {
            oldest.await?;
        }
        in_flight.push_back(build_publish(channel, config).pipelined().await?);
    }
    for confirm in in_flight {
        confirm.await?;
    }
    Ok(())
}

async fn consume_messages(channel: &Channel, config: &WorkloadConfig) -> Result {
    let consume = channel.consume(&config.queue).prefetch(config.window);
    if config.payload == Payload::Json {
        let mut orders = consume.typed::<Order>().await?;
        for _ in 0..config.count {
            let order = orders.next().await.ok_or("the consumer ended")??;
            black_box(order.id);
            order.ack()?;
        }
        return Ok(());
    }
    let mut consumer = consume.await?;
    for _ in 0..config.count {
        let delivery = consumer.next().await.ok_or("the consumer ended")??;
        if config.payload == Payload::Headers {
            delivery.headers().iter().for_each(|header| _ = black_box(header));
        }
        black_box(delivery.body());
        delivery.ack()?;
    }
    Ok(())
}

async fn run_worker(connection: &Connection, config: &WorkloadConfig) -> Result {
    let progress = Arc::new((AtomicUsize::new(config.count), Notify::new()));
    let shutdown_progress = progress.clone();
    let worker = connection
        .worker(&config.queue)
        .concurrency(WORKER_CONCURRENCY as u16)
        .prefetch(config.window);
    let worker = worker.shutdown_on(async move { shutdown_progress.1.notified().await });
    let handler = async move |message: Received| {
        black_box(message.body());
        if progress.0.fetch_sub(1, Relaxed) == 1 {
            progress.1.notify_one();
        }
    };
    Ok(worker.run(handler).await?)
}
