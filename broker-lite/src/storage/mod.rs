//! Persists the definitions in redb, and the messages of all queues in one segmented log.
//!
//! A task appends records to a shared buffer and receives a [`CommitSequence`]. The writer thread
//! writes and syncs the buffer as one group commit, and then publishes that commit sequence. The
//! compactor thread stores ack records and reclaims disk space.
//! docs/storage.md specifies the file formats.

mod ack_records;
mod append;
mod compactor;
mod data_directory;
mod definition_record;
mod definitions;
mod file_range;
mod limit_record;
mod policy_record;
mod read;
mod record;
mod recover;
mod segment;
#[cfg(test)]
mod tests;
mod transaction;
mod writer;

use std::{
    fs::File,
    io,
    num::NonZeroU32,
    panic::{self, AssertUnwindSafe},
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::watch;

pub(crate) use self::{
    ack_records::AckRecord,
    append::{Appender, StopMode},
    definitions::{Definition, DefinitionChange},
    file_range::allow_blocking_reads,
    read::SegmentReader,
    record::{QueuePosition, RecordLocation},
    recover::RecoveredMessage,
    transaction::DefinitionsTransaction,
};
use self::{
    append::PendingWrites, compactor::Compactor, data_directory::DataDirectory,
    definitions::DefinitionsDatabase, read::RelocationTable, writer::Writer,
};
use crate::model::{
    error::{Error, Refusal, WithPath},
    resource_monitor::{Alarm, ResourceMonitor},
};

/// The number of a group commit. The first commit is 1, so 0 is always synced.
pub(crate) type CommitSequence = u64;

/// The backpressure threshold: publishers wait while more bytes than this are buffered.
const MAX_BUFFERED_BYTES: usize = 8 << 20;
/// The maximum time for which one call of [`Store::block_until_capacity`] blocks its thread.
const BLOCKING_WAIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stop waits for open transactions, such as an import's, before it discards them.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of commit reports that the writer may queue for the compactor before it blocks.
const REPORT_CHANNEL_CAPACITY: usize = 4096;

/// The state that the [`Store`], the writer thread and the compactor thread share.
#[derive(Debug)]
struct SharedState {
    data_directory: DataDirectory,
    pending: Mutex<PendingWrites>,
    /// Wakes the writer when `pending` changes.
    work_available: Condvar,
    /// Notified when the writer takes more than [`MAX_BUFFERED_BYTES`], or a transaction ends.
    pending_released: Condvar,
    /// The number of record bytes in `pending`, readable without its lock.
    buffered_bytes: AtomicUsize,
    /// The sequence of the last commit that was synced.
    synced_sequence: AtomicU64,
    /// The sequence of the commit that contains the last definition change.
    last_change_sequence: AtomicU64,
    /// Set while a failed commit is being retried, and after the writer has exited.
    failure_reason: Mutex<Option<String>>,
    /// Whether `failure_reason` is set, readable without its lock.
    is_failed: AtomicBool,
    /// Set if the writer or the compactor has panicked. Only a restart recovers from that.
    panic_message: OnceLock<String>,
    /// Notified when `synced_sequence` or `is_failed` changes, or backpressure ends.
    progress_sender: watch::Sender<()>,
    /// The current record offsets of each compacted segment.
    relocation_tables: RwLock<HashMap<NonZeroU32, RelocationTable>>,
    /// Deleted segments whose temporary files the writer may reuse. Overwriting allocated blocks
    /// is much faster than allocating new ones.
    reusable_segments: Mutex<Vec<NonZeroU32>>,
    resource_monitor: Arc<ResourceMonitor>,
    /// The free disk space in bytes at the last measurement.
    free_space: AtomicU64,
    /// The disk alarm is raised while `free_space` is below this number of bytes.
    min_free_space: u64,
}

impl SharedState {
    /// Updates `buffered_bytes` from `pending`, and wakes the writer.
    fn notify_writer(&self, pending: &PendingWrites) {
        self.buffered_bytes.store(pending.count_buffered_bytes(), SeqCst);
        self.work_available.notify_one();
    }

    /// Starts a new segment if `segment` is the open one, so that `segment` can be compacted.
    fn close_segment(&self, segment: NonZeroU32) {
        let mut pending = self.pending.lock();
        if pending.is_accepting && pending.open_segment() == segment {
            pending.rotate_segment();
            self.notify_writer(&pending);
        }
    }

    fn set_failure_reason(&self, failure_reason: Option<String>) {
        let is_failed = failure_reason.is_some();
        *self.failure_reason.lock() = failure_reason;
        self.is_failed.store(is_failed, SeqCst);
        self.progress_sender.send_replace(());
    }

    /// Rejects further writes, and tells the writer to exit. The first `stop_mode` takes effect.
    fn request_stop(&self, pending: &mut PendingWrites, stop_mode: StopMode) {
        pending.is_accepting = false;
        pending.stop_mode.get_or_insert(stop_mode);
        self.notify_writer(pending);
    }

    /// Runs a storage thread's `body`. If it panics, stops the store and returns `None`.
    fn catch_panic<T>(&self, thread_name: &str, body: impl FnOnce() -> T) -> Option<T> {
        let payload = match panic::catch_unwind(AssertUnwindSafe(body)) {
            Ok(output) => return Some(output),
            Err(payload) => payload,
        };
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let message = format!("the storage {thread_name} panicked ({text}); restart the broker");
        tracing::error!("{message}");
        self.panic_message.get_or_init(|| message);
        self.request_stop(&mut self.pending.lock(), StopMode::Abrupt);
        None
    }
}

/// The handle of an open data directory and of its storage threads.
#[derive(Debug)]
pub(crate) struct Store {
    shared: Arc<SharedState>,
    /// Messages in segments with a lower number may have been delivered before a crash.
    in_doubt_below: AtomicU32,
    /// Whether the previous run maintained the manifest. Otherwise its entries may be stale.
    has_manifest: AtomicBool,
    /// The database and the directory's lock file, until [`start`](Self::start) moves them to the
    /// writer thread.
    writer_resources: Mutex<Option<(DefinitionsDatabase, File)>>,
    /// The thread returns the lock file, so the directory stays locked until [`stop`](Self::stop).
    writer_thread: Mutex<Option<JoinHandle<WriterExit>>>,
    last_read_failure_log_time: Mutex<Option<Instant>>,
}

/// The writer's result, and the data directory's lock file.
type WriterExit = (Result<(), Error>, File);

impl Store {
    /// Opens and locks the data directory at `root`. Also returns the stored definitions, each
    /// after those that it refers to; they are empty only in a new directory. The store ignores
    /// all writes until [`start`](Self::start).
    pub(crate) fn open(
        root: &Path,
        resource_monitor: Arc<ResourceMonitor>,
        min_free_space: u64,
    ) -> Result<(Self, Vec<Definition>), Error> {
        let (data_directory, lock_file) = DataDirectory::open(root)?;
        let newest_segment = data_directory.list_files()?.last().map(|(segment, _)| *segment);
        let next_segment = newest_segment
            .map_or(Some(NonZeroU32::MIN), |segment| segment.checked_add(1))
            .ok_or(io::Error::other("the 32-bit segment numbers are exhausted"))
            .with_path(root)?;
        let (database, definitions) =
            DefinitionsDatabase::open(&data_directory, newest_segment.is_some())?;
        let in_doubt_below = match definitions.first() {
            // Segment numbers restart at 1 if all segment files have been removed.
            Some(Definition::Run { stopped_cleanly: true, in_doubt_below, .. }) => {
                next_segment.get().min(*in_doubt_below)
            }
            None if newest_segment.is_some() => {
                // Recovery would settle every message, because no queue would match its queue id.
                let cause = "the definitions are missing, but the data directory contains segments";
                return Err(io::Error::other(cause)).with_path(DefinitionsDatabase::get_path(root));
            }
            _ => next_segment.get(),
        };
        let shared = Arc::new(SharedState {
            data_directory,
            pending: Mutex::new(PendingWrites::new(next_segment)?),
            work_available: Condvar::new(),
            pending_released: Condvar::new(),
            buffered_bytes: 0.into(),
            synced_sequence: 0.into(),
            last_change_sequence: 0.into(),
            failure_reason: Mutex::default(),
            is_failed: false.into(),
            panic_message: OnceLock::new(),
            progress_sender: watch::Sender::new(()),
            relocation_tables: RwLock::default(),
            reusable_segments: Mutex::default(),
            resource_monitor,
            free_space: fs4::available_space(root).with_path(root)?.into(),
            min_free_space,
        });
        let has_manifest =
            matches!(definitions.first(), Some(Definition::Run { has_manifest: true, .. }));
        let store = Self {
            shared,
            in_doubt_below: in_doubt_below.into(),
            has_manifest: has_manifest.into(),
            writer_resources: Mutex::new(Some((database, lock_file))),
            writer_thread: Mutex::new(None),
            last_read_failure_log_time: Mutex::new(None),
        };
        Ok((store, definitions))
    }

    /// Like [`open`](Self::open), for a store that was stopped. Commit sequences keep increasing.
    pub(crate) fn reopen(&self) -> Result<Vec<Definition>, Error> {
        self.check_not_panicked()?;
        let shared = &self.shared;
        let (root, resource_monitor) =
            (&shared.data_directory.root, shared.resource_monitor.clone());
        let (opened, definitions) = Self::open(root, resource_monitor, shared.min_free_space)?;
        let (mut pending, mut opened_pending) =
            (shared.pending.lock(), opened.shared.pending.lock());
        opened_pending.commit_sequence = pending.commit_sequence + 1;
        std::mem::swap(&mut *pending, &mut *opened_pending);
        drop((pending, opened_pending));
        shared.buffered_bytes.store(0, SeqCst);
        shared.relocation_tables.write().clear();
        shared.reusable_segments.lock().clear();
        shared.set_failure_reason(None);
        self.in_doubt_below.store(opened.in_doubt_below.into_inner(), SeqCst);
        self.has_manifest.store(opened.has_manifest.into_inner(), SeqCst);
        *self.writer_resources.lock() = opened.writer_resources.into_inner();
        Ok(definitions)
    }

    /// Passes each unsettled message to `restore_message`, commits the changes that
    /// `save_initial_definitions` saves, and starts the writer and compactor threads.
    pub(crate) fn start(
        &self,
        restore_message: impl FnMut(RecoveredMessage) -> bool,
        save_initial_definitions: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some((mut database, lock_file)) = self.writer_resources.lock().take() else {
            return Ok(());
        };
        let segment_usages = recover::recover_segments(
            &self.shared,
            self.has_manifest.load(SeqCst),
            restore_message,
        )?;
        // The version follows recovery, so that a failed recovery leaves the format unchanged, and
        // precedes every new row. Each start writes it, as a killed one may have left it unsynced.
        self.shared.data_directory.write_format_version(&lock_file)?;
        let (shared, in_doubt_below) = (self.shared.clone(), self.in_doubt_below.load(SeqCst));
        let open_segment = shared.pending.lock().open_segment();
        shared.pending.lock().is_accepting = true;
        self.save_definition_change(DefinitionChange::Put(Definition::Run {
            stopped_cleanly: false,
            in_doubt_below,
            has_manifest: true,
        }));
        save_initial_definitions()?;
        // This commit precedes the first segment, because `open` rejects a directory that has
        // segments but no definitions.
        let changes = std::mem::take(&mut shared.pending.lock().changes);
        database.commit_changes(&shared.data_directory, &changes)?;

        let thread_body = move || {
            let (report_sender, report_receiver) = mpsc::sync_channel(REPORT_CHANNEL_CAPACITY);
            let shared = &*shared;
            let mut compactor = Compactor {
                shared,
                segment_usages,
                open_segment,
                last_deletion_at: Instant::now(),
            };
            let run_compactor =
                move || shared.catch_panic("compactor", || compactor.run(&report_receiver));
            let run_threads = || {
                thread::scope(|scope| {
                    let compactor_thread = thread::Builder::new()
                        .name("leveret-compactor".into())
                        .spawn_scoped(scope, run_compactor)
                        .map_err(Error::Thread)?;
                    let mut writer = Writer::new(shared, database);
                    let run_writer = || {
                        let stop_mode = writer.run(report_sender)?;
                        let are_acks_synced = matches!(compactor_thread.join(), Ok(Some(true)));
                        if are_acks_synced && stop_mode == StopMode::Clean {
                            writer.record_clean_stop(in_doubt_below)?;
                        }
                        Ok(())
                    };
                    shared.catch_panic("writer", run_writer).unwrap_or(Ok(()))
                })
            };
            let mut result = run_threads();
            if let Some(message) = shared.panic_message.get() {
                shared.resource_monitor.set_measured_alarm(Alarm::Disk, true);
                result = Err(Refusal::internal(message).into());
            }
            let error_text = result.as_ref().err().map(Error::to_string);
            let failure_reason = error_text.unwrap_or_else(|| "the broker has stopped".into());
            shared.set_failure_reason(Some(failure_reason));
            (result, lock_file)
        };
        let writer_thread = thread::Builder::new().name("leveret-writer".into()).spawn(thread_body);
        *self.writer_thread.lock() = Some(writer_thread.map_err(Error::Thread)?);
        Ok(())
    }

    /// Commits the pending writes, joins the storage threads and unlocks the data directory. Blocks
    /// until that is done, and fails if any pending write was discarded.
    pub(crate) fn stop(&self, stop_mode: StopMode) -> Result<(), Error> {
        let has_open_transaction = |pending: &mut PendingWrites| {
            pending.is_accepting && pending.open_transaction_count > 0
        };
        // The wait and the request share one guard, so that no transaction begins between them.
        let mut pending = self.shared.pending.lock();
        self.shared.pending_released.wait_while_for(
            &mut pending,
            has_open_transaction,
            TRANSACTION_TIMEOUT,
        );
        self.shared.request_stop(&mut pending, stop_mode);
        drop(pending);
        self.writer_resources.lock().take();
        let Some(writer_thread) = self.writer_thread.lock().take() else { return Ok(()) };
        let (result, _lock_file) = writer_thread
            .join()
            .map_err(|_| Error::Thread(io::Error::other("the storage writer thread panicked")))?;
        result
    }

    /// Makes every wait for a sync fail with `error`, after a reopened store has failed to start.
    pub(crate) fn mark_failed(&self, error: &Error) {
        self.shared.set_failure_reason(Some(error.to_string()));
    }

    /// Fails if a storage thread has panicked, after which the disk alarm never clears.
    pub(crate) fn check_not_panicked(&self) -> Result<(), Refusal> {
        self.shared.panic_message.get().map_or(Ok(()), |message| Err(Refusal::internal(message)))
    }

    /// Locks the write buffer for a series of appends.
    pub(crate) fn lock_appender(&self) -> Appender<'_> {
        Appender { shared: &self.shared, pending: self.shared.pending.lock() }
    }

    /// Adds `change` to the next commit. It is ignored before `start`, and discarded after `stop`.
    pub(crate) fn save_definition_change(&self, change: DefinitionChange) {
        let mut pending = self.shared.pending.lock();
        if pending.is_accepting {
            pending.changes.push(change);
            self.shared.last_change_sequence.store(pending.commit_sequence, SeqCst);
            self.shared.notify_writer(&pending);
        } else if pending.stop_mode.is_some() {
            pending.discarded_changes.push(change);
            // The writer may still sync the current commit sequence, but never the one after it.
            self.shared.last_change_sequence.store(pending.commit_sequence + 1, SeqCst);
        }
    }

    /// Returns the commit sequence that the reply to an operation on the queue or exchange `name`
    /// must wait for. During a write failure it is 0 unless that resource has an unsynced change,
    /// so that consumers can redeclare their queues and drain them.
    pub(crate) fn get_reply_commit_sequence(&self, vhost: &str, name: &str) -> CommitSequence {
        if self.is_failed() {
            let pending = self.shared.pending.lock();
            let mut unsynced_changes = pending
                .committing_changes
                .iter()
                .chain(&pending.changes)
                .chain(&pending.discarded_changes);
            if !unsynced_changes.any(|change| change.affects_resource(vhost, name)) {
                return 0;
            }
        }
        self.shared.last_change_sequence.load(SeqCst)
    }

    /// Drains `ack_records` into the write buffer. They are not stored until `dependency`, the
    /// commit of the records that replace their messages, is synced. If `is_queue_deleted`, they
    /// also wait for the commit of the queue's removal, which must be saved already or belong to an
    /// open transaction.
    pub(crate) fn submit_ack_records(
        &self,
        ack_records: &mut Vec<AckRecord>,
        dependency: CommitSequence,
        is_queue_deleted: bool,
    ) {
        let mut pending = self.shared.pending.lock();
        if !pending.is_accepting {
            return ack_records.clear();
        }
        if !pending.has_ack_records() {
            self.shared.work_available.notify_one();
        }
        pending.replacement_sequence = pending.replacement_sequence.max(dependency);
        if is_queue_deleted {
            pending.removal_ack_records.append(ack_records);
        } else if dependency > self.shared.synced_sequence.load(SeqCst) {
            pending.dependent_ack_records.append(ack_records);
        } else {
            pending.ack_records.append(ack_records);
        }
    }

    /// Waits while more than [`MAX_BUFFERED_BYTES`] are buffered, unless writes are failing. It
    /// returns when the writer takes the buffer, so the next one fills during the sync.
    pub(crate) async fn wait_for_capacity(&self) {
        let is_buffer_full =
            || self.shared.buffered_bytes.load(SeqCst) > MAX_BUFFERED_BYTES && !self.is_failed();
        if is_buffer_full() {
            // The sender outlives this borrow, so the wait cannot fail.
            let _ = self.shared.progress_sender.subscribe().wait_for(|()| !is_buffer_full()).await;
        }
    }

    /// The blocking form of [`Self::wait_for_capacity`], for long operations that cannot await. Its
    /// threshold is four times as high, so that it rarely blocks.
    pub(crate) fn block_until_capacity(&self) {
        let is_buffer_full = |pending: &mut PendingWrites| {
            let is_writing = pending.is_accepting && !pending.has_partial_transaction();
            is_writing
                && !self.is_failed()
                && pending.count_buffered_bytes() > 4 * MAX_BUFFERED_BYTES
        };
        self.shared.pending_released.wait_while_for(
            &mut self.shared.pending.lock(),
            is_buffer_full,
            BLOCKING_WAIT_TIMEOUT,
        );
    }

    /// Fails if writes are failing and more than [`MAX_BUFFERED_BYTES`] are buffered. The error is
    /// the commit sequence whose sync empties that buffer.
    pub(crate) fn check_retry_buffer_capacity(&self) -> Result<(), CommitSequence> {
        if !self.is_failed() {
            return Ok(());
        }
        let pending = self.shared.pending.lock();
        if pending.count_buffered_bytes() > MAX_BUFFERED_BYTES {
            return Err(pending.commit_sequence);
        }
        Ok(())
    }

    /// Whether writes are failing or the writer has exited.
    #[inline]
    fn is_failed(&self) -> bool {
        self.shared.is_failed.load(SeqCst)
    }

    /// The last synced commit sequence, and whether writes are failing or the writer has exited.
    #[inline]
    pub(crate) fn sync_progress(&self) -> (CommitSequence, bool) {
        let is_failed = self.is_failed();
        (self.shared.synced_sequence.load(SeqCst), is_failed)
    }

    /// Returns a receiver that is notified when [`Self::sync_progress`] changes.
    pub(crate) fn watch_sync_progress(&self) -> watch::Receiver<()> {
        self.shared.progress_sender.subscribe()
    }

    /// Waits until `commit_sequence` is synced. Fails if a write fails or the store stops first.
    pub(crate) async fn wait_until_synced(
        &self,
        commit_sequence: CommitSequence,
    ) -> Result<(), Refusal> {
        let mut progress_receiver = self.shared.progress_sender.subscribe();
        loop {
            let failure_reason = self.shared.failure_reason.lock().clone();
            match (failure_reason, self.shared.synced_sequence.load(SeqCst)) {
                (_, synced_sequence) if synced_sequence >= commit_sequence => return Ok(()),
                (Some(reason), _) => {
                    let reason = format!("cannot write to the data directory: {reason}");
                    return Err(Refusal::internal(reason));
                }
                // The sender outlives this borrow, so the wait cannot fail.
                (None, _) => drop(progress_receiver.changed().await),
            }
        }
    }

    /// Waits until every record and definition change that was submitted so far is synced.
    pub(crate) async fn flush(&self) -> Result<(), Refusal> {
        let commit_sequence = {
            let pending = self.shared.pending.lock();
            let is_next_commit_empty = pending.is_accepting && !pending.needs_commit();
            let commit_sequence = pending.commit_sequence - u64::from(is_next_commit_empty);
            commit_sequence.max(self.shared.last_change_sequence.load(SeqCst))
        };
        self.wait_until_synced(commit_sequence).await
    }

    /// Whether the message at `location` predates a crash, so that its delivery state is unknown.
    #[inline]
    pub(crate) fn may_have_been_delivered(&self, location: RecordLocation) -> bool {
        location.segment.get() < self.in_doubt_below.load(SeqCst)
    }

    /// The free disk space in bytes at the last measurement.
    pub(crate) fn free_space(&self) -> u64 {
        self.shared.free_space.load(SeqCst)
    }
}
