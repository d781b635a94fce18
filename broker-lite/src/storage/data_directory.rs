//! Defines the data directory's layout, and performs the file operations on its segments.
//!
//! File names are fixed or numeric. No name of a vhost, queue or user is ever part of a path.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, Read, Seek, Write},
    num::NonZeroU32,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use crate::model::error::{Error, WithPath};

/// The version of the data directory's format. Format 2 adds kinds of definition rows to format 1.
const FORMAT_VERSION: u32 = 2;

/// How long the creation of a segment waits for a free file descriptor. Connections that never
/// complete their handshake have timed out by then.
const FILE_DESCRIPTOR_TIMEOUT: Duration = Duration::from_secs(30);

/// The kinds of file that belong to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    /// The message records.
    Log,
    /// The ack records, which hold the delivery state of the messages.
    Acks,
    /// The index of the log, which can be rebuilt from it.
    Index,
    /// The replacement for a log, or the log of a deleted segment that is kept for reuse.
    TemporaryLog,
    /// The replacement for an `.ack` file. The writer may use `TemporaryLog` at the same time.
    TemporaryAcks,
    /// An empty file in `manifest/`, which records that the log must exist.
    ManifestEntry,
}

/// The extension of each kind of file, in the order of the variants.
const FILE_EXTENSIONS: [(FileKind, &str); 6] = [
    (FileKind::Log, "log"),
    (FileKind::Acks, "ack"),
    (FileKind::Index, "idx"),
    (FileKind::TemporaryLog, "tmp"),
    (FileKind::TemporaryAcks, "ack.tmp"),
    (FileKind::ManifestEntry, "ref"),
];

/// The directories whose entries the store syncs.
#[derive(Clone, Copy, Debug)]
pub(super) enum Directory {
    Root,
    Messages,
    Manifest,
}

/// The paths and directory handles of an open data directory.
#[derive(Debug)]
pub(super) struct DataDirectory {
    pub(super) root: PathBuf,
    messages_path: PathBuf,
    manifest_path: PathBuf,
    /// Indexed by [`Directory`], and kept open so that a sync needs no new file descriptor.
    directory_handles: Vec<(PathBuf, File)>,
    #[cfg(test)]
    pub(super) disk_simulator: super::tests::DiskSimulator,
}

