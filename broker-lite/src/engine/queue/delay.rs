//! Messages that a quorum queue withholds until a later time: delayed retries, and messages with a
//! delivery time.

use std::collections::BTreeMap;

use leveret_wire::{Value, types::FieldTable};

use super::{LockedQueue, QueueEntry};
use crate::model::{
    arguments::{as_integer, as_string_bytes, get_argument},
    clock::{Millis, NEVER},
    definition::QueueKind,
    message::Message,
};

/// The parsed `x-delayed-retry-*` arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DelayedRetry {
    delays_failed: bool,
    delays_returned: bool,
    min_delay: Millis,
    max_delay: Millis,
}

impl DelayedRetry {
    /// Returns `None` if delayed retry is disabled. As in RabbitMQ, invalid values disable it.
    pub(super) fn from_arguments(table: &FieldTable) -> Option<Self> {
        let get_delay = |name| {
            let delay = get_argument(table, name).and_then(as_integer)?;
            Millis::try_from(delay).ok().filter(|delay| *delay > 0)
        };
        let (delays_failed, delays_returned) =
            match get_argument(table, "x-delayed-retry-type").and_then(as_string_bytes)? {
                b"all" => (true, true),
                b"failed" => (true, false),
                b"returned" => (false, true),
                _ => return None,
            };
        let min_delay = get_delay("x-delayed-retry-min")?;
        let max_delay = get_delay("x-delayed-retry-max").unwrap_or(min_delay);
        Some(Self { delays_failed, delays_returned, min_delay, max_delay })
    }

    /// Returns the delay for a requeued message with `delivery_count` failed deliveries, or `None`
    /// if this kind of requeue is not delayed.
    pub(super) fn get_delay(self, has_failed: bool, delivery_count: u32) -> Option<Millis> {
        let is_delayed = if has_failed { self.delays_failed } else { self.delays_returned };
        let delay = self.min_delay.saturating_mul(delivery_count.max(1).into());
        is_delayed.then_some(delay.min(self.max_delay))
    }
}

/// Entries ordered by the time at which they become ready, and then by `sequence`.
#[derive(Debug, Default)]
pub(super) struct DelayedEntries {
    entries: BTreeMap<(Millis, u64), QueueEntry>,
    body_bytes: u64,
}

impl DelayedEntries {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn body_bytes(&self) -> u64 {
        self.body_bytes
    }

    #[inline]
    pub(super) fn next_ready_time(&self) -> Millis {
        self.entries.first_key_value().map_or(NEVER, |((ready_time, _), _)| *ready_time)
    }

    pub(super) fn insert_entry(&mut self, ready_time: Millis, entry: QueueEntry) {
        self.body_bytes += u64::from(entry.body_size);
        self.entries.insert((ready_time, entry.sequence), entry);
    }

    /// Removes the entry that becomes ready first.
    pub(super) fn pop(&mut self) -> Option<QueueEntry> {
        let (_, entry) = self.entries.pop_first()?;
        self.body_bytes -= u64::from(entry.body_size);
        Some(entry)
    }
}

impl LockedQueue<'_> {
    /// Returns the time in the `x-opt-delivery-time` header of `message`, if this queue applies it
    /// and it is in the future.
    #[inline]
    pub(super) fn find_delivery_time(&self, message: &Message) -> Option<Millis> {
        if self.queue.settings.kind != QueueKind::Quorum || !self.queue.behavior().has_delivery_time
        {
            return None;
        }
        let delivery_time = match message.properties().headers().get("x-opt-delivery-time")? {
            Value::Timestamp(seconds) => seconds.saturating_mul(1000),
            value => as_integer(&value.to_amqp_value())?.try_into().ok()?,
        };
        (delivery_time > self.now).then_some(delivery_time)
    }

    /// Returns the number and the total body size of the ready and the delayed messages.
    #[inline]
    pub(super) fn get_length_and_bytes(&self) -> (usize, u64) {
        let (backlog, delayed) = (&self.state.backlog, &self.state.delayed);
        (backlog.len() + delayed.len(), backlog.body_bytes() + delayed.body_bytes())
    }

    /// Removes the first ready entry or, if there is none, the first delayed entry.
    pub(super) fn pop_ready_or_delayed(&mut self) -> Option<QueueEntry> {
        self.state.backlog.pop().or_else(|| self.state.delayed.pop())
    }

    /// Moves the delayed entries whose ready time has passed to the backlog.
    pub(super) fn promote_delayed_entries(&mut self) {
        while self.state.delayed.next_ready_time() <= self.now
            && let Some(entry) = self.state.delayed.pop()
        {
            self.state.backlog.reinsert_entry(entry);
        }
    }
}
