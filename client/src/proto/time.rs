//! The current time, which the protocol takes as a parameter.

use std::time::{Instant, SystemTime};

/// One reading of both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    /// The basis of every deadline.
    pub(crate) instant: Instant,
    /// Only used to measure time across a suspend, during which `instant` does not advance.
    pub(crate) system_time: SystemTime,
}
