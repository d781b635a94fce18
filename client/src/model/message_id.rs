//! Generated message ids, of the form `PREFIX-SEQUENCE`.

use std::hash::{BuildHasher, RandomState};

const PREFIX_LEN: usize = 16;
/// The prefix, a hyphen, and the 20 digits of `u64::MAX`.
const MAX_ID_LEN: usize = PREFIX_LEN + 1 + 20;
const ALPHABET: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Formats message ids that share one random prefix of 95 bits.
#[derive(Clone)]
pub(crate) struct MessageIdGenerator([u8; MAX_ID_LEN]);

impl MessageIdGenerator {
    /// Returns the id of the message with the number `sequence`.
    #[inline]
    pub(crate) fn format_id(&mut self, sequence: u64) -> &[u8] {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(sequence).as_bytes();
        let end = PREFIX_LEN + 1 + digits.len();
        self.0[PREFIX_LEN + 1..end].copy_from_slice(digits);
        &self.0[..end]
    }
}

impl Default for MessageIdGenerator {
    fn default() -> Self {
        // The hasher's keys come from the operating system, and differ for each instance.
        let (hasher, mut bytes) = (RandomState::new(), [b'-'; MAX_ID_LEN]);
        for (index, byte) in bytes[..PREFIX_LEN].iter_mut().enumerate() {
            *byte = ALPHABET[(hasher.hash_one(index) % ALPHABET.len() as u64) as usize];
        }
        Self(bytes)
    }
}
