//! Runs the writer thread, which writes and syncs the pending records in group commits.

use std::{
    mem,
    num::NonZeroU32,
    sync::{Arc, atomic::Ordering::SeqCst, mpsc::SyncSender},
    time::{Duration, Instant},
};

use super::{
    CommitSequence, Definition, DefinitionChange, MAX_BUFFERED_BYTES, SharedState, StopMode,
    append::Chunk,
    compactor::CommitReport,
    data_directory::{Directory, FileKind, FileWriter},
    definitions::DefinitionsDatabase,
    record::{self, Record, SEGMENT_HEADER_LEN, SYNC_MARKER_LEN},
};
use crate::model::{
    error::{Error, Refusal, WithPath},
    resource_monitor::Alarm,
};

/// How long ack records are buffered so that they are written in batches. No reply waits for them.
const ACK_BATCH_DELAY: Duration = Duration::from_millis(50);
/// The interval between measurements of free disk space. Closing a segment also triggers one.
const FREE_SPACE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The maximum capacity of a write buffer that is reused for the next commit.
const MAX_REUSED_BUFFER_BYTES: usize = 32 << 20;
/// The interval between retries of a failed commit.
const RETRY_INTERVAL: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 500 });

/// The records of one group commit. Its definition changes are in
/// `PendingWrites::committing_changes`.
struct GroupCommit {
    chunks: Vec<Arc<Chunk>>,
    /// The encoded record that is written after the sync of `chunks`. `None` if `chunks` is empty.
    sync_marker: Option<Vec<u8>>,
    sequence: CommitSequence,
}

/// The state of the writer thread.
pub(super) struct Writer<'a> {
    shared: &'a SharedState,
    database: DefinitionsDatabase,
    /// The open segment's number and file. `None` before the first write and after a failed one.
    open_log: Option<(NonZeroU32, FileWriter<'a>)>,
    /// An empty buffer from the previous commit, which becomes the next write buffer.
    reusable_buffer: Vec<u8>,
    next_free_space_check_at: Instant,
}

impl<'a> Writer<'a> {
    pub(super) fn new(shared: &'a SharedState, database: DefinitionsDatabase) -> Self {
        Self {
            shared,
            database,
            open_log: None,
            reusable_buffer: Vec::new(),
            next_free_space_check_at: Instant::now(),
        }
    }

