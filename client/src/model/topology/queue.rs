//! The description of a queue, as a spec or a derived type.

use std::{borrow::Cow, fmt, time::Duration};

use leveret_wire::WriteValue;

use super::{
    Options, SpecMetadata, Topology,
    arguments::Arguments,
    binding::{Selector, Sources, add_prefix_to_sources},
    declare::Declare,
    declared_queue::DeclaredQueue,
    names::{AsExchange, AsQueue, add_prefix},
};
use crate::{
    error::{Error, Result},
    model::{
        message::{Content, Raw},
        time::to_millis,
    },
};

pub(super) const QUEUE_TYPE: &str = "x-queue-type";
pub(super) const OVERFLOW: &str = "x-overflow";
pub(super) const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub(super) const DEAD_LETTER_KEY: &str = "x-dead-letter-routing-key";
pub(super) const DELIVERY_LIMIT: &str = "x-delivery-limit";

/// A type that describes a queue. It is usually derived.
#[diagnostic::on_unimplemented(note = "add `#[derive(leveret::Queue)]` to `{Self}`")]
pub trait Queue: Declare {
    /// The message type of the queue, or [`Raw`].
    type Message: Content;

    /// Returns the spec of the queue.
    fn spec(&self) -> QueueSpec;

    /// Returns the name of the queue, which is empty for a server-named queue.
    fn name(&self) -> Cow<'_, str> {
        self.spec().name.into()
    }
}

impl<Q: Queue> Queue for &Q {
    type Message = Q::Message;

    fn spec(&self) -> QueueSpec {
        Q::spec(self)
    }

    fn name(&self) -> Cow<'_, str> {
        Q::name(self)
    }
}

/// RabbitMQ's queue types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueueKind {
    /// A queue that is stored on one node.
    Classic,
    /// A queue that is replicated across a cluster.
    Quorum,
    /// A replicated log from which consumers read without removing messages.
    Stream,
}

impl fmt::Display for QueueKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
        })
    }
}

/// The behavior of a queue that has reached its length limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// Drops or dead-letters its oldest message. This is RabbitMQ's default.
    DropHead,
    /// Nacks the new message.
    RejectPublish,
    /// Nacks the new message and dead-letters it. Classic queues only.
    RejectPublishDlx,
}

/// The specification of a queue to declare. The queue is durable by default.
///
/// An exchange or queue that is passed to a builder method as a spec or derived type is declared
/// together with this queue. One that is passed by name must already exist.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct QueueSpec {
    pub(crate) name: String,
    pub(crate) durable: bool,
    pub(crate) exclusive: bool,
    pub(crate) auto_delete: bool,
    pub(crate) arguments: Arguments,
    pub(crate) retry: Option<Vec<Duration>>,
    pub(crate) sources: Sources,
    pub(crate) metadata: SpecMetadata,
}

impl QueueSpec {
    /// Creates the spec of a queue of the vhost's default queue type, which is classic unless
    /// configured otherwise.
    pub fn new(name: impl Into<String>) -> Self {
        let (arguments, sources, metadata) = Default::default();
        let name = name.into();
        Self {
            name,
            durable: true,
            exclusive: false,
            auto_delete: false,
            arguments,
            retry: None,
            sources,
            metadata,
        }
    }

    /// Creates the spec of an [`exclusive`](Self::exclusive) queue whose name the broker generates.
    pub fn server_named() -> Self {
        Self::new("").exclusive()
    }

    /// Makes the queue a classic queue, regardless of the vhost's default queue type.
    pub fn classic(self) -> Self {
        self.argument(QUEUE_TYPE, "classic")
    }

    /// Sets the queue type to [`QueueKind::Quorum`].
    pub fn quorum(self) -> Self {
        self.argument(QUEUE_TYPE, "quorum")
    }

    /// Sets the queue type to [`QueueKind::Stream`].
    pub fn stream(self) -> Self {
        self.argument(QUEUE_TYPE, "stream")
    }

