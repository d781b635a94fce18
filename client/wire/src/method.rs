//! Parses method frames, with borrowed types for the methods that accompany every message.

use amq_protocol::protocol::{AMQPClass, parse_class};

use crate::{DecodeError, reader::Reader};

pub(crate) const BASIC: u16 = 60;
pub(crate) const PUBLISH: u16 = 40;
pub(crate) const RETURN: u16 = 50;
pub(crate) const DELIVER: u16 = 60;
pub(crate) const GET_OK: u16 = 71;
pub(crate) const ACK: u16 = 80;
pub(crate) const REJECT: u16 = 90;
pub(crate) const NACK: u16 = 120;

/// `basic.publish`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Publish<'a> {
    /// The exchange name; empty for the default exchange.
    pub exchange: &'a [u8],
    /// The routing key.
    pub routing_key: &'a [u8],
    /// Whether the broker returns the message if it is unroutable.
    pub mandatory: bool,
    /// The `immediate` flag, which RabbitMQ rejects.
    pub immediate: bool,
}

/// `basic.deliver`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deliver<'a> {
    /// Identifies the consumer within the channel.
    pub consumer_tag: &'a [u8],
    /// The delivery's sequence number on the channel, starting at 1.
    pub delivery_tag: u64,
    /// Whether the message may have been delivered before.
    pub redelivered: bool,
    /// The exchange that the message was published to.
    pub exchange: &'a [u8],
    /// The routing key that the message was published with.
    pub routing_key: &'a [u8],
}

/// `basic.get-ok`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GetOk<'a> {
    /// The delivery's sequence number on the channel, shared with `basic.deliver`.
    pub delivery_tag: u64,
    /// Whether the message may have been delivered before.
    pub redelivered: bool,
    /// The exchange that the message was published to.
    pub exchange: &'a [u8],
    /// The routing key that the message was published with.
    pub routing_key: &'a [u8],
    /// The number of ready messages that remain in the queue.
    pub message_count: u32,
}

/// `basic.return`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Return<'a> {
    /// The reply code; 312 for an unroutable message.
    pub reply_code: u16,
    /// The description of `reply_code`.
    pub reply_text: &'a [u8],
    /// The exchange that the message was published to.
    pub exchange: &'a [u8],
    /// The routing key that the message was published with.
    pub routing_key: &'a [u8],
}

/// A method frame's payload.
#[derive(Clone, Debug, PartialEq)]
pub enum Method<'a> {
    /// `basic.publish`; content follows.
    Publish(Publish<'a>),
    /// `basic.deliver`; content follows.
    Deliver(Deliver<'a>),
    /// `basic.get-ok`; content follows.
    GetOk(GetOk<'a>),
    /// `basic.return`; content follows.
    Return(Return<'a>),
    /// `basic.ack`.
    Ack {
        /// The delivery tag, or the publish sequence number in a confirm.
        tag: u64,
        /// Whether the method also applies to all earlier tags.
        multiple: bool,
    },
    /// `basic.nack`.
    Nack {
        /// The delivery tag, or the publish sequence number in a confirm.
        tag: u64,
        /// Whether the method also applies to all earlier tags.
        multiple: bool,
        /// Whether to requeue the message instead of dead-lettering or discarding it.
        requeue: bool,
    },
    /// `basic.reject`.
    Reject {
        /// The delivery tag.
        tag: u64,
        /// Whether to requeue the message instead of dead-lettering or discarding it.
        requeue: bool,
    },
    /// Any other method, decoded by amq-protocol.
    Other(Box<AMQPClass>),
}

impl<'a> Method<'a> {
    /// Parses a method frame's payload.
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut input = Reader(payload);
        let method = match (input.read_u16()?, input.read_u16()?) {
            (BASIC, PUBLISH) => {
                let _ticket = input.read_u16()?;
                let (exchange, routing_key, flags) =
                    (input.read_short_string()?, input.read_short_string()?, input.read_u8()?);
                let (mandatory, immediate) = (flags & 1 != 0, flags & 2 != 0);
                Self::Publish(Publish { exchange, routing_key, mandatory, immediate })
            }
            (BASIC, DELIVER) => Self::Deliver(Deliver {
                consumer_tag: input.read_short_string()?,
                delivery_tag: input.read_u64()?,
                redelivered: input.read_u8()? & 1 != 0,
                exchange: input.read_short_string()?,
                routing_key: input.read_short_string()?,
            }),
            (BASIC, GET_OK) => Self::GetOk(GetOk {
                delivery_tag: input.read_u64()?,
                redelivered: input.read_u8()? & 1 != 0,
                exchange: input.read_short_string()?,
                routing_key: input.read_short_string()?,
                message_count: input.read_u32()?,
            }),
            (BASIC, RETURN) => Self::Return(Return {
                reply_code: input.read_u16()?,
                reply_text: input.read_short_string()?,
                exchange: input.read_short_string()?,
                routing_key: input.read_short_string()?,
            }),
            (BASIC, ACK) => {
                Self::Ack { tag: input.read_u64()?, multiple: input.read_u8()? & 1 != 0 }
            }
            (BASIC, REJECT) => {
                Self::Reject { tag: input.read_u64()?, requeue: input.read_u8()? & 1 != 0 }
            }
            (BASIC, NACK) => {
                let (tag, flags) = (input.read_u64()?, input.read_u8()?);
                Self::Nack { tag, multiple: flags & 1 != 0, requeue: flags & 2 != 0 }
            }
            (class_id, method_id) => return Self::parse_other(payload, class_id, method_id),
        };
        input.expect_end()?;
        Ok(method)
    }

    #[inline(never)]
    fn parse_other(payload: &[u8], class_id: u16, method_id: u16) -> Result<Self, DecodeError> {
        match parse_class(payload) {
            Ok(([], class)) => Ok(Self::Other(Box::new(class))),
            _ => Err(DecodeError::Method { class_id, method_id }),
        }
    }
}
