//! Encodes a typed message into a `Publish` or an `Envelope`.

use bytes::Bytes;

use super::publish::{Publish, PublishTarget};
use crate::{envelope::Envelope, error::Result, model::Body};

/// A message type that defines its own exchange, routing key and encoding. It is usually
/// implemented with `#[derive(Message)]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent",
    note = "the type needs `#[derive(serde::Serialize, leveret::Message)]`, and `#[amqp(...)]` with `exchange`, `queue` or `routing_key`"
)]
pub trait Encode {
    /// Sets the exchange, routing key, properties and body of the empty `publish`, and returns it.
    fn encode<'a>(&'a self, publish: Publish<'a>) -> Publish<'a>;
}

/// Republishes the envelope's properties and body with its original exchange and routing key.
impl Encode for Envelope {
    fn encode<'a>(&'a self, publish: Publish<'a>) -> Publish<'a> {
        let publish =
            publish.raw_exchange(self.exchange().as_bytes()).routing_key(self.routing_key());
        publish.properties(self.properties()).body(self.body())
    }
}

impl Envelope {
    /// Encodes a typed message without a connection, for example to store it or to test a handler.
    /// [`Channel::send`](crate::Channel::send) publishes the result like the message itself.
    ///
    /// ```
    /// #[derive(serde::Serialize, leveret::Message)]
    /// #[amqp(exchange = "orders", routing_key = "order.{region}")]
    /// struct OrderCreated {
    ///     region: String,
    /// }
    ///
    /// let envelope = leveret::Envelope::from_message(&OrderCreated { region: "eu".into() })?;
    /// assert_eq!(envelope.routing_key(), "order.eu");
    /// assert_eq!(envelope.text(), r#"{"region":"eu"}"#);
    /// # Ok::<(), leveret::Error>(())
    /// ```
    pub fn from_message(message: &impl Encode) -> Result<Self> {
        Self::from_prefixed_message("", message)
    }

    /// Encodes `message` as it would be sent by a connection that is
    /// [`prefixed`](crate::Connection::prefixed) with `prefix`.
    pub fn from_prefixed_message(prefix: &str, message: &impl Encode) -> Result<Self> {
        let target = PublishTarget::Envelope { prefix };
        let mut publish = message.encode(Publish::new(target, b"", b"", Body::default()));
        if let Some(error) = publish.error.take() {
            return Err(error);
        }
        let (exchange, routing_key) = publish.get_route();
        let body = Bytes::copy_from_slice(publish.body.to_wire().as_ref());
        Self::from_parts([b"", b""], publish.properties.view(), body)
            .with_route(exchange, routing_key)
    }
}
