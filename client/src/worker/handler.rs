//! The traits of a handler, which a value, a function or a closure can implement.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use super::{failure::Failure, received::Received};
use crate::{envelope::Envelope, error::Result, model::Message};

/// A stateful message handler. One value handles all messages of a worker, concurrently if the
/// worker's concurrency is greater than one.
#[async_trait]
pub trait Handler<M: Message = Envelope>: Send + Sync + 'static {
    /// Handles one message. `Ok` acks the message, and `Err` retries or parks it.
    async fn handle(&self, message: Received<M>) -> Result<(), Failure>;
}

macro_rules! impl_handler_for_pointers {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<M: Message, H: Handler<M> + ?Sized> Handler<M> for $pointer<H> {
            async fn handle(&self, message: Received<M>) -> Result<(), Failure> {
                H::handle(self, message).await
            }
        }
    )*};
}
impl_handler_for_pointers!(Arc, Box);

/// The return types of a handler function: `()`, or `Result<(), E>` where `E` converts into
/// [`Failure`].
#[diagnostic::on_unimplemented(
    note = "a handler returns `()` or `Result<(), E>`, where `E` is `Send + Sync`"
)]
pub trait HandlerOutput: SealedOutput {
    #[doc(hidden)]
    fn into_result(self) -> Result<(), Failure>;
}

impl HandlerOutput for () {
    fn into_result(self) -> Result<(), Failure> {
        Ok(())
    }
}

impl<E: Into<Failure>> HandlerOutput for Result<(), E> {
    fn into_result(self) -> Result<(), Failure> {
        self.map_err(Into::into)
    }
}

/// A [`Handler`], or an async function or closure. The type parameter `Kind` only distinguishes the
/// two implementations.
///
/// A generic function that forwards a handler takes `impl IntoHandler<M, Kind>`, with
/// `Kind: 'static`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler of `Received<{M}>`",
    note = "write `async move |message: Received<{M}>| {{ ... }}` with the argument's type, or implement `Handler`",
    note = "the handler must return `()` or `Result<(), E>`; to return a reply, use `serve`",
    note = "a closure must not mutate or move its captured variables, which must be `Clone + Send + Sync + 'static`: share state through an `Arc`"
)]
pub trait IntoHandler<M, Kind>: SealedHandler<M, Kind> + Send + Sync + 'static {
    #[doc(hidden)]
    fn call_handler(
        &self,
        message: Received<M>,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<M: Message, H: Handler<M>> IntoHandler<M, ()> for H {
    fn call_handler(
        &self,
        message: Received<M>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.handle(message)
    }
}

impl<M, F, Fut> IntoHandler<M, (Fut,)> for F
where
    // Without the `AsyncFn` bound, a closure could mutate its per-message clone of the captured
    // variables, and the mutation would be lost.
    F: AsyncFn(Received<M>) -> Fut::Output,
    F: FnOnce(Received<M>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output: HandlerOutput> + Send,
{
    fn call_handler(
        &self,
        message: Received<M>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.clone()(message).map(HandlerOutput::into_result)
    }
}

/// Seals [`HandlerOutput`]. It has no public path.
pub trait SealedOutput {}

impl SealedOutput for () {}
impl<E: Into<Failure>> SealedOutput for Result<(), E> {}

/// Seals [`IntoHandler`]. It has no public path.
pub trait SealedHandler<M, Kind> {}

impl<M: Message, H: Handler<M>> SealedHandler<M, ()> for H {}
impl<M, F: FnOnce(Received<M>) -> Fut, Fut> SealedHandler<M, (Fut,)> for F {}
