//! Runs the workloads with lapin. It resolves a publish or ack only after writing it, so they are
//! awaited in batches.

use std::{collections::VecDeque, hint::black_box, sync::Arc};

use futures::{StreamExt, future::try_join_all};
use lapin::{
    BasicProperties, Channel, Connection, Consumer, PublisherConfirm,
    options::*,
    tcp::OwnedTLSConfig,
    types::{AMQPValue, FieldTable},
};

use super::*;

const MAX_BATCH_SIZE: usize = 256;

async fn publish_message(
    channel: &Channel,
    config: &WorkloadConfig,
    properties: BasicProperties,
) -> Result<PublisherConfirm> {
    let (mut properties, json) = (
        properties.with_delivery_mode(2),
        (config.payload == Payload::Json).then(|| serde_json::to_vec(&config.order)).transpose()?,
    );
    if json.is_some() {
        properties =
            properties.with_content_type("application/json".into()).with_type("Order".into());
    }
    if config.payload == Payload::Headers {
        let mut headers = FieldTable::default();
        for name in HEADERS {
            headers.insert(name.into(), AMQPValue::LongString(HEADER_VALUE.into()));
        }
        properties = properties.with_headers(headers);
    }
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let body = json.as_deref().unwrap_or(&config.body);
    Ok(channel
        .basic_publish("".into(), config.queue.as_str().into(), options, body, properties)
        .await?)
}

async fn await_ack(confirm: PublisherConfirm) -> Result {
    if confirm.await?.is_ack() { Ok(()) } else { Err("the publish was not acked".into()) }
}

async fn open_channel(connection: &Connection, is_confirm_mode: bool) -> Result<Channel> {
    let channel = connection.create_channel().await?;
    if is_confirm_mode {
        channel.confirm_select(Default::default()).await?;
    }
    Ok(channel)
}

async fn start_consumer(channel: &Channel, queue: &str, prefetch: u16) -> Result<Consumer> {
    channel.basic_qos(prefetch, Default::default()).await?;
    let options = BasicConsumeOptions { no_ack: queue == REPLY_TO, ..Default::default() };
    Ok(channel.basic_consume(queue.into(), "consumer1".into(), options, Default::default()).await?)
}

pub(super) async fn run_workload(config: Arc<WorkloadConfig>) -> Result<Sample> {
    let cert_chain = config.ca_file.as_ref().map(std::fs::read_to_string).transpose()?;
    let (tls, runtime) =
        (OwnedTLSConfig { identity: None, cert_chain }, lapin::runtime::default_runtime()?);
    let connection =
        Connection::connect_with_config(&config.url, Default::default(), tls, runtime).await?;
    let channel = open_channel(&connection, config.workload != Workload::Publish).await?;
    let publish_and_confirm = async |channel: &Channel, config: &WorkloadConfig| {
        await_ack(publish_message(channel, config, Default::default()).await?).await
    };
    let sample = match config.workload {
        Workload::Tasks { tasks, channels: count } => {
            let channels =
                try_join_all((0..count).map(|_| open_channel(&connection, true))).await?;
            measure_concurrent(tasks, config.count, |index, count_per_task| {
                let (channel, config) = (channels[index % count].clone(), config.clone());
                async move {
                    for _ in 0..count_per_task {
                        publish_and_confirm(&channel, &config).await?;
                    }
                    Ok(())
                }
            })
            .await?
        }
        Workload::SingleConfirm => {
            measure_sequential(config.count, |_| publish_and_confirm(&channel, &config)).await?
        }
        Workload::SingleRpc => {
            let replies =
                tokio::sync::Mutex::new(start_consumer(&channel, REPLY_TO, config.window).await?);
            let call = async |index: usize| {
                let properties = BasicProperties::default().with_reply_to(REPLY_TO.into());
                publish_message(
                    &channel,
                    &config,
                    properties.with_correlation_id(index.to_string().into()),
                )
                .await?;
                black_box(replies.lock().await.next().await.ok_or("the consumer ended")??);
                Ok(())
            };
            measure_sequential(config.count, call).await?
        }
        workload => {
            let stopwatch = Stopwatch::start();
            match workload {
                Workload::Publish | Workload::Confirm => {
                    publish_messages(&channel, &config).await?
                }
                _ => consume_messages(&channel, &config).await?,
            }
            let passive = QueueDeclareOptions { passive: true, ..Default::default() };
            channel
                .queue_declare(config.queue.as_str().into(), passive, Default::default())
                .await?;
            stopwatch.stop(config.count)
        }
    };
    connection.close(200, "".into()).await?;
    Ok(sample)
}

async fn publish_messages(channel: &Channel, config: &WorkloadConfig) -> Result {
    // Limit a batch to 16 MiB: large bodies gain nothing from batching, and each is copied.
    let window =
        if config.workload == Workload::Confirm { config.window.into() } else { MAX_BATCH_SIZE };
    let batch_size = MAX_BATCH_SIZE.min(window).min((16 << 20) / config.body.len());
    let mut in_flight = VecDeque::new();
    for start in (0..config.count).step_by(batch_size) {
        let batch = (start..config.count.min(start + batch_size))
            .map(|_| publish_message(channel, config, Default::default()));
        let confirms = try_join_all(batch).await?;
        if config.workload == Workload::Confirm {
            in_flight.extend(confirms);
        }
        let retained_count =
            if start + batch_size < config.count { window - batch_size } else { 0 };
        for oldest in in_flight.drain(..in_flight.len().saturating_sub(retained_count)) {
            await_ack(oldest).await?;
        }
    }
    Ok(())
}

async fn consume_messages(channel: &Channel, config: &WorkloadConfig) -> Result {
    let mut batches = start_consumer(channel, &config.queue, config.window)
        .await?
        .take(config.count)
        .ready_chunks(MAX_BATCH_SIZE);
    let permits = Arc::new(tokio::sync::Semaphore::new(WORKER_CONCURRENCY));
    let mut handlers = tokio::task::JoinSet::new();
    while let Some(batch) = batches.next().await {
        let batch: Vec<_> = batch.into_iter().collect::<lapin::Result<_>>()?;
        if config.workload == Workload::Worker {
            // Spawn one task per message, because a handler may panic. The permit is released
            // before the ack.
            for delivery in batch {
                let permit = permits.clone().acquire_owned().await?;
                handlers.spawn(async move {
                    black_box(&delivery.data);
                    drop(permit);
                    delivery.ack(Default::default()).await
                });
            }
            while handlers.try_join_next().is_some() {}
            continue;
        }
        for delivery in &batch {
            match config.payload {
                Payload::Json => _ = black_box(serde_json::from_slice::<Order>(&delivery.data)?),
                _ => delivery
                    .properties
                    .headers()
                    .iter()
                    .flatten()
                    .for_each(|header| _ = black_box(header)),
            }
        }
        try_join_all(batch.iter().map(|delivery| delivery.ack(Default::default()))).await?;
    }
    handlers.join_all().await;
    Ok(())
}