impl DataDirectory {
    /// Creates or opens the data directory at `root`, and checks its format version. The directory
    /// stays locked until the returned file is closed.
    pub(super) fn open(root: &Path) -> Result<(Self, File), Error> {
        let mut data_directory = Self {
            root: root.into(),
            messages_path: root.join("messages"),
            manifest_path: root.join("manifest"),
            directory_handles: Vec::new(),
            #[cfg(test)]
            disk_simulator: Default::default(),
        };
        let mut builder = fs::DirBuilder::new();
        // Only the owner has access, because the directory holds messages and password hashes.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(root).with_path(root)?;

        let path = root.join("format");
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(false);
        let mut file = options.open(&path).with_path(&path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::FolderInUse { path: root.into() },
            TryLockError::Error(cause) => Error::File { path: path.clone(), cause },
        })?;
        let mut format_bytes = Vec::new();
        file.read_to_end(&mut format_bytes).with_path(&path)?;
        match String::from_utf8_lossy(&format_bytes).trim().parse() {
            // The directory is new, or its first start was interrupted.
            _ if format_bytes.iter().all(|byte| *byte == 0) => {
                data_directory.sync_ancestors()?;
                file.set_len(0).with_path(&path)?;
                data_directory.write_format_version(&file)?;
            }
            Ok(1..=FORMAT_VERSION) => {}
            Ok(found @ 1..) => {
                return Err(Error::NewerFormat {
                    path: root.into(),
                    found,
                    supported: FORMAT_VERSION,
                });
            }
            _ => return Err(Error::Damaged { path, offset: 0 }),
        }
        for path in [&data_directory.messages_path, &data_directory.manifest_path] {
            builder.create(path).with_path(path)?;
        }
        // Windows cannot sync a directory, and its file system journals directory entries.
        for path in
            [&data_directory.root, &data_directory.messages_path, &data_directory.manifest_path]
        {
            if cfg!(unix) {
                data_directory
                    .directory_handles
                    .push((path.clone(), File::open(path).with_path(path)?));
            }
        }
        // A killed process may have left directory entries unsynced.
        for directory in [Directory::Root, Directory::Messages, Directory::Manifest] {
            data_directory.sync_directory(directory)?;
        }
        Ok((data_directory, file))
    }

    /// Writes [`FORMAT_VERSION`] to `lock_file`, the file `format`, and syncs it. This is the whole
    /// migration from format 1, whose files are all valid in format 2.
    ///
    /// The file is overwritten in place, because a rename would detach its lock. Only one byte
    /// changes, so a crash leaves either version.
    pub(super) fn write_format_version(&self, lock_file: &File) -> Result<(), Error> {
        let path = self.root.join("format");
        let mut file = lock_file.try_clone().with_path(&path)?;
        file.rewind().with_path(&path)?;
        let mut file_writer =
            FileWriter { file, path, write_offset: 0, synced_len: 0, data_directory: self };
        file_writer.write(format!("{FORMAT_VERSION}\n").as_bytes())?;
        file_writer.truncate_and_sync()
    }

    /// Makes the path to `root` durable. Any of its components may be new.
    fn sync_ancestors(&self) -> Result<(), Error> {
        use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported};
        let root = fs::canonicalize(&self.root).with_path(&self.root)?;
        for path in root.ancestors().skip(1).filter(|_| cfg!(unix)) {
            let result = File::open(path).and_then(|handle| self.sync_handle(path, &handle));
            match result.as_ref().map_err(io::Error::kind) {
                // The directory is unreadable, or its file system does not support fsync.
                Err(InvalidInput | PermissionDenied | ReadOnlyFilesystem | Unsupported) => {}
                _ => result.with_path(path)?,
            }
        }
        Ok(())
    }

    pub(super) fn get_path(&self, segment: NonZeroU32, kind: FileKind) -> PathBuf {
        let directory =
            if kind == FileKind::ManifestEntry { &self.manifest_path } else { &self.messages_path };
        directory.join(format!("{segment:010}.{}", FILE_EXTENSIONS[kind as usize].1))
    }

    /// Lists every file of every segment, sorted by segment number. Other files are ignored.
    pub(super) fn list_files(&self) -> Result<Vec<(NonZeroU32, FileKind)>, Error> {
        let mut files = Vec::new();
        for directory in [&self.manifest_path, &self.messages_path] {
            for entry in fs::read_dir(directory).with_path(directory)? {
                let name = entry.with_path(directory)?.file_name();
                if let Some((number, extension)) =
                    name.to_str().and_then(|name| name.split_once('.'))
                    && let Some((kind, _)) =
                        FILE_EXTENSIONS.iter().find(|(_, candidate)| *candidate == extension)
                    && let Ok(segment) = number.parse()
                    && self.get_path(segment, *kind) == directory.join(&name)
                {
                    files.push((segment, *kind));
                }
            }
        }
        files.sort_by_key(|(segment, _)| *segment);
        Ok(files)
    }

    /// Records that the segment's log must exist. The log's directory entry must be synced.
    pub(super) fn add_to_manifest(&self, segment: NonZeroU32) -> Result<(), Error> {
        self.open_for_append(segment, FileKind::ManifestEntry).map(drop)
    }

    /// Removes the segment's manifest entry and syncs the manifest, which needs no free disk space.
    /// It must precede the removal of the segment's log.
    pub(super) fn remove_from_manifest(&self, segment: NonZeroU32) -> Result<(), Error> {
        self.remove_file(segment, FileKind::ManifestEntry)?;
        self.sync_directory(Directory::Manifest)
    }

    /// Checks a segment whose log was not found. Fails if the manifest still lists it, because the
    /// broker did not delete the log in that case.
    pub(super) fn check_segment_deleted(&self, segment: NonZeroU32) -> Result<(), Error> {
        let manifest_entry = self.get_path(segment, FileKind::ManifestEntry);
        if manifest_entry.try_exists().with_path(&manifest_entry)? {
            return Err(Error::MissingSegment {
                path: self.get_path(segment, FileKind::Log),
                manifest_entry,
            });
        }
        Ok(())
    }

    /// Reads a whole file. A missing file is read as empty, unless it is the log.
    pub(super) fn read_file(&self, segment: NonZeroU32, kind: FileKind) -> Result<Vec<u8>, Error> {
        let path = self.get_path(segment, kind);
        let result = fs::read(&path);
        if kind == FileKind::Log { result } else { ignore_not_found(result) }.with_path(path)
    }

    /// Removes a file if it exists.
    pub(super) fn remove_file(&self, segment: NonZeroU32, kind: FileKind) -> Result<(), Error> {
        let path = self.get_path(segment, kind);
        #[cfg(test)]
        self.disk_simulator.record_removal(&path);
        ignore_not_found(fs::remove_file(&path)).with_path(path)
    }

    /// Opens a file for appending, and creates it if it does not exist.
    pub(super) fn open_for_append(
        &self,
        segment: NonZeroU32,
        kind: FileKind,
    ) -> Result<FileWriter<'_>, Error> {
        let path = self.get_path(segment, kind);
        let file = OpenOptions::new().append(true).create(true).open(&path).with_path(&path)?;
        let write_offset = file.metadata().with_path(&path)?.len();
        Ok(FileWriter { file, path, write_offset, synced_len: write_offset, data_directory: self })
    }

    /// Creates a segment's log, by overwriting the temporary file of `reusable_segment` if that is
    /// set. The file is renamed after `header` is synced, so a log always has a valid header.
    pub(super) fn create_log(
        &self,
        segment: NonZeroU32,
        reusable_segment: Option<NonZeroU32>,
        header: &[u8],
    ) -> Result<FileWriter<'_>, Error> {
        let (temporary_segment, temporary_kind) =
            (reusable_segment.unwrap_or(segment), FileKind::TemporaryLog);
        let path = self.get_path(temporary_segment, temporary_kind);
        let open_file = || OpenOptions::new().write(true).create(true).truncate(false).open(&path);
        let file = open_with_retry(open_file).with_path(&path)?;
        let mut file_writer =
            FileWriter { file, path, write_offset: 0, synced_len: 0, data_directory: self };
        file_writer.write(header)?;
        file_writer.sync()?;
        self.rename_file((temporary_segment, temporary_kind), (segment, FileKind::Log))?;
        self.sync_directory(Directory::Messages)?;
        Ok(FileWriter { path: self.get_path(segment, FileKind::Log), ..file_writer })
    }

    /// Atomically replaces a segment's log with a new, synced file that holds `bytes`.
    pub(super) fn replace_log(
        &self,
        segment: NonZeroU32,
        bytes: &[u8],
    ) -> Result<FileWriter<'_>, Error> {
        let file_writer = self.write_temporary_file(segment, FileKind::TemporaryLog, bytes)?;
        self.rename_file((segment, FileKind::TemporaryLog), (segment, FileKind::Log))?;
        self.sync_directory(Directory::Messages)?;
        Ok(FileWriter { path: self.get_path(segment, FileKind::Log), ..file_writer })
    }

    /// Truncates a file to `len` bytes, and syncs it.
    pub(super) fn truncate_file(
        &self,
        segment: NonZeroU32,
        kind: FileKind,
        len: usize,
    ) -> Result<(), Error> {
        let path = self.get_path(segment, kind);
        let file = OpenOptions::new().write(true).open(&path).with_path(&path)?;
        FileWriter { file, path, write_offset: len as u64, synced_len: 0, data_directory: self }
            .truncate_and_sync()
    }

    /// Writes and syncs the temporary file of this `kind`, which the caller then renames. On
    /// failure the file is removed, so that it does not occupy the remaining disk space.
    pub(super) fn write_temporary_file(
        &self,
        segment: NonZeroU32,
        kind: FileKind,
        bytes: &[u8],
    ) -> Result<FileWriter<'_>, Error> {
        self.remove_file(segment, kind)?;
        let mut file_writer = self.open_for_append(segment, kind)?;
        match file_writer.write(bytes).and_then(|()| file_writer.sync()) {
            Ok(()) => Ok(file_writer),
            Err(error) => {
                drop(file_writer);
                self.remove_file(segment, kind).and(Err(error))
            }
        }
    }

    pub(super) fn rename_file(
        &self,
        (source_segment, source_kind): (NonZeroU32, FileKind),
        (target_segment, target_kind): (NonZeroU32, FileKind),
    ) -> Result<(), Error> {
        let source_path = self.get_path(source_segment, source_kind);
        let target_path = self.get_path(target_segment, target_kind);
        fs::rename(&source_path, &target_path).with_path(&target_path)?;
        #[cfg(test)]
        self.disk_simulator.record_rename(&source_path, &target_path);
        Ok(())
    }

    /// Makes the creation, renaming and removal of files durable.
    pub(super) fn sync_directory(&self, directory: Directory) -> Result<(), Error> {
        let Some((path, handle)) = self.directory_handles.get(directory as usize) else {
            return Ok(());
        };
        self.sync_handle(path, handle).with_path(path)
    }

    #[cfg_attr(not(test), expect(unused_variables, reason = "the disk simulator needs `path`"))]
    fn sync_handle(&self, path: &Path, handle: &File) -> io::Result<()> {
        #[cfg(test)]
        self.disk_simulator.intercept_directory_sync(path)?;
        handle.sync_all()
    }
}

