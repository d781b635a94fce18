//! A decoded copy of a message, for inspection.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use leveret_wire::{Properties, PropertiesBuf, Text};

use crate::model::message::Message;

/// A copy of a message, as a client would receive it.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The exchange that the message was published to.
    pub exchange: String,
    /// The routing key that the message was published with.
    pub routing_key: String,
    /// Whether the message may have been delivered before.
    pub redelivered: bool,
    /// The message body.
    pub body: Bytes,
    pub(crate) properties: PropertiesBuf,
}

impl MessageInfo {
    pub(crate) fn new(message: &Message) -> Self {
        Self {
            exchange: Text::from(message.exchange()).to_string(),
            routing_key: Text::from(message.routing_key()).to_string(),
            redelivered: false,
            body: message.shared_body(),
            properties: message.properties().into(),
        }
    }

    pub(crate) fn memory_size(&self) -> usize {
        size_of::<Self>() + self.body.len() + self.properties().as_bytes().len()
    }

    /// Returns the message's properties and headers.
    pub fn properties(&self) -> Properties<'_> {
        self.properties.view()
    }

    /// Returns the body as text, with invalid UTF-8 sequences replaced by U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }
}

impl fmt::Debug for MessageInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { exchange, routing_key, body, properties, .. } = self;
        let redelivered_suffix = if self.redelivered { ", redelivered" } else { "" };
        write!(f, "{body:?} to '{exchange}' by '{routing_key}'{redelivered_suffix}, {properties:?}")
    }
}
