//! Parses frames and content headers without copying.

use crate::{DecodeError, reader::Reader};

/// The protocol header. A client sends it first, and a broker replies with it to an unsupported
/// one.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
/// Size of a frame's header (7 bytes) plus its end marker (1 byte).
pub const FRAME_OVERHEAD: usize = 8;
pub(crate) const FRAME_END: u8 = 0xCE;

/// The frame type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A [`Method`](crate::Method).
    Method = 1,
    /// A [`ContentHeader`].
    Header = 2,
    /// A chunk of a message body.
    Body = 3,
    /// A heartbeat, which has no payload.
    Heartbeat = 8,
}

/// One frame, borrowed from the read buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The frame type, which determines the payload's format.
    pub kind: FrameKind,
    /// The channel id; 0 is the connection itself.
    pub channel: u16,
    /// The bytes between the frame header and the end marker.
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Parses the frame at the start of `input`, or returns `None` if it is incomplete.
    ///
    /// A frame whose total size exceeds `frame_max` is rejected once its header is available.
    #[inline]
    pub fn parse(input: &'a [u8], frame_max: usize) -> Result<Option<Self>, DecodeError> {
        let Some((&[kind, channel_high, channel_low, size @ ..], rest)) =
            input.split_first_chunk::<7>()
        else {
            return Ok(None);
        };
        let kind = match kind {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            other => return Err(DecodeError::FrameType(other)),
        };
        let len = u32::from_be_bytes(size) as usize;
        let (size, max) = (len.saturating_add(FRAME_OVERHEAD), frame_max);
        if size > max {
            return Err(DecodeError::FrameTooLarge { size, max });
        }
        match rest.split_at_checked(len) {
            Some((payload, [FRAME_END, ..])) => {
                let channel = u16::from_be_bytes([channel_high, channel_low]);
                Ok(Some(Self { kind, channel, payload }))
            }
            Some((_, [end, ..])) => Err(DecodeError::FrameEnd(*end)),
            _ => Ok(None),
        }
    }

    /// The frame's total size in bytes, including its header and end marker.
    #[inline]
    pub fn size(&self) -> usize {
        self.payload.len() + FRAME_OVERHEAD
    }
}

/// The content header frame, which follows a message's method and precedes its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    /// The class id, which is 60 (`basic`) from a conforming peer.
    pub class_id: u16,
    /// The total payload size of the body frames that follow.
    pub body_size: u64,
    /// The encoded, unvalidated [`Properties`](crate::Properties).
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    /// Size in bytes of the payload's fixed fields, which precede the properties.
    pub const PREFIX: usize = 12;

    /// Parses a content header frame's payload.
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut input = Reader(payload);
        let class_id = input.read_u16()?;
        let _weight = input.read_u16()?;
        let body_size = input.read_u64()?;
        Ok(Self { class_id, body_size, properties: input.0 })
    }
}
