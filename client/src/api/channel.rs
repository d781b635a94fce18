//! The `Channel` handle, and the builder that opens one.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, PoisonError},
    task::{Context, Poll},
};

use futures::{Stream, StreamExt, channel::mpsc, future::BoxFuture};
use tokio::time::timeout;

use super::{
    connection::Connection,
    consume::{Consume, Get},
    delivery::Delivery,
    encode::Encode,
    publish::{Publish, PublishTarget},
    publisher_id::HandleId,
};
use crate::{
    envelope::Envelope,
    error::{Error, Result},
    io::{ChannelOwner, SharedConnection},
    model::{AsExchange, AsQueue, Body, ToText},
    proto::{ChannelMode, MethodRequest, MethodResponse},
};

/// The maximum number of returned messages that a [`Returns`] stream buffers.
const MAX_BUFFERED_RETURNS: usize = 1024;

/// An AMQP channel of a [`Connection`], used to publish and consume.
///
/// Clones share the channel and can be used from any number of tasks. If the broker closes the
/// channel with a channel error, the call that caused the error returns it, and the channel is
/// reopened. Consumers are not affected, because each consumer has its own AMQP channel.
#[derive(Clone)]
pub struct Channel {
    pub(crate) owner: Arc<ChannelOwner>,
    pub(crate) prefix: Arc<str>,
    pub(crate) handle_id: HandleId,
}

impl Channel {
    pub(crate) fn shared(&self) -> &Arc<SharedConnection> {
        &self.owner.shared
    }

    pub(crate) fn connection(&self) -> Connection {
        Connection { owner: self.owner.connection.clone(), prefix: self.prefix.clone() }
    }

    /// Sends `request` on this channel and waits for the broker's response.
    pub(crate) async fn call(&self, request: MethodRequest) -> Result<MethodResponse> {
        self.shared().call(self.owner.key, request).await
    }

    /// Creates a child channel, whose deliveries are not requeued by a channel error on this
    /// channel. Returns `None` if `add_child_channel` does not allow a child.
    fn create_child(&self) -> Option<Arc<ChannelOwner>> {
        let ChannelOwner { shared, connection, key, .. } = &*self.owner;
        let (key, atomics) = shared.with_locked_state(|state| state.add_child_channel(*key))?;
        let (shared, connection, mode) =
            (shared.clone(), connection.clone(), ChannelMode::Unconfirmed);
        Some(Arc::new(ChannelOwner {
            shared,
            connection,
            key,
            mode,
            atomics,
            shared_child: Default::default(),
            get_children: Default::default(),
        }))
    }

    /// Returns the channel for a `get` from `queue`. The channel has no unsettled delivery from
    /// another queue, because the broker would requeue such deliveries if it refused the `get`.
    pub(crate) fn select_get_channel(&self, queue: &str) -> Arc<ChannelOwner> {
        let mut children = self.owner.get_children.lock().unwrap_or_else(PoisonError::into_inner);
        let find_unused = || children.iter().position(|(_, child)| Arc::strong_count(child) == 1);
        if let Some(index) =
            children.iter().position(|(name, _)| name == queue).or_else(find_unused)
        {
            queue.clone_into(&mut children[index].0);
            return children[index].1.clone();
        }
        let Some(child) = self.create_child() else { return self.select_shared_channel().clone() };
        children.push((queue.to_owned(), child.clone()));
        child
    }

    /// Returns the channel for consumers that share a global prefetch.
    pub(crate) fn select_shared_channel(&self) -> &Arc<ChannelOwner> {
        let child = &self.owner.shared_child;
        child
            .get()
            .or_else(|| self.create_child().map(|new_child| child.get_or_init(|| new_child)))
            .unwrap_or(&self.owner)
    }

    /// Returns the channel for a new consumer: a dedicated child channel, or the shared child if a
    /// global prefetch is set or no child can be allocated.
    pub(crate) fn select_consumer_channel(&self) -> Self {
        let has_global_prefetch =
            self.shared().with_locked_state(|state| state.has_global_prefetch(self.owner.key));
        let dedicated_channel = (!has_global_prefetch).then(|| self.create_child()).flatten();
        Self {
            owner: dedicated_channel.unwrap_or_else(|| self.select_shared_channel().clone()),
            ..self.clone()
        }
    }

