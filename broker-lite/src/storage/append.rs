//! Buffers message records, ack records and definition changes for the writer thread.

use std::{cmp::Reverse, mem, num::NonZeroU32, sync::Arc};

use parking_lot::MutexGuard;

use super::{
    AckRecord, CommitSequence, DefinitionChange, QueuePosition, RecordLocation, SharedState,
    record::{self, IndexEntry, MESSAGE_HEADER_LEN, Record, SYNC_MARKER_LEN},
};
use crate::model::{error::Error, message::Message, random};

/// A segment is closed when it reaches this size. Disk space is reclaimed one segment at a time.
const MAX_SEGMENT_BYTES: usize = if cfg!(test) { 64 << 10 } else { 16 << 20 };
/// The size limit that applies while a stored message is appended for further queues, so that they
/// can link to its record. It keeps record ids well within 32 bits.
const MAX_SEGMENT_BYTES_WHEN_LINKING: usize = 1 << 30;
/// A shorter message is copied for each queue, because a link record would save few bytes.
const MIN_LINKED_MESSAGE_BYTES: usize = 128;

/// A contiguous range of one segment's bytes, held in memory until it is synced.
#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) segment: NonZeroU32,
    /// The offset of `bytes` in the segment.
    pub(super) offset: usize,
    pub(super) bytes: Vec<u8>,
    /// The sum of [`RecordLocation::expanded_len`] over its records.
    pub(super) expanded_len: u64,
}

impl Chunk {
    /// The offset in the segment that follows the chunk's last byte.
    pub(super) fn end_offset(&self) -> usize {
        self.offset + self.bytes.len()
    }
}

/// The writes that were submitted to the store and are not committed yet.
#[derive(Debug)]
pub(super) struct PendingWrites {
    /// The definition changes of the next commit.
    pub(super) changes: Vec<DefinitionChange>,
    /// The changes that the writer has taken and not committed yet.
    pub(super) committing_changes: Arc<[DefinitionChange]>,
    /// The changes that were saved after a stop, and are never committed.
    pub(super) discarded_changes: Vec<DefinitionChange>,
    /// The number of open [`DefinitionsTransaction`](super::DefinitionsTransaction)s.
    pub(super) open_transaction_count: usize,
    /// The ack records that were submitted without a dependency on an unsynced commit.
    pub(super) ack_records: Vec<AckRecord>,
    /// The ack records that must wait for the unsynced records, even during a write failure.
    pub(super) dependent_ack_records: Vec<AckRecord>,
    /// The ack records of deleted queues, which must not be stored before the removals are.
    pub(super) removal_ack_records: Vec<AckRecord>,
    /// The latest commit with a record that replaces a settled message, such as a dead letter.
    pub(super) replacement_sequence: CommitSequence,
    /// The final chunk of each segment that was closed since the last commit.
    closed_chunks: Vec<Chunk>,
    /// The chunk that receives new records.
    open_chunk: Chunk,
    /// The random value in this run's segment headers and sync markers.
    salt: u64,
    /// The chunks that the writer has taken and not synced yet. They stay here for readers.
    pub(super) committing_chunks: Vec<Arc<Chunk>>,
    /// The sequence of the next commit.
    pub(super) commit_sequence: CommitSequence,
    /// Whether the store accepts writes, which it does between its start and a stop request.
    pub(super) is_accepting: bool,
    /// Set when a stop has been requested.
    pub(super) stop_mode: Option<StopMode>,
}

/// Whether the delivery state of the stored messages is complete at a stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StopMode {
    /// Every delivery has been settled or requeued.
    Clean,
    /// Deliveries may be outstanding, so the next start marks the messages as redelivered.
    Abrupt,
}

impl PendingWrites {
    /// Creates a buffer that contains only the header of the new `segment`.
    pub(super) fn new(segment: NonZeroU32) -> Result<Self, Error> {
        let salt = u64::from_le_bytes(random::generate_bytes()?);
        let header = record::encode_segment_header(salt);
        Ok(Self {
            changes: Vec::new(),
            committing_changes: Arc::default(),
            discarded_changes: Vec::new(),
            open_transaction_count: 0,
            ack_records: Vec::new(),
            dependent_ack_records: Vec::new(),
            removal_ack_records: Vec::new(),
            replacement_sequence: 0,
            closed_chunks: Vec::new(),
            open_chunk: Chunk { segment, offset: 0, bytes: header, expanded_len: 0 },
            salt,
            committing_chunks: Vec::new(),
            commit_sequence: 1,
            is_accepting: false,
            stop_mode: None,
        })
    }

    /// Whether any segment bytes or definition changes are buffered.
    pub(super) fn needs_commit(&self) -> bool {
        !self.open_chunk.bytes.is_empty() || !self.changes.is_empty()
    }

    /// Whether part of a transaction may be buffered. The writer starts no commit in that case.
    pub(super) fn has_partial_transaction(&self) -> bool {
        self.open_transaction_count > 0
            && !(self.changes.is_empty() && self.removal_ack_records.is_empty())
    }

    pub(super) fn has_ack_records(&self) -> bool {
        !self.ack_records.is_empty()
            || !self.dependent_ack_records.is_empty()
            || !self.removal_ack_records.is_empty()
    }