    /// Restricts the queue to the declaring connection. The broker deletes the queue and its
    /// messages when the network connection closes or is lost.
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, durable: false, ..self }
    }

    /// Makes the broker delete the queue when its last consumer is cancelled or disconnects.
    pub fn auto_delete(self) -> Self {
        Self { auto_delete: true, ..self }
    }

    /// Makes the queue non-durable, so that a broker restart deletes it. RabbitMQ 4.3 rejects a
    /// transient queue unless it is exclusive.
    pub fn transient(self) -> Self {
        Self { durable: false, ..self }
    }

    /// Sets `x-message-ttl`: a message expires after `time_to_live` in the queue.
    pub fn message_ttl(self, time_to_live: Duration) -> Self {
        self.argument("x-message-ttl", to_millis(time_to_live))
    }

    /// Sets `x-expires`: the broker deletes the queue after it has been unused for `idle_timeout`.
    pub fn expires(self, idle_timeout: Duration) -> Self {
        self.argument("x-expires", to_millis(idle_timeout))
    }

    /// Sets `x-max-age`: a stream retains messages for `age`, rounded up to whole seconds.
    pub fn max_age(self, age: Duration) -> Self {
        self.argument("x-max-age", format!("{}s", age.as_nanos().div_ceil(1_000_000_000)))
    }

    /// Sets the maximum number of ready messages. See [`overflow`](Self::overflow).
    pub fn max_length(self, message_count: u64) -> Self {
        self.argument("x-max-length", message_count)
    }

    /// Sets the maximum total body size of the ready messages. See [`overflow`](Self::overflow).
    pub fn max_bytes(self, byte_count: u64) -> Self {
        self.argument("x-max-length-bytes", byte_count)
    }

    /// Sets the behavior of the queue when it reaches `max_length` or `max_bytes`.
    pub fn overflow(self, overflow: Overflow) -> Self {
        let mode = match overflow {
            Overflow::DropHead => "drop-head",
            Overflow::RejectPublish => "reject-publish",
            Overflow::RejectPublishDlx => "reject-publish-dlx",
        };
        self.argument(OVERFLOW, mode)
    }

    /// Makes a classic queue order its messages by priority, with `priority` as the highest level.
    pub fn max_priority(self, priority: u8) -> Self {
        self.argument("x-max-priority", i64::from(priority))
    }

    /// Makes the queue deliver to one consumer at a time, and fail over to the next consumer when
    /// the active one is cancelled or disconnects.
    pub fn single_active_consumer(self) -> Self {
        self.argument("x-single-active-consumer", true)
    }

    /// Sets how many times a quorum queue redelivers a message before it drops or dead-letters the
    /// message. By default a queue that has no dead-letter exchange has no limit.
    pub fn delivery_limit(self, redelivery_count: u32) -> Self {
        self.argument(DELIVERY_LIMIT, i64::from(redelivery_count))
    }

    /// Declares the queue without the `x-delivery-limit` that Leveret otherwise adds, so that
    /// another client can declare the same queue. RabbitMQ 4 then **drops** a message after 20
    /// redeliveries.
    pub fn default_delivery_limit(mut self) -> Self {
        self.metadata.keeps_default_delivery_limit = true;
        self
    }

    /// Sets the exchange that receives the messages that are rejected, expire or overflow.
    pub fn dead_letter_exchange(mut self, exchange: impl AsExchange) -> Self {
        self.metadata.dependencies.extend(exchange.exchange_topology());
        self.argument(DEAD_LETTER_EXCHANGE, &*exchange.exchange_name(""))
    }

    /// Sets the routing key that replaces a message's own routing key when the message is
    /// dead-lettered.
    pub fn dead_letter_key(self, key: impl Into<String>) -> Self {
        self.argument(DEAD_LETTER_KEY, key.into())
    }

    /// Dead-letters messages directly to `queue`, through the default exchange.
    pub fn dead_letter_queue(mut self, queue: impl AsQueue) -> Self {
        self.metadata.dependencies.extend(queue.queue_topology());
        self.dead_letter_exchange("").dead_letter_key(queue.queue_name(""))
    }

    /// Sets the delays between a [`Worker`](crate::Worker)'s attempts to handle a message. Two
    /// delays allow three attempts.
    ///
    /// Declaring the queue then also declares `NAME.parked`, the exchange `NAME.retry.due`, and an
    /// exchange and a queue `NAME.retry.DELAY` for each delay. A new quorum queue without another
    /// dead-letter target dead-letters to `NAME.parked`.
    pub fn retry(self, delays: impl IntoIterator<Item = Duration>) -> Self {
        Self { retry: Some(delays.into_iter().collect()), ..self }
    }

    /// Binds the queue to `exchange` with a binding key or a [`Selector`].
    pub fn bind(mut self, exchange: impl AsExchange, selector: impl Into<Selector>) -> Self {
        self.metadata.dependencies.extend(exchange.exchange_topology());
        self.sources.insert((exchange.exchange_name("").into_owned(), selector.into()));
        self
    }

    /// Sets the queue argument `name` to `value`.
    pub fn argument(mut self, name: impl Into<String>, value: impl WriteValue) -> Self {
        self.arguments.set(name, value);
        self
    }

    /// Sets every argument in `table`, which is the form in which lapin takes arguments.
    pub fn arguments(self, table: &leveret_wire::types::FieldTable) -> Self {
        table.into_iter().fold(self, |spec, (name, value)| spec.argument(name.as_str(), value))
    }

    /// Sets the description that the exports show.
    pub fn description(mut self, text: impl Into<String>) -> Self {
        self.metadata.description = text.into();
        self
    }

    /// Returns the name of the queue, which is empty for a server-named queue.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the queue type, assuming that the vhost's default queue type is classic.
    pub fn kind(&self) -> QueueKind {
        match self.arguments.get_str(QUEUE_TYPE) {
            Some("quorum") => QueueKind::Quorum,
            Some("stream") => QueueKind::Stream,
            _ => QueueKind::Classic,
        }
    }

    pub(crate) fn has_dead_letter_exchange(&self) -> bool {
        self.arguments.get(DEAD_LETTER_EXCHANGE).is_some()
    }

    /// Fails if a server-named queue has retry `delays`, because delay queues return messages to a
    /// queue by its name.
    pub(crate) fn validate_retry_delays(&self, delays: &[Duration]) -> Result<()> {
        if self.name.is_empty() && !delays.is_empty() {
            return Err(Error::invalid(
                "a server-named queue cannot have retry delays; set a queue name",
            ));
        }
        Ok(())
    }

    pub(super) fn prefixed(mut self, prefix: &str) -> Self {
        match self.arguments.get_str(DEAD_LETTER_EXCHANGE) {
            Some("") => self.arguments.add_prefix_to_value(DEAD_LETTER_KEY, prefix),
            _ => self.arguments.add_prefix_to_value(DEAD_LETTER_EXCHANGE, prefix),
        }
        let name = add_prefix(prefix, self.name.into()).into_owned();
        Self { name, sources: add_prefix_to_sources(self.sources, prefix), ..self }
    }

    pub(super) fn collect_options(&self) -> Options {
        let flags = [
            ("durable", self.durable),
            ("auto_delete", self.auto_delete),
            ("exclusive", self.exclusive),
        ];
        self.arguments
            .iterate_options()
            .chain(flags.map(|(name, is_set)| (name.to_owned(), is_set.to_string())))
            .collect()
    }
}

impl Declare for QueueSpec {
    type Output = DeclaredQueue;

    fn add_to(&self, topology: &mut Topology) {
        topology.add_queue(self.clone());
        self.metadata.dependencies.add_to(topology);
    }
}

impl Queue for QueueSpec {
    type Message = Raw;

    fn spec(&self) -> Self {
        self.clone()
    }

    fn name(&self) -> Cow<'_, str> {
        Cow::Borrowed(&self.name)
    }
}