    /// Commits pending writes until a stop is requested, and returns the stop mode. Fails if a
    /// commit was still failing or a transaction was still open at the stop.
    pub(super) fn run(
        &mut self,
        report_sender: SyncSender<CommitReport>,
    ) -> Result<StopMode, Error> {
        loop {
            self.check_free_space();
            let mut pending = self.shared.pending.lock();
            if pending.stop_mode.is_none()
                && (!pending.needs_commit() || pending.has_partial_transaction())
            {
                let is_idle = !pending.has_ack_records();
                let timeout = if is_idle { FREE_SPACE_CHECK_INTERVAL } else { ACK_BATCH_DELAY };
                if self.shared.work_available.wait_for(&mut pending, timeout).timed_out() {
                    self.reusable_buffer = Vec::new();
                } else if is_idle && !pending.needs_commit() {
                    continue;
                }
            }
            let mut stop_mode = pending.stop_mode;
            match (pending.has_partial_transaction(), stop_mode) {
                (true, Some(_)) => {
                    let reason = "the broker stopped during an import or a delete; that change and \
                                  all unconfirmed work were discarded";
                    return Err(Refusal::internal(reason).into());
                }
                (true, None) => continue,
                (false, _) => {}
            }
            let mut report = CommitReport {
                ack_records: mem::take(&mut pending.ack_records),
                written_chunks: Vec::new(),
            };
            let mut dependent_ack_records = mem::take(&mut pending.dependent_ack_records);
            let mut removal_ack_records = mem::take(&mut pending.removal_ack_records);
            if pending.needs_commit() {
                let sync_marker = pending.take_chunks(mem::take(&mut self.reusable_buffer));
                pending.take_changes();
                let commit = GroupCommit {
                    chunks: pending.committing_chunks.clone(),
                    sync_marker,
                    sequence: pending.commit_sequence,
                };
                pending.commit_sequence += 1;
                let was_buffer_full =
                    self.shared.buffered_bytes.swap(0, SeqCst) > MAX_BUFFERED_BYTES;
                drop(pending);
                if was_buffer_full {
                    self.shared.pending_released.notify_all();
                    self.shared.progress_sender.send_replace(());
                }
                if let Err(error) = self.write_commit(&commit) {
                    let mut pending = self.shared.pending.lock();
                    pending.ack_records.append(&mut report.ack_records);
                    pending.dependent_ack_records.append(&mut dependent_ack_records);
                    pending.removal_ack_records.append(&mut removal_ack_records);
                    pending.rotate_segment();
                    drop(pending);
                    self.retry_commit(&commit, &error, &report_sender)?;
                    // Another iteration must store the ack records that are back in `pending`.
                    stop_mode = None;
                }
                report.written_chunks = self.release_chunks(commit.chunks);
            } else {
                drop(pending);
            }
            // Ack records are sent after the commit, so that none reaches the disk before the
            // records and definition changes that were submitted before it.
            report.ack_records.append(&mut dependent_ack_records);
            report.ack_records.append(&mut removal_ack_records);
            if !report.ack_records.is_empty() || !report.written_chunks.is_empty() {
                let _ = report_sender.send(report);
            }
            if let Some(stop_mode) = stop_mode {
                return Ok(stop_mode);
            }
        }
    }

    /// Writes and syncs the records of `commit`, and then finishes it.
    fn write_commit(&mut self, commit: &GroupCommit) -> Result<(), Error> {
        for chunk in &commit.chunks {
            self.write_chunk(chunk)?;
        }
        if let (Some((_, log_writer)), Some(_)) = (&mut self.open_log, &commit.sync_marker) {
            log_writer.sync()?;
        }
        self.finish_commit(commit)
    }

    /// Commits the definition changes, publishes the commit sequence and writes the sync marker.
    ///
    /// The records must be synced already, so that a queue's removal never precedes the copies of
    /// its dead letters. A crash between the two steps drops the records of a new queue. That is
    /// safe, because none was confirmed and no ack record has settled a dead letter's original.
    fn finish_commit(&mut self, commit: &GroupCommit) -> Result<(), Error> {
        self.commit_definitions()?;
        self.shared.synced_sequence.store(commit.sequence, SeqCst);
        self.shared.progress_sender.send_replace(());
        match (&mut self.open_log, &commit.sync_marker) {
            (Some((_, log_writer)), Some(sync_marker)) => log_writer.write(sync_marker),
            _ => Ok(()),
        }
    }

    /// Commits `PendingWrites::committing_changes`, and clears it on success.
    fn commit_definitions(&mut self) -> Result<(), Error> {
        let changes = self.shared.pending.lock().committing_changes.clone();
        if !changes.is_empty() {
            self.database.commit_changes(&self.shared.data_directory, &changes)?;
            self.shared.pending.lock().committing_changes = Arc::default();
        }
        Ok(())
    }

    /// During a write failure, commits the definition changes before the buffered records, so that
    /// deleting a queue frees disk space. Does nothing while a buffered record replaces a settled
    /// message, because the removal could delete the only stored copy of that message.
    fn commit_queue_removals(&mut self) {
        let mut pending = self.shared.pending.lock();
        if pending.removal_ack_records.is_empty()
            || pending.has_partial_transaction()
            || pending.replacement_sequence > self.shared.synced_sequence.load(SeqCst)
        {
            return;
        }
        pending.take_changes();
        let mut ack_records = mem::take(&mut pending.removal_ack_records);
        drop(pending);
        match self.commit_definitions() {
            Ok(()) => self.shared.pending.lock().ack_records.append(&mut ack_records),
            Err(error) => {
                tracing::debug!("cannot commit the removal of a queue: {error}");
                self.shared.pending.lock().removal_ack_records.append(&mut ack_records);
            }
        }
    }

