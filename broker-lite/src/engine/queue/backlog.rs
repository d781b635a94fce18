//! A queue's ready messages, in the order that RabbitMQ would deliver them.

use std::{cmp::Reverse, collections::BTreeMap, iter};

use super::{
    QueueEntry,
    disk_entry::{DiskEntry, PackedPage},
    paged::PagedDeque,
};
use crate::model::{clock::Millis, definition::QueueKind, rules::ReleaseBehavior};

/// A quorum queue without strict priorities delivers this many high-priority messages, and then the
/// oldest message of any priority.
const HIGH_PRIORITY_DELIVERIES_PER_CYCLE: u8 = 2;

/// The messages of one priority that have never been delivered. Both deques are ordered by
/// `sequence`.
#[derive(Debug, Default)]
struct PriorityLevel {
    resident: PagedDeque<QueueEntry>,
    on_disk: PagedDeque<DiskEntry, PackedPage>,
}

/// The first message of one part of the backlog.
#[derive(Clone, Copy)]
struct HeadEntry {
    entry_location: EntryLocation,
    sequence: u64,
    time: Millis,
}

#[derive(Clone, Copy)]
enum EntryLocation {
    Requeued,
    Resident(usize),
    OnDisk(usize),
}

#[derive(Debug)]
pub(super) struct Backlog {
    kind: QueueKind,
    /// Indexed by priority. The last level is not empty, unless it is the only level.
    priority_levels: Vec<PriorityLevel>,
    /// The requeued messages: ordered by priority and age in a classic queue, and by the order of
    /// requeuing in a quorum queue.
    requeued: BTreeMap<(Reverse<u8>, u64), QueueEntry>,
    requeue_sequence: u64,
    has_priority_cycle: bool,
    cycle_position: u8,
    len: usize,
    body_bytes: u64,
    resident_bytes: usize,
}

