//! Streams: delivery from an offset, and retention by size and age.

use std::collections::VecDeque;

use leveret_wire::types::{AMQPValue, FieldTable};

use super::{LockedQueue, QueueEntry, settings::DynamicSettings, validate};
use crate::{
    engine::context::BrokerContext,
    model::{
        arguments,
        clock::{Millis, NEVER},
        definition::QueueKind,
        rules::ReleaseBehavior,
    },
    storage::CommitSequence,
};

/// A parsed `x-stream-offset` argument.
#[derive(Clone, Copy, Debug)]
pub(super) enum StreamOffset {
    Next,
    Last,
    At(u64),
    Since(Millis),
    Within(Millis),
}

impl StreamOffset {
    pub(super) fn parse(value: &AMQPValue) -> Option<Self> {
        Some(match (value, arguments::as_string_bytes(value)) {
            (_, Some(b"first")) => Self::At(0),
            (_, Some(b"last")) => Self::Last,
            (_, Some(b"next")) => Self::Next,
            (_, Some(max_age)) => Self::Within(validate::parse_age(max_age)?),
            (AMQPValue::Timestamp(seconds), _) => Self::Since(seconds.saturating_mul(1000)),
            _ => Self::At(arguments::as_integer(value)?.max(0).unsigned_abs()),
        })
    }
}

/// Returns the offset of the first message of a queue that was declared with `table`.
pub(super) fn get_initial_offset(table: &FieldTable, behavior: &ReleaseBehavior) -> u64 {
    let name = validate::INITIAL_OFFSET_ARGUMENT;
    let value = arguments::get_argument(table, name).filter(|_| behavior.adds_queue_argument(name));
    value
        .and_then(arguments::as_integer)
        .map_or(0, |offset| offset.clamp(0, validate::MAX_INITIAL_OFFSET).unsigned_abs())
}

/// A stream's retention and sync state. RabbitMQ drops a stream's messages by whole segments, and
/// never drops the newest segment.
#[derive(Debug, Default)]
pub(super) struct StreamLog {
    segments: VecDeque<RetentionSegment>,
    byte_count: u64,
    /// The first offset of the most recent batch of messages.
    pub(super) last_chunk_offset: u64,
    /// The commit sequence and first offset of each commit that may be unsynced, oldest first.
    unsynced_commits: VecDeque<(CommitSequence, u64)>,
}

#[derive(Clone, Copy, Debug, Default)]
struct RetentionSegment {
    message_count: usize,
    byte_count: u64,
    newest_arrival_time: Millis,
}

impl StreamLog {
    /// Adds `entry` to the newest segment, and first starts a new segment if that one is full.
    pub(super) fn record_entry(&mut self, entry: &QueueEntry, settings: &DynamicSettings) {
        /// The approximate number of bytes that RabbitMQ stores in addition to each body.
        const MESSAGE_OVERHEAD: u64 = 100;
        if self
            .segments
            .back()
            .is_none_or(|last_segment| last_segment.byte_count >= settings.segment_size)
        {
            self.segments.push_back(RetentionSegment::default());
        }
        if let Some(last_segment) = self.segments.back_mut() {
            let byte_count = u64::from(entry.body_size) + MESSAGE_OVERHEAD;
            *last_segment = RetentionSegment {
                message_count: last_segment.message_count + 1,
                byte_count: last_segment.byte_count + byte_count,
                newest_arrival_time: entry.time,
            };
            self.byte_count += byte_count;
        }
    }

    pub(super) fn record_unsynced(&mut self, commit_sequence: CommitSequence, offset: u64) {
        if self
            .unsynced_commits
            .back()
            .is_none_or(|(last_commit_sequence, _)| *last_commit_sequence != commit_sequence)
        {
            self.unsynced_commits.push_back((commit_sequence, offset));
        }
    }

