//! A channel's encoded publishes, kept until they are confirmed so that they can be resent.

use std::{collections::VecDeque, ops::Range};

use bytes::{Buf, Bytes};
use leveret_wire::{CHAIN_FROM, Outgoing};

use crate::proto::buffer_pool::BufferPool;

/// A log that holds more bytes than this uses pooled buffers, which it releases when it is empty.
const MAX_OWN_BUFFER_BYTES: usize = 32 * 1024;
/// The capacity for one full write. Most pooled buffers have this size, so that any free buffer can
/// be reused.
const POOLED_BUFFER_BYTES: usize = 320 * 1024;

/// Encoded publishes, addressed by their byte offset from the channel's first publish.
#[derive(Default)]
pub(super) struct PublishLog {
    /// Immutable chunks with their start offsets, which a write can share.
    sealed: VecDeque<(u64, Bytes)>,
    sealed_end: u64,
    /// The bytes from `sealed_end` on, to which publishes are appended.
    open: Outgoing,
    is_open_pooled: bool,
}

impl PublishLog {
    /// The offset at which the next publish starts.
    #[inline]
    pub(super) fn end_offset(&self) -> u64 {
        self.sealed_end + self.open.len() as u64
    }

    /// Returns the buffer for the next publish, with capacity for `copied_bytes`.
    #[inline]
    pub(super) fn reserve_output(
        &mut self,
        copied_bytes: usize,
        pool: &mut BufferPool,
    ) -> &mut Outgoing {
        if self.open.room() < copied_bytes {
            self.reserve(copied_bytes, pool);
        }
        &mut self.open
    }

    fn reserve(&mut self, copied_bytes: usize, pool: &mut BufferPool) {
        let start = self.sealed.front().map_or(self.sealed_end, |(start, _)| *start);
        let held_bytes = (self.end_offset() - start) as usize;
        if !self.is_open_pooled && held_bytes + copied_bytes <= MAX_OWN_BUFFER_BYTES {
            return self.open.reserve(copied_bytes);
        }
        // Growing a large buffer would copy it.
        self.seal_through(self.end_offset());
        self.open = pool.take(copied_bytes.max(POOLED_BUFFER_BYTES)).into();
        self.is_open_pooled = true;
    }

    /// Appends the bytes in `range` to `output`. Long ranges are shared instead of copied.
    pub(super) fn read(&mut self, range: Range<u64>, output: &mut Outgoing) {
        if self.is_small() {
            let to_index = |offset: u64| (offset - self.sealed_end) as usize;
            return output.put(&self.open.chunk()[to_index(range.start)..to_index(range.end)]);
        }
        self.seal_through(range.end);
        let first_index = self.sealed.partition_point(|(start, _)| *start <= range.start);
        let chunks = self.sealed.range(first_index.saturating_sub(1)..);
        for (start, chunk) in chunks.take_while(|(start, _)| *start < range.end) {
            let to_index = |offset: u64| (offset.saturating_sub(*start) as usize).min(chunk.len());
            output.put_shared(chunk, to_index(range.start)..to_index(range.end));
        }
    }

    /// Frees the chunks that end at or before `offset`.
    pub(super) fn trim(&mut self, offset: u64) {
        if offset < self.end_offset() {
            self.seal_through(offset);
            let is_settled =
                |(start, chunk): &mut (u64, Bytes)| *start + chunk.len() as u64 <= offset;
            while self.sealed.pop_front_if(is_settled).is_some() {}
            return;
        }
        self.sealed.clear();
        self.sealed_end = offset;
        self.open.advance(self.open.len());
        if std::mem::take(&mut self.is_open_pooled) {
            self.open = Outgoing::default();
        }
    }

    /// Whether the whole log is in one buffer that is cheaper to copy from than to share.
    fn is_small(&self) -> bool {
        self.sealed.is_empty() && self.open.len() < CHAIN_FROM
    }

    fn seal_through(&mut self, offset: u64) {
        if offset <= self.sealed_end {
            return;
        }
        while let Some(chunk) = self.open.pop() {
            let start = self.sealed_end;
            self.sealed_end += chunk.len() as u64;
            self.sealed.push_back((start, chunk));
        }
    }
}
