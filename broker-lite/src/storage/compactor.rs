//! Runs the compactor thread, which writes ack records, and deletes, indexes and compacts closed
//! segments.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use super::{
    AckRecord, SharedState,
    ack_records::{self, ACK_RECORD_LEN, SETTLED},
    data_directory::{DataDirectory, Directory, FileKind},
    record::{self, Record, SEGMENT_HEADER_LEN},
    segment::SegmentIndex,
};
use crate::model::error::Error;

/// A segment is indexed or compacted only after it has been idle for this long. That work is
/// wasted on a segment that consumers are draining, because it is deleted once it is empty.
const MIN_IDLE_TIME: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 1000 });
/// The maximum number of deleted segments whose files are kept for the writer to reuse.
const MAX_REUSABLE_FILES: usize = 3;
/// The reusable files are removed when no segment has been deleted for this long.
const REUSABLE_FILE_TIMEOUT: Duration = Duration::from_secs(1);
/// The minimum number of bytes that a compaction must free.
const MIN_RECLAIMED_BYTES: u64 = 16 << 10;

/// The writer's message to the compactor: the chunks that it synced, and the ack records to store.
#[derive(Debug)]
pub(super) struct CommitReport {
    /// For each chunk: its segment, the segment's new length, and the chunk's `expanded_len`.
    pub(super) written_chunks: Vec<(NonZeroU32, usize, u64)>,
    pub(super) ack_records: Vec<AckRecord>,
}

/// The space accounting and the maintenance state of one segment.
#[derive(Debug)]
pub(super) struct SegmentUsage {
    /// The length of the segment's log in bytes.
    log_len: u64,
    /// The sum of `expanded_len` over its unsettled records.
    live_bytes: u64,
    is_indexed: bool,
    /// Encoded ack records whose write failed and will be retried.
    unwritten_acks: Vec<u8>,
    /// The number of ack records that the last rewrite of the `.ack` file kept, plus the
    /// settlements since then. It is at most twice the number of message records.
    pub(super) base_ack_count: usize,
    /// The number of other ack records: one for each requeue since that rewrite.
    pub(super) requeue_ack_count: usize,
    /// Whether this thread has created the segment's manifest entry.
    is_in_manifest: bool,
    /// Whether its `.ack` file has changed since it was last synced.
    has_unsynced_acks: bool,
    /// Whether the log is corrupt. A corrupt log is never compacted or deleted.
    is_corrupt: bool,
    last_activity_at: Instant,
}

impl SegmentUsage {
    pub(super) fn new(log_len: usize, live_bytes: u64, is_indexed: bool) -> Self {
        Self {
            log_len: log_len as u64,
            live_bytes,
            is_indexed,
            unwritten_acks: Vec::new(),
            base_ack_count: 0,
            requeue_ack_count: 0,
            is_in_manifest: false,
            has_unsynced_acks: false,
            is_corrupt: false,
            last_activity_at: Instant::now(),
        }
    }

    /// Appends `unwritten_acks` to the segment's `.ack` file, and clears it on success.
    fn write_ack_records(
        &mut self,
        data_directory: &DataDirectory,
        segment: NonZeroU32,
    ) -> Result<(), Error> {
        ack_records::append_to_file(data_directory, segment, &self.unwritten_acks)?;
        self.unwritten_acks = Vec::new();
        Ok(())
    }

    /// Keeps only the latest ack record of each message, if the ack records of requeues exceed the
    /// others by [`MIN_RECLAIMED_BYTES`].
    fn compact_ack_records(
        &mut self,
        data_directory: &DataDirectory,
        segment: NonZeroU32,
    ) -> Result<(), Error> {
        if self.requeue_ack_count
            <= self.base_ack_count + MIN_RECLAIMED_BYTES as usize / ACK_RECORD_LEN
        {
            return Ok(());
        }
        if !self.unwritten_acks.is_empty() {
            // Writes to the file are failing, so only the buffer is compacted.
            let (states, _) = ack_records::decode_states(&self.unwritten_acks);
            self.unwritten_acks = ack_records::encode_states(&states);
            return Ok(());
        }
        let (states, _) = ack_records::read_states(data_directory, segment)?;
        ack_records::replace_file(data_directory, segment, &ack_records::encode_states(&states))?;
        (self.base_ack_count, self.requeue_ack_count) = (states.len(), 0);
        Ok(())
    }

    /// Whether the settled bytes exceed the live bytes by more than [`MIN_RECLAIMED_BYTES`].
    fn needs_compaction(&self) -> bool {
        self.live_bytes * 2 + MIN_RECLAIMED_BYTES < self.log_len
    }
}

/// The state of the compactor thread.
pub(super) struct Compactor<'a> {
    pub(super) shared: &'a SharedState,
    pub(super) segment_usages: BTreeMap<NonZeroU32, SegmentUsage>,
    /// The segment that the writer appends to, according to the last report.
    pub(super) open_segment: NonZeroU32,
    /// When a segment was last deleted, which starts [`REUSABLE_FILE_TIMEOUT`].
    pub(super) last_deletion_at: Instant,
}

