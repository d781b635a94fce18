//! Decodes received bytes into methods and complete messages, outside the lock.

use bytes::{Bytes, BytesMut};
use leveret_wire::{ContentHeader, Frame, FrameKind, Method, protocol::AMQPClass};

use super::{buffer_pool::BufferPool, read_buffer::ReadBuffer};
use crate::{
    envelope::Envelope,
    error::{Error, Result},
};

/// RabbitMQ's `max_message_size` cannot be set higher.
const MAX_BODY_BYTES: u64 = 512 * 1024 * 1024;

/// A body buffer is at most this many times the bytes received so far, regardless of the unverified
/// `body_size` in the content header.
const MAX_PREALLOCATION_FACTOR: usize = 128;

/// RabbitMQ relays a content header as large as the publisher's `frame_max` allowed, and enlarges
/// the header when it dead-letters the message, regardless of this connection's `frame_max`.
const MIN_ACCEPTED_FRAME_SIZE: usize = 16 * 1024 * 1024;

/// A decoded method, confirm or complete message from the broker.
pub(super) enum InboundMessage {
    Content(ContentKind, Envelope),
    Confirm { tag: u64, multiple: bool, ack: bool },
    Method(Box<AMQPClass>),
}

/// The method that carries a message, with its delivery tag or reply code.
#[derive(Clone, Copy)]
pub(super) enum ContentKind {
    Deliver(u64),
    Get(u64),
    Return(u16),
}

/// The fields of the method frame that precedes a message's content.
#[derive(Clone, Copy)]
struct ContentMethod {
    content: ContentKind,
    /// The offset of the exchange name in the method's payload.
    route_offset: u16,
    redelivered: bool,
}

impl ContentMethod {
    #[inline]
    fn into_message(self, head: Bytes, properties_len: usize, body: Bytes) -> InboundMessage {
        let Self { content, route_offset, redelivered } = self;
        let properties_offset = (head.len() - properties_len) as u32;
        InboundMessage::Content(
            content,
            Envelope { head, body, properties_offset, route_offset, redelivered },
        )
    }
}

/// A message whose frames were not adjacent in one read, and that is being reassembled.
struct PartialMessage {
    channel: u16,
    method_info: ContentMethod,
    head: Vec<u8>,
    /// The lengths of the properties and the body, once the content header has arrived.
    sizes: Option<(usize, usize)>,
    body: BytesMut,
}

/// The inbound side of one TCP connection: its read buffer, and the messages decoded from it.
pub(crate) struct Decoder {
    frame_max: usize,
    input: ReadBuffer,
    partials: Vec<PartialMessage>,
    buffer_pool: BufferPool,
    decoded: Vec<(u16, InboundMessage)>,
}

impl Decoder {
    pub(crate) fn new() -> Self {
        Self {
            frame_max: MIN_ACCEPTED_FRAME_SIZE,
            input: ReadBuffer::new(),
            partials: Vec::new(),
            buffer_pool: BufferPool::default(),
            decoded: Vec::new(),
        }
    }

    /// Accepts frames of the negotiated `frame_max`.
    pub(crate) fn set_frame_max(&mut self, frame_max: usize) {
        self.frame_max = frame_max.max(MIN_ACCEPTED_FRAME_SIZE);
    }

    /// The bytes that have not been decoded, with spare capacity to read more into.
    pub(crate) fn input_buffer(&mut self) -> &mut BytesMut {
        self.input.reserve(&mut self.buffer_pool);
        &mut self.input.bytes
    }

    /// Records a read of `byte_count` bytes. Returns true if more bytes are probably available.
    pub(crate) fn on_read(&mut self, byte_count: usize) -> bool {
        self.input.on_read(byte_count)
    }

    /// Whether `decode` has produced messages that the connection state has not received.
    pub(crate) fn has_messages(&self) -> bool {
        !self.decoded.is_empty()
    }

    pub(super) fn drain_messages(&mut self) -> impl Iterator<Item = (u16, InboundMessage)> {
        self.decoded.drain(..)
    }

    /// Frees the pooled buffers that were not used since the last call. If `is_idle` is true, also
    /// frees all other memory that a burst has allocated.
    pub(crate) fn release_buffers(&mut self, is_idle: bool) {
        self.buffer_pool.release_if_idle();
        if is_idle {
            self.input.shrink();
            (self.decoded, self.buffer_pool) = Default::default();
        }
    }

    /// Decodes every complete frame in the input buffer.
    pub(crate) fn decode(&mut self) -> Result<()> {
        let input = &mut self.input.bytes;
        let mut complete_len = 0;
        while let Some(frame) = Frame::parse(&input[complete_len..], self.frame_max)? {
            complete_len += frame.size();
        }
        if complete_len == 0 {
            return Ok(());
        }
        let chunk = input.split_to(complete_len).freeze();
        let mut remaining = &chunk[..];
        while let Some(frame) = take_frame(&mut remaining) {
            match frame.kind {
                FrameKind::Method => self.decode_method(frame, &chunk, &mut remaining)?,
                FrameKind::Header | FrameKind::Body => self.continue_message(frame, &chunk)?,
                FrameKind::Heartbeat => {}
            }
        }
        Ok(())
    }

