//! The definitions of exchanges, queues, bindings and vhosts.
//!
//! Their serde implementations are public API. Storage does not use them.

use std::{fmt, str::FromStr};

use leveret_wire::types::FieldTable;
use serde::{Deserialize, Serialize};

use crate::model::{arguments, error::Refusal};

/// The type of an exchange, which determines how it routes messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ExchangeKind {
    /// Routes to bindings whose key equals the routing key.
    Direct,
    /// Routes to every binding.
    Fanout,
    /// Routes to bindings whose pattern matches the routing key.
    Topic,
    /// Routes to bindings whose arguments match the headers.
    Headers,
    /// `x-consistent-hash`: routes to one binding, which a hash of the routing key selects. Each
    /// binding key is a weight. The exchange argument `hash-header` or `hash-property` names a
    /// value to hash instead of the routing key.
    #[serde(rename = "x-consistent-hash")]
    ConsistentHash,
}

impl ExchangeKind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Direct, Self::Fanout, Self::Headers, Self::Topic, Self::ConsistentHash];

    /// Returns the type name that `exchange.declare` uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
        }
    }
}

impl FromStr for ExchangeKind {
    type Err = Refusal;

    fn from_str(name: &str) -> Result<Self, Refusal> {
        Self::ALL
            .into_iter()
            .find(|kind| kind.as_str() == name)
            .ok_or_else(|| Refusal::precondition(format!("unknown exchange type '{name}'")))
    }
}

/// A queue's `x-queue-type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum QueueKind {
    /// The default queue type.
    #[default]
    Classic,
    /// A queue that is always durable and counts deliveries.
    Quorum,
    /// A log that consumers read from an offset.
    Stream,
}

impl QueueKind {
    /// Returns the value of `x-queue-type`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
        }
    }
}

impl FromStr for QueueKind {
    type Err = Refusal;

    fn from_str(name: &str) -> Result<Self, Refusal> {
        [Self::Classic, Self::Quorum, Self::Stream]
            .into_iter()
            .find(|kind| kind.as_str() == name)
            .ok_or_else(|| Refusal::precondition(format!("unsupported queue type '{name}'")))
    }
}

/// The parameters of `exchange.declare`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExchangeDefinition {
    /// The exchange name, which is empty for the default exchange.
    pub name: String,
    /// The exchange type.
    pub kind: ExchangeKind,
    /// Whether the exchange survives a restart.
    pub durable: bool,
    /// Whether the exchange is deleted when its last binding is removed.
    pub auto_delete: bool,
    /// Whether only other exchanges may route messages to this exchange.
    pub internal: bool,
    /// Optional arguments, such as `alternate-exchange`.
    #[serde(with = "arguments::base64_table")]
    pub arguments: FieldTable,
}

impl ExchangeDefinition {
    /// Creates the definition of a durable exchange without arguments.
    pub fn new(name: impl Into<String>, kind: ExchangeKind) -> Self {
        let (name, arguments) = (name.into(), FieldTable::default());
        Self { name, kind, durable: true, auto_delete: false, internal: false, arguments }
    }
}

/// The parameters of `queue.declare`, except `exclusive`, which only a connection can request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueDefinition {
    /// The queue name. If it is empty, the broker generates a name.
    pub name: String,
    /// Whether the queue survives a restart.
    pub durable: bool,
    /// Whether the queue is deleted when its last consumer is cancelled.
    pub auto_delete: bool,
    /// Optional arguments, such as `x-message-ttl`. A declared queue always has `x-queue-type`.
    #[serde(with = "arguments::base64_table")]
    pub arguments: FieldTable,
}

impl QueueDefinition {
    /// Creates the definition of a durable queue without arguments.
    pub fn new(name: impl Into<String>) -> Self {
        let (name, arguments) = (name.into(), FieldTable::default());
        Self { name, durable: true, auto_delete: false, arguments }
    }
}

/// The destination of a binding.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Destination {
    /// The queue with this name.
    Queue(String),
    /// The exchange with this name.
    Exchange(String),
}

impl Destination {
    /// Returns the name of the queue or exchange.
    pub fn name(&self) -> &str {
        let (Self::Queue(name) | Self::Exchange(name)) = self;
        name
    }

    /// Returns `queue` or `exchange`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Queue(_) => "queue",
            Self::Exchange(_) => "exchange",
        }
    }
}

/// A binding from an exchange to a queue or another exchange.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Binding {
    /// The name of the source exchange.
    pub source: String,
    /// The queue or exchange that matching messages are routed to.
    pub destination: Destination,
    /// The binding key, pattern or weight.
    pub routing_key: String,
    /// The arguments that a headers exchange matches against a message's headers.
    #[serde(with = "arguments::base64_table")]
    pub arguments: FieldTable,
}

impl Binding {
    /// Creates a binding without arguments.
    pub fn new(
        source: impl Into<String>,
        destination: Destination,
        key: impl Into<String>,
    ) -> Self {
        let (source, routing_key) = (source.into(), key.into());
        Self { source, destination, routing_key, arguments: FieldTable::default() }
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, destination, routing_key: key, arguments } = self;
        write!(f, "'{source}' -> {} '{}' by '{key}'", destination.kind(), destination.name())?;
        arguments
            .into_iter()
            .try_for_each(|(name, value)| write!(f, " {name}={}", arguments::format_value(value)))
    }
}

/// A virtual host's name and settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VhostDefinition {
    /// The vhost name: any string of 1 to 255 bytes.
    pub name: String,
    /// A human-readable description.
    pub description: String,
    /// Human-readable tags.
    pub tags: Vec<String>,
    /// The type of queues that are declared without `x-queue-type`, if their flags allow that type.
    pub default_queue_type: QueueKind,
}

impl VhostDefinition {
    /// Creates the definition of a vhost whose default queue type is classic.
    pub fn new(name: impl Into<String>) -> Self {
        let (name, default_queue_type) = (name.into(), QueueKind::Classic);
        Self { name, description: String::new(), tags: Vec::new(), default_queue_type }
    }
}
