//! Encodes and decodes a segment's header and records, as docs/storage.md specifies them.

use std::num::NonZeroU32;

use bytes::{Buf, BufMut};

use crate::model::clock::Millis;

/// The version of a segment's layout, which is the same in formats 1 and 2 of the data directory.
const SEGMENT_VERSION: u32 = 1;
const MAGIC_NUMBER: &[u8; 8] = b"LEVERET\0";
/// The length of a segment's header: a checksum, the magic number, the version and a salt.
pub(super) const SEGMENT_HEADER_LEN: usize = 24;
/// The length of the fields that start every record: its checksum, length and kind.
pub(super) const RECORD_PREFIX_LEN: usize = 9;
/// The number of bytes that precede the message in a message record.
pub(super) const MESSAGE_HEADER_LEN: usize = RECORD_PREFIX_LEN + IndexEntry::ENCODED_LEN;
pub(super) const SYNC_MARKER_LEN: usize = RECORD_PREFIX_LEN + 8;

const KIND_MESSAGE: u8 = 1;
const KIND_LINK: u8 = 2;
const KIND_SYNC_MARKER: u8 = 3;

/// Identifies the record of one queue's copy of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecordLocation {
    pub(crate) segment: NonZeroU32,
    /// The offset at which the record was first written. Compaction does not change it.
    pub(super) id: u32,
    /// The record's length with the message inline. Compaction expands a link to this length.
    pub(super) expanded_len: u32,
}

impl RecordLocation {
    /// The approximate size of the message in bytes.
    pub(crate) fn size(self) -> usize {
        self.expanded_len as usize
    }

    pub(crate) fn to_fields(self) -> [u32; 3] {
        [self.segment.get(), self.id, self.expanded_len]
    }

    /// The inverse of [`Self::to_fields`]. Returns `None` if `segment` is 0.
    pub(crate) fn from_fields([segment, id, expanded_len]: [u32; 3]) -> Option<Self> {
        Some(Self { segment: NonZeroU32::new(segment)?, id, expanded_len })
    }
}

/// The queue that holds a message, and the values that order the message in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueuePosition {
    pub(crate) queue_id: u64,
    /// The arrival order in the queue, which is the offset in a stream.
    pub(crate) sequence: u64,
    /// The expiry time, or the arrival time in a stream.
    pub(crate) time: Millis,
    pub(crate) priority_index: u8,
}

/// The metadata of a record, from which recovery restores a queue entry without the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IndexEntry {
    /// See [`RecordLocation::id`].
    pub(super) id: u32,
    /// See [`RecordLocation::expanded_len`].
    pub(super) expanded_len: u32,
    pub(super) body_size: u32,
    pub(super) position: QueuePosition,
}

impl IndexEntry {
    pub(super) const ENCODED_LEN: usize = 37;

    #[inline]
    pub(super) fn encode(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        let mut output = &mut bytes[..];
        output.put_u32_le(self.id);
        output.put_u32_le(self.expanded_len);
        output.put_u32_le(self.body_size);
        output.put_u64_le(self.position.queue_id);
        output.put_u64_le(self.position.sequence);
        output.put_u64_le(self.position.time);
        output.put_u8(self.position.priority_index);
        bytes
    }

    #[inline]
    pub(super) fn decode(bytes: &[u8; Self::ENCODED_LEN]) -> Self {
        let mut input = &bytes[..];
        // The fields are evaluated in the order written here, which is the encoded order.
        Self {
            id: input.get_u32_le(),
            expanded_len: input.get_u32_le(),
            body_size: input.get_u32_le(),
            position: QueuePosition {
                queue_id: input.get_u64_le(),
                sequence: input.get_u64_le(),
                time: input.get_u64_le(),
                priority_index: input.get_u8(),
            },
        }
    }
}

/// One record of a segment's log.
#[derive(Clone, Copy, Debug)]
pub(super) enum Record<'a> {
    /// Contains the encoded message.
    Message(IndexEntry, &'a [u8]),
    /// Contains the id of an earlier record in the same segment, which holds the message.
    Link(IndexEntry, u32),
    /// Proves that all preceding bytes were synced. It contains the segment's random salt, so that
    /// a message body cannot imitate it.
    SyncMarker(u64),
}