/// A file that is written sequentially, and tracks how much of it is synced.
#[derive(Debug)]
pub(super) struct FileWriter<'a> {
    file: File,
    path: PathBuf,
    /// The offset of the next write. A reused file has stale bytes after it.
    write_offset: u64,
    /// The value of `write_offset` at the last successful sync.
    synced_len: u64,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the disk simulator uses it"))]
    data_directory: &'a DataDirectory,
}

impl FileWriter<'_> {
    pub(super) fn write_offset(&self) -> u64 {
        self.write_offset
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        #[cfg(test)]
        self.data_directory
            .disk_simulator
            .intercept_write(&self.path, self.write_offset)
            .with_path(&self.path)?;
        self.write_offset += bytes.len() as u64;
        self.file.write_all(bytes).with_path(&self.path)
    }

    /// Truncates any stale bytes after `write_offset`, and syncs the file.
    pub(super) fn truncate_and_sync(&mut self) -> Result<(), Error> {
        self.file.set_len(self.write_offset).with_path(&self.path)?;
        self.sync()
    }

    pub(super) fn sync(&mut self) -> Result<(), Error> {
        #[cfg(test)]
        self.data_directory
            .disk_simulator
            .intercept_sync(&self.path, self.write_offset)
            .with_path(&self.path)?;
        self.file.sync_data().with_path(&self.path)?;
        self.synced_len = self.write_offset;
        Ok(())
    }

    /// Closes the file after a failed write or sync, and truncates it to `synced_len`. The page
    /// cache may hold later bytes that never reach the disk, and recovery must not read those.
    pub(super) fn discard_unsynced(self) -> Result<(), Error> {
        self.file.set_len(self.synced_len).with_path(&self.path)
    }
}

/// Retries `open_file` for up to [`FILE_DESCRIPTOR_TIMEOUT`] while no file descriptor is available,
/// because that error would otherwise fail the publishes that wait for the commit.
fn open_with_retry(open_file: impl Fn() -> io::Result<File>) -> io::Result<File> {
    /// `ENFILE` and `EMFILE`, for which `ErrorKind` has no name.
    const DESCRIPTOR_LIMIT_ERRORS: [Option<i32>; 2] = [Some(23), Some(24)];
    let deadline = Instant::now() + FILE_DESCRIPTOR_TIMEOUT;
    loop {
        match open_file() {
            Err(error)
                if DESCRIPTOR_LIMIT_ERRORS.contains(&error.raw_os_error())
                    && Instant::now() < deadline =>
            {
                thread::sleep(Duration::from_millis(10));
            }
            result => return result,
        }
    }
}

/// Converts a `NotFound` error to the default value.
fn ignore_not_found<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        result => result,
    }
}