    /// Raises the disk alarm and retries `commit` until it succeeds, or until it fails again after
    /// a stop request. Independent ack records still reach the compactor, so that consumers can
    /// free disk space.
    fn retry_commit(
        &mut self,
        commit: &GroupCommit,
        error: &Error,
        report_sender: &SyncSender<CommitReport>,
    ) -> Result<(), Error> {
        tracing::error!("{error}; publishers are blocked until the data directory is writable");
        self.close_failed_log();
        self.shared.resource_monitor.set_measured_alarm(Alarm::Disk, true);
        self.shared.set_failure_reason(Some(error.to_string()));
        let required_bytes: usize = commit.chunks.iter().map(|chunk| chunk.end_offset()).sum();
        let mut next_retry_at = Instant::now() + RETRY_INTERVAL;
        loop {
            let mut pending = self.shared.pending.lock();
            self.shared.work_available.wait_while_for(
                &mut pending,
                |pending| pending.stop_mode.is_none(),
                ACK_BATCH_DELAY,
            );
            let ack_records = pending.take_independent_ack_records();
            let is_stopping = pending.stop_mode.is_some();
            drop(pending);
            if !ack_records.is_empty() {
                let _ =
                    report_sender.send(CommitReport { ack_records, written_chunks: Vec::new() });
            }
            self.check_free_space();
            if !is_stopping && Instant::now() < next_retry_at {
                continue;
            }
            self.commit_queue_removals();
            if !is_stopping && self.shared.free_space.load(SeqCst) < required_bytes as u64 {
                next_retry_at = Instant::now() + RETRY_INTERVAL;
                continue;
            }
            let rewrite_result =
                commit.chunks.iter().try_for_each(|chunk| self.rewrite_segment(chunk));
            match rewrite_result.and_then(|()| self.finish_commit(commit)) {
                Ok(()) => break,
                Err(error) if is_stopping => return Err(error),
                Err(error) => {
                    tracing::debug!("the retry of commit {} failed: {error}", commit.sequence);
                }
            }
            self.close_failed_log();
            next_retry_at = Instant::now() + RETRY_INTERVAL;
        }
        tracing::warn!("the data directory is writable again");
        self.shared.set_failure_reason(None);
        self.next_free_space_check_at = Instant::now();
        Ok(())
    }

    /// Closes the open segment's file after a failed commit, and truncates its unsynced bytes.
    fn close_failed_log(&mut self) {
        if let Some((segment, log_writer)) = self.open_log.take()
            && let Err(error) = log_writer.discard_unsynced()
        {
            tracing::warn!("cannot truncate segment {segment} after a failed write: {error}");
        }
    }

    /// Writes the segment up to the end of `chunk` to a new file, because a failed sync cannot be
    /// retried: the kernel may have marked unwritten pages clean. Every record keeps its offset.
    fn rewrite_segment(&mut self, chunk: &Chunk) -> Result<(), Error> {
        let (data_directory, segment) = (&self.shared.data_directory, chunk.segment);
        let mut log_bytes = Vec::new();
        // The sync marker before `chunk.offset` was never synced, so it is encoded again.
        if let Some(synced_len) = chunk.offset.checked_sub(SYNC_MARKER_LEN) {
            log_bytes = data_directory.read_file(segment, FileKind::Log)?;
            let salt = record::decode_segment_salt(&log_bytes);
            let Some(salt) = salt.filter(|_| log_bytes.len() >= synced_len) else {
                let path = data_directory.get_path(segment, FileKind::Log);
                return Err(Error::Damaged { path, offset: 0 });
            };
            log_bytes.truncate(synced_len);
            Record::SyncMarker(salt).encode(segment, &mut log_bytes);
        }
        log_bytes.extend_from_slice(&chunk.bytes);
        self.open_log = Some((segment, data_directory.replace_log(segment, &log_bytes)?));
        Ok(())
    }

