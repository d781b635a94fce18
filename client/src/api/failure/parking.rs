//! Parks a typed consumer's undecodable deliveries in the background.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::FutureExt;
use tokio::{sync::oneshot, task::JoinSet};

use super::{
    handler::{FailureHandler, FailureReason},
    policy::FailurePolicy,
};
use crate::{
    api::{connection::Connection, delivery::Delivery},
    error::Error,
    model::create_parked_queue_spec,
};

/// The tasks that park one consumer's undecodable deliveries. Dropping this value aborts the tasks,
/// which requeues the deliveries that are not parked yet.
pub(crate) struct Parking {
    handler: Arc<FailureHandler>,
    tasks: JoinSet<()>,
    /// Receives the error to yield for the latest delivery, once parking it has succeeded or failed.
    pending_error: Option<oneshot::Receiver<Error>>,
}

impl Parking {
    pub(crate) fn new(connection: Connection, queue: String) -> Self {
        let handler = Arc::new(FailureHandler::new(connection, queue, FailurePolicy::default()));
        Self { handler, tasks: JoinSet::new(), pending_error: None }
    }

    /// Starts to park `delivery`, which could not be decoded because of `decode_error`.
    pub(crate) fn park_delivery(&mut self, delivery: Delivery, decode_error: Error) {
        let (handler, (sender, receiver)) = (self.handler.clone(), oneshot::channel());
        self.pending_error = Some(receiver);
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(async move {
            let reason = FailureReason { text: decode_error.to_string(), is_permanent: true };
            let mut sender = Some(sender);
            let mut report_error = |context: String| {
                if let Some(sender) = sender.take() {
                    let _ = sender.send(decode_error.clone().context(context));
                }
            };
            let on_error = |error: &Error| {
                report_error(format!("the message stays unacked until it can be parked ({error})"))
            };
            let is_parked = handler.settle_failed_delivery(delivery, reason, on_error).await;
            let parked_queue = create_parked_queue_spec(&handler.publisher.queue).name;
            report_error(match is_parked {
                true => format!("moved a message to '{parked_queue}'"),
                false => "the broker requeued a message before it was parked".to_owned(),
            });
        });
    }

    /// Returns the error for the latest delivery, or `None` if that has been returned already.
    pub(crate) fn poll_error(&mut self, cx: &mut Context<'_>) -> Poll<Option<Error>> {
        let Some(receiver) = &mut self.pending_error else { return Poll::Ready(None) };
        let error = ready!(receiver.poll_unpin(cx)).unwrap_or_else(|_| Error::closed("runtime"));
        self.pending_error = None;
        Poll::Ready(Some(error))
    }
}
