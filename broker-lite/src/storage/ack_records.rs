//! Encodes, reads and writes a segment's `.ack` file, which records settlements and requeues.
//!
//! Ack records are synced only at a clean stop. A lost ack record causes a redelivery, and never
//! the loss of a message.

use std::num::NonZeroU32;

use foldhash::HashMap;

use super::{
    RecordLocation,
    data_directory::{DataDirectory, FileKind},
    record,
};
use crate::model::error::Error;

/// The state of a settled message. Any other state is a redelivery count.
pub(super) const SETTLED: u32 = u32::MAX;
/// The length of an encoded ack record: a checksum, a record id and a state, of 4 bytes each.
pub(super) const ACK_RECORD_LEN: usize = 12;

/// A change to the delivery state of one stored message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AckRecord {
    pub(super) location: RecordLocation,
    /// The message's redelivery count, or [`SETTLED`].
    pub(super) state: u32,
}

impl AckRecord {
    #[inline]
    pub(crate) fn settled(location: RecordLocation) -> Self {
        Self { location, state: SETTLED }
    }

    pub(crate) fn requeued(location: RecordLocation, redelivery_count: u32) -> Self {
        Self { location, state: redelivery_count.min(SETTLED - 1) }
    }
}

/// Appends one encoded ack record to `output`.
#[inline]
pub(super) fn encode_record(record_id: u32, state: u32, output: &mut Vec<u8>) {
    let fields = (u64::from(state) << 32 | u64::from(record_id)).to_le_bytes();
    output.extend_from_slice(&crc32fast::hash(&fields).to_le_bytes());
    output.extend_from_slice(&fields);
}

/// Appends `encoded_acks` to the segment's `.ack` file. If a failed write left a partial ack
/// record, it is padded with zeros first, so that the following ones are aligned.
pub(super) fn append_to_file(
    data_directory: &DataDirectory,
    segment: NonZeroU32,
    encoded_acks: &[u8],
) -> Result<(), Error> {
    let mut file_writer = data_directory.open_for_append(segment, FileKind::Acks)?;
    match (file_writer.write_offset() % ACK_RECORD_LEN as u64) as usize {
        0 => {}
        partial_len => file_writer.write(&[0; ACK_RECORD_LEN][partial_len..])?,
    }
    file_writer.write(encoded_acks)
}

/// Atomically replaces the contents of the segment's `.ack` file with `encoded_acks`.
pub(super) fn replace_file(
    data_directory: &DataDirectory,
    segment: NonZeroU32,
    encoded_acks: &[u8],
) -> Result<(), Error> {
    data_directory.write_temporary_file(segment, FileKind::TemporaryAcks, encoded_acks)?;
    data_directory.rename_file((segment, FileKind::TemporaryAcks), (segment, FileKind::Acks))
}

/// Encodes one ack record for each record id in `states`.
pub(super) fn encode_states(states: &HashMap<u32, u32>) -> Vec<u8> {
    let mut encoded_acks = Vec::with_capacity(states.len() * ACK_RECORD_LEN);
    states
        .iter()
        .for_each(|(record_id, state)| encode_record(*record_id, *state, &mut encoded_acks));
    encoded_acks
}

/// Returns the latest state of each record id, and the offset of the first corrupt ack record.
pub(super) fn decode_states(encoded_acks: &[u8]) -> (HashMap<u32, u32>, Option<usize>) {
    let mut states = HashMap::default();
    states.reserve(encoded_acks.len() / ACK_RECORD_LEN);
    let mut first_corrupt_offset = None;
    for (index, encoded_ack) in encoded_acks.as_chunks::<ACK_RECORD_LEN>().0.iter().enumerate() {
        let fields = record::verify_checksum(encoded_ack).map(|fields| fields.as_chunks().0);
        if let Some(&[id_bytes, state_bytes]) = fields {
            let state = states.entry(u32::from_le_bytes(id_bytes)).or_default();
            *state = u32::from_le_bytes(state_bytes).max(*state);
        } else {
            first_corrupt_offset.get_or_insert(index * ACK_RECORD_LEN);
        }
    }
    (states, first_corrupt_offset)
}

/// Reads the segment's `.ack` file, and truncates a partial ack record at its end. Returns the
/// latest state of each record id, and the number of ack records in the file.
pub(super) fn read_states(
    data_directory: &DataDirectory,
    segment: NonZeroU32,
) -> Result<(HashMap<u32, u32>, usize), Error> {
    let encoded_acks = data_directory.read_file(segment, FileKind::Acks)?;
    let ack_count = encoded_acks.len() / ACK_RECORD_LEN;
    if encoded_acks.len() % ACK_RECORD_LEN != 0 {
        data_directory.truncate_file(segment, FileKind::Acks, ack_count * ACK_RECORD_LEN)?;
    }
    let (states, first_corrupt_offset) = decode_states(&encoded_acks);
    if let Some(offset) = first_corrupt_offset {
        let path = data_directory.get_path(segment, FileKind::Acks);
        let error = Error::Damaged { path, offset: offset as u64 };
        tracing::warn!("{error}; some acked messages may be redelivered");
    }
    Ok((states, ack_count))
}