impl<'a> Record<'a> {
    /// Appends the encoded record to `output`. The checksum includes `segment`, so that the stale
    /// records in a reused file fail their checksums.
    #[inline]
    pub(super) fn encode(&self, segment: NonZeroU32, output: &mut Vec<u8>) {
        let (kind, entry_bytes, payload): (u8, &[u8], &[u8]) = match self {
            Self::Message(entry, message) => (KIND_MESSAGE, &entry.encode(), message),
            Self::Link(entry, target_id) => (KIND_LINK, &entry.encode(), &target_id.to_le_bytes()),
            Self::SyncMarker(salt) => (KIND_SYNC_MARKER, &[], &salt.to_le_bytes()),
        };
        let start_offset = output.len();
        let record_len = RECORD_PREFIX_LEN + entry_bytes.len() + payload.len();
        let [len_0, len_1, len_2, len_3] = (record_len as u32).to_le_bytes();
        output.extend_from_slice(&[0, 0, 0, 0, len_0, len_1, len_2, len_3, kind]);
        output.extend_from_slice(entry_bytes);
        output.extend_from_slice(payload);
        let checksum = crc32fast::hash(&output[start_offset + 4..]) ^ segment.get();
        output[start_offset..start_offset + 4].copy_from_slice(&checksum.to_le_bytes());
    }

    /// Returns the unverified length field of the record at the start of `input`.
    #[inline]
    pub(super) fn peek_len(input: &[u8]) -> Option<usize> {
        Some(input.get(4..)?.try_get_u32_le().ok()? as usize)
    }

    /// Returns the record at the start of `input` and its length, or `None` if it is incomplete,
    /// fails its checksum or has an unknown kind.
    #[inline]
    pub(super) fn decode(segment: NonZeroU32, input: &'a [u8]) -> Option<(Self, usize)> {
        let record_len = Self::peek_len(input)?;
        let (checksum, checksummed_bytes) = input.get(..record_len)?.split_first_chunk()?;
        if crc32fast::hash(checksummed_bytes) ^ segment.get() != u32::from_le_bytes(*checksum) {
            return None;
        }
        let (kind, mut contents) = checksummed_bytes.get(4..)?.split_first()?;
        if *kind == KIND_SYNC_MARKER {
            return Some((Self::SyncMarker(contents.try_get_u64_le().ok()?), record_len));
        }
        let (entry_bytes, mut payload) = contents.split_first_chunk()?;
        let record = match *kind {
            KIND_MESSAGE => Self::Message(IndexEntry::decode(entry_bytes), payload),
            KIND_LINK => {
                Self::Link(IndexEntry::decode(entry_bytes), payload.try_get_u32_le().ok()?)
            }
            _ => return None,
        };
        Some((record, record_len))
    }
}

/// Returns the payload that follows the leading CRC-32 of `bytes`, or `None` if it does not match.
#[inline]
pub(super) fn verify_checksum(bytes: &[u8]) -> Option<&[u8]> {
    let (checksum, payload) = bytes.split_first_chunk()?;
    (crc32fast::hash(payload) == u32::from_le_bytes(*checksum)).then_some(payload)
}

/// Returns the CRC-32 of `payload`, followed by `payload`.
pub(super) fn prepend_checksum(payload: &[u8]) -> Vec<u8> {
    [&crc32fast::hash(payload).to_le_bytes(), payload].concat()
}

pub(super) fn encode_segment_header(salt: u64) -> Vec<u8> {
    prepend_checksum(
        &[&MAGIC_NUMBER[..], &SEGMENT_VERSION.to_le_bytes(), &salt.to_le_bytes()].concat(),
    )
}

/// Returns the salt in the segment header that starts `log_bytes`, or `None` if it is invalid.
pub(super) fn decode_segment_salt(log_bytes: &[u8]) -> Option<u64> {
    let header = verify_checksum(log_bytes.get(..SEGMENT_HEADER_LEN)?)?;
    let mut fields = header.strip_prefix(MAGIC_NUMBER)?;
    (fields.get_u32_le() == SEGMENT_VERSION).then(|| fields.get_u64_le())
}

/// Returns the message of the record at `offset` in a complete log, following a link if necessary.
pub(super) fn resolve_message(segment: NonZeroU32, log_bytes: &[u8], offset: u32) -> Option<&[u8]> {
    let decode_record =
        |offset: u32| Some(Record::decode(segment, log_bytes.get(offset as usize..)?)?.0);
    let record = match decode_record(offset)? {
        Record::Link(_, target_id) => decode_record(target_id)?,
        record => record,
    };
    if let Record::Message(_, message) = record { Some(message) } else { None }
}