impl Backlog {
    pub(super) fn new(kind: QueueKind, behavior: &ReleaseBehavior) -> Self {
        let (priority_levels, requeued) = (Vec::new(), BTreeMap::new());
        Self {
            kind,
            priority_levels,
            requeued,
            requeue_sequence: 0,
            has_priority_cycle: kind == QueueKind::Quorum && !behavior.has_strict_priorities,
            cycle_position: 0,
            len: 0,
            body_bytes: 0,
            resident_bytes: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn body_bytes(&self) -> u64 {
        self.body_bytes
    }

    /// Returns the total size in bytes of the messages that are in memory.
    #[inline]
    pub(super) fn resident_bytes(&self) -> usize {
        self.resident_bytes
    }

    /// Appends `entry`, which must be newer than every other entry.
    #[inline]
    pub(super) fn push(&mut self, entry: QueueEntry) {
        self.add_to_totals(&entry);
        let index = usize::from(entry.priority_index);
        if self.priority_levels.len() <= index {
            self.priority_levels.reserve_exact(index + 1 - self.priority_levels.len());
            self.priority_levels.resize_with(index + 1, PriorityLevel::default);
        }
        match entry {
            QueueEntry {
                sequence,
                time,
                message: None,
                location: Some(location),
                body_size,
                redelivery_count: 0,
                ..
            } => {
                self.priority_levels[index].on_disk.push(DiskEntry {
                    sequence,
                    time,
                    location,
                    body_size,
                });
            }
            entry => self.priority_levels[index].resident.push(entry),
        }
    }

    /// Reinserts an entry that was previously popped.
    pub(super) fn reinsert_entry(&mut self, entry: QueueEntry) {
        self.add_to_totals(&entry);
        self.requeue_sequence += 1;
        let key = match self.kind {
            QueueKind::Quorum => (Reverse(0), self.requeue_sequence),
            _ => (Reverse(entry.priority_index), entry.sequence),
        };
        self.requeued.insert(key, entry);
    }

    /// Returns the `sequence` and `time` of the entry that [`pop`](Self::pop) would return.
    #[inline]
    pub(super) fn front(&self) -> Option<(u64, Millis)> {
        self.find_head().map(|head| (head.sequence, head.time))
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<QueueEntry> {
        let entry_location = self.find_head()?.entry_location;
        let entry = match entry_location {
            EntryLocation::Requeued => self.requeued.pop_first()?.1,
            EntryLocation::Resident(priority_index) => {
                self.priority_levels[priority_index].resident.pop()?
            }
            EntryLocation::OnDisk(priority_index) => {
                self.priority_levels[priority_index].on_disk.pop()?.to_entry(priority_index as u8)
            }
        };
        if !matches!(entry_location, EntryLocation::Requeued) {
            self.advance_priority_cycle();
        }
        while self.priority_levels.len() > 1
            && self.find_level_head(self.priority_levels.len() - 1).is_none()
        {
            self.priority_levels.pop();
        }
        self.len -= 1;
        self.body_bytes -= u64::from(entry.body_size);
        self.resident_bytes -= get_resident_size(&entry);
        Some(entry)
    }

    /// Advances a quorum queue's priority cycle by one delivery. Also called for a message that
    /// bypasses the backlog and goes directly to a consumer.
    #[inline]
    pub(super) fn advance_priority_cycle(&mut self) {
        self.cycle_position = if self.cycle_position == HIGH_PRIORITY_DELIVERIES_PER_CYCLE {
            0
        } else {
            self.cycle_position + 1
        };
    }

    /// Returns a stream's entry at `index`. A stream is either entirely in memory or entirely on
    /// disk.
    pub(super) fn get_entry_at(&self, index: usize) -> Option<QueueEntry> {
        let PriorityLevel { resident, on_disk } = self.priority_levels.first()?;
        resident.get(index).or_else(|| Some(on_disk.get(index)?.to_entry(0)))
    }

    /// Returns the index of a stream's first entry for which `is_before` returns false.
    pub(super) fn partition_point(&self, is_before: impl Fn(&QueueEntry) -> bool) -> usize {
        let (mut low, mut high) = (0, self.len);
        while low < high {
            let middle = low.midpoint(high);
            match self.get_entry_at(middle) {
                Some(entry) if is_before(&entry) => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }

    /// Returns copies of the first `limit` entries. For a quorum queue they are in priority order,
    /// without the interleaving of the priority cycle.
    pub(super) fn peek(&self, limit: usize) -> Vec<QueueEntry> {
        let mut entries: Vec<_> = self.requeued.values().take(limit).cloned().collect();
        let ordered_count = if self.kind == QueueKind::Quorum { entries.len() } else { 0 };
        for (PriorityLevel { resident, on_disk }, priority_index) in
            iter::zip(&self.priority_levels, 0..=u8::MAX)
        {
            entries.extend(resident.iter_first(limit));
            entries.extend(
                on_disk.iter_first(limit).map(|disk_entry| disk_entry.to_entry(priority_index)),
            );
        }
        entries[ordered_count..]
            .sort_by_key(|entry| (Reverse(entry.priority_index), entry.sequence));
        entries.truncate(limit);
        entries
    }

    #[inline]
    fn add_to_totals(&mut self, entry: &QueueEntry) {
        self.len += 1;
        self.body_bytes += u64::from(entry.body_size);
        self.resident_bytes += get_resident_size(entry);
    }

    #[inline]
    fn find_head(&self) -> Option<HeadEntry> {
        let highest_index = self.priority_levels.len().saturating_sub(1);
        let mut undelivered_head = self.find_level_head(highest_index);
        if self.has_priority_cycle
            && highest_index > 0
            && self.cycle_position == HIGH_PRIORITY_DELIVERIES_PER_CYCLE
        {
            undelivered_head = undelivered_head
                .into_iter()
                .chain(self.find_level_head(0))
                .min_by_key(|head| head.sequence);
        }
        match self.requeued.first_key_value() {
            // After a restart, an entry whose delivery was not recorded may be older than the
            // requeued entry.
            Some((_, entry))
                if self.kind == QueueKind::Quorum
                    || undelivered_head.is_none_or(|undelivered_head| {
                        (usize::from(entry.priority_index), undelivered_head.sequence)
                            > (highest_index, entry.sequence)
                    }) =>
            {
                Some(HeadEntry {
                    entry_location: EntryLocation::Requeued,
                    sequence: entry.sequence,
                    time: entry.time,
                })
            }
            _ => undelivered_head,
        }
    }

    #[inline]
    fn find_level_head(&self, index: usize) -> Option<HeadEntry> {
        let level = self.priority_levels.get(index)?;
        match (level.resident.front(), level.on_disk.front()) {
            (resident, Some(disk_entry))
                if resident.is_none_or(|entry| disk_entry.sequence < entry.sequence) =>
            {
                Some(HeadEntry {
                    entry_location: EntryLocation::OnDisk(index),
                    sequence: disk_entry.sequence,
                    time: disk_entry.time,
                })
            }
            (resident, _) => resident.map(|entry| HeadEntry {
                entry_location: EntryLocation::Resident(index),
                sequence: entry.sequence,
                time: entry.time,
            }),
        }
    }
}

#[inline]
fn get_resident_size(entry: &QueueEntry) -> usize {
    entry.message.as_ref().map_or(0, |message| message.as_bytes().len())
}
