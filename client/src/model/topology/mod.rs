//! Exchanges, queues and bindings as values.
//!
//! Invariant: a `Topology` holds at most one spec for each exchange name and each queue name. A
//! second, different spec is recorded as a conflict, which fails validation.

pub(super) mod arguments;
pub(super) mod binding;
pub(super) mod declare;
pub(super) mod declared_queue;
pub(super) mod difference;
pub(super) mod exchange;
mod export;
pub(super) mod names;
pub(super) mod queue;
pub(super) mod retry;
pub(super) mod safeguard;

use std::collections::BTreeMap;

use self::{
    declare::Declare, exchange::ExchangeSpec, names::add_prefix, queue::QueueSpec,
    retry::expand_retries, safeguard::Safeguard,
};
use super::message::descriptor::MessageDescriptor;

/// A set of exchanges and queues with their bindings. `declare` creates a topology on the broker,
/// `verify` compares one with the broker, and the exports describe one.
///
/// Two topologies are equal if they declare the same exchanges, queues and bindings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Topology {
    pub(crate) exchanges: BTreeMap<String, ExchangeSpec>,
    pub(crate) queues: BTreeMap<String, QueueSpec>,
    pub(crate) server_named: Vec<QueueSpec>,
    /// The name of the queue that was added first, whose handle `declare` returns.
    pub(crate) main_queue: Option<String>,
    /// The error message for the first name that was added with two different specs.
    conflict: Option<String>,
}

/// The data of a spec that is not sent in its declaration, and that equality therefore ignores.
#[derive(Clone, Debug, Default)]
pub(crate) struct SpecMetadata {
    pub(crate) description: String,
    pub(crate) descriptor: Option<MessageDescriptor>,
    /// A derived exchange's name template, by which a message descriptor identifies the exchange.
    pub(crate) template: Option<&'static str>,
    /// The topologies of the specs and derived types that were passed to the builder instead of
    /// names.
    dependencies: Vec<Topology>,
    pub(crate) keeps_default_delivery_limit: bool,
    /// The safeguard that the broker accepted, once the queue is declared.
    pub(crate) accepted_safeguard: Option<Safeguard>,
    /// Whether this is a delay queue, which is declared under a substitute name if a queue with
    /// different arguments already has its name.
    has_substitute: bool,
}

impl PartialEq for SpecMetadata {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Topology {
    /// Creates an empty topology.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a topology of `part` and everything that `part` refers to.
    pub fn of(part: impl Declare) -> Self {
        Self::new().with(part)
    }

    /// Adds `part` and everything that `part` refers to.
    pub fn with(mut self, part: impl Declare) -> Self {
        part.add_to(&mut self);
        self
    }

    /// Prepends `prefix` to every exchange and queue name, except for names that begin with `amq.`,
    /// the default exchange and server-named queues.
    pub fn prefixed(self, prefix: &str) -> Self {
        if prefix.is_empty() {
            return self;
        }
        let main_queue = self.main_queue.map(|name| add_prefix(prefix, name.into()).into_owned());
        let mut prefixed_topology = Self { main_queue, conflict: self.conflict, ..Self::new() };
        for exchange in self.exchanges.into_values() {
            prefixed_topology.add_exchange(exchange.prefixed(prefix));
        }
        for queue in self.server_named.into_iter().chain(self.queues.into_values()) {
            prefixed_topology.insert_queue(queue.prefixed(prefix));
        }
        prefixed_topology
    }

    /// Returns the exchanges, sorted by name.
    pub fn exchanges(&self) -> impl Iterator<Item = &ExchangeSpec> {
        self.exchanges.values()
    }

    /// Returns the queues, sorted by name, followed by the server-named queues.
    pub fn queues(&self) -> impl Iterator<Item = &QueueSpec> {
        self.queues.values().chain(&self.server_named)
    }

    /// Makes every server-named queue auto-delete, because only its consumer knows its name.
    pub(crate) fn with_auto_delete_server_named(mut self) -> Self {
        self.server_named.iter_mut().for_each(|queue| queue.auto_delete = true);
        self
    }

    /// Adds the exchange `spec`. Returns `false` if an exchange of that name was already present.
    pub(crate) fn add_exchange(&mut self, mut spec: ExchangeSpec) -> bool {
        spec.metadata.dependencies.clear();
        let Some(existing) = self.exchanges.get(&spec.name) else {
            return self.exchanges.insert(spec.name.clone(), spec).is_none();
        };
        if *existing != spec {
            self.record_conflict(
                "exchange",
                &spec.name,
                existing.collect_options(),
                spec.collect_options(),
            );
        }
        false
    }

    /// Adds the queue `spec` with its delay and parked queues. Returns `false` if a queue of that
    /// name was already present.
    pub(crate) fn add_queue(&mut self, spec: QueueSpec) -> bool {
        self.main_queue.get_or_insert_with(|| spec.name.clone());
        let (spec, auxiliary_queues) = expand_retries(spec);
        for auxiliary_queue in auxiliary_queues {
            auxiliary_queue.metadata.dependencies.add_to(self);
            self.insert_queue(auxiliary_queue);
        }
        self.insert_queue(spec)
    }

    fn insert_queue(&mut self, mut spec: QueueSpec) -> bool {
        spec.metadata.dependencies.clear();
        if spec.name.is_empty() {
            self.server_named.push(spec);
            return true;
        }
        let Some(existing) = self.queues.get(&spec.name) else {
            return self.queues.insert(spec.name.clone(), spec).is_none();
        };
        if *existing != spec {
            self.record_conflict(
                "queue",
                &spec.name,
                existing.collect_options(),
                spec.collect_options(),
            );
        }
        false
    }

    /// Records that `name` has two specs with different options, unless a conflict is already
    /// recorded.
    fn record_conflict(&mut self, entity_kind: &str, name: &str, first: Options, second: Options) {
        let format_value =
            |options: &Options, option: &str| options.get(option).cloned().unwrap_or("none".into());
        let differing_option = first
            .keys()
            .chain(second.keys())
            .find(|option| first.get(*option) != second.get(*option));
        let detail =
            differing_option.map_or("the bindings or retry delays differ".into(), |option| {
                format!(
                    "'{option}' is {} in one and {} in the other",
                    format_value(&first, option),
                    format_value(&second, option)
                )
            });
        self.conflict.get_or_insert(format!(
            "{entity_kind} '{name}' has two conflicting definitions: {detail}"
        ));
    }
}

/// The flags and arguments of a spec as text, keyed by their RabbitMQ names.
type Options = BTreeMap<String, String>;

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        self.exchanges().eq(other.exchanges()) && self.queues().eq(other.queues())
    }
}
