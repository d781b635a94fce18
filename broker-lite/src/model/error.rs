//! The error types: `Error` for startup and storage failures, and `Refusal` for refused operations.

use std::{fmt, io, net::SocketAddr, path::PathBuf};

/// The reason that a broker could not start, or could not store its data.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An address could not be bound.
    #[error("cannot listen on {addr}: {cause}")]
    Listen {
        /// The address that could not be bound.
        addr: SocketAddr,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    File {
        /// The path of the file or directory.
        path: PathBuf,
        /// The underlying error.
        cause: io::Error,
    },
    /// Another broker has locked the data directory.
    #[error(
        "{} is in use by another broker; stop that broker, or use another data directory",
        path.display()
    )]
    FolderInUse {
        /// The data directory.
        path: PathBuf,
    },
    /// The data directory was written by a later release.
    #[error(
        "{} has format version {found}, but this release supports versions up to {supported}; \
         use a later release",
        path.display()
    )]
    NewerFormat {
        /// The data directory.
        path: PathBuf,
        /// The format version of the data directory.
        found: u32,
        /// The newest format version that this release reads.
        supported: u32,
    },
    /// Stored data failed an integrity check. Nothing was deleted.
    #[error("{} is damaged at offset {offset}", path.display())]
    Damaged {
        /// The damaged file.
        path: PathBuf,
        /// The byte offset of the first invalid record.
        offset: u64,
    },
    /// A segment file that the data directory's manifest lists does not exist. Nothing was deleted.
    #[error(
        "segment file {} is missing; restore it, or delete {} to continue without its messages",
        path.display(),
        manifest_entry.display()
    )]
    MissingSegment {
        /// The segment file.
        path: PathBuf,
        /// The empty file that lists the segment in the manifest.
        manifest_entry: PathBuf,
    },
    /// A thread or runtime could not be created.
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    /// [`Builder::start`](crate::Builder::start) was awaited outside a tokio runtime.
    #[error("`Builder::start` requires a tokio runtime; use `start_blocking` outside of one")]
    NoRuntime,
    /// A setting or a definition was refused.
    #[error("{}", .0.reason())]
    Refused(Refusal),
}

// Not derived: `#[from]` would also make the refusal the error's source, and error reports would
// print the reason twice.
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Adds the file path to an I/O error.
pub(crate) trait WithPath<T> {
    fn with_path(self, path: impl Into<PathBuf>) -> Result<T, Error>;
}

impl<T> WithPath<T> for io::Result<T> {
    fn with_path(self, path: impl Into<PathBuf>) -> Result<T, Error> {
        self.map_err(|cause| Error::File { path: path.into(), cause })
    }
}

/// An operation that the broker refuses, with RabbitMQ's reply code and text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Refusal {
    code: u16,
    reason: String,
}

/// Defines the symbolic name of each reply code and, optionally, a `Refusal` constructor for it.
macro_rules! reply_codes {
    ($($code:literal $symbolic_name:literal $($constructor:ident)?,)*) => {
        impl Refusal {
            $($(pub(crate) fn $constructor(reason: impl Into<String>) -> Self {
                Self::new($code, reason)
            })?)*

            fn symbolic_name(&self) -> &'static str {
                match self.code {
                    $($code => $symbolic_name,)*
                    _ => "ERROR",
                }
            }
        }
    };
}

reply_codes! {
    311 "CONTENT_TOO_LARGE",
    312 "NO_ROUTE",
    313 "NO_CONSUMERS",
    320 "CONNECTION_FORCED" forced,
    402 "INVALID_PATH",
    403 "ACCESS_REFUSED" access_refused,
    404 "NOT_FOUND" not_found,
    405 "RESOURCE_LOCKED" locked,
    406 "PRECONDITION_FAILED" precondition,
    501 "FRAME_ERROR" frame_error,
    502 "SYNTAX_ERROR",
    503 "COMMAND_INVALID" command_invalid,
    504 "CHANNEL_ERROR" channel_error,
    505 "UNEXPECTED_FRAME" unexpected_frame,
    506 "RESOURCE_ERROR",
    530 "NOT_ALLOWED" not_allowed,
    540 "NOT_IMPLEMENTED" not_implemented,
    541 "INTERNAL_ERROR" internal,
}

impl Refusal {
    pub(crate) fn new(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into() }
    }

    /// Returns the AMQP reply code, such as 404.
    pub fn code(&self) -> u16 {
        self.code
    }

    /// Returns the reply text without the prefix that names the reply code.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Returns whether the reply code closes the whole connection instead of one channel.
    pub(crate) fn is_connection_error(&self) -> bool {
        matches!(self.code, 320 | 402 | 500..)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} - {}", self.symbolic_name(), self.reason)
    }
}

/// Identifies a queue or an exchange. Its `Display` output is the form used in reply texts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resource<'a> {
    pub(crate) kind: &'static str,
    pub(crate) name: &'a str,
    pub(crate) vhost: &'a str,
}

impl Resource<'_> {
    pub(crate) fn not_found_error(self) -> Refusal {
        Refusal::not_found(format!("no {self}"))
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} '{}' in vhost '{}'", self.kind, self.name, self.vhost)
    }
}
