//! The `Channel` methods that operate on exchanges, queues and bindings.

use futures::future::BoxFuture;

use super::{
    channel::Channel,
    declare::{create_declare_result, declare_topology},
};
use crate::{
    error::Result,
    model::{
        AsExchange, AsQueue, Binding, Declare, Declared, DeclaredQueue, Destination, Selector,
    },
    proto::{MethodRequest, MethodResponse},
};

impl Channel {
    /// Declares like [`Connection::declare`](crate::Connection::declare), but in order with the
    /// other calls on this channel.
    pub async fn declare<D: Declare>(&self, declaration: D) -> Result<D::Output> {
        declare_topology(self.shared(), self.owner.key, &self.prefix, declaration).await
    }

    /// Checks that `queue` exists, with a passive declare. Returns an error with code 404 if the
    /// queue is missing.
    pub async fn check_queue<Q: AsQueue>(&self, queue: Q) -> Result<DeclaredQueue<Q::Message>> {
        let response = self.call(MethodRequest::CheckQueue(self.resolve_queue_key(queue))).await?;
        Ok(DeclaredQueue::from_declare_result(create_declare_result(self.shared(), response)))
    }

    /// Checks that `exchange` exists, with a passive declare. Returns an error with code 404 if the
    /// exchange is missing.
    pub async fn check_exchange(&self, exchange: impl AsExchange) -> Result<()> {
        self.call(MethodRequest::CheckExchange(self.resolve_exchange_name(exchange)))
            .await
            .map(drop)
    }

    /// Binds `queue` to `exchange`, which then routes the messages that match `selector` to the
    /// queue. `selector` is a binding key or a [`Selector`].
    pub async fn bind(
        &self,
        queue: impl AsQueue,
        exchange: impl AsExchange,
        selector: impl Into<Selector>,
    ) -> Result<()> {
        let binding = self.create_binding(
            Destination::Queue(self.resolve_queue_key(queue)),
            exchange,
            selector,
        )?;
        self.call(MethodRequest::Bind(binding)).await.map(drop)
    }

    /// Removes a binding that [`bind`](Self::bind) created.
    pub async fn unbind(
        &self,
        queue: impl AsQueue,
        exchange: impl AsExchange,
        selector: impl Into<Selector>,
    ) -> Result<()> {
        let binding = self.create_binding(
            Destination::Queue(self.resolve_queue_key(queue)),
            exchange,
            selector,
        )?;
        self.call(MethodRequest::Unbind(binding)).await.map(drop)
    }

    /// Binds the exchange `destination` to the exchange `source`, which then routes the messages
    /// that match `selector` to `destination`. `selector` is a binding key or a [`Selector`].
    pub async fn bind_exchange(
        &self,
        destination: impl AsExchange,
        source: impl AsExchange,
        selector: impl Into<Selector>,
    ) -> Result<()> {
        let binding = self.create_binding(
            Destination::Exchange(self.resolve_exchange_name(destination)),
            source,
            selector,
        )?;
        self.call(MethodRequest::Bind(binding)).await.map(drop)
    }

    /// Removes a binding that [`bind_exchange`](Self::bind_exchange) created.
    pub async fn unbind_exchange(
        &self,
        destination: impl AsExchange,
        source: impl AsExchange,
        selector: impl Into<Selector>,
    ) -> Result<()> {
        let binding = self.create_binding(
            Destination::Exchange(self.resolve_exchange_name(destination)),
            source,
            selector,
        )?;
        self.call(MethodRequest::Unbind(binding)).await.map(drop)
    }

    /// Deletes the ready messages of `queue`, and returns their count.
    pub async fn purge(&self, queue: impl AsQueue) -> Result<u32> {
        self.call(MethodRequest::Purge(self.resolve_queue_key(queue))).await.map(get_message_count)
    }

    /// Deletes `queue`, and returns the number of ready messages that were deleted with it.
    pub fn delete_queue(&self, queue: impl AsQueue) -> DeleteQueue<'_> {
        DeleteQueue {
            channel: self,
            name: self.resolve_queue_key(queue),
            if_unused: false,
            if_empty: false,
        }
    }

    /// Deletes an exchange and its bindings.
    pub fn delete_exchange(&self, exchange: impl AsExchange) -> DeleteExchange<'_> {
        DeleteExchange {
            channel: self,
            name: self.resolve_exchange_name(exchange),
            if_unused: false,
        }
    }

    fn resolve_queue_key(&self, queue: impl AsQueue) -> String {
        self.shared().get_queue_key(&queue.queue_name(&self.prefix))
    }

    fn resolve_exchange_name(&self, exchange: impl AsExchange) -> String {
        exchange.exchange_name(&self.prefix).into_owned()
    }

    fn create_binding(
        &self,
        destination: Destination,
        source: impl AsExchange,
        selector: impl Into<Selector>,
    ) -> Result<Binding> {
        Binding::new(destination, self.resolve_exchange_name(source), selector.into())
    }
}

fn get_message_count(response: MethodResponse) -> u32 {
    if let MethodResponse::Count(count) = response { count } else { 0 }
}

/// The builder that [`Channel::delete_queue`] returns. Await it to delete the queue.
#[derive(Debug)]
#[must_use = "nothing is deleted until this builder is awaited"]
pub struct DeleteQueue<'a> {
    channel: &'a Channel,
    name: String,
    if_unused: bool,
    if_empty: bool,
}

impl DeleteQueue<'_> {
    /// Makes the deletion fail if the queue has consumers. Quorum queues do not support this
    /// option.
    pub fn if_unused(self) -> Self {
        Self { if_unused: true, ..self }
    }

    /// Makes the deletion fail if the queue has ready messages. Quorum queues do not support this
    /// option.
    pub fn if_empty(self) -> Self {
        Self { if_empty: true, ..self }
    }
}

impl<'a> IntoFuture for DeleteQueue<'a> {
    type Output = Result<u32>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { channel, name, if_unused, if_empty } = self;
        Box::pin(async move {
            channel
                .call(MethodRequest::DeleteQueue { name, if_unused, if_empty })
                .await
                .map(get_message_count)
        })
    }
}

/// The builder that [`Channel::delete_exchange`] returns. Await it to delete the exchange.
#[derive(Debug)]
#[must_use = "nothing is deleted until this builder is awaited"]
pub struct DeleteExchange<'a> {
    channel: &'a Channel,
    name: String,
    if_unused: bool,
}

impl DeleteExchange<'_> {
    /// Makes the deletion fail if a queue or exchange is bound to the exchange.
    pub fn if_unused(self) -> Self {
        Self { if_unused: true, ..self }
    }
}

impl<'a> IntoFuture for DeleteExchange<'a> {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { channel, name, if_unused } = self;
        Box::pin(async move {
            channel.call(MethodRequest::DeleteExchange { name, if_unused }).await.map(drop)
        })
    }
}
