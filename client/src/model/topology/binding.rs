//! Bindings, and the selectors that they match messages with.

use leveret_wire::{ValueBuf, WriteValue};

use super::{arguments::Arguments, names::add_prefix};
use crate::error::{Error, Result};

/// The binding argument that selects whether all headers or any header must match.
const X_MATCH: &str = "x-match";

/// The condition under which a binding routes a message. A string converts to a selector with that
/// binding key or pattern.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub struct Selector {
    pub(crate) key: String,
    pub(crate) arguments: Arguments,
    /// The error from rendering a key template, which is reported when the binding is declared.
    pub(crate) error: Option<String>,
}

impl Selector {
    /// Creates a selector for a headers exchange that requires every [`header`](Self::header) to
    /// match.
    pub fn all_headers() -> Self {
        Self::default().argument(X_MATCH, "all")
    }

    /// Creates a selector for a headers exchange that requires at least one
    /// [`header`](Self::header) to match.
    pub fn any_header() -> Self {
        Self::default().argument(X_MATCH, "any")
    }

    /// Adds the header `name` with `value` to the headers to match.
    pub fn header(mut self, name: impl Into<String>, value: impl WriteValue) -> Self {
        let name = name.into();
        // Without `-with-x`, RabbitMQ would ignore an `x-` header and route every message.
        if let Some(mode @ ("all" | "any")) =
            self.arguments.get_str(X_MATCH).filter(|_| name.starts_with("x-"))
        {
            self.arguments.set(X_MATCH, format!("{mode}-with-x"));
        }
        // Integers are normalized to `i64`. The width does not affect matching, but a different
        // width would create a duplicate of a binding that was imported from a definitions file.
        match ValueBuf::new(&value).ok().and_then(|value| value.view().as_i64()) {
            Some(integer) => self.argument(name, integer),
            None => self.argument(name, value),
        }
    }

    /// Sets any other binding argument, such as an argument of a plugin's exchange type.
    pub fn argument(mut self, name: impl Into<String>, value: impl WriteValue) -> Self {
        self.arguments.set(name, value);
        self
    }
}

impl From<String> for Selector {
    fn from(key: String) -> Self {
        Self { key, ..Self::default() }
    }
}

impl From<&str> for Selector {
    fn from(key: &str) -> Self {
        key.to_owned().into()
    }
}

impl From<&String> for Selector {
    fn from(key: &String) -> Self {
        key.clone().into()
    }
}

/// The exchange or queue that a binding routes messages to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Destination {
    Exchange(String),
    Queue(String),
}

/// A binding from the exchange `source` to `destination`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Binding {
    pub(crate) destination: Destination,
    pub(crate) source: String,
    pub(crate) key: String,
    pub(crate) arguments: Arguments,
}

impl Binding {
    pub(crate) fn new(
        destination: Destination,
        source: String,
        selector: Selector,
    ) -> Result<Self> {
        match selector.error {
            Some(error) => {
                Err(Error::invalid(format_args!("cannot bind to exchange '{source}': {error}")))
            }
            None => {
                Ok(Self { destination, source, key: selector.key, arguments: selector.arguments })
            }
        }
    }
}

/// The bindings of an exchange or queue, as pairs of source exchange name and selector.
pub(crate) type Sources = std::collections::BTreeSet<(String, Selector)>;

pub(super) fn add_prefix_to_sources(sources: Sources, prefix: &str) -> Sources {
    let add_prefix_to_source = |(source, selector): (String, Selector)| {
        (add_prefix(prefix, source.into()).into_owned(), selector)
    };
    sources.into_iter().map(add_prefix_to_source).collect()
}
