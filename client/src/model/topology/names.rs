//! The argument types that identify an exchange or a queue, and the prefixing of their names.

use std::{borrow::Cow, sync::Arc};

use leveret_wire::Text;

use super::{Topology, declared_queue::DeclaredQueue, exchange::Exchange, queue::Queue};
use crate::model::{
    message::{Content, Raw},
    sealed::{SealedExchange, SealedQueue},
};

/// Prepends `prefix` to `name`, unless `name` is empty or begins with the reserved `amq.`.
#[inline]
pub(super) fn add_prefix<'a>(prefix: &str, name: Cow<'a, str>) -> Cow<'a, str> {
    if prefix.is_empty() || name.is_empty() || name.starts_with("amq.") {
        name
    } else {
        format!("{prefix}{name}").into()
    }
}

/// An exchange's name, an [`ExchangeSpec`](crate::ExchangeSpec) or a derived exchange.
#[diagnostic::on_unimplemented(
    note = "pass a name, an `ExchangeSpec`, or a type with `#[derive(Exchange)]`"
)]
pub trait AsExchange: SealedExchange {
    /// Returns the exchange name. `prefix` applies to a spec or derived type, but not to a string.
    #[doc(hidden)]
    fn exchange_name(&self, prefix: &str) -> Cow<'_, str>;

    /// Returns the topology to declare for this value, without a prefix, or `None` for a plain
    /// name.
    #[doc(hidden)]
    fn exchange_topology(&self) -> Option<Topology> {
        None
    }
}

/// A queue's name, a [`QueueSpec`](crate::QueueSpec), a derived queue or a [`DeclaredQueue`].
#[diagnostic::on_unimplemented(
    note = "pass a name, a `QueueSpec`, a type with `#[derive(Queue)]`, or a `DeclaredQueue`"
)]
pub trait AsQueue: SealedQueue {
    /// The queue's message type, or [`Raw`].
    type Message: Content;

    /// Returns the queue name. `prefix` applies to a spec or derived type, but not to a string or
    /// handle.
    #[doc(hidden)]
    fn queue_name(&self, prefix: &str) -> String;

    /// Returns the topology to declare for this value, without a prefix, or `None` for a plain
    /// name.
    #[doc(hidden)]
    fn queue_topology(&self) -> Option<Topology> {
        None
    }
}

/// Implements `AsExchange` and `AsQueue` for string types, whose names are never prefixed.
macro_rules! impl_names_for_strings {
    ($($text:ty),*) => {$(
        impl SealedExchange for $text {}

        impl AsExchange for $text {
            #[inline]
            fn exchange_name(&self, _: &str) -> Cow<'_, str> {
                Cow::Borrowed(self)
            }
        }

        impl SealedQueue for $text {}

        impl AsQueue for $text {
            type Message = Raw;

            fn queue_name(&self, _: &str) -> String {
                self.to_string()
            }
        }
    )*};
}
impl_names_for_strings!(
    &str,
    &&str,
    String,
    &String,
    Arc<str>,
    &Arc<str>,
    Cow<'_, str>,
    &Cow<'_, str>
);

impl SealedExchange for Text<'_> {}

/// Accepts the exchange name of a delivery.
impl AsExchange for Text<'_> {
    fn exchange_name(&self, _: &str) -> Cow<'_, str> {
        String::from_utf8_lossy(self.as_bytes())
    }
}

impl<E: Exchange> SealedExchange for E {}

impl<E: Exchange> AsExchange for E {
    #[inline]
    fn exchange_name(&self, prefix: &str) -> Cow<'_, str> {
        add_prefix(prefix, self.name())
    }

    fn exchange_topology(&self) -> Option<Topology> {
        Some(Topology::of(self))
    }
}

impl<Q: Queue> SealedQueue for Q {}

impl<Q: Queue> AsQueue for Q {
    type Message = Q::Message;

    fn queue_name(&self, prefix: &str) -> String {
        add_prefix(prefix, self.name()).into_owned()
    }

    fn queue_topology(&self) -> Option<Topology> {
        Some(Topology::of(self))
    }
}

impl<M: Content> SealedQueue for DeclaredQueue<M> {}

impl<M: Content> AsQueue for DeclaredQueue<M> {
    type Message = M;

    fn queue_name(&self, _: &str) -> String {
        self.result.key.clone()
    }
}

impl<M: Content> SealedQueue for &DeclaredQueue<M> {}

impl<M: Content> AsQueue for &DeclaredQueue<M> {
    type Message = M;

    fn queue_name(&self, _: &str) -> String {
        self.result.key.clone()
    }
}
