//! Runs the workloads with amqprs. It reports confirms through a callback, so a publisher watches
//! the highest confirmed delivery tag.

use std::{hint::black_box, sync::Arc};

use amqprs::{
    Ack, BasicProperties, Cancel, CloseChannel, FieldTable, Nack, Return,
    callbacks::ChannelCallback,
    channel::*,
    connection::{Connection, OpenConnectionArguments},
    error::Error,
    tls::TlsAdaptor,
};
use tokio::sync::{Mutex, Semaphore, mpsc::UnboundedReceiver, watch};

use super::*;

struct ConfirmCallback(watch::Sender<u64>);

#[async_trait::async_trait]
impl ChannelCallback for ConfirmCallback {
    async fn close(&mut self, _: &Channel, _: CloseChannel) -> std::result::Result<(), Error> {
        Ok(())
    }
    async fn cancel(&mut self, _: &Channel, _: Cancel) -> std::result::Result<(), Error> {
        Ok(())
    }
    async fn flow(&mut self, _: &Channel, active: bool) -> std::result::Result<bool, Error> {
        Ok(active)
    }
    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        self.0.send_modify(|highest| *highest = ack.delivery_tag().max(*highest));
    }
    async fn publish_nack(&mut self, _: &Channel, _: Nack) {}
    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {}
}

#[derive(Clone)]
struct Publisher {
    channel: Channel,
    /// Locked during each publish, so that a task knows the delivery tag of its message.
    published_count: Arc<Mutex<u64>>,
    confirmed_tag: watch::Receiver<u64>,
}

impl Publisher {
    async fn open(connection: &Connection, is_confirm_mode: bool) -> Result<Self> {
        let (channel, (sender, confirmed_tag)) =
            (connection.open_channel(None).await?, watch::channel(0));
        channel.register_callback(ConfirmCallback(sender)).await?;
        if is_confirm_mode {
            channel.confirm_select(Default::default()).await?;
        }
        Ok(Self { channel, published_count: Arc::default(), confirmed_tag })
    }

    async fn publish_message(
        &self,
        config: &WorkloadConfig,
        mut properties: BasicProperties,
    ) -> Result {
        properties.with_delivery_mode(2);
        let body = match config.payload {
            Payload::Json => {
                properties.with_content_type("application/json").with_message_type("Order");
                serde_json::to_vec(&config.order)?
            }
            _ => config.body.to_vec(),
        };
        if config.payload == Payload::Headers {
            let mut headers = FieldTable::new();
            for name in HEADERS {
                headers.insert(name.try_into()?, HEADER_VALUE.into());
            }
            properties.with_headers(headers);
        }
        let arguments = BasicPublishArguments {
            mandatory: true,
            ..BasicPublishArguments::new("", &config.queue)
        };
        Ok(self.channel.basic_publish(properties, body, arguments).await?)
    }

    async fn send_confirmed(&self, config: &WorkloadConfig) -> Result {
        let tag = {
            let mut published_count = self.published_count.lock().await;
            self.publish_message(config, Default::default()).await?;
            *published_count += 1;
            *published_count
        };
        self.confirmed_tag.clone().wait_for(|highest| *highest >= tag).await?;
        Ok(())
    }
}

async fn start_consumer(
    channel: &Channel,
    queue: &str,
    prefetch: u16,
) -> Result<UnboundedReceiver<ConsumerMessage>> {
    channel.basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
    let arguments =
        BasicConsumeArguments::new(queue, "consumer1").auto_ack(queue == REPLY_TO).finish();
    Ok(channel.basic_consume_rx(arguments).await?.1)
}

