//! The error that a handler returns, and the marker that makes one permanent.

use std::{cell::Cell, error::Error, fmt};

use crate::error::{BoxError, Result};

/// The error of a failed handler attempt. The `?` operator converts any error into a `Failure`,
/// which is retried unless the error contains a [`Permanent`].
pub struct Failure {
    cause: BoxError,
    is_permanent: bool,
}

impl Failure {
    /// Creates a failure that is not retried. The message is parked immediately.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), is_permanent: true }
    }

    /// Returns whether the failure was created by [`permanent`](Self::permanent), or from an error
    /// that contains a [`Permanent`].
    pub fn is_permanent(&self) -> bool {
        self.is_permanent
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(cause: E) -> Self {
        let cause = cause.into();
        Self { is_permanent: contains_permanent(&cause), cause }
    }
}

/// Formats the error, followed by each of its causes whose text is not already included.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.cause.to_string();
        for cause in iterate_causes(&self.cause) {
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{self}", if self.is_permanent { "permanent: " } else { "" })
    }
}

fn iterate_causes(error: &BoxError) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source()).take(MAX_CAUSE_DEPTH)
}

/// The maximum number of causes that are traversed. A faulty `Error::source` could form an infinite
/// chain.
const MAX_CAUSE_DEPTH: usize = 256;

thread_local! {
    /// Set whenever a [`Permanent`] is formatted on this thread.
    static PERMANENT_WAS_FORMATTED: Cell<bool> = const { Cell::new(false) };
}

/// Returns whether `error` or one of its causes is or wraps a [`Permanent`].
///
/// Downcasting cannot find a `Permanent` that is anyhow's context or is inside a transparent
/// wrapper, but both forward `Display` to the `Permanent`.
fn contains_permanent(error: &BoxError) -> bool {
    PERMANENT_WAS_FORMATTED.set(false);
    drop(error.to_string());
    iterate_causes(error).for_each(|cause| drop(cause.to_string()));
    PERMANENT_WAS_FORMATTED.get()
}

/// The equivalent of [`Failure::permanent`] for a handler with its own error type, such as
/// `anyhow::Error`. The marker is detected anywhere in the chain of causes, and as anyhow's
/// `context`.
#[derive(Debug)]
pub struct Permanent(BoxError);

impl Permanent {
    /// Marks `cause`, which is an error or a message, as permanent.
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self(cause.into())
    }
}

impl fmt::Display for Permanent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PERMANENT_WAS_FORMATTED.set(true);
        self.0.fmt(f)
    }
}

impl Error for Permanent {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}

/// Returns `Ok(value)` with the error type [`Failure`], which the compiler cannot infer for a
/// closure that uses `?`.
pub fn ok<T>(value: T) -> Result<T, Failure> {
    Ok(value)
}
