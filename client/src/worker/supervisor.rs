//! The lifecycle of a worker: subscribing, passing deliveries to the dispatcher, and shutting down
//! within the shutdown timeout.

use std::{
    convert::Infallible, future::poll_fn, panic::resume_unwind, pin::pin, sync::Arc, task::Poll,
    time::Duration,
};

use futures::{
    StreamExt,
    future::{BoxFuture, Either, select},
};
use tokio::{
    task::{JoinSet, coop},
    time::{Instant, sleep, timeout_at},
};

use super::{
    config::WorkerConfig, handler_task::WorkerContext, job_queue::JobQueue, modes::DispatchMode,
    subscription::Subscription,
};
use crate::{
    api::Consumer,
    error::{Error, ErrorKind, Result},
};

const RESUBSCRIBE_DELAY: Duration = Duration::from_millis(500);
/// The maximum part of the shutdown timeout that is reserved for sending the last acks.
const MAX_CLOSE_DURATION: Duration = Duration::from_secs(1);

/// Runs a worker until `shutdown` resolves, its connection ends, or it cannot subscribe.
pub(super) async fn run_worker(
    config: WorkerConfig,
    shutdown: BoxFuture<'static, ()>,
    mode: impl DispatchMode,
) -> Result<()> {
    // The supervisor runs as a task, so that a delivery never has to wake the thread of `main`.
    // Dropping `tasks` aborts the supervisor.
    let mut tasks = JoinSet::new();
    tasks.spawn(Supervisor::new(config).run_until(shutdown, mode));
    match tasks.join_next().await {
        Some(Ok(result)) => result,
        Some(Err(error)) if error.is_panic() => resume_unwind(error.into_panic()),
        _ => Err(Error::closed("runtime")),
    }
}

/// Owns a worker's consumer and handler tasks.
struct Supervisor {
    config: WorkerConfig,
    subscription: Subscription,
    consumer: Option<Consumer>,
    /// `None` until the first consumer has started.
    context: Option<Arc<WorkerContext>>,
    handler_tasks: JoinSet<()>,
}

impl Supervisor {
    fn new(config: WorkerConfig) -> Self {
        Self {
            config,
            subscription: Subscription::default(),
            consumer: None,
            context: None,
            handler_tasks: JoinSet::new(),
        }
    }

    async fn run_until(
        mut self,
        shutdown: BoxFuture<'static, ()>,
        mode: impl DispatchMode,
    ) -> Result<()> {
        let connection = self.config.connection.clone();
        let error = {
            let (closed, consumption) =
                (pin!(connection.closed()), pin!(self.consume_messages(Arc::new(mode))));
            match select(shutdown, select(closed, consumption)).await {
                Either::Left(_) => None,
                Either::Right((Either::Left((error, _)) | Either::Right((Err(error), _)), _)) => {
                    Some(error)
                }
            }
        };
        self.shut_down_worker().await;
        error.filter(|error| error.kind() != ErrorKind::Closed).map_or(Ok(()), Err)
    }

    /// Subscribes, and subscribes again whenever the consumer ends.
    async fn consume_messages(&mut self, mode: Arc<impl DispatchMode>) -> Result<Infallible> {
        loop {
            match self.subscription.subscribe(&mut self.config).await {
                Ok(consumer) => {
                    let context =
                        self.context.clone().unwrap_or_else(|| self.spawn_handler_tasks(&mode));
                    // Reserve the channel number now, so that a retry or reply never lacks one.
                    context.failure_handler.publisher.get_channel().await?;
                    self.dispatch_deliveries(consumer, &context.jobs).await;
                }
                // Code 404 on the first subscription usually means a misspelled queue name, and is
                // fatal. After that, the queue may have been deleted and may be declared again.
                Err(error)
                    if error.is_transient()
                        || self.context.is_some() && error.code() == Some(404) =>
                {
                    tracing::warn!(queue = self.config.queue, %error, "the worker cannot subscribe; retrying");
                }
                Err(error) => return Err(error),
            }
            sleep(RESUBSCRIBE_DELAY).await;
        }
    }

