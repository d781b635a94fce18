//! The builders that start a consumer or fetch one message.

use std::{fmt, marker::PhantomData};

use futures::future::BoxFuture;
use leveret_wire::WriteValue;

use super::{channel::Channel, consumer::Consumer, declare::declare_all, delivery::Delivery};
use crate::{
    envelope::Envelope,
    error::{Error, Result},
    model::{AsQueue, Message, REPLY_TO, STREAM_OFFSET, Topology},
    proto::{ConsumeOptions, MethodRequest, MethodResponse},
};

/// Large enough to hide the round-trip latency at RabbitMQ's delivery rate, and small enough to
/// bound memory use with large messages.
const DEFAULT_PREFETCH: u16 = 256;

/// The builder that [`Channel::consume`] returns. Await it to start the consumer. `T` is the item
/// type of the [`Consumer`].
#[must_use = "the consumer is not started until this builder is awaited"]
pub struct Consume<'a, T = Delivery> {
    channel: &'a Channel,
    consume_options: ConsumeOptions,
    /// The topology of a server-named queue, which must be declared before the consumer starts.
    server_named_topology: Option<Topology>,
    item: PhantomData<fn() -> T>,
}

impl<'a, T> Consume<'a, T> {
    pub(crate) fn new(channel: &'a Channel, source: impl AsQueue) -> Self {
        let queue = source.queue_name(&channel.prefix);
        let server_named_topology = queue.is_empty().then(|| source.queue_topology()).flatten();
        let consume_options =
            ConsumeOptions { queue, prefetch: DEFAULT_PREFETCH, ..ConsumeOptions::default() };
        Self { channel, consume_options, server_named_topology, item: PhantomData }
    }

    /// Sets the maximum number of unsettled deliveries. The default is 256, and zero means no
    /// limit.
    ///
    /// With a `count` of 1, a busy consumer receives no message that an idle consumer could
    /// process. With no limit, the whole connection stops reading from the socket while 8 MiB of
    /// deliveries are buffered.
    pub fn prefetch(mut self, count: u16) -> Self {
        self.consume_options.prefetch = count;
        self
    }

    /// Sets the consumer tag, which must be unique on the channel.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.consume_options.tag = tag.into();
        self
    }

    /// Requests exclusive access, so that no other consumer can consume from the queue.
    pub fn exclusive(mut self) -> Self {
        self.consume_options.exclusive = true;
        self
    }

    /// Sets the consumer priority (`x-priority`). Consumers with a lower priority receive messages
    /// only while this consumer cannot accept more, for example at its prefetch limit.
    pub fn priority(self, priority: i32) -> Self {
        self.argument("x-priority", priority)
    }

    /// Sets the start position in a stream queue: `"first"`, `"last"`, `"next"` (the default), a
    /// numeric offset, an age such as `"2h"`, or a [`Value::Timestamp`](crate::Value::Timestamp).
    pub fn stream_offset(self, offset: impl WriteValue) -> Self {
        self.argument(STREAM_OFFSET, offset)
    }

    /// Sets the consumer argument `name` to `value`.
    pub fn argument(mut self, name: impl Into<String>, value: impl WriteValue) -> Self {
        self.consume_options.arguments.set(name, value);
        self
    }

    /// Makes the consumer yield deliveries without decoding them.
    pub fn raw(self) -> Consume<'a, Delivery> {
        self.with_item_type()
    }

    /// Makes the consumer decode each delivery as `M`.
    pub fn typed<M: Message>(self) -> Consume<'a, Delivery<M>> {
        self.with_item_type()
    }

    /// Acks each message when it is yielded, so a crash loses the message that is being processed.
    /// The prefetch still bounds memory use, and messages that have not been yielded are still
    /// requeued.
    pub fn auto_ack(self) -> Consume<'a, Envelope> {
        self.with_item_type()
    }

    /// Enables AMQP's `no-ack` mode. The broker deletes each message when it sends it, so every
    /// unread message **is lost** when the consumer ends. While 8 MiB of deliveries are buffered,
    /// the whole connection stops reading from the socket.
    pub fn no_ack(self) -> Consume<'a, Envelope> {
        let mut consume = self.with_item_type();
        consume.consume_options.no_ack = true;
        consume
    }

    /// Changes the item type to `U`, and resets `no_ack`.
    fn with_item_type<U>(self) -> Consume<'a, U> {
        let consume_options = ConsumeOptions { no_ack: false, ..self.consume_options };
        Consume {
            channel: self.channel,
            consume_options,
            server_named_topology: self.server_named_topology,
            item: PhantomData,
        }
    }
}

impl<'a, T: 'static> IntoFuture for Consume<'a, T> {
    type Output = Result<Consumer<T>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { channel, mut consume_options, server_named_topology, .. } = self;
        let Some(topology) = server_named_topology else {
            // Direct reply-to requires the consumer to be on the publishing channel.
            return match consume_options.queue == REPLY_TO {
                true => Box::pin(start_consumer(channel, consume_options)),
                false => Box::pin(async {
                    start_consumer(&channel.select_consumer_channel(), consume_options).await
                }),
            };
        };
        let channel = channel.clone();
        // The broker deletes the auto-delete queue only after it has had a consumer, so this future
        // is spawned and starts the consumer even if the caller is cancelled.
        let declare_and_start = async move {
            let topology = topology.prefixed(&channel.prefix).with_auto_delete_server_named();
            let declaration = declare_all(channel.shared(), channel.owner.key, topology);
            if let MethodResponse::Queue { key, .. } = declaration.await? {
                consume_options.queue = key;
            }
            start_consumer(&channel.select_consumer_channel(), consume_options).await
        };
        Box::pin(async {
            tokio::spawn(declare_and_start).await.map_err(|_| Error::closed("runtime"))?
        })
    }
}

/// Starts a consumer on `channel`, and waits for `basic.consume-ok`.
pub(crate) async fn start_consumer<T>(
    channel: &Channel,
    consume_options: ConsumeOptions,
) -> Result<Consumer<T>> {
    // The `Consumer` is created before the request is sent, so that dropping this future cancels
    // the consumer.
    let consumer = Consumer::new(channel, consume_options)?;
    channel.call(MethodRequest::Consume(consumer.key())).await?;
    Ok(consumer)
}

impl<T> fmt::Debug for Consume<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consume").field(&self.consume_options).finish()
    }
}

/// The builder that [`Channel::get`] returns. Await it to fetch one message.
#[derive(Debug)]
#[must_use = "no message is fetched until this builder is awaited"]
pub struct Get<'a> {
    channel: &'a Channel,
    queue: String,
}

impl<'a> Get<'a> {
    pub(crate) fn new(channel: &'a Channel, queue: String) -> Self {
        Self { channel, queue }
    }

    /// Fetches one message and acks it before returning it.
    pub async fn auto_ack(self) -> Result<Option<Envelope>> {
        Ok(self.await?.map(Delivery::ack_into_envelope))
    }
}

impl<'a> IntoFuture for Get<'a> {
    type Output = Result<Option<Delivery>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { channel, queue } = self;
        Box::pin(async move {
            let (shared, owner) = (channel.shared(), channel.select_get_channel(&queue));
            Ok(
                match shared
                    .call(owner.key, MethodRequest::Get(shared.get_queue_key(&queue)))
                    .await?
                {
                    MethodResponse::Message(buffered_delivery) => {
                        Some(Delivery::new(owner, buffered_delivery, &queue))
                    }
                    _ => None,
                },
            )
        })
    }
}