    /// Takes the ack records that may be stored while the buffered records are unsynced.
    pub(super) fn take_independent_ack_records(&mut self) -> Vec<AckRecord> {
        let first_unsynced =
            self.unsynced_chunks().next().map(|chunk| (chunk.segment, chunk.offset));
        let is_message_unsynced = |ack: &mut AckRecord| {
            Some((ack.location.segment, ack.location.id as usize)) >= first_unsynced
        };
        self.dependent_ack_records.extend(self.ack_records.extract_if(.., is_message_unsynced));
        // Only the latest state of each record is kept, so that requeues cannot exhaust memory.
        self.dependent_ack_records
            .sort_by_key(|ack| (ack.location.to_fields(), Reverse(ack.state)));
        self.dependent_ack_records.dedup_by_key(|ack| ack.location);
        mem::take(&mut self.ack_records)
    }

    /// Counts the segment bytes that the writer has not taken yet.
    pub(super) fn count_buffered_bytes(&self) -> usize {
        self.closed_chunks.iter().chain([&self.open_chunk]).map(|chunk| chunk.bytes.len()).sum()
    }

    /// Every chunk that is held in memory, oldest first.
    pub(super) fn unsynced_chunks(&self) -> impl Iterator<Item = &Chunk> {
        let committing_chunks = self.committing_chunks.iter().map(|chunk| &**chunk);
        committing_chunks.chain(&self.closed_chunks).chain([&self.open_chunk])
    }

    /// The number of the segment that receives new records.
    pub(super) fn open_segment(&self) -> NonZeroU32 {
        self.open_chunk.segment
    }

    /// Closes the open segment, and starts the next one.
    pub(super) fn rotate_segment(&mut self) {
        let next_chunk = Chunk {
            segment: self.open_chunk.segment.saturating_add(1),
            offset: 0,
            bytes: record::encode_segment_header(self.salt),
            expanded_len: 0,
        };
        self.closed_chunks.push(mem::replace(&mut self.open_chunk, next_chunk));
    }

    /// Moves `changes` to the end of `committing_changes`.
    pub(super) fn take_changes(&mut self) {
        if !self.changes.is_empty() {
            let earlier_changes = self.committing_changes.iter().cloned();
            self.committing_changes = earlier_changes.chain(mem::take(&mut self.changes)).collect();
        }
    }

    /// Moves the buffered chunks to `committing_chunks`, and continues in `empty_buffer`. Returns
    /// the encoded sync marker to write after their sync, or `None` if no bytes were buffered.
    pub(super) fn take_chunks(&mut self, empty_buffer: Vec<u8>) -> Option<Vec<u8>> {
        if self.open_chunk.bytes.is_empty() {
            return None;
        }
        let segment = self.open_chunk.segment;
        let offset = self.open_chunk.end_offset() + SYNC_MARKER_LEN;
        let next_chunk = Chunk { segment, offset, bytes: empty_buffer, expanded_len: 0 };
        let last_chunk = mem::replace(&mut self.open_chunk, next_chunk);
        self.committing_chunks
            .extend(self.closed_chunks.drain(..).chain([last_chunk]).map(Arc::new));
        let mut sync_marker = Vec::with_capacity(SYNC_MARKER_LEN);
        Record::SyncMarker(self.salt).encode(segment, &mut sync_marker);
        Some(sync_marker)
    }
}

/// A lock on the write buffer for a series of appends. Dropping it wakes the writer.
#[derive(Debug)]
pub(crate) struct Appender<'a> {
    pub(super) shared: &'a SharedState,
    pub(super) pending: MutexGuard<'a, PendingWrites>,
}

impl Appender<'_> {
    /// Appends a record for `message`. Returns its location, or `None` if the store has stopped.
    ///
    /// `link_target` is the record in which another queue has stored the same message. It is
    /// updated if this call stores the message in full.
    #[inline]
    pub(crate) fn append_message(
        &mut self,
        position: QueuePosition,
        message: &Message,
        link_target: &mut Option<RecordLocation>,
    ) -> Option<RecordLocation> {
        let pending = &mut *self.pending;
        if !pending.is_accepting {
            return None;
        }
        let max_segment_bytes =
            if link_target.is_some() { MAX_SEGMENT_BYTES_WHEN_LINKING } else { MAX_SEGMENT_BYTES };
        if pending.open_chunk.end_offset() >= max_segment_bytes {
            pending.rotate_segment();
        }
        let (chunk, message_bytes) = (&mut pending.open_chunk, message.as_bytes());
        let id = chunk.end_offset() as u32;
        let expanded_len = (MESSAGE_HEADER_LEN + message_bytes.len()) as u32;
        let entry =
            IndexEntry { id, expanded_len, body_size: message.body().len() as u32, position };
        let location = RecordLocation { segment: chunk.segment, id, expanded_len };
        match *link_target {
            // A link never crosses segments, so each segment can be compacted or deleted alone.
            Some(target)
                if target.segment == location.segment
                    && message_bytes.len() >= MIN_LINKED_MESSAGE_BYTES =>
            {
                Record::Link(entry, target.id).encode(location.segment, &mut chunk.bytes);
            }
            _ => {
                Record::Message(entry, message_bytes).encode(location.segment, &mut chunk.bytes);
                *link_target = Some(location);
            }
        }
        chunk.expanded_len += u64::from(expanded_len);
        Some(location)
    }

    /// The sequence of the commit that will contain the records appended under this lock.
    pub(crate) fn commit_sequence(&self) -> CommitSequence {
        self.pending.commit_sequence
    }
}

impl Drop for Appender<'_> {
    fn drop(&mut self) {
        self.shared.notify_writer(&self.pending);
    }
}
