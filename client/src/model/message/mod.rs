//! The traits of typed messages, their codecs, and the selection of a type for a received message.
//!
//! Invariant: a message's type is selected from its properties, headers and routing key before its
//! payload is decoded.

pub mod codec;
pub(super) mod descriptor;
mod finite;
pub(super) mod json;
pub(super) mod selection;
mod type_name;

use self::{descriptor::MessageDescriptor, json::from_json};
use super::{
    failure_headers::restore_route,
    sealed::{SealedCarries, SealedContent},
    topology::Topology,
};
use crate::{
    envelope::Envelope,
    error::{BoxError, Result},
};

/// A type that can be decoded from a delivery. It is usually derived.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be received",
    note = "add `#[derive(serde::Deserialize, leveret::Message)]` to `{Self}`"
)]
pub trait Message: Sized + Send + 'static {
    /// The description of the type that the compile-time checks and the exports use.
    #[doc(hidden)]
    const DESCRIPTOR: MessageDescriptor = MessageDescriptor::UNKNOWN;

    /// Decodes a value from `envelope`.
    fn decode(envelope: &Envelope) -> Result<Self, BoxError>;

    /// Decodes the payload of a message whose type an enclosing enum has already checked.
    #[doc(hidden)]
    fn decode_payload(envelope: &Envelope) -> Result<Self, BoxError> {
        Self::decode(envelope)
    }

    /// Adds the exchanges that this type is published to, except those whose names depend on a
    /// field.
    #[doc(hidden)]
    fn add_exchanges(_: &mut Topology) {}
}

/// Accepts any message without decoding it.
impl Message for Envelope {
    fn decode(envelope: &Envelope) -> Result<Self, BoxError> {
        Ok(envelope.clone())
    }
}

/// Accepts any message whose payload is JSON.
impl Message for serde_json::Value {
    fn decode(envelope: &Envelope) -> Result<Self, BoxError> {
        from_json(envelope.body())
    }
}

/// The message type of a queue whose messages are not decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Raw;

/// A queue's message type: any [`Message`], or [`Raw`].
#[diagnostic::on_unimplemented(
    note = "add `#[derive(serde::Deserialize, leveret::Message)]` to `{Self}`"
)]
pub trait Content: SealedContent + Sized + Send + 'static {
    /// The descriptor of the message type, which is unknown for [`Raw`].
    #[doc(hidden)]
    const CONTENT_DESCRIPTOR: MessageDescriptor = MessageDescriptor::UNKNOWN;

    /// Decodes `envelope`, which was delivered from `queue`. A retried message is decoded with its
    /// original exchange and routing key.
    #[doc(hidden)]
    fn decode_from_queue(envelope: &Envelope, queue: &str) -> Result<Self>;
}

impl SealedContent for Raw {}

impl Content for Raw {
    #[inline]
    fn decode_from_queue(_: &Envelope, _: &str) -> Result<Self> {
        Ok(Self)
    }
}

impl<M: Message> SealedContent for M {}

impl<M: Message> Content for M {
    const CONTENT_DESCRIPTOR: MessageDescriptor = M::DESCRIPTOR;

    #[inline]
    fn decode_from_queue(envelope: &Envelope, queue: &str) -> Result<Self> {
        match restore_route(envelope, queue) {
            Some((restored, _)) => restored.decode(),
            None => envelope.decode(),
        }
    }
}

/// Implemented if a handler of `M` can consume from a queue whose message type is `Self`.
#[diagnostic::on_unimplemented(
    message = "this queue carries `{Self}`, but the handler takes `{M}`",
    note = "take `Received<{Self}>`, or call `raw()` on the worker"
)]
pub trait Carries<M>: SealedCarries<M> {}

impl<M: Message> SealedCarries<M> for Raw {}

impl<M: Message> Carries<M> for Raw {}
impl<M: Message> SealedCarries<M> for M {}

impl<M: Message> Carries<M> for M {}
