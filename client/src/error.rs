//! The error type of every fallible call.

use std::{error::Error as StdError, fmt, panic::AssertUnwindSafe, sync::Arc};

use leveret_wire::{DecodeError, EncodeError};

use crate::envelope::Envelope;

/// The result of any Leveret call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A boxed error of any type, as hooks and codecs return it.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// A failure and, for a publish, the outcome of the message.
///
/// `Display` includes the underlying cause, and [`source`](StdError::source) returns it for
/// downcasting, for example to `std::io::Error` or `serde_json::Error`.
#[derive(Clone)]
pub struct Error(Arc<ErrorDetails>);

#[derive(Clone)]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    outcome: Option<Outcome>,
    reply: Option<(u16, String)>,
    envelope: Option<Envelope>,
    /// The cause is never modified, so a panic cannot leave it inconsistent.
    source: Option<Arc<AssertUnwindSafe<BoxError>>>,
}

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, URL or file is invalid. Nothing was sent.
    Invalid,
    /// The broker is unreachable, or the connection to the broker failed.
    Disconnected,
    /// The client or the broker rejected a certificate.
    Tls,
    /// The broker refused the operation; see [`Error::code`] and [`Error::reply_text`].
    Refused,
    /// The message was not routed to any queue, and the broker returned it; see
    /// [`Error::envelope`].
    Returned,
    /// The broker nacked the message, for example because its queue is full.
    Nacked,
    /// A timeout expired.
    TimedOut,
    /// The application closed the channel or connection.
    Closed,
    /// The broker cancelled the consumer, usually because its queue was deleted.
    Cancelled,
    /// A payload cannot be decoded as the expected type; see [`Error::envelope`].
    Undecodable,
    /// The server's handler of a remote call failed.
    Remote,
    /// The peer violated AMQP 0-9-1, or uses another protocol.
    Protocol,
}

/// The outcome of a failed publish, commit or remote call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The message or request was not sent to the broker.
    NotSent,
    /// The broker could not route the message to any queue.
    Returned,
    /// The broker nacked the message. If the message was routed to several queues, some may have
    /// stored it.
    Nacked,
    /// The message or request caused the broker to close the channel.
    Refused,
    /// The message or request was sent, and no response arrived. Publishing it again may create a
    /// duplicate.
    Unknown,
}

impl Error {
    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the outcome of the message. Every error from a publish has an outcome.
    pub fn outcome(&self) -> Option<Outcome> {
        self.0.outcome
    }

    /// Returns the broker's reply code, such as 404, if the broker reported the error.
    pub fn code(&self) -> Option<u16> {
        self.0.reply.as_ref().map(|(code, _)| *code)
    }

    /// Returns the broker's reply text, if the broker reported the error.
    pub fn reply_text(&self) -> Option<&str> {
        self.0.reply.as_ref().map(|(_, text)| text.as_str())
    }

    /// Returns the complete message that the broker returned or that could not be decoded.
    pub fn envelope(&self) -> Option<&Envelope> {
        self.0.envelope.as_ref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(ErrorDetails {
            kind,
            message,
            outcome: None,
            reply: None,
            envelope: None,
            source: None,
        }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn closed(resource: &str) -> Self {
        Self::new(ErrorKind::Closed, format_args!("the {resource} is closed"))
    }

    pub(crate) fn protocol(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("the peer violated AMQP 0-9-1: {message}"))
    }

    pub(crate) fn from_cause(kind: ErrorKind, context: &str, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        Self::new(kind, format_args!("{context}: {source}")).with_source(source)
    }

    /// Creates the error for a close by the broker. `scope` is "channel" or "connection".
    pub(crate) fn refused(scope: &str, code: u16, text: &str) -> Self {
        let is_missing = ["NOT_FOUND - no queue", "NOT_FOUND - no exchange"]
            .iter()
            .any(|prefix| text.starts_with(prefix));
        let hint = if is_missing { "; `declare` it first" } else { "" };
        Self::new(
            ErrorKind::Refused,
            format_args!("the broker closed the {scope}: {code} {text}{hint}"),
        )
        .with_reply(code, text)
    }

    pub(crate) fn with_source(self, source: impl Into<BoxError>) -> Self {
        self.update_details(|details| {
            details.source = Some(Arc::new(AssertUnwindSafe(source.into())))
        })
    }

    pub(crate) fn with_reply(self, code: u16, text: &str) -> Self {
        self.update_details(|details| details.reply = Some((code, text.to_owned())))
    }

    pub(crate) fn with_outcome(self, outcome: Outcome) -> Self {
        self.update_details(|details| details.outcome = Some(outcome))
    }

    pub(crate) fn with_envelope(self, envelope: Envelope) -> Self {
        self.update_details(|details| details.envelope = Some(envelope))
    }

    /// Prepends `context` to the error message.
    pub(crate) fn context(self, context: impl fmt::Display) -> Self {
        self.update_details(|details| details.message = format!("{context}: {}", details.message))
    }

    /// Returns whether the same request may succeed later. The broker keeps the exclusive queues
    /// and consumers of a failed connection until its heartbeat timeout expires, and stopped nodes
    /// can restart.
    pub(crate) fn is_transient(&self) -> bool {
        let Some((code, text)) = &self.0.reply else {
            return matches!(
                self.kind(),
                ErrorKind::Disconnected | ErrorKind::TimedOut | ErrorKind::Protocol
            );
        };
        // Only the text before the first quote and after the last quote is searched, because a
        // quoted entity name can contain any phrase.
        let (text_before_names, text_after_names) =
            (text.split('\'').next(), text.rsplit('\'').next());
        let contains_phrase = |phrase: &str| {
            [text_before_names, text_after_names]
                .into_iter()
                .flatten()
                .any(|part| part.contains(phrase))
        };
        match code {
            320 | 405 => true,
            403 => contains_phrase("in exclusive use"),
            404 => {
                contains_phrase("is down or inaccessible")
                    || contains_phrase("due to timeout")
                    || contains_phrase("is stopped")
            }
            530 => contains_phrase("limit (") || contains_phrase("is down"),
            541 => !contains_phrase("deprecated"),
            _ => false,
        }
    }

    fn update_details(mut self, update: impl FnOnce(&mut ErrorDetails)) -> Self {
        update(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match self.0.outcome {
            Some(Outcome::NotSent) => f.write_str(" (not sent)"),
            Some(Outcome::Unknown) => f.write_str(" (outcome unknown)"),
            _ => Ok(()),
        }
    }
}

// `main` and `unwrap` print the `Debug` output, so it is formatted as a readable message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}

#[doc(hidden)]
impl From<EncodeError> for Error {
    fn from(error: EncodeError) -> Self {
        Self::invalid(error).with_source(error)
    }
}

#[doc(hidden)]
impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::protocol(error).with_source(error)
    }
}
