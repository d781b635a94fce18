//! The loop of a handler task: take a job, decode it, call the handler, and settle its messages.

use std::{
    any::Any,
    future::poll_fn,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Either, join_all, select},
};
use tokio::{sync::Mutex, task::JoinSet, time::timeout};
use tracing::{Instrument, Span};

use super::{
    config::WorkerConfig,
    dispatcher::DispatchLimits,
    failure::Failure,
    job_queue::JobQueue,
    modes::{DispatchMode, JobOutcome},
    received::Received,
};
use crate::{
    api::{Attempt, Delivery, FailureHandler, FailureReason, create_redelivery_text},
    envelope::Envelope,
    error::Result,
    model::{Message, Status},
    telemetry,
};

/// The maximum number of failed messages that a worker holds beyond its prefetch while a resource
/// alarm blocks publishing.
const MAX_BLOCKED_MESSAGES: usize = 1024;

/// The state that a worker's supervisor and handler tasks share.
pub(super) struct WorkerContext {
    pub(super) jobs: Arc<JobQueue>,
    pub(super) failure_handler: Arc<FailureHandler>,
    handler_timeout: Duration,
    /// The `x-delivery-count` at which a message is parked without an attempt.
    parking_threshold: Option<i64>,
    meter: telemetry::HandlerMeter,
    /// The tasks that settle failed messages whose copies are blocked by a resource alarm.
    blocked_messages: Mutex<JoinSet<()>>,
}

impl WorkerContext {
    pub(super) fn new(config: &WorkerConfig) -> Self {
        let limits = DispatchLimits {
            batch_size: config.batch_size.into(),
            batch_timeout: config.batch_timeout,
            surplus_prefetch: (config.effective_prefetch() - config.capacity()).into(),
        };
        let (connection, queue) = (config.connection.clone(), config.queue.clone());
        Self {
            jobs: Arc::new(JobQueue::new(limits)),
            failure_handler: Arc::new(FailureHandler::new(
                connection,
                queue,
                config.create_failure_policy(),
            )),
            handler_timeout: config.handler_timeout,
            parking_threshold: config.spec.get_parking_threshold(),
            meter: telemetry::HandlerMeter::new(&config.queue),
            blocked_messages: Mutex::default(),
        }
    }

    /// Runs jobs one at a time, until the dispatcher stops.
    pub(super) async fn run_jobs<D: DispatchMode>(&self, mode: &D) {
        let publisher = &self.failure_handler.publisher;
        let (mut deliveries, mut messages) = (Vec::new(), Vec::new());
        while self.jobs.take_job(&mut deliveries).await {
            // Stale deliveries are skipped, because the broker redelivers them.
            deliveries.retain(|delivery| !delivery.is_stale());
            while let Some(delivery) = deliveries.get(messages.len()) {
                match self.decode_message(delivery) {
                    Ok(message) => messages.push(message),
                    Err(failure) => {
                        let delivery = deliveries.remove(messages.len());
                        let outcome = JobOutcome::Unprocessable(failure);
                        match mode.finish_job(outcome, &delivery, publisher).await {
                            Ok(()) => ack_delivery(delivery),
                            Err(failure) => self.settle_failures(vec![delivery], failure).await,
                        }
                    }
                }
            }
            let mut remaining_messages = messages.drain(..);
            let (Some(first_message), Some(first_delivery)) =
                (remaining_messages.next(), deliveries.first())
            else {
                continue;
            };
            let span = telemetry::create_process_span(
                &publisher.queue,
                &first_message.envelope,
                deliveries.len(),
            );
            // `call_handler` is called inside the future, so that a panic in its synchronous part
            // is also caught. The future is pinned here, so that its wrappers do not copy it.
            // The block drops a timed-out handler before its messages are settled.
            let outcome = {
                let handler =
                    pin!(async { mode.call_handler(first_message, remaining_messages).await });
                self.run_handler(span, handler).await
            };
            match mode.finish_job(outcome, first_delivery, publisher).await {
                Ok(()) => deliveries.drain(..).for_each(ack_delivery),
                Err(failure) => self.settle_failures(mem::take(&mut deliveries), failure).await,
            }
        }
    }