    /// Returns the commit sequence and offset of the first unsynced message. No client may see that
    /// offset or a later one, because after a crash they would be assigned to other messages.
    pub(super) fn find_first_unsynced(
        &mut self,
        context: &BrokerContext,
    ) -> Option<(CommitSequence, u64)> {
        let (synced_sequence, _) = context.store.as_ref()?.sync_progress();
        while self
            .unsynced_commits
            .pop_front_if(|(commit_sequence, _)| *commit_sequence <= synced_sequence)
            .is_some()
        {}
        self.unsynced_commits.front().copied()
    }

    pub(super) fn next_expiry(&self, settings: &DynamicSettings) -> Millis {
        match self.segments.front() {
            Some(oldest_segment) if self.segments.len() > 1 => {
                oldest_segment.newest_arrival_time.saturating_add(settings.max_age)
            }
            _ => NEVER,
        }
    }
}

impl LockedQueue<'_> {
    /// Returns the offset at which a consumer with `consumer_arguments` starts.
    pub(super) fn find_start_offset(&self, consumer_arguments: &FieldTable) -> u64 {
        let (backlog, next_offset) = (&self.state.backlog, self.state.next_sequence);
        if self.queue.settings.kind != QueueKind::Stream {
            return 0;
        }
        let start_time = match arguments::get_argument(consumer_arguments, "x-stream-offset")
            .and_then(StreamOffset::parse)
        {
            None | Some(StreamOffset::Next) => return next_offset,
            Some(StreamOffset::At(offset)) => return offset,
            Some(StreamOffset::Last) => {
                return self.state.stream_log.last_chunk_offset.min(next_offset.saturating_sub(1));
            }
            Some(StreamOffset::Since(time)) => time,
            Some(StreamOffset::Within(max_age)) => self.now.saturating_sub(max_age),
        };
        backlog
            .get_entry_at(backlog.partition_point(|entry| entry.time < start_time))
            .map_or(next_offset, |entry| entry.sequence)
    }

    /// Drops the segments that exceed the retention limits, and then assigns synced messages to
    /// each consumer that has capacity.
    pub(super) fn dispatch_stream_messages(&mut self) {
        let context = &self.queue.context;
        let first_unsynced = self.state.stream_log.find_first_unsynced(context);
        let mut newest_synced_offset = first_unsynced.map(|(_, offset)| offset.saturating_sub(1));
        while self.state.stream_log.segments.len() > 1
            && (self.state.stream_log.byte_count > self.state.settings.max_bytes
                || self.state.stream_log.next_expiry(&self.state.settings) <= self.now)
        {
            let oldest_segment = self.state.stream_log.segments.pop_front().unwrap_or_default();
            self.state.stream_log.byte_count -= oldest_segment.byte_count;
            for _ in 0..oldest_segment.message_count {
                let Some(entry) = self.state.backlog.pop() else { break };
                // The next offset is recovered from the newest record on disk, so that record
                // stays until a newer one is synced. Older records are settled without waiting,
                // so that retention frees disk space during a write failure.
                if newest_synced_offset.take_if(|offset| entry.sequence >= *offset).is_some() {
                    self.submit_ack_records();
                    let last_commit = self.state.stream_log.unsynced_commits.back();
                    self.store_ack_records_after(last_commit.map_or(0, |(sequence, _)| *sequence));
                }
                self.release_entry(entry);
            }
        }

        let state = &mut *self.state;
        let end_offset = first_unsynced.map_or(state.next_sequence, |(_, offset)| offset);
        if let Some((commit_sequence, _)) = first_unsynced.filter(|_| state.consumers.len() > 0) {
            context.sync_waiters.register_queue(self.queue, commit_sequence);
        }
        for consumer in state.consumers.iter_mut() {
            if !consumer.has_capacity() || consumer.next_offset >= end_offset {
                continue;
            }
            // The index needs a binary search, because offsets have gaps where damaged records were
            // removed from the log.
            let mut index =
                state.backlog.partition_point(|entry| entry.sequence < consumer.next_offset);
            while consumer.has_capacity()
                && let Some(entry) = state.backlog.get_entry_at(index)
                && entry.sequence < end_offset
            {
                (index, consumer.next_offset) = (index + 1, entry.sequence + 1);
                state.unacked_count += 1;
                consumer.assign_entry(entry, &mut self.consumers_to_wake);
            }
        }
    }
}
