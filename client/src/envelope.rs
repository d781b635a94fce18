//! The `Envelope` struct, which holds one whole message.

use std::fmt;

use bytes::Bytes;
use leveret_wire::{Properties, PropertiesBuf, Table, Text, Value};

/// A complete message: its exchange, routing key, properties and body.
///
/// A received envelope shares the buffer that it was read into, so cloning is cheap. To retain a
/// few small bodies for a long time, copy them, so that the buffer can be freed.
#[derive(Clone)]
pub struct Envelope {
    /// Contains the exchange and routing key as AMQP short strings at `route_offset`, and the
    /// properties from `properties_offset` to the end.
    pub(crate) head: Bytes,
    pub(crate) body: Bytes,
    pub(crate) properties_offset: u32,
    pub(crate) route_offset: u16,
    pub(crate) redelivered: bool,
}

impl Envelope {
    /// Creates a persistent message with `body`, for testing a handler or making a raw remote call.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self::from_parts([b"", b""], PropertiesBuf::persistent().view(), body.into())
    }

    /// Returns the payload.
    #[inline]
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Returns the payload as text, for display. Use [`body`](Self::body) for the exact bytes.
    #[inline]
    pub fn text(&self) -> Text<'_> {
        Text::from(&self.body)
    }

    /// Returns the exchange that the message was published to.
    #[inline]
    pub fn exchange(&self) -> Text<'_> {
        self.get_short_string(self.route_offset.into()).into()
    }

    /// Returns the routing key that the message was published with.
    #[inline]
    pub fn routing_key(&self) -> Text<'_> {
        self.get_short_string(usize::from(self.route_offset) + 1 + self.exchange().as_bytes().len())
            .into()
    }

    /// Returns the message properties, such as the content type and message id.
    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        Properties::new(self.head.get(self.properties_offset as usize..).unwrap_or_default())
    }

    /// Returns the table of all headers.
    #[inline]
    pub fn headers(&self) -> Table<'_> {
        self.properties().headers()
    }

    /// Returns the value of the header `name`, or `None` if the message has no such header.
    #[inline]
    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<Value<'_>> {
        self.headers().get(name)
    }

    /// Returns the `redelivered` flag, which is set if the message may have been delivered before.
    #[inline]
    pub fn redelivered(&self) -> bool {
        self.redelivered
    }

    /// Returns the number of earlier deliveries by a quorum queue (`x-delivery-count`).
    #[inline]
    pub(crate) fn delivery_count(&self) -> Option<i64> {
        self.redelivered.then(|| self.header("x-delivery-count")?.as_i64())?
    }

    /// Returns the offset of the message in a stream queue (`x-stream-offset`).
    pub fn stream_offset(&self) -> Option<u64> {
        self.header("x-stream-offset")?.as_i64()?.try_into().ok()
    }

    /// Creates an envelope. `route` is the exchange and the routing key, each truncated to 255
    /// bytes.
    pub(crate) fn from_parts(route: [&[u8]; 2], properties: Properties<'_>, body: Bytes) -> Self {
        let mut head = Vec::new();
        for name in route {
            let len = u8::try_from(name.len()).unwrap_or(u8::MAX);
            head.push(len);
            head.extend_from_slice(&name[..len.into()]);
        }
        let properties_offset = head.len() as u32;
        head.extend_from_slice(properties.as_bytes());
        Self { head: head.into(), body, properties_offset, route_offset: 0, redelivered: false }
    }

    #[inline]
    pub(crate) fn get_short_string(&self, offset: usize) -> &[u8] {
        match self.head.get(offset..) {
            Some([len, rest @ ..]) => rest.get(..usize::from(*len)).unwrap_or_default(),
            _ => &[],
        }
    }
}

/// Compares the exchange, routing key, properties and body, and ignores the `redelivered` flag.
impl PartialEq for Envelope {
    fn eq(&self, other: &Self) -> bool {
        (self.exchange(), self.routing_key(), self.properties(), &self.body)
            == (other.exchange(), other.routing_key(), other.properties(), &other.body)
    }
}

impl Eq for Envelope {}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("redelivered", &self.redelivered)
            .field("properties", &self.properties())
            .field("body", &self.body)
            .finish()
    }
}
