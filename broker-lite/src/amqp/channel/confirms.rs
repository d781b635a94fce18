//! Publisher confirms: tracks which are ready to send, and merges them into as few frames as
//! possible.

use std::collections::VecDeque;

use leveret_wire::Outgoing;

use crate::{engine::batch::EnqueueOutcome, model::totals::Totals, storage::CommitSequence};

/// Consecutive publishes with the same outcome and commit sequence.
#[derive(Clone, Copy, Debug)]
struct ConfirmRange {
    first_tag: u64,
    last_tag: u64,
    is_refused: bool,
    commit_sequence: CommitSequence,
}

/// The publisher confirms of one channel in confirm mode.
#[derive(Debug, Default)]
pub(super) struct Confirms {
    recorded_count: u64,
    sent_count: u64,
    ready: Vec<ConfirmRange>,
    unsynced: VecDeque<ConfirmRange>,
}

impl Confirms {
    /// Returns the number of publishes whose confirms have not been sent.
    pub(super) fn pending_count(&self) -> u64 {
        self.recorded_count - self.sent_count
    }

    /// Records the outcome of the channel's next publish.
    #[inline]
    pub(super) fn record_outcome(
        &mut self,
        EnqueueOutcome { is_refused, commit_sequence }: EnqueueOutcome,
    ) {
        self.recorded_count += 1;
        let (tag, needs_sync) = (self.recorded_count, commit_sequence != 0 && !is_refused);
        let range = ConfirmRange { first_tag: tag, last_tag: tag, is_refused, commit_sequence };
        match if needs_sync { self.unsynced.back_mut() } else { self.ready.last_mut() } {
            Some(previous)
                if (previous.last_tag + 1, previous.is_refused, previous.commit_sequence)
                    == (tag, is_refused, commit_sequence) =>
            {
                previous.last_tag = tag;
            }
            _ if needs_sync => self.unsynced.push_back(range),
            _ => self.ready.push(range),
        }
    }

    /// Marks the publishes up to `synced_sequence` as ready to ack and, if `has_store_failed`, the
    /// others as ready to nack. Returns the commit sequence to wait for next.
    pub(super) fn advance_to_synced(
        &mut self,
        synced_sequence: CommitSequence,
        has_store_failed: bool,
    ) -> Option<CommitSequence> {
        while let Some(range) = self.unsynced.front().copied() {
            if range.commit_sequence > synced_sequence && !has_store_failed {
                return Some(range.commit_sequence);
            }
            self.unsynced.pop_front();
            self.ready.push(ConfirmRange {
                is_refused: range.commit_sequence > synced_sequence,
                ..range
            });
        }
        None
    }

    /// Writes the ready confirms to `output`. If `is_reversed`, they are written individually,
    /// newest first.
    pub(super) fn write_confirms(
        &mut self,
        output: &mut Outgoing,
        channel: u16,
        is_reversed: bool,
        totals: &mut Totals,
    ) {
        let first_unsynced_tag = self.unsynced.front().map_or(u64::MAX, |range| range.first_tag);
        self.ready.sort_unstable_by_key(|range| range.first_tag);
        if is_reversed {
            self.ready.reverse();
        }
        for ConfirmRange { first_tag, last_tag, is_refused, .. } in self.ready.drain(..) {
            let mut write_confirm = |tag, multiple| match is_refused {
                true => output.nack(channel, tag, multiple, true),
                false => output.ack(channel, tag, multiple),
            };
            if is_reversed {
                (first_tag..=last_tag).rev().for_each(|tag| write_confirm(tag, false));
            } else if last_tag < first_unsynced_tag {
                write_confirm(last_tag, first_tag < last_tag || is_refused);
            } else {
                // `multiple` would cover publishes that are not synced yet.
                (first_tag..=last_tag).for_each(|tag| write_confirm(tag, false));
            }
            let count = last_tag - first_tag + 1;
            self.sent_count += count;
            *if is_refused { &mut totals.nacked } else { &mut totals.confirmed } += count;
        }
    }
}