    /// Publishes a persistent message. By default, awaiting the result returns `Ok` once the broker
    /// has routed the message to a queue and confirmed it.
    ///
    /// The default exchange, `""`, routes to the queue whose name is `routing_key`.
    #[inline]
    pub fn publish<'a>(
        &'a self,
        exchange: impl AsExchange,
        routing_key: impl ToText,
        body: impl Into<Body<'a>>,
    ) -> Publish<'a> {
        let exchange = exchange.exchange_name(&self.prefix);
        routing_key.with_bytes(|key| {
            Publish::new(PublishTarget::Channel(self), exchange.as_bytes(), key, body.into())
        })
    }

    /// Publishes a typed message with the exchange and routing key that its type defines, or
    /// republishes an [`Envelope`] unchanged.
    #[inline]
    pub fn send<'a>(&'a self, message: &'a impl Encode) -> Publish<'a> {
        message.encode(Publish::new(PublishTarget::Channel(self), b"", b"", Body::default()))
    }

    /// Starts a consumer on `queue`. Each [`Delivery`] is decoded if `queue` has a message type.
    ///
    /// A server-named queue that is passed as a spec or derived type is declared first, and is
    /// deleted when the consumer ends.
    pub fn consume<Q: AsQueue>(&self, queue: Q) -> Consume<'_, Delivery<Q::Message>> {
        Consume::new(self, queue)
    }

    /// Fetches one message from `queue` with `basic.get`, or `None` if the queue is empty. A
    /// consumer has much higher throughput.
    pub fn get(&self, queue: impl AsQueue) -> Get<'_> {
        Get::new(self, queue.queue_name(&self.prefix))
    }

    /// Waits until every earlier publish on this channel has completed. Returns an error if a
    /// publish whose confirm was not awaited has failed.
    ///
    /// Such a failure is reported to the next flush of the channel, and also to the next flush by
    /// the task that published the message and through the handle that it was published on.
    pub async fn flush(&self) -> Result<()> {
        let (shared, key) = (self.shared(), self.owner.key);
        let flush = shared
            .with_locked_state(|state| state.begin_flush(key, self.handle_id.identify_caller()));
        shared.wait_until(&shared.progress, |state| state.take_flush_result(key, flush)).await
    }

    /// Returns a stream of the unroutable messages that the broker returns on a channel without
    /// publisher confirms. A later call to `returns` ends the stream.
    ///
    /// The stream buffers 1,024 messages. A message that is returned while the buffer is full is
    /// reported by [`flush`](Self::flush) or [`close`](Self::close).
    pub fn returns(&self) -> Returns {
        // The sender adds one slot to the buffer.
        let (sender, receiver) = mpsc::channel(MAX_BUFFERED_RETURNS - 1);
        self.shared().with_locked_state(|state| state.set_return_sender(self.owner.key, sender));
        Returns(receiver)
    }

    /// Limits the total number of unacked deliveries of this channel's consumers to `count`. Zero
    /// removes the limit. The first call must precede the start of the consumers.
    ///
    /// Quorum queues, streams and RabbitMQ 4.3 refuse a global prefetch. [`Consume::prefetch`] is
    /// supported by every queue type and version.
    pub async fn global_prefetch(&self, count: u16) -> Result<()> {
        let key = self.select_shared_channel().key;
        self.shared().with_locked_state(|state| state.set_global_prefetch(key, count))?;
        self.shared().call(key, MethodRequest::Ready).await.map(drop)
    }

    /// Requests that the broker requeue every unsettled delivery of this channel (`basic.recover`).
    pub async fn recover(&self) -> Result<()> {
        self.call(MethodRequest::Recover).await.map(drop)
    }

    /// Commits the publishes and acks since the last commit or rollback on a
    /// [`transactional`](OpenChannel::transactional) channel.
    ///
    /// If the connection was lost during the transaction, `commit` returns an error and none of the
    /// publishes and acks takes effect.
    pub async fn commit(&self) -> Result<()> {
        self.call(MethodRequest::Commit(Vec::new())).await.map(drop)
    }

    /// Discards the transaction's publishes, and requeues the deliveries that it settled.
    pub async fn rollback(&self) -> Result<()> {
        self.call(MethodRequest::Rollback).await.map(drop)
    }

    /// Waits until the client or the broker has closed the channel, and returns the most recent
    /// reason.
    ///
    /// After the first close, this method returns immediately, even if the channel has been
    /// reopened. To observe every close, use [`Connection::events`].
    pub async fn closed(&self) -> Error {
        let shared = self.shared();
        shared
            .wait_until(&shared.lifecycle, |state| state.find_channel_close_reason(self.owner.key))
            .await
    }

    /// Waits for outstanding confirms, sends outstanding acks, and closes the channel for all
    /// clones.
    ///
    /// Returns an error if a publish whose confirm was not awaited has failed, or if the [close
    /// timeout](crate::ConnectionBuilder::close_timeout) expires.
    pub async fn close(&self) -> Result<()> {
        let (shared, key) = (self.shared(), self.owner.key);
        let flush = shared
            .with_locked_state(|state| state.begin_flush(key, self.handle_id.identify_caller()));
        shared.with_locked_state(|state| state.begin_channel_close(key));
        let wait_for_close = || {
            shared
                .wait_until(&shared.lifecycle, |state| state.take_channel_close_result(key, flush))
        };
        match timeout(shared.config.protocol.close_timeout, wait_for_close()).await {
            Ok(result) => result,
            Err(_) => {
                shared.with_locked_state(|state| state.abort_channel(key));
                wait_for_close().await
            }
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("number", &(self.owner.key + 1)).finish_non_exhaustive()
    }
}

