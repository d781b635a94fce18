//! The description of an exchange, as a spec or a derived type.

use std::{borrow::Cow, fmt};

use leveret_wire::WriteValue;

use super::{
    Options, SpecMetadata, Topology,
    arguments::Arguments,
    binding::{Selector, Sources, add_prefix_to_sources},
    declare::Declare,
    names::{AsExchange, add_prefix},
};

pub(super) const ALTERNATE_EXCHANGE: &str = "alternate-exchange";

/// A type that describes an exchange. It is usually derived.
#[diagnostic::on_unimplemented(note = "add `#[derive(leveret::Exchange)]` to `{Self}`")]
pub trait Exchange: Declare {
    /// The description of the exchange that the compile-time checks use.
    #[doc(hidden)]
    const DESCRIPTOR: ExchangeDescriptor = ExchangeDescriptor::UNKNOWN;

    /// Returns the spec of the exchange.
    fn spec(&self) -> ExchangeSpec;

    /// Returns the name of the exchange.
    fn name(&self) -> Cow<'_, str> {
        self.spec().name.into()
    }
}

impl<E: Exchange> Exchange for &E {
    const DESCRIPTOR: ExchangeDescriptor = E::DESCRIPTOR;

    fn spec(&self) -> ExchangeSpec {
        E::spec(self)
    }

    #[inline]
    fn name(&self) -> Cow<'_, str> {
        E::name(self)
    }
}

/// The compile-time description of an exchange.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ExchangeDescriptor {
    /// The name template, in which `{field}` matches any text, or `None` if the name is unknown.
    pub name: Option<&'static str>,
    /// The routing algorithm of the exchange type.
    pub routing: Routing,
    /// Whether the exchange is internal.
    pub internal: bool,
    /// Whether the exchange is the destination of an exchange-to-exchange binding.
    pub has_sources: bool,
    /// Whether the exchange has an alternate exchange.
    pub has_alternate: bool,
}

impl ExchangeDescriptor {
    /// Whether the exchange is known to route by routing key.
    pub const fn routes_by_key(&self) -> bool {
        matches!(self.routing, Routing::Direct | Routing::Topic)
    }

    /// The descriptor of an exchange without compile-time information, which passes every check.
    pub const UNKNOWN: Self = Self {
        name: None,
        routing: Routing::Unknown,
        internal: false,
        has_sources: false,
        has_alternate: false,
    };
    /// The descriptor of the default exchange.
    pub const DEFAULT_EXCHANGE: Self =
        Self { name: Some(""), routing: Routing::Direct, ..Self::UNKNOWN };
}

/// The exchange type as the compile-time checks see it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Routing {
    /// A direct exchange.
    Direct,
    /// A fanout exchange.
    Fanout,
    /// A topic exchange.
    Topic,
    /// A headers exchange.
    Headers,
    /// A plugin's exchange type, or an exchange that is not derived.
    Unknown,
}

/// The type of an exchange, which determines how the exchange routes messages.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExchangeKind {
    /// Routes to the bindings whose key equals the routing key.
    Direct,
    /// Routes to every binding.
    Fanout,
    /// Routes by pattern: `*` matches one word of the routing key, and `#` matches zero or more
    /// words.
    Topic,
    /// Routes by message headers.
    Headers,
    /// An exchange type that a plugin provides, such as `x-consistent-hash`.
    Plugin(String),
}

impl ExchangeKind {
    /// Returns the AMQP name of the exchange type.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::Plugin(name) => name,
        }
    }
}

impl fmt::Display for ExchangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The specification of an exchange to declare. The exchange is durable by default.
///
/// An exchange that is passed to a builder method as a spec or derived type is declared together
/// with this exchange. An exchange that is passed by name must already exist.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct ExchangeSpec {
    pub(crate) name: String,
    pub(crate) kind: ExchangeKind,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) internal: bool,
    pub(crate) arguments: Arguments,
    pub(crate) sources: Sources,
    pub(crate) metadata: SpecMetadata,
}

impl ExchangeSpec {
    /// Creates the spec of an exchange of the type `kind`.
    pub fn new(name: impl Into<String>, kind: ExchangeKind) -> Self {
        let (arguments, sources, metadata) = Default::default();
        Self {
            name: name.into(),
            kind,
            durable: true,
            auto_delete: false,
            internal: false,
            arguments,
            sources,
            metadata,
        }
    }

    /// Creates the spec of an exchange of the type [`ExchangeKind::Direct`].
    pub fn direct(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Direct)
    }

    /// Creates the spec of an exchange of the type [`ExchangeKind::Fanout`].
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Fanout)
    }

    /// Creates the spec of an exchange of the type [`ExchangeKind::Topic`].
    pub fn topic(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Topic)
    }

    /// Creates the spec of an exchange of the type [`ExchangeKind::Headers`].
    pub fn headers(name: impl Into<String>) -> Self {
        Self::new(name, ExchangeKind::Headers)
    }

    /// Makes the exchange non-durable, so that a broker restart deletes it.
    pub fn transient(self) -> Self {
        Self { durable: false, ..self }
    }

    /// Makes the broker delete the exchange when the last binding from it is removed.
    pub fn auto_delete(self) -> Self {
        Self { auto_delete: true, ..self }
    }

    /// Makes the exchange internal: it receives messages only from other exchanges and by
    /// dead-lettering.
    pub fn internal(self) -> Self {
        Self { internal: true, ..self }
    }

    /// Sets the alternate exchange, which receives the messages that this exchange cannot route.
    pub fn alternate(mut self, exchange: impl AsExchange) -> Self {
        self.metadata.dependencies.extend(exchange.exchange_topology());
        self.argument(ALTERNATE_EXCHANGE, &*exchange.exchange_name(""))
    }

    /// Binds this exchange to the exchange `source` with a binding key or a [`Selector`].
    pub fn bind(mut self, source: impl AsExchange, selector: impl Into<Selector>) -> Self {
        self.metadata.dependencies.extend(source.exchange_topology());
        self.sources.insert((source.exchange_name("").into_owned(), selector.into()));
        self
    }

    /// Sets the exchange argument `name` to `value`.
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

    /// Returns the name of the exchange.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the type of the exchange.
    pub fn kind(&self) -> &ExchangeKind {
        &self.kind
    }

    pub(super) fn prefixed(mut self, prefix: &str) -> Self {
        self.arguments.add_prefix_to_value(ALTERNATE_EXCHANGE, prefix);
        let name = add_prefix(prefix, self.name.into()).into_owned();
        Self { name, sources: add_prefix_to_sources(self.sources, prefix), ..self }
    }

    pub(super) fn collect_options(&self) -> Options {
        let flags = [
            ("durable", self.durable),
            ("auto_delete", self.auto_delete),
            ("internal", self.internal),
        ];
        let flags = flags.map(|(name, is_set)| (name.to_owned(), is_set.to_string()));
        self.arguments
            .iterate_options()
            .chain(flags)
            .chain([("type".into(), self.kind.to_string())])
            .collect()
    }
}

impl Declare for ExchangeSpec {
    type Output = ();

    fn add_to(&self, topology: &mut Topology) {
        topology.add_exchange(self.clone());
        self.metadata.dependencies.add_to(topology);
    }
}

impl Exchange for ExchangeSpec {
    fn spec(&self) -> Self {
        self.clone()
    }

    #[inline]
    fn name(&self) -> Cow<'_, str> {
        Cow::Borrowed(&self.name)
    }
}
