//! Reads the messages that queues hold only on disk, through a read-ahead cache.

use std::{
    fs::File,
    io,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    RecordLocation, SharedState, Store, data_directory::FileKind, file_range, record::Record,
};
use crate::model::{
    error::{Error, Refusal, WithPath},
    message::Message,
};

/// The minimum size of a read. A backlog is read sequentially, so later reads use the excess.
const READ_AHEAD_BYTES: usize = 64 << 10;
/// The number of buffers in a reader: enough for a link and its target in each of two queues.
const MAX_READ_BUFFERS: usize = 4;
/// A larger buffer holds a single message. It is freed after the read, because read buffers do not
/// count towards the memory limit.
const MAX_CACHED_BUFFER_BYTES: usize = 1 << 20;
/// The minimum time between two log lines about failed reads, which usually share one cause.
const READ_FAILURE_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Maps the record ids of a compacted segment to their current offsets.
#[derive(Debug, Default)]
pub(super) struct RelocationTable {
    /// Incremented by each compaction, which invalidates the read buffers of the previous file.
    generation: u32,
    /// Pairs of a record id and its offset, sorted by id. Empty if each offset equals its id.
    offsets_by_id: Vec<(u32, u32)>,
}

impl RelocationTable {
    pub(super) fn replace_offsets(&mut self, offsets_by_id: Vec<(u32, u32)>) {
        *self = Self { generation: self.generation + 1, offsets_by_id };
    }

    /// Returns the current offset of the record, or `None` if compaction has removed it.
    fn find_offset(&self, record_id: u32) -> Option<u32> {
        match self.offsets_by_id.binary_search_by_key(&record_id, |(id, _)| *id) {
            Ok(index) => Some(self.offsets_by_id[index].1),
            Err(_) => self.offsets_by_id.is_empty().then_some(record_id),
        }
    }
}

/// The read-ahead cache of one task.
#[derive(Debug, Default)]
pub(crate) struct SegmentReader {
    /// Ordered from the least to the most recently used.
    buffers: Vec<ReadBuffer>,
}

/// A cached range of one segment's log.
#[derive(Debug)]
struct ReadBuffer {
    segment: NonZeroU32,
    /// The [`RelocationTable::generation`] of the file that `bytes` was read from.
    generation: u32,
    start_offset: usize,
    bytes: Vec<u8>,
}

impl ReadBuffer {
    /// Returns the bytes from `offset` to the buffer's end, if they contain the complete record
    /// that starts at `offset`.
    fn get_record_bytes(&self, offset: usize) -> Option<&[u8]> {
        let record_bytes = self.bytes.get(offset.checked_sub(self.start_offset)?..)?;
        (Record::peek_len(record_bytes)? <= record_bytes.len()).then_some(record_bytes)
    }
}

impl Store {
    /// Reads the message at `location`. Returns `None` if its record is corrupt, which is logged,
    /// or if stream retention has removed it. After an error, such as a lack of file descriptors,
    /// the message may still be intact.
    pub(crate) fn load_message(
        &self,
        location: RecordLocation,
        reader: &mut SegmentReader,
    ) -> Result<Option<Message>, Refusal> {
        let result = reader.read_message(&self.shared, location);
        reader.buffers.retain(|buffer| buffer.bytes.capacity() <= MAX_CACHED_BUFFER_BYTES);
        result.or_else(|error| match error {
            Error::Damaged { .. } => {
                tracing::error!("{error}; the message is skipped, and its record remains on disk");
                Ok(None)
            }
            _ => {
                let mut last_log_time = self.last_read_failure_log_time.lock();
                if last_log_time.is_none_or(|time| time.elapsed() >= READ_FAILURE_LOG_INTERVAL) {
                    *last_log_time = Some(Instant::now());
                    tracing::error!("cannot read a message, which remains in its queue: {error}");
                }
                Err(Refusal::internal(format!("cannot read a message: {error}")))
            }
        })
    }
}

