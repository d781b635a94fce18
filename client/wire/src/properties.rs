//! A borrowed view of encoded message properties, which decodes each on access.

use std::{fmt, ops::Range};

use crate::{DecodeError, Table, Text, reader::Reader};

/// A message property, in wire order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is described at its getter on `Properties`")]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    MessageType,
    UserId,
    AppId,
    ClusterId,
}

impl Property {
    /// Every property, in wire order.
    pub const ALL: [Self; 14] = [
        Self::ContentType,
        Self::ContentEncoding,
        Self::Headers,
        Self::DeliveryMode,
        Self::Priority,
        Self::CorrelationId,
        Self::ReplyTo,
        Self::Expiration,
        Self::MessageId,
        Self::Timestamp,
        Self::MessageType,
        Self::UserId,
        Self::AppId,
        Self::ClusterId,
    ];

    /// The name that RabbitMQ uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::ContentType => "content_type",
            Self::ContentEncoding => "content_encoding",
            Self::Headers => "headers",
            Self::DeliveryMode => "delivery_mode",
            Self::Priority => "priority",
            Self::CorrelationId => "correlation_id",
            Self::ReplyTo => "reply_to",
            Self::Expiration => "expiration",
            Self::MessageId => "message_id",
            Self::Timestamp => "timestamp",
            Self::MessageType => "type",
            Self::UserId => "user_id",
            Self::AppId => "app_id",
            Self::ClusterId => "cluster_id",
        }
    }

    #[inline]
    pub(crate) fn flag(self) -> u16 {
        0x8000 >> self as u16
    }

    #[inline]
    fn read_value<'a>(self, input: &mut Reader<'a>) -> Result<&'a [u8], DecodeError> {
        match self {
            Self::Headers => input.read_long_string(),
            Self::DeliveryMode | Self::Priority => input.read_bytes(1),
            Self::Timestamp => input.read_bytes(8),
            _ => input.read_short_string(),
        }
    }
}

/// A message's encoded properties, each decoded on access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Properties<'a>(&'a [u8]);

macro_rules! text_getters {
    ($($(#[$doc:meta])* $name:ident: $property:ident,)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(self) -> Option<Text<'a>> {
            self.get(Property::$property).map(Text)
        }
    )*};
}

impl<'a> Properties<'a> {
    /// Wraps the property flags and fields of a content header. A malformed field reads as absent.
    #[inline]
    pub fn new(encoded: &'a [u8]) -> Self {
        Self(encoded)
    }

    /// The encoded flags and fields.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// Validates every field, and the headers recursively.
    #[inline]
    pub fn validate(self) -> Result<(), DecodeError> {
        self.check_lengths()?;
        self.headers().validate()
    }

    /// A property's bytes, without their length prefix.
    #[inline]
    pub fn get(self, property: Property) -> Option<&'a [u8]> {
        if self.flags() & property.flag() == 0 {
            return None;
        }
        property.read_value(&mut self.skip_properties(!(u16::MAX >> property as u16)).ok()?).ok()
    }

    text_getters! {
        /// The body's MIME type.
        content_type: ContentType,
        /// The body's compression, such as `gzip`.
        content_encoding: ContentEncoding,
        /// Correlates a reply with its request.
        correlation_id: CorrelationId,
        /// The queue to send a reply to.
        reply_to: ReplyTo,
        /// The time to live, as decimal milliseconds.
        expiration: Expiration,
        /// The publisher's id for the message.
        message_id: MessageId,
        /// AMQP's `type`: the publisher's name for this kind of message.
        message_type: MessageType,
        /// The publisher's user name, checked by the broker.
        user_id: UserId,
        /// The id of the publishing application.
        app_id: AppId,
        /// Reserved by AMQP; relayed unchanged.
        cluster_id: ClusterId,
    }

    /// The headers, or an empty table if the property is absent.
    #[inline]
    pub fn headers(self) -> Table<'a> {
        Table(self.get(Property::Headers).unwrap_or_default())
    }

    /// 1 for transient, 2 for persistent.
    #[inline]
    pub fn delivery_mode(self) -> Option<u8> {
        self.get(Property::DeliveryMode)?.first().copied()
    }

    /// The priority. A priority queue delivers higher values first.
    #[inline]
    pub fn priority(self) -> Option<u8> {
        self.get(Property::Priority)?.first().copied()
    }

    /// Seconds since the Unix epoch.
    #[inline]
    pub fn timestamp(self) -> Option<u64> {
        Reader(self.get(Property::Timestamp)?).read_u64().ok()
    }

    #[inline]
    pub(crate) fn flags(self) -> u16 {
        Reader(self.0).read_u16().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn check_lengths(self) -> Result<(), DecodeError> {
        self.skip_properties(u16::MAX)?.expect_end()
    }

    /// Returns the byte range of `property` including its length prefix, or the empty range at its
    /// insertion offset if it is absent.
    #[inline]
    pub(crate) fn span(self, property: Property) -> Range<usize> {
        let mut input = self.skip_properties(!(u16::MAX >> property as u16)).unwrap_or(Reader(&[]));
        let start = self.0.len() - input.0.len();
        if self.flags() & property.flag() != 0 {
            let _ = property.read_value(&mut input);
        }
        start..self.0.len() - input.0.len()
    }

    /// Returns a reader positioned after the properties that are present and selected by `mask`.
    #[inline]
    fn skip_properties(self, mask: u16) -> Result<Reader<'a>, DecodeError> {
        let mut input = Reader(self.0);
        let mut flags = input.read_u16()? & mask;
        while let Some(property) = Property::ALL.get(flags.leading_zeros() as usize) {
            property.read_value(&mut input)?;
            flags ^= property.flag();
        }
        Ok(input)
    }
}

impl Default for Properties<'_> {
    fn default() -> Self {
        Self(&[0, 0])
    }
}

impl fmt::Debug for Properties<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug_struct = f.debug_struct("Properties");
        for property in Property::ALL {
            let name = property.name();
            match (property, self.get(property)) {
                (_, None) => continue,
                (Property::Headers, Some(entries)) => debug_struct.field(name, &Table(entries)),
                (Property::DeliveryMode | Property::Priority, Some([number])) => {
                    debug_struct.field(name, number)
                }
                (Property::Timestamp, _) => {
                    debug_struct.field(name, &self.timestamp().unwrap_or(0))
                }
                (_, Some(text)) => debug_struct.field(name, &Text(text)),
            };
        }
        debug_struct.finish()
    }
}
