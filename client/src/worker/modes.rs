//! Dispatch modes: single messages (`run`), batches (`run_batches`) and RPC requests (`serve`).

use std::{marker::PhantomData, vec::Drain};

use super::{failure::Failure, handler::IntoHandler, received::Received};
use crate::{
    api::RetryPublisher,
    envelope::Envelope,
    error::Result,
    model::{Codec, Message},
    rpc::{Reply, Request, publish_reply},
};

/// The result of one job.
pub(super) enum JobOutcome<T> {
    Completed(T),
    /// The handler returned an error, panicked or timed out.
    Failed(Failure),
    /// The message was not passed to the handler.
    Unprocessable(Failure),
}

/// Defines how a worker calls its handler and processes the handler's output.
pub(super) trait DispatchMode: Send + Sync + 'static {
    type Message: Message;
    type Output: Send;

    /// Calls the handler. `remaining_messages` is empty unless the batch size is greater than one.
    fn call_handler(
        &self,
        first_message: Received<Self::Message>,
        remaining_messages: Drain<'_, Received<Self::Message>>,
    ) -> impl Future<Output = Result<Self::Output, Failure>> + Send;

    /// Finishes the job whose first message is `_first_message`. If the result is `Ok`, the caller
    /// acks the messages of the job.
    fn finish_job(
        &self,
        outcome: JobOutcome<Self::Output>,
        _first_message: &Envelope,
        _publisher: &RetryPublisher,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        std::future::ready(match outcome {
            JobOutcome::Completed(_) => Ok(()),
            JobOutcome::Failed(failure) | JobOutcome::Unprocessable(failure) => Err(failure),
        })
    }
}

/// Passes one message at a time to `H`.
pub(super) struct SingleMode<H, M, Kind>(H, PhantomData<fn(M, Kind)>);

impl<H, M, Kind> SingleMode<H, M, Kind> {
    pub(super) fn new(handler: H) -> Self {
        Self(handler, PhantomData)
    }
}

impl<H: IntoHandler<M, Kind>, M: Message, Kind: 'static> DispatchMode for SingleMode<H, M, Kind> {
    type Message = M;
    type Output = ();

    #[inline]
    fn call_handler(
        &self,
        first_message: Received<M>,
        _: Drain<'_, Received<M>>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.0.call_handler(first_message)
    }
}

/// Passes a `Vec` of messages to `F`.
pub(super) struct BatchMode<F, M>(F, PhantomData<fn(M)>);

impl<F, M> BatchMode<F, M> {
    pub(super) fn new(handler: F) -> Self {
        Self(handler, PhantomData)
    }
}

impl<F, M, Fut> DispatchMode for BatchMode<F, M>
where
    F: Fn(Vec<Received<M>>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
    M: Message,
{
    type Message = M;
    type Output = ();

    fn call_handler(
        &self,
        first_message: Received<M>,
        remaining_messages: Drain<'_, Received<M>>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        (self.0)([first_message].into_iter().chain(remaining_messages).collect())
    }
}

/// Passes one request at a time to `F`, and publishes its reply or its error.
pub(super) struct RpcMode<F, M>(F, PhantomData<fn(M)>);

impl<F, M> RpcMode<F, M> {
    pub(super) fn new(handler: F) -> Self {
        Self(handler, PhantomData)
    }
}

impl<F, M, Fut> DispatchMode for RpcMode<F, M>
where
    F: Fn(Received<M>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<M::Reply, Failure>> + Send,
    M: Request,
{
    type Message = M;
    /// The encoded reply.
    type Output = Vec<u8>;

    fn call_handler(
        &self,
        request: Received<M>,
        _: Drain<'_, Received<M>>,
    ) -> impl Future<Output = Result<Vec<u8>, Failure>> + Send {
        let reply = (self.0)(request);
        async { Ok(M::ReplyCodec::encode(&reply.await?)?) }
    }

    async fn finish_job(
        &self,
        outcome: JobOutcome<Vec<u8>>,
        request: &Envelope,
        publisher: &RetryPublisher,
    ) -> Result<(), Failure> {
        let channel = publisher.get_channel().await?;
        let reply_with_error = async |failure: &Failure| {
            publish_reply(channel, request, Reply::Error(failure.to_string())).await
        };
        let content_type = M::ReplyCodec::CONTENT_TYPE;
        let result = match outcome {
            JobOutcome::Completed(body) => {
                publish_reply(channel, request, Reply::Value { body, content_type }).await.map(drop)
            }
            // The caller receives the handler's error, so the request is not retried.
            JobOutcome::Failed(failure) => match reply_with_error(&failure).await {
                Ok(false) => return Err(failure),
                result => result.map(drop),
            },
            JobOutcome::Unprocessable(failure) => {
                let _ = reply_with_error(&failure).await;
                return Err(failure);
            }
        };
        let Err(error) = result.map_err(|error| error.context("cannot publish the reply")) else {
            return Ok(());
        };
        // A caller that has received this error no longer waits for a reply, so the request is not
        // retried.
        let failure = Failure::permanent(error.clone());
        Err(if reply_with_error(&failure).await.is_ok() { failure } else { error.into() })
    }
}