    /// Decodes the method `frame`. If its content follows in `remaining`, consumes that content
    /// too.
    #[inline]
    fn decode_method(
        &mut self,
        frame: Frame<'_>,
        chunk: &Bytes,
        remaining: &mut &[u8],
    ) -> Result<()> {
        let Frame { channel, payload, .. } = frame;
        let mut push_message = |inbound| {
            self.decoded.push((channel, inbound));
            Ok(())
        };
        let (content, route_offset, redelivered) = match Method::parse(payload)? {
            Method::Deliver(method) => (
                ContentKind::Deliver(method.delivery_tag),
                14 + method.consumer_tag.len(),
                method.redelivered,
            ),
            Method::GetOk(method) => {
                (ContentKind::Get(method.delivery_tag), 13, method.redelivered)
            }
            Method::Return(method) => {
                (ContentKind::Return(method.reply_code), 7 + method.reply_text.len(), false)
            }
            Method::Ack { tag, multiple } => {
                return push_message(InboundMessage::Confirm { tag, multiple, ack: true });
            }
            Method::Nack { tag, multiple, .. } => {
                return push_message(InboundMessage::Confirm { tag, multiple, ack: false });
            }
            Method::Other(method) => return push_message(InboundMessage::Method(method)),
            Method::Publish(_) | Method::Reject { .. } => {
                return Err(Error::protocol(
                    "received basic.publish or basic.reject, which only clients send",
                ));
            }
        };
        let method_info = ContentMethod { content, route_offset: route_offset as u16, redelivered };
        if let Some(message) = decode_adjacent_message(frame, method_info, chunk, remaining) {
            return push_message(message);
        }
        // A broker that closes a channel may leave a message unfinished.
        self.partials.retain(|partial| partial.channel != channel);
        self.partials.push(PartialMessage {
            channel,
            method_info,
            head: payload.to_vec(),
            sizes: None,
            body: BytesMut::new(),
        });
        Ok(())
    }

    /// Adds the content header or body `frame` to the partial message of its channel.
    fn continue_message(&mut self, frame: Frame<'_>, chunk: &Bytes) -> Result<()> {
        let create_unexpected_content_error = || {
            Error::protocol(format_args!("unexpected content frame on channel {}", frame.channel))
        };
        let index = self
            .partials
            .iter()
            .position(|partial| partial.channel == frame.channel)
            .ok_or_else(create_unexpected_content_error)?;
        let partial = &mut self.partials[index];
        let mut single_frame_body = None;
        let (properties_len, size) = match (frame.kind, partial.sizes) {
            (FrameKind::Header, None) => {
                let header = ContentHeader::parse(frame.payload)?;
                if header.body_size > MAX_BODY_BYTES {
                    return Err(Error::protocol(format_args!(
                        "body_size={} exceeds the maximum of {MAX_BODY_BYTES} bytes",
                        header.body_size
                    )));
                }
                partial.head.extend_from_slice(header.properties);
                *partial.sizes.insert((header.properties.len(), header.body_size as usize))
            }
            (FrameKind::Body, Some(sizes @ (_, size)))
                if partial.body.len() + frame.payload.len() <= size =>
            {
                if frame.payload.len() == size {
                    single_frame_body = Some(chunk.slice_ref(frame.payload));
                } else {
                    let required_len = partial.body.len() + frame.payload.len();
                    if partial.body.capacity() < required_len {
                        let mut larger_buffer = self
                            .buffer_pool
                            .take(size.min(required_len.saturating_mul(MAX_PREALLOCATION_FACTOR)));
                        larger_buffer.extend_from_slice(&partial.body);
                        partial.body = larger_buffer;
                    }
                    partial.body.extend_from_slice(frame.payload);
                }
                sizes
            }
            _ => return Err(create_unexpected_content_error()),
        };
        if single_frame_body.is_some() || partial.body.len() == size {
            let PartialMessage { channel, method_info, head, body, .. } =
                self.partials.swap_remove(index);
            let body = single_frame_body.unwrap_or_else(|| body.into());
            self.decoded
                .push((channel, method_info.into_message(head.into(), properties_len, body)));
        }
        Ok(())
    }
}

#[inline]
fn take_frame<'a>(remaining: &mut &'a [u8]) -> Option<Frame<'a>> {
    let frame = Frame::parse(remaining, usize::MAX).ok()??;
    *remaining = &remaining[frame.size()..];
    Some(frame)
}

/// Decodes a message without copying in the common case, in which the content header and the only
/// body frame directly follow `method`. Returns `None` in every other case.
#[inline]
fn decode_adjacent_message(
    method: Frame<'_>,
    method_info: ContentMethod,
    chunk: &Bytes,
    remaining: &mut &[u8],
) -> Option<InboundMessage> {
    let mut lookahead = *remaining;
    let mut take_frame_of_kind = |kind| {
        take_frame(&mut lookahead)
            .filter(|frame| frame.kind == kind && frame.channel == method.channel)
    };
    let header_frame = take_frame_of_kind(FrameKind::Header)?;
    let header = ContentHeader::parse(header_frame.payload).ok()?;
    let body = match header.body_size {
        0 => Bytes::new(),
        size => chunk.slice_ref(
            take_frame_of_kind(FrameKind::Body)
                .filter(|frame| frame.payload.len() as u64 == size)?
                .payload,
        ),
    };
    // `head` spans from the start of the method's payload to the end of the header's payload. Each
    // `- 1` accounts for a frame-end byte.
    let method_end = chunk.len() - remaining.len();
    let head =
        chunk.slice(method_end - 1 - method.payload.len()..method_end + header_frame.size() - 1);
    *remaining = lookahead;
    Some(method_info.into_message(head, header.properties.len(), body))
}
