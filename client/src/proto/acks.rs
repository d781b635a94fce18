//! Tracks the unsettled deliveries of one channel session, and merges their acknowledgements.

use std::collections::VecDeque;

use leveret_wire::Outgoing;

/// The result of an ack, requeue or reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Settled {
    /// The settlement is sent with the next write: immediately, or within a few milliseconds at a
    /// high message rate.
    Queued,
    /// The channel was lost after the delivery, so nothing is sent: the broker has requeued the
    /// message and will deliver it again.
    Stale,
}

/// Identifies a delivery by its delivery tag and by the channel epoch in which it arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliveryId {
    pub(crate) tag: u64,
    pub(crate) epoch: u32,
    pub(crate) origin: DeliveryOrigin,
}

/// The source of a delivery, which determines how it is settled and whether it is redelivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeliveryOrigin {
    /// The broker keeps the message until it is settled, and redelivers it if the channel closes.
    Queue,
    /// Settling the delivery only frees prefetch capacity. The message is not redelivered.
    Stream,
    /// The headers indicate a stream, but may have been copied from one. Each operation treats the
    /// delivery as `Queue` or `Stream`, whichever is safer.
    MaybeStream,
    /// The consumer uses `no_ack`, so the broker has already removed the message.
    NoAck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Settlement {
    Ack,
    Requeue,
    Reject,
}

impl Settlement {
    /// Appends the `basic.ack` or `basic.nack` for `tag` to `output`.
    pub(super) fn write_frame(self, channel: u16, tag: u64, multiple: bool, output: &mut Outgoing) {
        match self {
            Self::Ack => output.ack(channel, tag, multiple),
            Self::Requeue | Self::Reject => {
                output.nack(channel, tag, multiple, self == Self::Requeue)
            }
        }
    }
}

/// The unsettled deliveries and unsent settlements of one channel session.
#[derive(Default)]
pub(super) struct AckTracker {
    /// Delivery tags in ascending order, each with a flag that is true while the delivery is
    /// unsettled. The first entry is always unsettled.
    deliveries: VecDeque<(u64, bool)>,
    unsettled_count: usize,
    /// The number of deliveries that were settled since the last flush.
    unsent_count: usize,
    /// The highest acked tag that has no unsettled tag below it.
    acked_prefix: Option<u64>,
    /// The unsent settlements that `acked_prefix` does not cover.
    individual_settlements: Vec<(u64, Settlement)>,
    /// The number of frames written in the current tick and in the previous tick.
    frame_counts: [usize; 2],
    /// Whether a delivery was settled after the channel's last synchronous method.
    pub(super) needs_barrier: bool,
}

impl AckTracker {
    #[inline]
    pub(super) fn add_delivery(&mut self, tag: u64) {
        self.deliveries.push_back((tag, true));
        self.unsettled_count += 1;
    }

    #[inline]
    pub(super) fn settle(&mut self, tag: u64, settlement: Settlement) {
        let is_first = self.deliveries.front().is_some_and(|(first_tag, _)| *first_tag == tag);
        let index = match is_first {
            true => Ok(0),
            false => self.deliveries.binary_search_by_key(&tag, |(tag, _)| *tag),
        };
        let Some((_, is_unsettled @ true)) =
            index.ok().and_then(|index| self.deliveries.get_mut(index))
        else {
            return;
        };
        *is_unsettled = false;
        self.unsettled_count -= 1;
        self.unsent_count += 1;
        self.needs_barrier = true;
        // `acked_prefix` covers all lower tags, so it must not advance past a requeue or reject.
        if is_first && settlement == Settlement::Ack && self.individual_settlements.is_empty() {
            self.acked_prefix = Some(tag);
        } else {
            self.individual_settlements.push((tag, settlement));
        }
        while self.deliveries.front().is_some_and(|(_, is_unsettled)| !is_unsettled) {
            self.deliveries.pop_front();
        }
        // Compact `deliveries`, so that one long-unsettled delivery does not retain all later
        // entries.
        if self.deliveries.len() > 2 * self.unsettled_count + 64 {
            self.deliveries.retain(|(_, is_unsettled)| *is_unsettled);
        }
    }

    /// The number of deliveries that still count against the prefetch limit.
    #[inline]
    pub(super) fn outstanding_count(&self) -> usize {
        self.unsettled_count + self.unsent_count
    }

    /// Appends the unsent settlements to `output`. Below the first unsettled tag, each run of equal
    /// settlements is merged into one frame.
    #[inline]
    pub(super) fn flush(&mut self, channel: u16, output: &mut Outgoing) {
        if self.unsent_count == 0 {
            return;
        }
        let first_unsettled_tag = self.deliveries.front().map_or(u64::MAX, |(tag, _)| *tag);
        self.individual_settlements
            .extend(self.acked_prefix.take().map(|tag| (tag, Settlement::Ack)));
        self.individual_settlements.sort_unstable_by_key(|(tag, _)| *tag);
        for run in
            self.individual_settlements.chunk_by(|(_, settlement), (tag, next_settlement)| {
                settlement == next_settlement && *tag < first_unsettled_tag
            })
        {
            if let Some(&(tag, settlement)) = run.last() {
                settlement.write_frame(channel, tag, tag < first_unsettled_tag, output);
                self.frame_counts[0] += 1;
            }
        }
        self.individual_settlements.clear();
        self.unsent_count = 0;
    }

    /// Whether RabbitMQ may be buffering settlements for a quorum queue, which it does above its
    /// limit of 32 pending commands.
    pub(super) fn is_in_burst(&self) -> bool {
        self.frame_counts[0] + self.frame_counts[1] > 32
    }

    pub(super) fn on_tick(&mut self) {
        self.frame_counts = [0, self.frame_counts[0]];
    }

    pub(super) fn end_burst(&mut self) {
        self.frame_counts = [0; 2];
    }
}
