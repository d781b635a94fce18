//! The shared state of a channel, which queues and inspection read.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool, AtomicU16, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use crate::engine::connection_handle::ConnectionHandle;

/// A snapshot of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChannelInfo {
    /// The channel number, which is unique on its connection.
    pub number: u16,
    /// Whether publisher confirms are enabled.
    pub confirm: bool,
    /// Whether the channel is in transaction mode.
    pub transactional: bool,
    /// The prefetch count for each new consumer, or 0 for no limit.
    pub prefetch: u16,
    /// The prefetch count that the channel's consumers share, or 0 for no limit.
    pub global_prefetch: u16,
    /// The number of consumers.
    pub consumers: usize,
    /// The number of deliveries that the client has not settled.
    pub unacked: usize,
    /// The number of publishes that the broker has not confirmed.
    pub unconfirmed: usize,
}

#[derive(Debug)]
pub(crate) struct ChannelHandle {
    pub(crate) connection: Arc<ConnectionHandle>,
    pub(crate) number: u16,
    pub(crate) limiter: PrefetchLimiter,
    pub(crate) status: ChannelStatus,
}

/// Flags and counters that the channel writes and that only inspection reads.
#[derive(Debug, Default)]
pub(crate) struct ChannelStatus {
    pub(crate) confirm: AtomicBool,
    pub(crate) transactional: AtomicBool,
    pub(crate) prefetch: AtomicU16,
    pub(crate) consumers: AtomicUsize,
    pub(crate) unacked: AtomicUsize,
    pub(crate) unconfirmed: AtomicUsize,
}

impl ChannelHandle {
    pub(crate) fn info(&self) -> ChannelInfo {
        let status = &self.status;
        ChannelInfo {
            number: self.number,
            confirm: status.confirm.load(Relaxed),
            transactional: status.transactional.load(Relaxed),
            prefetch: status.prefetch.load(Relaxed),
            global_prefetch: self.limiter.limit.load(Relaxed),
            consumers: status.consumers.load(Relaxed),
            unacked: status.unacked.load(Relaxed),
            unconfirmed: status.unconfirmed.load(Relaxed),
        }
    }
}

/// Enforces the prefetch count that `basic.qos` with `global` shares among a channel's consumers.
#[derive(Debug, Default)]
pub(crate) struct PrefetchLimiter {
    limit: AtomicU16,
    unacked_count: AtomicUsize,
}

impl PrefetchLimiter {
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.limit.load(SeqCst) != 0
    }

    /// Returns whether the limit allows another delivery. If so, and `needs_ack` is set, counts the
    /// delivery as unacked.
    #[inline]
    pub(crate) fn try_acquire_slot(&self, needs_ack: bool) -> bool {
        let limit = usize::from(self.limit.load(SeqCst));
        let increment_if_below_limit =
            |unacked_count| (unacked_count < limit).then(|| unacked_count + usize::from(needs_ack));
        limit == 0
            || self.unacked_count.fetch_update(SeqCst, SeqCst, increment_if_below_limit).is_ok()
    }

    pub(crate) fn release_slots(&self, slot_count: usize) {
        let _ = self.unacked_count.fetch_update(SeqCst, SeqCst, |unacked_count| {
            Some(unacked_count.saturating_sub(slot_count))
        });
    }

    /// Sets `limit`, where 0 means no limit. Deliveries are not counted while there is no limit, so
    /// in that case the count restarts from `unacked`.
    pub(crate) fn set_limit(&self, limit: u16, unacked: usize) {
        if !self.is_active() {
            self.unacked_count.store(unacked, SeqCst);
        }
        self.limit.store(limit, SeqCst);
    }
}
