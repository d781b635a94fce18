//! The builder of one publish: its route, properties and body.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use leveret_wire::{
    EncodeError, Outgoing, Properties, PropertiesBuf, Property, Text, WriteValue,
    protocol::BasicProperties,
};
use smallvec::SmallVec;

use super::{
    channel::Channel,
    confirm::{Pipelined, Publishing},
};
use crate::{
    config::DEFAULT_FRAME_MAX,
    error::{BoxError, Error, ErrorKind, Result},
    model::{AsExchange, AsQueue, Body, ToText, to_millis, to_unix_seconds},
    proto::PublishRequest,
    telemetry,
};

/// The builder that [`Channel::publish`] and [`Channel::send`] return.
///
/// Await the builder to publish the message and wait for the broker's confirm, or use
/// [`pipelined`](Self::pipelined). If a value cannot be encoded in AMQP, both return an error and
/// nothing is sent.
#[must_use = "the message is not published until this builder is awaited"]
pub struct Publish<'a> {
    pub(super) target: PublishTarget<'a>,
    /// The exchange name, followed by the routing key, which starts at `key_offset`.
    pub(crate) route: SmallVec<[u8; 64]>,
    pub(crate) key_offset: usize,
    pub(crate) properties: PropertiesBuf,
    pub(super) body: Body<'a>,
    mandatory: bool,
    pub(crate) error: Option<Error>,
}

/// The destination of a [`Publish`].
#[derive(Clone, Copy)]
pub(super) enum PublishTarget<'a> {
    /// The message is sent on this channel.
    Channel(&'a Channel),
    /// The message is converted to an [`Envelope`](crate::Envelope), with `prefix` prepended to its
    /// derived names.
    Envelope { prefix: &'a str },
}

impl<'a> PublishTarget<'a> {
    /// Returns the channel, if the publish can be sent.
    #[inline(always)]
    pub(super) fn get_channel(self) -> Option<&'a Channel> {
        match self {
            Self::Channel(channel) => Some(channel),
            Self::Envelope { .. } => None,
        }
    }

    /// Returns the prefix of derived exchange and queue names.
    #[inline]
    pub(super) fn get_prefix(self) -> &'a str {
        match self {
            Self::Channel(channel) => &channel.prefix,
            Self::Envelope { prefix } => prefix,
        }
    }
}

/// Concatenates `exchange` and `routing_key`, without allocating if they fit in 64 bytes.
#[inline(always)]
fn concatenate_route(exchange: &[u8], routing_key: &[u8]) -> SmallVec<[u8; 64]> {
    let (mut bytes, len) = ([0; 64], exchange.len() + routing_key.len());
    if len > bytes.len() {
        return [exchange, routing_key].concat().into();
    }
    bytes[..exchange.len()].copy_from_slice(exchange);
    bytes[exchange.len()..len].copy_from_slice(routing_key);
    SmallVec::from_buf_and_len(bytes, len)
}

macro_rules! define_text_setters {
    ($($(#[$doc:meta])* $name:ident: $property:ident,)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(self, value: impl ToText) -> Self {
            value.with_bytes(|bytes| self.set_property(Property::$property, bytes))
        }
    )*};
}

impl<'a> Publish<'a> {
    // This constructor and the conversions to a future are always inlined, which avoids copying the
    // builder at each step.
    #[inline(always)]
    pub(super) fn new(
        target: PublishTarget<'a>,
        exchange: &[u8],
        routing_key: &[u8],
        body: Body<'a>,
    ) -> Self {
        Self {
            target,
            route: concatenate_route(exchange, routing_key),
            key_offset: exchange.len(),
            properties: PropertiesBuf::persistent(),
            body,
            mandatory: true,
            error: None,
        }
    }