impl Compactor<'_> {
    /// Applies reports and runs maintenance jobs until the writer drops its sender. Returns whether
    /// every ack record was synced at the end.
    pub(super) fn run(&mut self, report_receiver: &Receiver<CommitReport>) -> bool {
        let data_directory = &self.shared.data_directory;
        for (&segment, usage) in &mut self.segment_usages {
            log_if_error(usage.compact_ack_records(data_directory, segment));
        }
        let mut next_job_at = Instant::now();
        loop {
            let timeout = next_job_at.saturating_duration_since(Instant::now());
            match report_receiver.recv_timeout(timeout) {
                Ok(report) => self.apply_report(report),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if Instant::now() >= next_job_at {
                if self.last_deletion_at.elapsed() >= REUSABLE_FILE_TIMEOUT {
                    log_if_error(self.trim_reusable_files(0));
                }
                // Reports are applied after each job, which bounds the latency of ack records.
                let has_completed_job = self.run_next_job();
                report_receiver.try_iter().for_each(|report| self.apply_report(report));
                let delay = if has_completed_job { Duration::ZERO } else { MIN_IDLE_TIME / 4 };
                next_job_at = Instant::now() + delay;
            }
        }
        log_if_error(self.trim_reusable_files(0));
        let mut are_acks_synced = true;
        for (&segment, usage) in &mut self.segment_usages {
            if usage.has_unsynced_acks {
                let sync_result = usage
                    .write_ack_records(data_directory, segment)
                    .and_then(|()| data_directory.open_for_append(segment, FileKind::Acks)?.sync());
                are_acks_synced &= log_if_error(sync_result);
            }
        }
        are_acks_synced
    }

    /// Updates the usage of each segment in the report, and writes the ack records. An error must
    /// not end this early, because a segment whose `live_bytes` is too low is deleted prematurely.
    fn apply_report(&mut self, report: CommitReport) {
        let CommitReport { written_chunks, ack_records: mut acks } = report;
        let (data_directory, now) = (&self.shared.data_directory, Instant::now());
        for (segment, log_len, expanded_len) in written_chunks {
            let usage = self
                .segment_usages
                .entry(segment)
                .or_insert_with(|| SegmentUsage::new(0, 0, false));
            (usage.log_len, usage.last_activity_at) = (log_len as u64, now);
            usage.live_bytes += expanded_len;
            // After a failure, the next report or the next start creates the manifest entry.
            usage.is_in_manifest =
                usage.is_in_manifest || data_directory.add_to_manifest(segment).is_ok();
            let previous_segment = std::mem::replace(&mut self.open_segment, segment);
            log_if_error(self.delete_segment_if_empty(previous_segment));
        }
        acks.sort_by_key(|ack| ack.location.segment);
        for segment_acks in
            acks.chunk_by(|left, right| left.location.segment == right.location.segment)
        {
            let segment = segment_acks[0].location.segment;
            let Some(usage) = self.segment_usages.get_mut(&segment) else { continue };
            let settlements = segment_acks.iter().filter(|ack| ack.state == SETTLED);
            let settled_count = settlements.clone().count();
            usage.base_ack_count += settled_count;
            usage.requeue_ack_count += segment_acks.len() - settled_count;
            usage.live_bytes -=
                settlements.map(|ack| u64::from(ack.location.expanded_len)).sum::<u64>();
            (usage.has_unsynced_acks, usage.last_activity_at) = (true, now);
            log_if_error(self.delete_segment_if_empty(segment));

            let Some(usage) = self.segment_usages.get_mut(&segment) else { continue };
            let was_failing = !usage.unwritten_acks.is_empty();
            for ack in segment_acks {
                ack_records::encode_record(ack.location.id, ack.state, &mut usage.unwritten_acks);
            }
            let write_result = usage.write_ack_records(data_directory, segment);
            if !was_failing {
                log_if_error(write_result);
            }
            log_if_error(usage.compact_ack_records(data_directory, segment));
        }
    }

    /// Deletes `segment` if it is closed and has no unsettled record. Its log becomes reusable.
    fn delete_segment_if_empty(&mut self, segment: NonZeroU32) -> Result<(), Error> {
        let is_empty = |usage: &SegmentUsage| usage.live_bytes == 0 && !usage.is_corrupt;
        if segment == self.open_segment || !self.segment_usages.get(&segment).is_some_and(is_empty)
        {
            return Ok(());
        }
        let data_directory = &self.shared.data_directory;
        data_directory.remove_from_manifest(segment)?;
        // The log is removed before the `.ack` file, without which its messages would be restored.
        let mut relocation_tables = self.shared.relocation_tables.write();
        data_directory.rename_file((segment, FileKind::Log), (segment, FileKind::TemporaryLog))?;
        relocation_tables.remove(&segment);
        drop(relocation_tables);
        self.segment_usages.remove(&segment);
        self.shared.reusable_segments.lock().push(segment);
        self.last_deletion_at = Instant::now();
        self.trim_reusable_files(MAX_REUSABLE_FILES)?;
        data_directory.remove_file(segment, FileKind::Acks)?;
        data_directory.remove_file(segment, FileKind::Index)
    }

    /// Removes the reusable files in excess of `max_count`.
    fn trim_reusable_files(&self, max_count: usize) -> Result<(), Error> {
        let mut reusable_segments = self.shared.reusable_segments.lock();
        let retained_count = max_count.min(reusable_segments.len());
        let excess_segments = reusable_segments.split_off(retained_count);
        drop(reusable_segments);
        excess_segments.into_iter().try_for_each(|segment| {
            self.shared.data_directory.remove_file(segment, FileKind::TemporaryLog)
        })
    }

    /// Runs one maintenance job on the oldest idle segment that needs one. Returns whether a job
    /// was completed.
    fn run_next_job(&mut self) -> bool {
        let candidate = self.segment_usages.iter_mut().find(|(segment, usage)| {
            let is_closed = **segment != self.open_segment;
            let needs_maintenance = usage.needs_compaction()
                || is_closed && (!usage.is_indexed || usage.live_bytes == 0);
            (needs_maintenance && !usage.is_corrupt || !usage.unwritten_acks.is_empty())
                && usage.last_activity_at.elapsed() >= MIN_IDLE_TIME
        });
        let Some((&segment, usage)) = candidate else { return false };
        let result = if !usage.unwritten_acks.is_empty() {
            usage.write_ack_records(&self.shared.data_directory, segment)
        } else if segment == self.open_segment {
            self.shared.close_segment(segment);
            return false;
        } else if usage.live_bytes == 0 {
            self.delete_segment_if_empty(segment)
        } else if usage.needs_compaction() {
            self.compact_segment(segment)
        } else {
            self.index_segment(segment)
        };
        if let (Err(error), Some(usage)) = (&result, self.segment_usages.get_mut(&segment)) {
            usage.is_corrupt |= matches!(error, Error::Damaged { .. });
            usage.last_activity_at = Instant::now();
        }
        log_if_error(result)
    }

    /// Scans a closed segment, and writes its `.idx` file.
    fn index_segment(&mut self, segment: NonZeroU32) -> Result<(), Error> {
        let data_directory = &self.shared.data_directory;
        let log_bytes = data_directory.read_file(segment, FileKind::Log)?;
        SegmentIndex::scan_closed_segment(data_directory, segment, &log_bytes)?
            .write_file(data_directory, segment)?;
        self.segment_usages.entry(segment).and_modify(|usage| usage.is_indexed = true);
        Ok(())
    }

    /// Rewrites a segment with only its unsettled records, which keep their ids.
    fn compact_segment(&mut self, segment: NonZeroU32) -> Result<(), Error> {
        let data_directory = &self.shared.data_directory;
        let old_log = data_directory.read_file(segment, FileKind::Log)?;
        let (states, _) = ack_records::read_states(data_directory, segment)?;
        let old_index = SegmentIndex::scan_closed_segment(data_directory, segment, &old_log)?;
        let mut new_log = old_log.get(..SEGMENT_HEADER_LEN).unwrap_or_default().to_vec();
        let (mut new_index, mut new_acks) = (SegmentIndex::default(), Vec::new());
        for (entry, offset) in old_index.records {
            match states.get(&entry.id) {
                Some(&SETTLED) => continue,
                Some(&redelivery_count) => {
                    ack_records::encode_record(entry.id, redelivery_count, &mut new_acks);
                }
                None => {}
            }
            let Some(message) = record::resolve_message(segment, &old_log, offset) else {
                let path = data_directory.get_path(segment, FileKind::Log);
                return Err(Error::Damaged { path, offset: offset.into() });
            };
            new_index.records.push((entry, new_log.len() as u32));
            Record::Message(entry, message).encode(segment, &mut new_log);
        }
        new_index.valid_len = new_log.len();

        data_directory.remove_file(segment, FileKind::Index)?;
        data_directory.write_temporary_file(segment, FileKind::TemporaryLog, &new_log)?;
        let mut relocation_tables = self.shared.relocation_tables.write();
        data_directory.rename_file((segment, FileKind::TemporaryLog), (segment, FileKind::Log))?;
        relocation_tables.entry(segment).or_default().replace_offsets(new_index.list_relocations());
        drop(relocation_tables);
        let live_bytes =
            new_index.records.iter().map(|(entry, _)| u64::from(entry.expanded_len)).sum();
        let usage = SegmentUsage {
            has_unsynced_acks: true,
            base_ack_count: new_acks.len() / ACK_RECORD_LEN,
            ..SegmentUsage::new(new_log.len(), live_bytes, true)
        };
        self.segment_usages.insert(segment, usage);

        // The old ack records must remain until a crash can no longer undo the rename of the log.
        data_directory.sync_directory(Directory::Messages)?;
        ack_records::replace_file(data_directory, segment, &new_acks)?;
        new_index.write_file(data_directory, segment)
    }
}

/// Logs the error in `result`, and returns whether it is `Ok`. A failed maintenance operation loses
/// no message, so the compactor continues.
fn log_if_error(result: Result<(), Error>) -> bool {
    result.inspect_err(|error| tracing::error!("storage maintenance failed: {error}")).is_ok()
}
