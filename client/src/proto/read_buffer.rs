//! The buffer that the transport is read into, and that deliveries then share.

use bytes::BytesMut;

use super::buffer_pool::BufferPool;

/// The initial size, which keeps an idle connection small.
const MIN_SIZE: usize = 8 * 1024;
/// Holds a few frames of the usual maximum size, so that few frames span two buffers.
const MAX_SIZE: usize = 512 * 1024;

/// A read buffer that grows while reads fill it.
pub(super) struct ReadBuffer {
    /// The bytes that have been read and not decoded.
    pub(super) bytes: BytesMut,
    target_size: usize,
}

impl ReadBuffer {
    pub(super) fn new() -> Self {
        Self { bytes: BytesMut::new(), target_size: MIN_SIZE }
    }

    /// Ensures that `bytes` has spare capacity for the next read.
    pub(super) fn reserve(&mut self, pool: &mut BufferPool) {
        let buffered_len = self.bytes.len();
        let capacity = self.target_size.max(2 * buffered_len);
        let has_capacity = self.bytes.capacity() - buffered_len >= self.target_size / 4;
        if !has_capacity && !self.bytes.try_reclaim(capacity - buffered_len) {
            let mut replacement = pool.take(capacity);
            replacement.extend_from_slice(&self.bytes);
            self.bytes = replacement;
        }
    }

    /// Records that `byte_count` bytes were read. Returns true if more bytes are probably
    /// available.
    pub(super) fn on_read(&mut self, byte_count: usize) -> bool {
        if self.bytes.len() == self.bytes.capacity() && byte_count >= self.target_size / 2 {
            self.target_size = MAX_SIZE.min(self.target_size * 2);
        }
        byte_count >= MAX_SIZE / 8
    }

    /// Resets the buffer to `MIN_SIZE`, unless it contains a partial frame.
    pub(super) fn shrink(&mut self) {
        if self.bytes.is_empty() && self.target_size > MIN_SIZE {
            *self = Self::new();
        }
    }
}
