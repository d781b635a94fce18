//! The fallible methods of `Envelope`: replacing its route or properties, and decoding its payload.

use leveret_wire::{Properties, PropertiesBuf, WriteValue, protocol::BasicProperties};

use super::{message::Message, to_text::ToText};
use crate::{
    envelope::Envelope,
    error::{BoxError, Error, ErrorKind, Result},
};

impl Envelope {
    /// Returns the message with its exchange and routing key replaced.
    pub fn with_route(self, exchange: impl ToText, routing_key: impl ToText) -> Result<Self> {
        exchange
            .with_bytes(|exchange| routing_key.with_bytes(|key| self.replace_route(exchange, key)))
    }

    fn replace_route(self, exchange: &[u8], routing_key: &[u8]) -> Result<Self> {
        if exchange.len().max(routing_key.len()) > u8::MAX.into() {
            return Err(Error::invalid(format_args!(
                "the exchange name ({} bytes) and the routing key ({} bytes) must each be at most \
                 255 bytes long",
                exchange.len(),
                routing_key.len()
            )));
        }
        let rerouted =
            Self::from_parts([exchange, routing_key], self.properties(), self.body.clone());
        Ok(Self { redelivered: self.redelivered, ..rerouted })
    }

    /// Returns the message with the header `name` set to `value`.
    pub fn with_header(self, name: impl AsRef<[u8]>, value: impl WriteValue) -> Result<Self> {
        let mut properties = PropertiesBuf::from(self.properties());
        properties.set_header(name.as_ref(), value)?;
        Ok(self.with_properties(properties.view()))
    }

    /// Returns the message with its properties and headers replaced by `properties`.
    pub fn with_basic_properties(self, properties: &BasicProperties) -> Result<Self> {
        Ok(self.with_properties(PropertiesBuf::try_from(properties)?.view()))
    }

    fn with_properties(&self, properties: Properties<'_>) -> Self {
        let route = [self.exchange().as_bytes(), self.routing_key().as_bytes()];
        Self {
            redelivered: self.redelivered,
            ..Self::from_parts(route, properties, self.body.clone())
        }
    }

    /// Decodes the payload as the message type `M`.
    pub fn decode<M: Message>(&self) -> Result<M> {
        M::decode(self).map_err(|cause| self.to_undecodable_error::<M>(cause))
    }

    /// Returns an `Undecodable` error for the type `M` that holds this envelope and `cause`.
    pub(crate) fn to_undecodable_error<M>(&self, cause: BoxError) -> Error {
        let context = format!("the payload is not a valid `{}`", std::any::type_name::<M>());
        Error::from_cause(ErrorKind::Undecodable, &context, cause).with_envelope(self.clone())
    }
}
