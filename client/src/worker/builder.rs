//! The builder of a worker.

use std::{fmt, marker::PhantomData, time::Duration};

use futures::future::{self, BoxFuture, FutureExt};

use super::{
    config::WorkerConfig,
    failure::Failure,
    handler::{HandlerOutput, IntoHandler},
    modes::{BatchMode, RpcMode, SingleMode},
    received::Received,
    supervisor::run_worker,
};
use crate::{
    api::Connection,
    config::clamp_duration,
    error::Result,
    model::{AsQueue, Carries, Message, Raw},
    rpc::Request,
};

/// Runs a handler on the messages of a queue; see [`Connection::worker`].
///
/// If the handler returns `Ok`, the message is acked. After an error, a panic or a timeout, the
/// message waits in the broker for the queue's next retry delay and is then redelivered. When no
/// retry remains, the message is parked in `<queue>.parked`. No message is discarded.
///
/// The worker consumes on its own connection, so that a resource alarm which blocks the
/// application's publishers does not block the worker's acks.
#[must_use = "the worker does not start until `run`, `run_batches` or `serve` is awaited"]
pub struct Worker<M = Raw> {
    config: WorkerConfig,
    shutdown: BoxFuture<'static, ()>,
    message: PhantomData<fn() -> M>,
}

impl Connection {
    /// Creates a worker that runs a handler on each message of `queue`, and retries or parks the
    /// messages that fail.
    pub fn worker<Q: AsQueue>(&self, queue: Q) -> Worker<Q::Message> {
        Worker::new(self, queue)
    }
}

impl<Q> Worker<Q> {
    pub(crate) fn new(connection: &Connection, queue: impl AsQueue) -> Self {
        let name = queue.queue_name(&connection.prefix);
        let topology = queue.queue_topology().map(|topology| topology.prefixed(&connection.prefix));
        let provided_spec = topology
            .as_ref()
            .and_then(|topology| topology.queues().find(|spec| spec.name == name).cloned());
        let config = WorkerConfig {
            connection: connection.clone(),
            spec: provided_spec.unwrap_or_else(|| connection.shared().get_declared_queue(&name)),
            queue: name,
            topology,
            delays: None,
            prefers_reject: false,
            concurrency: 1,
            prefetch: None,
            batch_size: 1,
            batch_timeout: Duration::ZERO,
            // Well below RabbitMQ's default acknowledgement timeout of 30 minutes.
            handler_timeout: Duration::from_secs(5 * 60),
            // Below the default grace period of 30 s that Kubernetes allows after SIGTERM.
            shutdown_timeout: Duration::from_secs(25),
        };
        Self { config, shutdown: future::pending().boxed(), message: PhantomData }
    }

    /// Removes the queue's message type, so that the handler can take raw messages or another type.
    pub fn raw(self) -> Worker {
        Worker { config: self.config, shutdown: self.shutdown, message: PhantomData }
    }

    /// Sets the number of handlers that run concurrently. The default is 1. Unless
    /// [`prefetch`](Self::prefetch) is set, the worker holds only the messages that these handlers
    /// can process at once.
    pub fn concurrency(mut self, handler_count: u16) -> Self {
        self.config.concurrency = handler_count.max(1);
        self
    }

    /// Raises the number of unacked messages that the worker holds to `message_count`, if that
    /// exceeds what the handlers process at once. A higher prefetch increases the throughput of
    /// fast handlers, but distributes messages less evenly among workers.
    pub fn prefetch(mut self, message_count: u16) -> Self {
        self.config.prefetch = Some(message_count.max(1));
        self
    }

    /// Sets the delays between attempts, overriding the queue's retry delays.
    pub fn retry(mut self, delays: impl IntoIterator<Item = Duration>) -> Self {
        self.config.delays = Some(delays.into_iter().collect());
        self
    }

    /// Rejects a message that has no remaining retries instead of parking it, so that the broker
    /// routes it to the queue's dead-letter exchange. If the queue has none, the message **is
    /// lost**.
    pub fn reject_instead_of_parking(mut self) -> Self {
        self.config.prefers_reject = true;
        self
    }

    /// Sets the timeout of one attempt. When it expires, the handler's future is dropped and the
    /// attempt fails. The default is 5 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.config.handler_timeout = clamp_duration(timeout);
        self
    }

    /// Stops the worker when `signal` resolves, for example
    /// [`shutdown_signal`](crate::shutdown_signal). The worker also stops when the connection is
    /// closed.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.shutdown = signal.map(drop).boxed();
        self
    }

    /// Sets the time that running handlers have to finish after the worker starts to stop. The
    /// default is 25 s. Unfinished handlers are then dropped, and their messages are requeued.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.config.shutdown_timeout = clamp_duration(timeout);
        self
    }

    /// Declares the queue, if it was passed as a spec or derived type, and handles its messages
    /// until the worker is stopped.
    ///
    /// `handler` is a [`Handler`](crate::Handler), or an async function or closure that takes a
    /// [`Received`]. A closure is cloned for each message, so share its state through an `Arc`.
    pub async fn run<M, Kind: 'static>(self, handler: impl IntoHandler<M, Kind>) -> Result<()>
    where
        M: Message,
        Q: Carries<M>,
    {
        run_worker(self.config, self.shutdown, SingleMode::new(handler)).await
    }

    /// Runs like [`run`](Self::run), but passes the messages to `handler` in batches. A batch
    /// starts when it has `batch_size` messages, or `batch_timeout` after its first message
    /// arrived. The messages of a batch are all acked or all fail.
    pub async fn run_batches<M, F, Fut>(
        self,
        batch_size: u16,
        batch_timeout: Duration,
        handler: F,
    ) -> Result<()>
    where
        M: Message,
        Q: Carries<M>,
        F: AsyncFn(Vec<Received<M>>) -> Fut::Output,
        F: FnOnce(Vec<Received<M>>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: HandlerOutput> + Send + 'static,
    {
        let call_handler = move |batch| handler.clone()(batch).map(HandlerOutput::into_result);
        let config = WorkerConfig {
            batch_size: batch_size.max(1),
            batch_timeout: clamp_duration(batch_timeout),
            ..self.config
        };
        run_worker(config, self.shutdown, BatchMode::new(call_handler)).await
    }

    /// Runs like [`run`](Self::run), and publishes the value that `handler` returns to the
    /// request's `reply_to` address. A failure is sent to the caller instead of being retried.
    pub async fn serve<M, F, Fut, E>(self, handler: F) -> Result<()>
    where
        M: Request,
        Q: Carries<M>,
        F: AsyncFn(Received<M>) -> Fut::Output,
        F: FnOnce(Received<M>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<M::Reply, E>> + Send + 'static,
        E: Into<Failure>,
    {
        let call_handler =
            move |request| handler.clone()(request).map(|reply| reply.map_err(Into::into));
        run_worker(self.config, self.shutdown, RpcMode::new(call_handler)).await
    }
}

impl<M> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.config).finish()
    }
}