pub(super) async fn run_workload(config: Arc<WorkloadConfig>) -> Result<Sample> {
    // amqprs does not percent-decode the vhost, and uses "/" if the URL has none.
    let url = config.url.strip_suffix("/%2f").or(config.url.strip_suffix("/%2F"));
    let mut arguments = OpenConnectionArguments::try_from(url.unwrap_or(&config.url))?;
    if let Some(ca_file) = &config.ca_file {
        arguments.tls_adaptor(TlsAdaptor::without_client_auth(Some(ca_file), "localhost".into())?);
    }
    let connection = Connection::open(&arguments).await?;
    let publisher = Publisher::open(&connection, config.workload != Workload::Publish).await?;
    let mut publishers = Vec::new();
    let sample = match config.workload {
        Workload::Tasks { tasks, channels: count } => {
            for _ in 0..count {
                publishers.push(Publisher::open(&connection, true).await?);
            }
            measure_concurrent(tasks, config.count, |index, count_per_task| {
                let (publisher, config) = (publishers[index % count].clone(), config.clone());
                async move {
                    for _ in 0..count_per_task {
                        publisher.send_confirmed(&config).await?;
                    }
                    Ok(())
                }
            })
            .await?
        }
        Workload::SingleConfirm => {
            measure_sequential(config.count, |_| publisher.send_confirmed(&config)).await?
        }
        Workload::SingleRpc => {
            let replies =
                Mutex::new(start_consumer(&publisher.channel, REPLY_TO, config.window).await?);
            let call = async |index: usize| {
                let properties = BasicProperties::default()
                    .with_reply_to(REPLY_TO)
                    .with_correlation_id(&index.to_string())
                    .finish();
                publisher.publish_message(&config, properties).await?;
                black_box(replies.lock().await.recv().await.ok_or("the consumer ended")?);
                Ok(())
            };
            measure_sequential(config.count, call).await?
        }
        workload => {
            let stopwatch = Stopwatch::start();
            match workload {
                Workload::Publish | Workload::Confirm => {
                    publish_messages(&publisher, &config).await?
                }
                _ => consume_messages(&publisher.channel, &config).await?,
            }
            publisher
                .channel
                .queue_declare(QueueDeclareArguments::new(&config.queue).passive(true).finish())
                .await?;
            stopwatch.stop(config.count)
        }
    };
    connection.close().await?;
    Ok(sample)
}

async fn publish_messages(publisher: &Publisher, config: &WorkloadConfig) -> Result {
    let (mut confirmed_tag, mut last_confirmed_tag) = (publisher.confirmed_tag.clone(), 0);
    let (is_confirm_mode, count) = (config.workload == Workload::Confirm, config.count as u64);
    for sent in 0..count {
        if is_confirm_mode && sent - last_confirmed_tag >= config.window.into() {
            last_confirmed_tag =
                *confirmed_tag.wait_for(|highest| sent - highest < config.window.into()).await?;
        }
        publisher.publish_message(config, Default::default()).await?;
    }
    confirmed_tag.wait_for(|highest| !is_confirm_mode || *highest == count).await?;
    Ok(())
}

async fn consume_messages(channel: &Channel, config: &WorkloadConfig) -> Result {
    let mut messages = start_consumer(channel, &config.queue, config.window).await?;
    let permits = Arc::new(Semaphore::new(WORKER_CONCURRENCY));
    for _ in 0..config.count {
        let ConsumerMessage { deliver, basic_properties, content, .. } =
            messages.recv().await.ok_or("the consumer ended")?;
        let ack = BasicAckArguments::new(deliver.ok_or("no delivery")?.delivery_tag(), false);
        if config.workload == Workload::Worker {
            // Spawn one task per message, because a handler may panic.
            let (permit, channel) = (permits.clone().acquire_owned().await?, channel.clone());
            tokio::spawn(async move {
                black_box(content);
                channel.basic_ack(ack).await.map(|()| drop(permit))
            });
            continue;
        }
        match (config.payload, basic_properties.as_ref().and_then(BasicProperties::headers)) {
            (Payload::Json, _) => {
                _ = black_box(serde_json::from_slice::<Order>(&content.unwrap_or_default())?)
            }
            (_, Some(headers)) => headers.as_ref().iter().for_each(|header| _ = black_box(header)),
            _ => _ = black_box(content),
        }
        channel.basic_ack(ack).await?;
    }
    Ok(permits.acquire_many(WORKER_CONCURRENCY as u32).await.map(drop)?)
}
