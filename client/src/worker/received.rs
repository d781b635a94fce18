//! The message that a handler receives.

use std::{any::Any, ops::Deref};

use bytes::Bytes;

use crate::{envelope::Envelope, model::Message};

/// The argument of a handler. It dereferences to the message `M`, which is the raw [`Envelope`] by
/// default.
#[derive(Clone, Debug)]
pub struct Received<M = Envelope> {
    pub(super) message: M,
    pub(super) envelope: Envelope,
    pub(super) attempt: u32,
}

impl<M> Received<M> {
    /// Wraps `message` as a first attempt, for testing a handler. A typed message has an empty
    /// envelope.
    pub fn new(message: M) -> Self
    where
        M: Message,
    {
        let raw_message = (&message as &dyn Any).downcast_ref::<Envelope>().cloned();
        Self {
            message,
            envelope: raw_message.unwrap_or_else(|| Envelope::new(Bytes::new())),
            attempt: 1,
        }
    }

    /// Sets the attempt number, for testing a handler.
    #[must_use]
    pub fn with_attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// Replaces the envelope, which holds the routing key and headers, for testing a handler. If
    /// `M` is [`Envelope`], the message is replaced too.
    #[must_use]
    pub fn with_envelope(mut self, envelope: Envelope) -> Self
    where
        M: Message,
    {
        if let Some(raw_message) = (&mut self.message as &mut dyn Any).downcast_mut::<Envelope>() {
            raw_message.clone_from(&envelope);
        }
        Self { envelope, ..self }
    }

    /// Returns the attempt number, starting at 1. The same number is repeated after a crash or a
    /// connection failure.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Returns the message as it was received. On a retry, the exchange and routing key are those
    /// of the original publish.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// Returns the message, and discards the envelope and attempt number.
    pub fn into_inner(self) -> M {
        self.message
    }
}

impl<M> Deref for Received<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.message
    }
}
