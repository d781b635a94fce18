//! A message in a single allocation, in the same format in memory and on disk.
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | two flags, and in the upper six bits a dead letter's delivery count |
//! | 1 | priority |
//! | 1, 1 | lengths of the exchange and the routing key |
//! | 4, 4 | offsets of the properties and the body |
//! | 8 | time to live |
//! | rest | exchange, routing key, extra routing keys, properties, body |

use std::{iter, ops::Range};

use bytes::Bytes;
use leveret_wire::Properties;

use crate::model::clock::Millis;

const HEADER_LEN: usize = 20;
/// Maximum bytes preallocated from the unverified `body_size` in a content header.
const MAX_PREALLOCATION_BYTES: usize = 256 << 10;
const PERSISTENT_FLAG: u8 = 1;
const DEAD_LETTERED_FLAG: u8 = 2;
const DELIVERY_COUNT_SHIFT: u8 = 2;
const MAX_DELIVERY_COUNT: u32 = 63;

/// An immutable, reference-counted message in the format that the module documentation describes.
#[derive(Clone, Debug)]
pub(crate) struct Message(Bytes);

/// A routing key from the `CC` or `BCC` header.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExtraRoutingKey<'a> {
    pub(crate) key: &'a [u8],
    pub(crate) is_bcc: bool,
}

/// All fields of a message except its body. Names and keys have at most 255 bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope<'a> {
    pub(crate) exchange: &'a [u8],
    pub(crate) routing_key: &'a [u8],
    pub(crate) extra_routing_keys: &'a [ExtraRoutingKey<'a>],
    pub(crate) properties: Properties<'a>,
    pub(crate) ttl: Millis,
    /// Whether the broker wrote the `x-death` header. If so, the next dead-lettering extends it.
    pub(crate) is_dead_lettered: bool,
    /// The failed deliveries in earlier queues. It is stored saturated at [`MAX_DELIVERY_COUNT`].
    pub(crate) delivery_count: u32,
}

/// A message whose body is not yet complete.
#[derive(Debug)]
pub(crate) struct PartialMessage {
    bytes: Vec<u8>,
    total_len: usize,
}

impl Envelope<'_> {
    /// Encodes the envelope, and allocates space for a body of `body_size` bytes or its first part.
    #[inline]
    pub(crate) fn start_message(&self, body_size: usize) -> PartialMessage {
        let extra_keys_len: usize =
            self.extra_routing_keys.iter().map(|extra_key| 2 + extra_key.key.len()).sum();
        let properties_offset =
            HEADER_LEN + self.exchange.len() + self.routing_key.len() + extra_keys_len;
        let body_offset = properties_offset + self.properties.as_bytes().len();
        let is_persistent = self.properties.delivery_mode() == Some(2);

        let mut header = [0; HEADER_LEN];
        header[0] = (u8::from(is_persistent) * PERSISTENT_FLAG)
            | (u8::from(self.is_dead_lettered) * DEAD_LETTERED_FLAG)
            | ((self.delivery_count.min(MAX_DELIVERY_COUNT) as u8) << DELIVERY_COUNT_SHIFT);
        header[1] = self.properties.priority().unwrap_or(0);
        header[2] = self.exchange.len() as u8;
        header[3] = self.routing_key.len() as u8;
        header[4..8].copy_from_slice(&(properties_offset as u32).to_le_bytes());
        header[8..12].copy_from_slice(&(body_offset as u32).to_le_bytes());
        header[12..].copy_from_slice(&self.ttl.to_le_bytes());

        let total_len = body_offset + body_size;
        // An exact capacity lets `Bytes` take ownership of the vector without a second allocation.
        let mut bytes = Vec::with_capacity(body_offset + body_size.min(MAX_PREALLOCATION_BYTES));
        bytes.extend_from_slice(&header);
        bytes.extend_from_slice(self.exchange);
        bytes.extend_from_slice(self.routing_key);
        for ExtraRoutingKey { key, is_bcc } in self.extra_routing_keys {
            bytes.extend_from_slice(&[u8::from(*is_bcc), key.len() as u8]);
            bytes.extend_from_slice(key);
        }
        bytes.extend_from_slice(self.properties.as_bytes());
        PartialMessage { bytes, total_len }
    }

    pub(crate) fn build_message(&self, body: &[u8]) -> Message {
        let mut partial_message = self.start_message(body.len());
        partial_message.append_body(body);
        partial_message.into_message()
    }
}

