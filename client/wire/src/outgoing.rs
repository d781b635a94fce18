//! Encodes frames into an output buffer that references large shared bodies instead of copying them.

use std::{collections::VecDeque, io::IoSlice};

use amq_protocol::protocol::{AMQPClass, gen_class};
use bytes::{Buf, Bytes, BytesMut};

use crate::{
    ContentHeader, Deliver, EncodeError, FRAME_OVERHEAD, FrameKind, GetOk, Properties, Property,
    Publish, Return,
    error::encode_short_len,
    frame::FRAME_END,
    method::{ACK, BASIC, DELIVER, GET_OK, NACK, PUBLISH, REJECT, RETURN},
};

/// Minimum size in bytes at which shared bytes are referenced instead of copied. Below it, a copy
/// costs less than two more entries in a vectored write.
pub const CHAIN_FROM: usize = 8 * 1024;

/// A message body to encode.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    /// Always copied.
    Borrowed(&'a [u8]),
    /// Referenced without a copy in each frame that has at least [`CHAIN_FROM`] bytes of it.
    Shared(&'a Bytes),
}

impl AsRef<[u8]> for Body<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

/// A buffer of encoded frames to write to the socket, read through [`Buf`].
///
/// A call that fails writes nothing. A call to `publish`, `deliver`, `get_ok` or `returned` must be
/// followed by [`content`](Self::content).
#[derive(Debug, Default)]
pub struct Outgoing {
    chunks: VecDeque<Bytes>,
    chunked_len: usize,
    tail: BytesMut,
}

impl Outgoing {
    /// The number of buffered bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.chunked_len + self.tail.len()
    }

    /// Whether the buffer is empty.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The spare capacity: the number of bytes that can be appended without an allocation.
    #[inline]
    pub fn room(&self) -> usize {
        self.tail.capacity() - self.tail.len()
    }

    /// Reserves capacity for `additional` copied bytes.
    #[inline]
    pub fn reserve(&mut self, additional: usize) {
        self.tail.reserve(additional);
    }

    /// Appends a copy of `bytes`, which are already encoded.
    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    /// Appends `range` of the encoded `bytes`, without a copy if it has at least [`CHAIN_FROM`]
    /// bytes.
    #[inline]
    pub fn put_shared(&mut self, bytes: &Bytes, range: std::ops::Range<usize>) {
        if range.len() < CHAIN_FROM {
            return self.put(&bytes[range]);
        }
        if !self.tail.is_empty() {
            self.chunked_len += self.tail.len();
            self.chunks.push_back(self.tail.split().freeze());
        }
        self.chunked_len += range.len();
        self.chunks.push_back(bytes.slice(range));
    }

    /// Removes and returns the first contiguous chunk.
    pub fn pop(&mut self) -> Option<Bytes> {
        match self.chunks.pop_front() {
            Some(chunk) => {
                self.chunked_len -= chunk.len();
                Some(chunk)
            }
            None => (!self.tail.is_empty()).then(|| self.tail.split().freeze()),
        }
    }

    /// Appends a heartbeat frame.
    pub fn heartbeat(&mut self) {
        self.put(&[FrameKind::Heartbeat as u8, 0, 0, 0, 0, 0, 0, FRAME_END]);
    }

    /// Appends any method frame, encoded by amq-protocol.
    pub fn method(
        &mut self,
        channel: u16,
        method: &AMQPClass,
        frame_max: usize,
    ) -> Result<(), EncodeError> {
        let payload = gen_class(method)(Vec::new().into()).map_err(|_| EncodeError::Method)?.write;
        check_frame_size("arguments", payload.len(), frame_max)?;
        self.put(&encode_frame_header(FrameKind::Method, channel, payload.len()));
        self.put(&payload);
        self.put(&[FRAME_END]);
        Ok(())
    }

    /// Appends a `basic.ack` frame.
    #[inline]
    pub fn ack(&mut self, channel: u16, tag: u64, multiple: bool) {
        self.write_basic_method(channel, ACK, [&tag.to_be_bytes(), &[multiple.into()]]);
    }

    /// Appends a `basic.nack` frame.
    #[inline]
    pub fn nack(&mut self, channel: u16, tag: u64, multiple: bool, requeue: bool) {
        self.write_basic_method(
            channel,
            NACK,
            [&tag.to_be_bytes(), &[pack_flags(multiple, requeue)]],
        );
    }

    /// Appends a `basic.reject` frame.
    #[inline]
    pub fn reject(&mut self, channel: u16, tag: u64, requeue: bool) {
        self.write_basic_method(channel, REJECT, [&tag.to_be_bytes(), &[requeue.into()]]);
    }

    /// Appends a `basic.publish` frame.
    #[inline]
    pub fn publish(&mut self, channel: u16, method: &Publish<'_>) -> Result<(), EncodeError> {
        let Publish { exchange, routing_key, mandatory, immediate } = *method;
        let (exchange_len, key_len) = encode_route_lens(exchange, routing_key)?;
        let flags = pack_flags(mandatory, immediate);
        self.write_basic_method(
            channel,
            PUBLISH,
            [&[0, 0, exchange_len], exchange, &[key_len], routing_key, &[flags]],
        );
        Ok(())
    }

    /// Appends a `basic.deliver` frame.
    #[inline]
    pub fn deliver(&mut self, channel: u16, method: &Deliver<'_>) -> Result<(), EncodeError> {
        let Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key } = *method;
        let tag_len = encode_short_len("consumer tag", consumer_tag)?;
        let (exchange_len, key_len) = encode_route_lens(exchange, routing_key)?;
        let (tag, flags) = (&delivery_tag.to_be_bytes(), &[redelivered.into(), exchange_len]);
        self.write_basic_method(
            channel,
            DELIVER,
            [&[tag_len], consumer_tag, tag, flags, exchange, &[key_len], routing_key],
        );
        Ok(())
    }

    /// Appends a `basic.get-ok` frame.
    pub fn get_ok(&mut self, channel: u16, method: &GetOk<'_>) -> Result<(), EncodeError> {
        let GetOk { delivery_tag, redelivered, exchange, routing_key, message_count } = *method;
        let (exchange_len, key_len) = encode_route_lens(exchange, routing_key)?;
        let (tag, count) = (&delivery_tag.to_be_bytes(), &message_count.to_be_bytes());
        let flags = &[redelivered.into(), exchange_len];
        self.write_basic_method(
            channel,
            GET_OK,
            [tag, flags, exchange, &[key_len], routing_key, count],
        );
        Ok(())
    }

    /// Appends a `basic.return` frame.
    pub fn returned(&mut self, channel: u16, method: &Return<'_>) -> Result<(), EncodeError> {
        let Return { reply_code, reply_text, exchange, routing_key } = *method;
        let text_len = encode_short_len("reply text", reply_text)?;
        let (exchange_len, key_len) = encode_route_lens(exchange, routing_key)?;
        let code = &reply_code.to_be_bytes();
        self.write_basic_method(
            channel,
            RETURN,
            [code, &[text_len], reply_text, &[exchange_len], exchange, &[key_len], routing_key],
        );
        Ok(())
    }

    /// Checks that a content header with `properties` fits in `frame_max`, since it cannot be
    /// split.
    #[inline]
    pub fn check_properties(properties: &[u8], frame_max: usize) -> Result<(), EncodeError> {
        check_frame_size(
            "properties and headers",
            ContentHeader::PREFIX + properties.len(),
            frame_max,
        )
    }

    /// Appends a content header, and `body` in frames of at most `frame_max` bytes.
    #[inline]
    pub fn content(&mut self, channel: u16, properties: &[u8], body: Body<'_>, frame_max: usize) {
        self.write_content_from_parts(channel, [properties], body, frame_max);
    }

    /// Like [`content`](Self::content), and adds `message_id` to `properties` if they have no
    /// message id and the header frame has space for it.
    #[inline]
    pub fn content_with_default_id(
        &mut self,
        channel: u16,
        properties: Properties<'_>,
        message_id: &[u8],
        body: Body<'_>,
        frame_max: usize,
    ) {
        let (encoded, span) = (properties.as_bytes(), properties.span(Property::MessageId));
        let frame_size =
            FRAME_OVERHEAD + ContentHeader::PREFIX + encoded.len() + 1 + message_id.len();
        match (encoded.split_at(span.start), u8::try_from(message_id.len())) {
            (([_, _, before @ ..], after), Ok(id_len))
                if span.is_empty() && frame_size <= frame_max =>
            {
                let flags = (properties.flags() | Property::MessageId.flag()).to_be_bytes();
                let parts = [&flags[..], before, &[id_len], message_id, after];
                self.write_content_from_parts(channel, parts, body, frame_max);
            }
            _ => self.content(channel, encoded, body, frame_max),
        }
    }

    /// Writes a content header whose properties are the concatenation of `parts`, and the body.
    #[inline(always)]
    fn write_content_from_parts<const N: usize>(
        &mut self,
        channel: u16,
        parts: [&[u8]; N],
        body: Body<'_>,
        frame_max: usize,
    ) {
        let bytes = body.as_ref();
        let len = ContentHeader::PREFIX + parts.iter().map(|part| part.len()).sum::<usize>();
        let mut frame = self.append_zeroed(FRAME_OVERHEAD + len);
        write_field(&mut frame, &encode_frame_header(FrameKind::Header, channel, len));
        write_field(&mut frame, &BASIC.to_be_bytes());
        // The weight, which is unused.
        write_field(&mut frame, &[0, 0]);
        write_field(&mut frame, &(bytes.len() as u64).to_be_bytes());
        for part in parts {
            write_field(&mut frame, part);
        }
        write_field(&mut frame, &[FRAME_END]);

        let max_payload_len = frame_max.saturating_sub(FRAME_OVERHEAD).max(1);
        let mut start = 0;
        while start < bytes.len() {
            let end = bytes.len().min(start.saturating_add(max_payload_len));
            self.put(&encode_frame_header(FrameKind::Body, channel, end - start));
            match body {
                Body::Shared(shared) => self.put_shared(shared, start..end),
                Body::Borrowed(bytes) => self.put(&bytes[start..end]),
            }
            self.put(&[FRAME_END]);
            start = end;
        }
    }

    // Inlined so that the copies of fixed-size fields become plain stores.
    #[inline(always)]
    fn write_basic_method<const N: usize>(
        &mut self,
        channel: u16,
        method_id: u16,
        fields: [&[u8]; N],
    ) {
        let len = 4 + fields.iter().map(|field| field.len()).sum::<usize>();
        let mut frame = self.append_zeroed(FRAME_OVERHEAD + len);
        write_field(&mut frame, &encode_frame_header(FrameKind::Method, channel, len));
        write_field(&mut frame, &BASIC.to_be_bytes());
        write_field(&mut frame, &method_id.to_be_bytes());
        for field in fields {
            write_field(&mut frame, field);
        }
        write_field(&mut frame, &[FRAME_END]);
    }

    /// Appends `len` zero bytes and returns them. Overwriting them is faster than appending each
    /// field.
    #[inline(always)]
    fn append_zeroed(&mut self, len: usize) -> &mut [u8] {
        let start = self.tail.len();
        self.tail.resize(start + len, 0);
        &mut self.tail[start..]
    }
}