    /// Publishes without waiting for the confirm. The future resolves to a
    /// [`Confirm`](crate::Confirm) when the message is buffered for sending, and the
    /// `Confirm` may be awaited later or dropped. The future waits only while the
    /// [`max_in_flight`](crate::ConnectionBuilder::max_in_flight) or
    /// [`buffer_size`](crate::ConnectionBuilder::buffer_size) limit is reached.
    ///
    /// At a high publish rate, the message may be delayed by a few milliseconds to coalesce socket
    /// writes, unless its confirm is awaited. On a channel without confirms,
    /// [`flush`](Channel::flush) sends the message immediately.
    #[inline(always)]
    pub fn pipelined(self) -> Pipelined<'a> {
        Pipelined::new(self, false)
    }

    /// Clears the `mandatory` flag, so that the broker discards an unroutable message instead of
    /// returning it.
    #[inline]
    pub fn allow_unroutable(mut self) -> Self {
        self.mandatory = false;
        self
    }

    /// Marks the message as transient (delivery mode 1), so that it can be lost in a broker
    /// restart.
    #[inline]
    pub fn transient(self) -> Self {
        self.set_property(Property::DeliveryMode, &[1])
    }

    /// Sets the header `name` to `value`, replacing any existing header with that name.
    #[inline]
    pub fn header(mut self, name: impl AsRef<[u8]>, value: impl WriteValue) -> Self {
        // The size is also checked here, so that headers beyond `frame_max` are never accumulated.
        let channel = self.target.get_channel();
        let frame_max =
            channel.map_or(DEFAULT_FRAME_MAX, |channel| channel.shared().config.frame_max) as usize;
        if self.error.is_none()
            && let Err(error) = self.properties.set_header(name.as_ref(), value).and_then(|()| {
                Outgoing::check_properties(self.properties.view().as_bytes(), frame_max)
            })
        {
            self.error =
                Some(Error::invalid(format_args!("header '{:.255}': {error}", Text::from(&name))));
        }
        self
    }

    define_text_setters! {
        /// Sets the MIME type of the body.
        content_type: ContentType,
        /// Sets the content encoding of the body, such as `gzip`.
        content_encoding: ContentEncoding,
        /// Sets the id that correlates a reply with its request.
        correlation_id: CorrelationId,
        /// Sets the name of the queue that a reply should be published to.
        reply_to: ReplyTo,
        /// Sets the message id, by which a consumer can detect a duplicate. On a channel with
        /// publisher confirms, an id is generated by default.
        message_id: MessageId,
        /// Sets AMQP's `type` property, an application-defined name for the kind of message.
        message_type: MessageType,
        /// Sets the `user_id` property, which the broker validates against the connection's user
        /// name.
        user_id: UserId,
        /// Sets the id of the publishing application.
        app_id: AppId,
        /// Sets the `cluster_id` property, which AMQP reserves and the broker relays unchanged.
        cluster_id: ClusterId,
    }

    /// Sets the message priority. A queue that supports priorities delivers higher values first.
    #[inline]
    pub fn priority(self, priority: u8) -> Self {
        self.set_property(Property::Priority, &[priority])
    }

    /// Sets the maximum time that the message may stay in a queue. `time_to_live` is rounded up to
    /// milliseconds.
    pub fn expiration(self, time_to_live: Duration) -> Self {
        to_millis(time_to_live).with_bytes(|millis| self.set_property(Property::Expiration, millis))
    }

    /// Sets the `timestamp` property to `time`, in whole seconds.
    pub fn timestamp(self, time: SystemTime) -> Self {
        self.set_property(Property::Timestamp, &to_unix_seconds(time).to_be_bytes())
    }

    /// Replaces all properties and headers with those of another message, byte for byte.
    pub fn properties(mut self, properties: Properties<'_>) -> Self {
        self.properties = properties.into();
        self
    }

    /// Replaces all properties and headers with amq-protocol's `BasicProperties`, the type that
    /// lapin uses. The message is persistent unless `properties` sets another delivery mode.
    pub fn basic_properties(mut self, properties: &BasicProperties) -> Self {
        let result = properties.try_into().map(|properties| self.properties = properties);
        self.record_error(result)
            .set_property(Property::DeliveryMode, &[properties.delivery_mode().unwrap_or(2)])
    }

    /// Replaces the exchange.
    #[inline]
    pub fn exchange(self, exchange: impl AsExchange) -> Self {
        let name = exchange.exchange_name(self.target.get_prefix());
        self.raw_exchange(name.as_bytes())
    }

    /// Replaces the routing key.
    #[inline]
    pub fn routing_key(mut self, key: impl ToText) -> Self {
        self.route.truncate(self.key_offset);
        key.with_bytes(|key| self.route.extend_from_slice(key));
        self
    }

    /// Routes the message directly to `queue` through the default exchange.
    pub fn queue(self, queue: impl AsQueue) -> Self {
        let mut name = queue.queue_name(self.target.get_prefix());
        if let Some(channel) = self.target.get_channel() {
            name = channel.shared().queue_names.get(&name);
        }
        self.raw_exchange(b"").routing_key(name)
    }

    /// Replaces the payload.
    #[inline]
    pub fn body(mut self, body: impl Into<Body<'a>>) -> Self {
        self.body = body.into();
        self
    }

    /// Makes the publish fail with `cause` without sending anything. An [`Encode`](crate::Encode)
    /// implementation calls this method when encoding fails.
    #[cold]
    pub fn fail(mut self, cause: impl Into<BoxError>) -> Self {
        self.error.get_or_insert_with(|| {
            Error::from_cause(ErrorKind::Invalid, "cannot encode the message", cause)
        });
        self
    }

    /// Replaces the exchange with `name`, without applying the prefix.
    #[inline]
    pub(crate) fn raw_exchange(mut self, name: &[u8]) -> Self {
        if self.key_offset > 0 {
            self.route.drain(..self.key_offset);
        }
        self.route.insert_from_slice(0, name);
        self.key_offset = name.len();
        self
    }

    /// Sets `property` to the `Display` output of `value`.
    #[inline]
    pub(crate) fn set_formatted(self, property: Property, value: impl fmt::Display) -> Self {
        use std::io::Write;
        let mut text = SmallVec::<[u8; 64]>::new();
        match write!(text, "{value}") {
            Ok(()) => self.set_property(property, &text),
            Err(error) => self.fail(error),
        }
    }

    #[inline]
    fn set_property(mut self, property: Property, value: &[u8]) -> Self {
        let result = self.properties.set(property, value);
        self.record_error(result)
    }

    /// Stores the error in `result`, unless an earlier error is stored.
    #[inline]
    fn record_error(mut self, result: Result<(), EncodeError>) -> Self {
        if let Err(error) = result {
            self.error.get_or_insert(error.into());
        }
        self
    }

    #[inline]
    pub(super) fn create_span(&mut self) -> Option<Box<tracing::Span>> {
        let (exchange, routing_key) = self.route.split_at(self.key_offset);
        let body_size = self.body.to_wire().as_ref().len();
        telemetry::create_publish_span(exchange, routing_key, &mut self.properties, body_size)
    }

    #[inline]
    pub(crate) fn get_route(&self) -> (&[u8], &[u8]) {
        self.route.split_at(self.key_offset)
    }

    /// Returns the request that sends the message on `channel`.
    #[inline]
    pub(super) fn create_request(&self, channel: &Channel) -> PublishRequest<'_> {
        let (exchange, routing_key) = self.get_route();
        PublishRequest {
            method: leveret_wire::Publish {
                exchange,
                routing_key,
                mandatory: self.mandatory,
                immediate: false,
            },
            properties: self.properties.view(),
            body: self.body.to_wire(),
            deadline: None,
            waiter: None,
            publisher: channel.handle_id.identify_caller(),
        }
    }
}

impl<'a> IntoFuture for Publish<'a> {
    type Output = Result<()>;
    type IntoFuture = Publishing<'a>;

    #[inline(always)]
    fn into_future(self) -> Publishing<'a> {
        Publishing::new(self)
    }
}

impl fmt::Debug for Publish<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (exchange, routing_key) = self.get_route();
        f.debug_struct("Publish")
            .field("exchange", &Text::from(exchange))
            .field("routing_key", &Text::from(routing_key))
            .field("properties", &self.properties.view())
            .finish_non_exhaustive()
    }
}