    fn spawn_handler_tasks(&mut self, mode: &Arc<impl DispatchMode>) -> Arc<WorkerContext> {
        let config = &self.config;
        if config.prefers_reject
            && config.topology.is_some()
            && !config.spec.has_dead_letter_exchange()
        {
            tracing::warn!(
                queue = config.queue,
                "rejected messages are lost, unless a policy gives the queue a dead-letter exchange"
            );
        }
        let context = Arc::new(WorkerContext::new(config));
        for _ in 0..config.concurrency {
            let (context, mode) = (context.clone(), mode.clone());
            self.handler_tasks.spawn(async move { context.run_jobs(&*mode).await });
        }
        self.context.insert(context).clone()
    }

    /// Passes deliveries to `jobs` until the consumer ends. Replaces the consumer when `jobs`
    /// reports that blocked messages occupy its prefetch.
    async fn dispatch_deliveries(&mut self, consumer: Consumer, jobs: &JobQueue) {
        let consumer = self.consumer.insert(consumer);
        loop {
            jobs.update_dispatcher(|dispatcher, _| dispatcher.on_new_consumer());
            let needs_new_consumer = poll_fn(|cx| jobs.poll_needs_new_consumer(cx));
            if let Either::Left(_) =
                select(pin!(forward_deliveries(consumer, jobs)), needs_new_consumer).await
            {
                break;
            }
            // The new consumer starts first, so that an auto-delete queue is not deleted.
            let Ok(new_consumer) = self.subscription.add_consumer(&self.config).await else {
                continue;
            };
            // The old consumer is cancelled and drained. Dropping it would requeue its deliveries,
            // which counts toward their delivery limit.
            if consumer.cancel().await.is_ok() {
                forward_deliveries(consumer, jobs).await;
            }
            *consumer = new_consumer;
        }
        self.consumer = None;
    }

    /// Waits for running handlers, requeues the other messages, and closes the subscription, all
    /// within `shutdown_timeout`.
    async fn shut_down_worker(mut self) {
        let (timeout, now) = (self.config.shutdown_timeout, Instant::now());
        let waiting_deliveries = self
            .context
            .as_ref()
            .map(|context| context.jobs.update_dispatcher(|dispatcher, _| dispatcher.stop()));
        let consumer = self.consumer.take();
        // The waiting deliveries are requeued after the cancel, because the broker would otherwise
        // redeliver them to this consumer.
        let requeue_waiting = async {
            if let Some(consumer) = consumer {
                let _ = consumer.cancel().await;
            }
            drop(waiting_deliveries);
            std::future::pending::<()>().await;
        };
        let finish_handlers = async { while self.handler_tasks.join_next().await.is_some() {} };
        let handler_deadline = now + timeout - MAX_CLOSE_DURATION.min(timeout / 10);
        let mut requeue_waiting = pin!(requeue_waiting);
        if timeout_at(handler_deadline, select(&mut requeue_waiting, pin!(finish_handlers)))
            .await
            .is_err()
        {
            tracing::warn!(
                handlers = self.handler_tasks.len(),
                "requeueing the messages of unfinished handlers"
            );
        }
        self.handler_tasks.abort_all();
        let close =
            self.subscription.close((now + timeout).saturating_duration_since(Instant::now()));
        if !matches!(timeout_at(now + timeout, close).await, Ok(Ok(()))) {
            tracing::warn!(
                "the worker's last acks may not have arrived, so their messages may be redelivered"
            );
        }
    }
}

/// Adds the deliveries of `consumer` to `jobs`, until it ends.
async fn forward_deliveries(consumer: &mut Consumer, jobs: &JobQueue) {
    let mut deliveries = Vec::new();
    // The prefetch bounds one poll, so it is exempt from the cooperative budget. The handlers then
    // receive everything that has arrived, and their acks share one write.
    coop::unconstrained(poll_fn(|cx| {
        let result = loop {
            match consumer.poll_next_unpin(cx) {
                Poll::Ready(Some(Ok(delivery))) => deliveries.push(delivery),
                Poll::Ready(Some(Err(error))) => {
                    tracing::warn!(%error, "the worker's consumer was interrupted")
                }
                Poll::Ready(None) => break Poll::Ready(()),
                Poll::Pending => break Poll::Pending,
            }
        };
        jobs.update_dispatcher(|dispatcher, now| {
            dispatcher.add_messages(deliveries.drain(..), now)
        });
        result
    }))
    .await;
}