impl SegmentReader {
    /// Reads the message at `location`. No lock is held during the read, so it is repeated if
    /// compaction has replaced the file meanwhile.
    fn read_message(
        &mut self,
        shared: &SharedState,
        location: RecordLocation,
    ) -> Result<Option<Message>, Error> {
        let RecordLocation { segment, id, .. } = location;
        loop {
            let (generation, offset) = match shared.relocation_tables.read().get(&segment) {
                Some(table) => (table.generation, table.find_offset(id)),
                None => (0, Some(id)),
            };
            let Some(offset) = offset else { return Ok(None) };
            let result = self.read_message_at(shared, location, generation, offset);
            let current_generation =
                shared.relocation_tables.read().get(&segment).map_or(0, |table| table.generation);
            if current_generation != generation {
                self.buffers.clear();
                continue;
            }
            return match result {
                // The segment was deleted during the read, and its file may have been reused.
                Err(Error::Damaged { path, .. }) if matches!(path.try_exists(), Ok(false)) => {
                    shared.data_directory.check_segment_deleted(segment).map(|()| None)
                }
                result => result,
            };
        }
    }

    /// Reads the record of `location` at `offset`, and then its target if it is a link.
    fn read_message_at(
        &mut self,
        shared: &SharedState,
        location: RecordLocation,
        generation: u32,
        mut offset: u32,
    ) -> Result<Option<Message>, Error> {
        let RecordLocation { segment, id, expanded_len } = location;
        let get_log_path = || shared.data_directory.get_path(segment, FileKind::Log);
        for is_link_target in [false, true] {
            let read_result = self.read_record_bytes(
                shared,
                segment,
                generation,
                offset as usize,
                expanded_len as usize,
            );
            let record_bytes = match read_result {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return shared.data_directory.check_segment_deleted(segment).map(|()| None);
                }
                Err(error) => return Err(error).with_path(get_log_path()),
                Ok(record_bytes) => record_bytes,
            };
            match Record::decode(segment, record_bytes) {
                Some((Record::Link(entry, target_id), _)) if entry.id == id => offset = target_id,
                Some((Record::Message(entry, message), _)) if is_link_target || entry.id == id => {
                    if let Some(message) = Message::from_stored(Bytes::copy_from_slice(message)) {
                        return Ok(Some(message));
                    }
                }
                _ => break,
            }
        }
        Err(Error::Damaged { path: get_log_path(), offset: offset.into() })
    }

    /// Returns bytes that start with the record at `offset`, or an empty slice if that record is
    /// incomplete. On a cache miss, reads at least `min_len` bytes unless the log ends first.
    fn read_record_bytes(
        &mut self,
        shared: &SharedState,
        segment: NonZeroU32,
        generation: u32,
        offset: usize,
        min_len: usize,
    ) -> io::Result<&[u8]> {
        let contains_record = |buffer: &ReadBuffer| {
            (buffer.segment, buffer.generation) == (segment, generation)
                && buffer.get_record_bytes(offset).is_some()
        };
        if let Some(index) = self.buffers.iter().rposition(contains_record) {
            self.buffers[index..].rotate_left(1);
        } else {
            let mut bytes = match self.buffers.len() {
                MAX_READ_BUFFERS => self.buffers.remove(0).bytes,
                _ => Vec::new(),
            };
            bytes.clear();
            read_log_range(shared, segment, offset, min_len.max(READ_AHEAD_BYTES), &mut bytes)?;
            self.buffers.push(ReadBuffer { segment, generation, start_offset: offset, bytes });
        }
        Ok(self
            .buffers
            .last()
            .and_then(|buffer| buffer.get_record_bytes(offset))
            .unwrap_or_default())
    }
}

/// Fills the empty `output` with up to `max_len` bytes from `offset` in the segment. They are copied
/// from the write buffer if they are unsynced, and otherwise read from the file.
fn read_log_range(
    shared: &SharedState,
    segment: NonZeroU32,
    offset: usize,
    max_len: usize,
    output: &mut Vec<u8>,
) -> io::Result<()> {
    output.reserve_exact(max_len);
    let pending = shared.pending.lock();
    let iterate_chunks = || pending.unsynced_chunks().filter(|chunk| chunk.segment == segment);
    if let Some(chunk) =
        iterate_chunks().find(|chunk| (chunk.offset..chunk.end_offset()).contains(&offset))
    {
        let available_bytes = &chunk.bytes[offset - chunk.offset..];
        output.extend_from_slice(&available_bytes[..max_len.min(available_bytes.len())]);
        return Ok(());
    }
    // The read ends at the first unsynced chunk, because a reused file has stale bytes from there.
    let read_len = iterate_chunks()
        .next()
        .map_or(max_len, |chunk| max_len.min(chunk.offset.saturating_sub(offset)));
    drop(pending);
    let file = File::open(shared.data_directory.get_path(segment, FileKind::Log))?;
    file_range::read_file_range(&file, offset, read_len, output)
}