    /// Appends `chunk` to its segment's file, and creates that file if `chunk` starts the segment.
    fn write_chunk(&mut self, chunk: &Chunk) -> Result<(), Error> {
        if let Some((open_segment, log_writer)) = &mut self.open_log
            && *open_segment == chunk.segment
        {
            return log_writer.write(&chunk.bytes);
        }
        if chunk.offset > 0 {
            // The file was closed after a failed commit that contained only definition changes.
            return self.rewrite_segment(chunk);
        }
        // The previous segment is synced first, because only the newest may have a torn tail.
        if let Some((_, previous_log_writer)) = &mut self.open_log {
            previous_log_writer.truncate_and_sync()?;
            (self.open_log, self.next_free_space_check_at) = (None, Instant::now());
        }
        let (header, records) = chunk.bytes.split_at(SEGMENT_HEADER_LEN);
        let reusable_segment = self.shared.reusable_segments.lock().pop();
        let mut log_writer =
            self.shared.data_directory.create_log(chunk.segment, reusable_segment, header)?;
        log_writer.write(records)?;
        self.open_log = Some((chunk.segment, log_writer));
        Ok(())
    }

    /// Frees the committed `chunks`, and keeps one buffer for reuse. Returns the value of
    /// [`CommitReport::written_chunks`].
    fn release_chunks(&mut self, chunks: Vec<Arc<Chunk>>) -> Vec<(NonZeroU32, usize, u64)> {
        self.shared.pending.lock().committing_chunks.clear();
        let written_chunks = chunks
            .iter()
            .map(|chunk| (chunk.segment, chunk.end_offset(), chunk.expanded_len))
            .collect();
        let buffers = chunks.into_iter().filter_map(Arc::into_inner).map(|chunk| chunk.bytes);
        let buffers = buffers.filter(|buffer| buffer.capacity() <= MAX_REUSED_BUFFER_BYTES);
        self.reusable_buffer = buffers.max_by_key(Vec::capacity).unwrap_or_default();
        self.reusable_buffer.clear();
        written_chunks
    }

    /// Measures the free disk space if a measurement is due, and updates the disk alarm.
    fn check_free_space(&mut self) {
        if Instant::now() < self.next_free_space_check_at {
            return;
        }
        self.next_free_space_check_at = Instant::now() + FREE_SPACE_CHECK_INTERVAL;
        let root = &self.shared.data_directory.root;
        match fs4::available_space(root).with_path(root) {
            Ok(free_space) => {
                self.shared.free_space.store(free_space, SeqCst);
                let is_failed = self.shared.is_failed.load(SeqCst);
                self.shared.resource_monitor.set_measured_alarm(
                    Alarm::Disk,
                    is_failed || free_space < self.shared.min_free_space,
                );
            }
            Err(error) => tracing::warn!("cannot measure the free disk space: {error}"),
        }
    }

    /// Syncs the open segment and the directories, and then stores `stopped_cleanly: true`.
    pub(super) fn record_clean_stop(&mut self, in_doubt_below: u32) -> Result<(), Error> {
        if let Some((_, log_writer)) = &mut self.open_log {
            log_writer.truncate_and_sync()?;
        }
        let data_directory = &self.shared.data_directory;
        data_directory.sync_directory(Directory::Messages)?;
        data_directory.sync_directory(Directory::Manifest)?;
        let run = Definition::Run { stopped_cleanly: true, in_doubt_below, has_manifest: true };
        self.database.commit_changes(data_directory, &[DefinitionChange::Put(run)])
    }
}
