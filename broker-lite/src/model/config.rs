//! A broker's validated settings.

use std::{path::PathBuf, time::Duration};

use crate::model::{clock::Millis, password::Hashing, rules::Rules};

/// The broker's settings. The `Builder` method that sets each field documents it.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) data_dir: Option<PathBuf>,
    pub(crate) rules: Rules,
    pub(crate) remote_guest: bool,
    pub(crate) hashing: Option<Hashing>,
    pub(crate) max_message_size: usize,
    pub(crate) frame_max: u32,
    pub(crate) channel_max: u16,
    pub(crate) heartbeat: u16,
    pub(crate) handshake_timeout: Duration,
    pub(crate) ack_timeout: Millis,
    pub(crate) memory_limit: Option<u64>,
    pub(crate) min_free_disk: u64,
}

impl Config {
    /// Returns the algorithm for hashing new passwords.
    pub(crate) fn hashing(&self) -> Hashing {
        let default_hashing =
            if self.data_dir.is_some() { Hashing::Argon2 } else { Hashing::Sha256 };
        self.hashing.unwrap_or(default_hashing)
    }
}