    /// Decodes `delivery`, or returns the permanent failure for which it is parked.
    #[inline]
    fn decode_message<M: Message>(&self, delivery: &Envelope) -> Result<Received<M>, Failure> {
        let FailureHandler { policy, publisher } = &*self.failure_handler;
        if self
            .parking_threshold
            .is_some_and(|threshold| delivery.delivery_count() >= Some(threshold))
        {
            return Err(Failure::permanent(create_redelivery_text(&publisher.queue, delivery)));
        }
        let Attempt { envelope, number, .. } = policy.identify_attempt(delivery, &publisher.queue);
        let message = catch_unwind(AssertUnwindSafe(|| envelope.decode()))
            .map_err(|panic| Failure::permanent(describe_panic(&*panic)))?
            .map_err(Failure::permanent)?;
        Ok(Received { message, envelope, attempt: number })
    }

    /// Runs `handler` in `span`. A panic or a timeout is a failure.
    #[inline]
    async fn run_handler<T>(
        &self,
        span: Span,
        handler: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> JobOutcome<T> {
        let _measurement = self.meter.start_measurement();
        let mut handler = pin!(AssertUnwindSafe(handler).catch_unwind().instrument(span));
        // The first poll has no timer, which a handler that completes immediately does not need.
        let result = match poll_fn(|cx| Poll::Ready(handler.poll_unpin(cx))).await {
            Poll::Ready(result) => Ok(result),
            Poll::Pending => timeout(self.handler_timeout, &mut handler).await,
        };
        let (error_type, failure) = match result {
            Ok(Ok(Ok(output))) => return JobOutcome::Completed(output),
            Ok(Ok(Err(failure))) => ("error", failure),
            Ok(Err(panic)) => ("panic", describe_panic(&*panic).into()),
            Err(_) => (
                "timeout",
                format!("the handler timed out after {:?}", self.handler_timeout).into(),
            ),
        };
        telemetry::record_failure(handler.span(), error_type);
        JobOutcome::Failed(failure)
    }

    /// Applies the failure policy to each of `deliveries`. The future is boxed, which keeps the
    /// future of the success path small.
    #[cold]
    fn settle_failures(&self, deliveries: Vec<Delivery>, failure: Failure) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            join_all(
                deliveries.into_iter().map(|delivery| self.settle_failure(delivery, &failure)),
            )
            .await;
        })
    }

    /// Waits until `delivery` is retried, parked or rejected. A resource alarm may clear only if
    /// the worker continues to consume, so during an alarm this method returns early and the
    /// delivery is settled in a background task.
    async fn settle_failure(&self, delivery: Delivery, failure: &Failure) {
        let reason =
            FailureReason { text: failure.to_string(), is_permanent: failure.is_permanent() };
        let handler = self.failure_handler.clone();
        let settlement =
            async move { handler.settle_failed_delivery(delivery, reason, |_| ()).await }.boxed();
        let shared = self.failure_handler.publisher.connection.shared();
        let alarm = shared.wait_until(&shared.lifecycle, |state| {
            (state.status() == Status::Blocked).then_some(())
        });
        let Either::Right((_, settlement)) = select(settlement, pin!(alarm)).await else { return };

        let mut tasks = self.blocked_messages.lock().await;
        while tasks.try_join_next().is_some() {}
        if tasks.len() >= MAX_BLOCKED_MESSAGES {
            tasks.join_next().await;
        }
        let jobs = self.jobs.clone();
        let generation = jobs.update_dispatcher(|dispatcher, _| dispatcher.on_message_blocked());
        tasks.spawn(async move {
            settlement.await;
            jobs.update_dispatcher(|dispatcher, _| dispatcher.on_message_unblocked(generation));
        });
    }
}

#[inline]
fn ack_delivery(delivery: Delivery) {
    // An ack fails only if the channel has closed, and then the broker requeues the message.
    let _ = delivery.ack();
}

fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let text = panic
        .downcast_ref::<&str>()
        .copied()
        .or(panic.downcast_ref::<String>().map(String::as_str));
    format!("the handler panicked: {}", text.unwrap_or("(no message)"))
}