/// The builder that [`Connection::channel`] returns. Await it to open the channel.
#[derive(Debug)]
#[must_use = "the channel is not opened until this builder is awaited"]
pub struct OpenChannel<'a> {
    connection: &'a Connection,
    mode: ChannelMode,
}

impl<'a> OpenChannel<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self { connection, mode: ChannelMode::Confirmed }
    }

    /// Disables publisher confirms. `Ok` from a publish then means only that the message is
    /// buffered for sending, and the message can be lost if the connection fails.
    pub fn unconfirmed(self) -> Self {
        Self { mode: ChannelMode::Unconfirmed, ..self }
    }

    /// Enables transactions instead of publisher confirms; see [`Channel::commit`].
    pub fn transactional(self) -> Self {
        Self { mode: ChannelMode::Transactional, ..self }
    }

    /// Creates the handle without a round trip to the broker. The AMQP channel opens on first use.
    pub(crate) async fn create_lazily(self) -> Result<Channel> {
        let Connection { owner: connection, prefix } = self.connection.clone();
        let shared = connection.0.clone();
        // A dropped channel keeps its channel number until the broker has confirmed the close.
        let allocation =
            shared.wait_until(&shared.lifecycle, |state| match state.add_channel(self.mode) {
                Err(_) if state.is_releasing_channel() => None,
                result => Some(result),
            });
        let call_timeout = shared.config.protocol.call_timeout;
        let to_timeout_error = |_| shared.create_timeout_error("opening the channel", call_timeout);
        let (key, atomics) =
            timeout(call_timeout, allocation).await.map_err(to_timeout_error)??;
        Ok(Channel {
            owner: Arc::new(ChannelOwner {
                shared,
                connection,
                key,
                mode: self.mode,
                atomics,
                shared_child: Default::default(),
                get_children: Default::default(),
            }),
            prefix,
            handle_id: HandleId::new(),
        })
    }
}

impl<'a> IntoFuture for OpenChannel<'a> {
    type Output = Result<Channel>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            let channel = self.create_lazily().await?;
            channel.call(MethodRequest::Ready).await?;
            Ok(channel)
        })
    }
}

/// The stream of returned messages that [`Channel::returns`] creates.
#[derive(Debug)]
pub struct Returns(mpsc::Receiver<Envelope>);

impl Returns {
    /// Waits for the next returned message. Returns `None` once the channel is closed or a later
    /// call to [`Channel::returns`] has replaced this stream.
    pub async fn next(&mut self) -> Option<Envelope> {
        self.0.next().await
    }
}

impl Stream for Returns {
    type Item = Envelope;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Envelope>> {
        self.0.poll_next_unpin(cx)
    }
}
