//! The run-time half of the derives.

use std::{fmt::Display, io::Write};

use leveret_wire::{Property, WriteValue};

use super::publish::Publish;
use crate::{
    error::{BoxError, Result},
    model::{Exchange, ExchangeSpec, Message, Queue, QueueSpec, Selector, Topology},
};

/// A piece of a key template.
#[derive(Clone, Copy)]
pub enum KeyPart<'a> {
    Text(&'static str),
    Field(&'static str, &'a dyn Display),
}

impl std::fmt::Debug for KeyPart<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Text(text) | Self::Field(text, _)) = self;
        f.write_str(text)
    }
}

/// Appends the parts to `key`. A field's value must hold none of `forbidden`.
#[inline]
fn fill(
    key: &mut (impl Write + AsRef<[u8]>),
    parts: &[KeyPart<'_>],
    forbidden: &[u8],
) -> Result<(), BoxError> {
    for part in parts {
        let start = key.as_ref().len();
        match part {
            KeyPart::Text(text) => key.write_all(text.as_bytes())?,
            KeyPart::Field(name, value) => {
                write!(key, "{value}")?;
                if let Some(&found) =
                    key.as_ref()[start..].iter().find(|byte| forbidden.contains(byte))
                {
                    let found = char::from(found);
                    return Err(format!(
                        "`{name}` holds a '{found}', and must stay one plain word of the key"
                    )
                    .into());
                }
            }
        }
    }
    Ok(())
}

#[inline]
pub fn routing_key<'a>(mut publish: Publish<'a>, parts: &[KeyPart<'_>]) -> Publish<'a> {
    let prefix = publish.target.get_prefix();
    if publish.key_offset == 0 && !prefix.is_empty() {
        // On the default exchange the key is a queue's name.
        publish.route.extend_from_slice(prefix.as_bytes());
    }
    match fill(&mut publish.route, parts, b".") {
        Ok(()) => publish,
        Err(error) => publish.fail(error),
    }
}

pub fn binding_key(parts: &[KeyPart<'_>]) -> Selector {
    let mut key = Vec::new();
    let filled = fill(&mut key, parts, b".*#");
    Selector {
        error: filled.err().map(|error| error.to_string()),
        ..String::from_utf8_lossy(&key).as_ref().into()
    }
}

#[inline]
pub fn body<'a>(
    publish: Publish<'a>,
    message_type: &str,
    content_type: &str,
    body: Result<Vec<u8>, BoxError>,
) -> Publish<'a> {
    match body {
        Ok(body) => publish.content_type(content_type).message_type(message_type).body(body),
        Err(error) => publish.fail(error),
    }
}

#[inline]
pub fn priority<'a>(publish: Publish<'a>, priority: &(impl Copy + Into<u8>)) -> Publish<'a> {
    publish.priority((*priority).into())
}

#[inline]
pub fn message_id(publish: Publish<'_>, id: impl Display) -> Publish<'_> {
    publish.set_formatted(Property::MessageId, id)
}

#[inline]
pub fn correlation_id(publish: Publish<'_>, id: impl Display) -> Publish<'_> {
    publish.set_formatted(Property::CorrelationId, id)
}

/// A field for a header: as itself if a table can hold it, and else as its text. Method lookup
/// prefers the inherent method where it applies.
#[derive(Debug)]
pub struct Header<'a, T>(pub &'a T);

impl<T: WriteValue> Header<'_, T> {
    #[inline]
    pub fn add<'p>(self, publish: Publish<'p>, name: &str) -> Publish<'p> {
        publish.header(name, self.0)
    }
}

pub trait HeaderAsText {
    fn add<'p>(self, publish: Publish<'p>, name: &str) -> Publish<'p>;
}

impl<T: Display> HeaderAsText for Header<'_, T> {
    fn add<'p>(self, publish: Publish<'p>, name: &str) -> Publish<'p> {
        publish.header(name, self.0.to_string())
    }
}

/// Sets the header `name` to `alias`, or else to the message's `type`.
pub fn type_header<'a>(publish: Publish<'a>, name: &str, alias: Option<&str>) -> Publish<'a> {
    let message_type = publish.properties.view().message_type().map(|name| name.to_string());
    match alias.or(message_type.as_deref()) {
        Some(value) => publish.header(name, value),
        None => publish,
    }
}

pub fn set_message_type<M: Message>(mut queue: QueueSpec) -> QueueSpec {
    queue.metadata.descriptor = Some(M::DESCRIPTOR);
    queue
}

/// Adds an exchange and, the first time, what it refers to; so types may form a cycle.
pub fn add_exchange<E: Exchange>(topology: &mut Topology, exchange: &E) -> bool {
    let mut spec = exchange.spec();
    spec.metadata.template = E::DESCRIPTOR.name;
    topology.add_exchange(spec)
}

pub fn add_queue(topology: &mut Topology, spec: QueueSpec) -> bool {
    topology.add_queue(spec)
}

/// An exchange or a queue. `Kind` only tells the two impls apart.
#[diagnostic::on_unimplemented(message = "`{Self}` is neither an exchange nor a queue")]
pub trait DeadLetterTarget<Kind> {
    fn attach(&self, queue: QueueSpec) -> QueueSpec;
}

impl<E: Exchange> DeadLetterTarget<ExchangeSpec> for E {
    fn attach(&self, queue: QueueSpec) -> QueueSpec {
        queue.dead_letter_exchange(self.name())
    }
}

impl<Q: Queue> DeadLetterTarget<QueueSpec> for Q {
    fn attach(&self, queue: QueueSpec) -> QueueSpec {
        queue.dead_letter_queue(self.name())
    }
}
