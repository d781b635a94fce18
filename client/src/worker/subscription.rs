//! A worker's connection, channel and topology, from which it starts consumers.

use std::time::Duration;

use super::config::WorkerConfig;
use crate::{
    api::{Channel, Connection, Consumer, declare_all, declare_retry_route, start_consumer},
    error::{Error, Result},
    io::SharedConnection,
    model::{QueueKind, Status, Topology, create_delay_queue_spec},
    proto::{CONTROL_CHANNEL, ConsumeOptions, MethodRequest, MethodResponse},
};

/// The connection and channel on which a worker consumes.
#[derive(Default)]
pub(super) struct Subscription {
    /// The worker's dedicated connection, which does not publish and so is not blocked by a
    /// resource alarm. `None` for an exclusive or server-named queue.
    dedicated_connection: Option<Connection>,
    channel: Option<Channel>,
}

impl Subscription {
    /// Connects if necessary, declares the topology of `config`, and consumes on a new channel.
    pub(super) async fn subscribe(&mut self, config: &mut WorkerConfig) -> Result<Consumer> {
        if config.spec.kind() == QueueKind::Stream {
            return Err(Error::invalid(
                "a worker cannot consume a stream queue, because every consumer would receive its retries; use `consume`",
            ));
        }
        config.spec.validate_retry_delays(config.retry_delays())?;
        self.dedicated_connection.take_if(|connection| connection.status() == Status::Closed);
        if self.dedicated_connection.is_none()
            && !config.spec.exclusive
            && !config.spec.name.is_empty()
        {
            let role = format!("worker on {}", config.queue);
            self.dedicated_connection = Some(config.connection.open_sibling(&role, |_| ()).await?);
        }
        let connection = self.dedicated_connection.as_ref().unwrap_or(&config.connection).clone();
        declare_worker_topology(connection.shared(), config).await?;
        self.channel = Some(connection.channel().unconfirmed().await?);
        self.add_consumer(config).await
    }

    /// Starts another consumer on the current channel.
    pub(super) async fn add_consumer(&self, config: &WorkerConfig) -> Result<Consumer> {
        let channel = self.channel.as_ref().ok_or_else(|| Error::closed("channel"))?;
        let options = ConsumeOptions {
            queue: config.queue.clone(),
            prefetch: config.effective_prefetch(),
            ..ConsumeOptions::default()
        };
        start_consumer(channel, options).await
    }

    /// Sends the outstanding acks, and closes the connection or channel.
    pub(super) async fn close(&self, timeout: Duration) -> Result<()> {
        match (&self.dedicated_connection, &self.channel) {
            (Some(connection), _) => connection.close_with_timeout(Some(timeout)).await,
            (None, Some(channel)) => channel.close().await,
            (None, None) => Ok(()),
        }
    }
}

/// Declares the queue, if it was passed as a spec, and the exchange and delay queues for its
/// retries.
async fn declare_worker_topology(
    shared: &SharedConnection,
    config: &mut WorkerConfig,
) -> Result<()> {
    if let Some(topology) = config.topology.clone().map(Topology::with_auto_delete_server_named)
        && let MethodResponse::Queue { key, .. } =
            declare_all(shared, CONTROL_CHANNEL, topology).await?
    {
        (config.spec, config.queue) = (shared.get_declared_queue(&key), key);
    }
    let (queue, delays) = (&config.queue, config.retry_delays());
    if delays.is_empty() || config.topology.is_some() && config.delays.is_none() {
        return Ok(());
    }
    // A queue that was deleted and declared again has lost the binding for its retries.
    shared.call(CONTROL_CHANNEL, MethodRequest::CheckQueue(queue.clone())).await?;
    let permission_error = match declare_retry_route(shared, queue, delays).await {
        Err(error) if error.code() == Some(403) => error,
        result => return result,
    };
    // The user lacks the permission to declare the retry topology. That is not an error if an
    // operator has created the delay queues.
    for delay in delays {
        let name = create_delay_queue_spec(queue, *delay).name;
        let result = shared.call(CONTROL_CHANNEL, MethodRequest::CheckQueue(name.clone())).await;
        if result.is_err_and(|error| error.code() == Some(404)) {
            return Err(
                permission_error.context(format_args!("cannot declare the delay queue '{name}'"))
            );
        }
    }
    Ok(())
}
