//! A pool that reuses large buffers while they are in demand, because new allocations cause page
//! faults.

use std::mem;

use bytes::BytesMut;

/// Smaller buffers are not pooled, because the allocator provides them cheaply.
const MIN_POOLED_BYTES: usize = 128 * 1024;
/// The maximum total size of the pool. It equals the default limit of unconfirmed bytes.
const MAX_POOL_BYTES: usize = 32 * 1024 * 1024;

#[derive(Default)]
pub(crate) struct BufferPool {
    /// Each buffer's capacity, and an empty handle that can reclaim the buffer once no other handle
    /// exists. The newest buffer, which is the most likely to be in the CPU cache, is last.
    handles: Vec<(usize, BytesMut)>,
    is_in_demand: bool,
}

impl BufferPool {
    /// Returns an empty buffer whose capacity is between `capacity` and twice `capacity`.
    pub(crate) fn take(&mut self, capacity: usize) -> BytesMut {
        if !(MIN_POOLED_BYTES..=MAX_POOL_BYTES).contains(&capacity) {
            return BytesMut::with_capacity(capacity);
        }
        self.is_in_demand = true;
        let free_index = self.handles.iter_mut().rposition(|(size, handle)| {
            (capacity..=2 * capacity).contains(size) && handle.try_reclaim(*size)
        });
        let mut buffer = match free_index {
            Some(index) => self.handles.remove(index).1,
            None => BytesMut::with_capacity(capacity),
        };
        self.handles.push((buffer.capacity(), buffer.split()));
        while self.total_bytes() > MAX_POOL_BYTES {
            self.handles.remove(0);
        }
        buffer
    }

    /// Releases all pooled buffers if none was taken since the last call.
    pub(crate) fn release_if_idle(&mut self) {
        if !mem::take(&mut self.is_in_demand) {
            self.handles = Vec::new();
        }
    }

    fn total_bytes(&self) -> usize {
        self.handles.iter().map(|(size, _)| size).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_buffer_is_reused_only_for_a_similar_capacity() {
        let mut buffer_pool = BufferPool::default();
        let used_buffer = buffer_pool.take(4 * MIN_POOLED_BYTES);
        let freed_address = buffer_pool.take(4 * MIN_POOLED_BYTES).as_ptr();
        assert_ne!(freed_address, used_buffer.as_ptr());
        assert_ne!(buffer_pool.take(MIN_POOLED_BYTES).as_ptr(), freed_address);
        assert_eq!(buffer_pool.take(3 * MIN_POOLED_BYTES).as_ptr(), freed_address);
    }

    #[test]
    fn pool_size_is_bounded_and_idle_buffers_are_released() {
        let mut buffer_pool = BufferPool::default();
        let _used_buffers: Vec<_> = (0..5).map(|_| buffer_pool.take(MAX_POOL_BYTES / 3)).collect();
        buffer_pool.release_if_idle();
        assert_eq!(buffer_pool.total_bytes(), MAX_POOL_BYTES / 3 * 3);
        buffer_pool.take(MIN_POOLED_BYTES - 1);
        buffer_pool.release_if_idle();
        assert_eq!(buffer_pool.total_bytes(), 0);
    }
}
