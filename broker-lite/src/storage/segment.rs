//! Builds a segment's index by scanning its log, and stores it so that a start can skip the scan.

use std::{fs, num::NonZeroU32};

use super::{
    data_directory::{DataDirectory, FileKind},
    record::{self, IndexEntry, Record, SEGMENT_HEADER_LEN},
};
use crate::model::error::{Error, WithPath};

/// The message and link records of one segment.
#[derive(Debug, Default)]
pub(super) struct SegmentIndex {
    /// Each record's index entry, and its current offset in the log.
    pub(super) records: Vec<(IndexEntry, u32)>,
    /// The offset at which the valid records end, or 0 if the segment header is invalid.
    pub(super) valid_len: usize,
}

impl SegmentIndex {
    /// The length of one element of `records` in the `.idx` file.
    const ROW_LEN: usize = IndexEntry::ENCODED_LEN + 4;

    /// Indexes `log_bytes` up to the first record that is incomplete or fails its checksum.
    pub(super) fn scan_log(segment: NonZeroU32, log_bytes: &[u8]) -> Self {
        let mut index = Self::default();
        if record::decode_segment_salt(log_bytes).is_some() {
            index.valid_len = SEGMENT_HEADER_LEN;
            while let Some((record, record_len)) =
                Record::decode(segment, &log_bytes[index.valid_len..])
            {
                if let Record::Message(entry, _) | Record::Link(entry, _) = record {
                    index.records.push((entry, index.valid_len as u32));
                }
                index.valid_len += record_len;
            }
        }
        index
    }

    /// Indexes a closed segment. It was synced in full, so any invalid record is corruption.
    pub(super) fn scan_closed_segment(
        data_directory: &DataDirectory,
        segment: NonZeroU32,
        log_bytes: &[u8],
    ) -> Result<Self, Error> {
        let index = Self::scan_log(segment, log_bytes);
        if index.valid_len < log_bytes.len().max(SEGMENT_HEADER_LEN) {
            return Err(index.create_corruption_error(data_directory, segment));
        }
        Ok(index)
    }

    /// Indexes the segment that was open in the previous run, and truncates its torn tail. Fails if
    /// an invalid record precedes a sync marker. Removes the log if its header was never synced.
    pub(super) fn recover_newest_segment(
        data_directory: &DataDirectory,
        segment: NonZeroU32,
    ) -> Result<Self, Error> {
        let log_bytes = data_directory.read_file(segment, FileKind::Log)?;
        let index = Self::scan_log(segment, &log_bytes);
        let invalid_tail = &log_bytes[index.valid_len..];
        let was_tail_synced = match record::decode_segment_salt(&log_bytes) {
            Some(salt) => {
                let mut sync_marker = Vec::new();
                Record::SyncMarker(salt).encode(segment, &mut sync_marker);
                invalid_tail.windows(sync_marker.len()).any(|window| window == sync_marker)
            }
            // The header is synced before any record is written.
            None => log_bytes.len() > SEGMENT_HEADER_LEN,
        };
        if was_tail_synced {
            return Err(index.create_corruption_error(data_directory, segment));
        }
        if !invalid_tail.is_empty() {
            let path = data_directory.get_path(segment, FileKind::Log);
            tracing::info!(
                "truncating {} unsynced bytes from {}",
                invalid_tail.len(),
                path.display()
            );
        }
        match index.valid_len {
            0 => {
                data_directory.remove_from_manifest(segment)?;
                data_directory.remove_file(segment, FileKind::Log)?;
            }
            valid_len => data_directory.truncate_file(segment, FileKind::Log, valid_len)?,
        }
        Ok(index)
    }

    /// Creates the error for an invalid record at `valid_len`.
    fn create_corruption_error(
        &self,
        data_directory: &DataDirectory,
        segment: NonZeroU32,
    ) -> Error {
        let path = data_directory.get_path(segment, FileKind::Log);
        Error::Damaged { path, offset: self.valid_len as u64 }
    }

    /// Reads the segment's `.idx` file. Returns `None` if it is missing, fails its checksum, or
    /// does not match the length of the log.
    pub(super) fn read_file(
        data_directory: &DataDirectory,
        segment: NonZeroU32,
    ) -> Result<Option<Self>, Error> {
        let index_bytes = data_directory.read_file(segment, FileKind::Index)?;
        let Some((log_len_bytes, rows)) =
            record::verify_checksum(&index_bytes).and_then(<[u8]>::split_first_chunk)
        else {
            return Ok(None);
        };
        let log_len = u64::from_le_bytes(*log_len_bytes);
        let log_path = data_directory.get_path(segment, FileKind::Log);
        if fs::metadata(&log_path).with_path(&log_path)?.len() != log_len {
            return Ok(None);
        }
        let records = rows.as_chunks::<{ Self::ROW_LEN }>().0.iter().map(|row| {
            let &[ref entry_bytes @ .., byte_0, byte_1, byte_2, byte_3] = row;
            (IndexEntry::decode(entry_bytes), u32::from_le_bytes([byte_0, byte_1, byte_2, byte_3]))
        });
        Ok(Some(Self { records: records.collect(), valid_len: log_len as usize }))
    }

    /// Writes the segment's `.idx` file. It is not synced, because an invalid index is rebuilt.
    pub(super) fn write_file(
        &self,
        data_directory: &DataDirectory,
        segment: NonZeroU32,
    ) -> Result<(), Error> {
        let mut index_bytes = Vec::with_capacity(8 + self.records.len() * Self::ROW_LEN);
        index_bytes.extend_from_slice(&(self.valid_len as u64).to_le_bytes());
        for (entry, offset) in &self.records {
            index_bytes.extend_from_slice(&entry.encode());
            index_bytes.extend_from_slice(&offset.to_le_bytes());
        }
        data_directory.remove_file(segment, FileKind::Index)?;
        let mut file_writer = data_directory.open_for_append(segment, FileKind::Index)?;
        file_writer.write(&record::prepend_checksum(&index_bytes))
    }

    /// Returns the id and offset of every record if compaction has moved any record. Otherwise the
    /// result is empty.
    pub(super) fn list_relocations(&self) -> Vec<(u32, u32)> {
        let offsets_by_id = self.records.iter().map(|(entry, offset)| (entry.id, *offset));
        if offsets_by_id.clone().all(|(id, offset)| id == offset) {
            Vec::new()
        } else {
            offsets_by_id.collect()
        }
    }
}