impl PartialMessage {
    #[inline]
    pub(crate) fn append_body(&mut self, body: &[u8]) {
        let len = self.bytes.len();
        if body.len() > self.bytes.capacity() - len {
            self.bytes.reserve_exact((self.total_len - len).min(body.len() + 16 * len));
        }
        self.bytes.extend_from_slice(body);
    }

    #[inline]
    pub(crate) fn into_message(self) -> Message {
        Message(self.bytes.into())
    }
}

impl Message {
    /// Restores a message from the output of [`as_bytes`](Self::as_bytes). Returns `None` if the
    /// lengths and offsets in `bytes` are inconsistent.
    pub(crate) fn from_stored(bytes: Bytes) -> Option<Self> {
        let message = Some(Self(bytes)).filter(|message| message.0.len() >= HEADER_LEN)?;
        let Range { start, end } = message.properties_range();
        (message.key_range().end <= start && start <= end && end <= message.0.len())
            .then_some(message)
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    pub(crate) fn is_persistent(&self) -> bool {
        self.0[0] & PERSISTENT_FLAG != 0
    }

    pub(crate) fn is_dead_lettered(&self) -> bool {
        self.0[0] & DEAD_LETTERED_FLAG != 0
    }

    #[inline]
    pub(crate) fn priority(&self) -> u8 {
        self.0[1]
    }

    /// Returns the number of failed deliveries in the queues that dead-lettered this message.
    #[inline]
    pub(crate) fn delivery_count(&self) -> u32 {
        (self.0[0] >> DELIVERY_COUNT_SHIFT).into()
    }

    #[inline]
    pub(crate) fn ttl(&self) -> Millis {
        Millis::from_le_bytes(self.read_header_field(12))
    }

    #[inline]
    pub(crate) fn exchange(&self) -> &[u8] {
        &self.0[HEADER_LEN..self.key_range().start]
    }

    #[inline]
    pub(crate) fn routing_key(&self) -> &[u8] {
        &self.0[self.key_range()]
    }

    #[inline]
    pub(crate) fn extra_routing_keys(&self) -> impl Iterator<Item = ExtraRoutingKey<'_>> {
        let mut remaining = &self.0[self.key_range().end..self.properties_range().start];
        iter::from_fn(move || {
            let &[bcc_flag, len] = remaining.split_off(..2)? else { return None };
            Some(ExtraRoutingKey {
                key: remaining.split_off(..usize::from(len))?,
                is_bcc: bcc_flag != 0,
            })
        })
    }

    /// Iterates over the routing key, then the keys from the `CC` and `BCC` headers.
    #[inline]
    pub(crate) fn routing_keys(&self) -> impl Iterator<Item = &[u8]> {
        iter::once(self.routing_key())
            .chain(self.extra_routing_keys().map(|extra_key| extra_key.key))
    }

    #[inline]
    pub(crate) fn properties(&self) -> Properties<'_> {
        Properties::new(&self.0[self.properties_range()])
    }

    #[inline]
    pub(crate) fn body(&self) -> &[u8] {
        &self.0[self.properties_range().end..]
    }

    pub(crate) fn shared_body(&self) -> Bytes {
        self.0.slice(self.properties_range().end..)
    }

    #[inline]
    fn key_range(&self) -> Range<usize> {
        let start = HEADER_LEN + usize::from(self.0[2]);
        start..start + usize::from(self.0[3])
    }

    #[inline]
    fn properties_range(&self) -> Range<usize> {
        u32::from_le_bytes(self.read_header_field(4)) as usize
            ..u32::from_le_bytes(self.read_header_field(8)) as usize
    }

    #[inline]
    fn read_header_field<const N: usize>(&self, offset: usize) -> [u8; N] {
        self.0[offset..].first_chunk().copied().unwrap_or([0; N])
    }
}