#[inline(always)]
fn write_field(remaining: &mut &mut [u8], bytes: &[u8]) {
    if let Some(destination) = remaining.split_off_mut(..bytes.len()) {
        destination.copy_from_slice(bytes);
    }
}

#[inline]
fn encode_frame_header(kind: FrameKind, channel: u16, len: usize) -> [u8; 7] {
    let ([c0, c1], [s0, s1, s2, s3]) = (channel.to_be_bytes(), (len as u32).to_be_bytes());
    [kind as u8, c0, c1, s0, s1, s2, s3]
}

#[inline]
fn pack_flags(first: bool, second: bool) -> u8 {
    u8::from(first) | u8::from(second) << 1
}

#[inline]
fn encode_route_lens(exchange: &[u8], routing_key: &[u8]) -> Result<(u8, u8), EncodeError> {
    Ok((
        encode_short_len("exchange name", exchange)?,
        encode_short_len("routing key", routing_key)?,
    ))
}

#[inline]
fn check_frame_size(what: &'static str, payload_len: usize, max: usize) -> Result<(), EncodeError> {
    match payload_len + FRAME_OVERHEAD {
        size if size > max => Err(EncodeError::FrameTooLarge { what, size, max }),
        _ => Ok(()),
    }
}

/// Reuses the capacity of an empty buffer.
impl From<BytesMut> for Outgoing {
    fn from(tail: BytesMut) -> Self {
        Self { tail, ..Self::default() }
    }
}

impl Buf for Outgoing {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&self.tail, |chunk| chunk)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let tail = Some(&self.tail[..]).filter(|tail| !tail.is_empty());
        let chunks = self.chunks.iter().map(|chunk| &chunk[..]).chain(tail);
        let mut slice_count = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks) {
            *slice = IoSlice::new(chunk);
            slice_count += 1;
        }
        slice_count
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(chunk) = self.chunks.front_mut() {
            let consumed_len = count.min(chunk.len());
            self.chunked_len -= consumed_len;
            count -= consumed_len;
            if consumed_len < chunk.len() {
                return chunk.advance(consumed_len);
            }
            self.chunks.pop_front();
        }
        if count == self.tail.len() {
            // Unlike `advance`, this keeps the whole capacity for the next batch.
            self.tail.clear();
        } else {
            self.tail.advance(count);
        }
    }
}
