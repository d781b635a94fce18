//! The compact in-memory representation of messages that are stored only on disk.

use std::{array, collections::VecDeque};

use super::{QueueEntry, paged::Page};
use crate::{model::clock::Millis, storage::RecordLocation};

const FIELD_COUNT: usize = 6;

/// A [`QueueEntry`] whose message is only on disk and has never been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DiskEntry {
    pub(super) sequence: u64,
    pub(super) time: Millis,
    pub(super) location: RecordLocation,
    pub(super) body_size: u32,
}

impl DiskEntry {
    /// The approximate upper bound of one entry's size in a [`PackedPage`], in bytes.
    pub(super) const MEMORY_SIZE: usize = 16;

    pub(super) fn to_entry(self, priority_index: u8) -> QueueEntry {
        let Self { sequence, time, location, body_size } = self;
        QueueEntry {
            sequence,
            time,
            message: None,
            location: Some(location),
            body_size,
            redelivery_count: 0,
            uncounted_requeues: 0,
            priority_index,
        }
    }

    fn to_fields(self) -> [u64; FIELD_COUNT] {
        let [segment, record_id, expanded_len] = self.location.to_fields().map(u64::from);
        [self.sequence, self.time, segment, record_id, expanded_len, self.body_size.into()]
    }

    fn from_fields(
        [sequence, time, segment, record_id, expanded_len, body_size]: [u64; FIELD_COUNT],
    ) -> Option<Self> {
        let location =
            RecordLocation::from_fields([segment as u32, record_id as u32, expanded_len as u32])?;
        Some(Self { sequence, time, location, body_size: body_size as u32 })
    }
}

/// A page of delta-encoded entries. Adjacent entries differ little, so each field is stored as its
/// offset from the page's minimum, in the fewest bytes that the page needs. An entry usually takes
/// 5 to 10 bytes.
#[derive(Debug)]
pub(super) struct PackedPage {
    minimums: [u64; FIELD_COUNT],
    byte_widths: [usize; FIELD_COUNT],
    bytes: Box<[u8]>,
}

impl From<Vec<DiskEntry>> for PackedPage {
    fn from(disk_entries: Vec<DiskEntry>) -> Self {
        let (mut minimums, mut maximums) = ([u64::MAX; FIELD_COUNT], [0; FIELD_COUNT]);
        for fields in disk_entries.iter().map(|disk_entry| disk_entry.to_fields()) {
            minimums = array::from_fn(|field_index| minimums[field_index].min(fields[field_index]));
            maximums = array::from_fn(|field_index| maximums[field_index].max(fields[field_index]));
        }
        let byte_width = |field_index: usize| {
            8 - maximums[field_index].saturating_sub(minimums[field_index]).leading_zeros() as usize
                / 8
        };
        let byte_widths: [usize; FIELD_COUNT] = array::from_fn(byte_width);
        let mut bytes = Vec::with_capacity(disk_entries.len() * byte_widths.iter().sum::<usize>());
        for fields in disk_entries.into_iter().map(DiskEntry::to_fields) {
            for field_index in 0..FIELD_COUNT {
                bytes.extend(
                    (fields[field_index] - minimums[field_index])
                        .to_le_bytes()
                        .into_iter()
                        .take(byte_widths[field_index]),
                );
            }
        }
        Self { minimums, byte_widths, bytes: bytes.into() }
    }
}

impl From<PackedPage> for VecDeque<DiskEntry> {
    fn from(packed: PackedPage) -> Self {
        // No two entries have the same `sequence`, so each takes at least one byte and the
        // iteration terminates.
        (0..).map_while(|index| packed.get_item(index)).collect()
    }
}

impl Page<DiskEntry> for PackedPage {
    fn get_item(&self, index: usize) -> Option<DiskEntry> {
        let mut remaining_bytes =
            self.bytes.get(index * self.byte_widths.iter().sum::<usize>()..)?;
        let mut fields = self.minimums;
        for (field, byte_width) in fields.iter_mut().zip(self.byte_widths) {
            let delta_bytes = remaining_bytes.split_off(..byte_width)?;
            *field += delta_bytes.iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte));
        }
        DiskEntry::from_fields(fields)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::queue::paged::PagedDeque;

    #[test]
    fn packed_deque_matches_vec_deque() {
        let mut rng = fastrand::Rng::with_seed(5);
        let (mut packed, mut expected) =
            (PagedDeque::<DiskEntry, PackedPage>::default(), VecDeque::new());
        let mut sequence = 0;
        for _ in 0..60 {
            let shift = rng.u32(..64);
            for _ in 0..rng.usize(..3000) {
                sequence += 1;
                let mut generate_value = || rng.u64(..) >> shift;
                let fields = [
                    sequence,
                    generate_value(),
                    generate_value() | 1,
                    generate_value(),
                    7,
                    generate_value(),
                ];
                packed.push(DiskEntry::from_fields(fields).unwrap());
                expected.extend(DiskEntry::from_fields(fields));
            }
            assert!(packed.iter_first(usize::MAX).eq(expected.iter().copied()));
            for _ in 0..rng.usize(..3500) {
                assert_eq!(packed.front(), expected.front());
                assert_eq!(packed.pop(), expected.pop_front());
            }
        }
    }
}
