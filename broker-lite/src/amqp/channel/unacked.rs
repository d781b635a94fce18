//! A channel's unsettled deliveries, which clients settle in any order.

use std::collections::VecDeque;

use crate::{engine::queue::QueueEntry, model::clock::Millis};

#[derive(Debug)]
pub(super) struct Delivery {
    pub(super) tag: u64,
    /// A key in the channel's `sources`.
    pub(super) source: usize,
    /// The time at which the ack timeout expires.
    pub(super) ack_deadline: Millis,
    pub(super) entry: QueueEntry,
}

/// Deliveries sorted by tag. A delivery that is settled out of order leaves an empty slot, and the
/// slots are compacted when many are empty.
#[derive(Debug, Default)]
pub(super) struct UnackedDeliveries {
    /// The first slot is never empty.
    slots: VecDeque<(u64, Option<Delivery>)>,
    len: usize,
}

impl UnackedDeliveries {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn oldest(&self) -> Option<&Delivery> {
        self.slots.front()?.1.as_ref()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Delivery> {
        self.slots.iter_mut().filter_map(|(_, delivery)| delivery.as_mut())
    }

    /// Adds a delivery whose tag is the highest so far.
    #[inline]
    pub(super) fn push(&mut self, delivery: Delivery) {
        self.len += 1;
        self.slots.push_back((delivery.tag, Some(delivery)));
    }

    /// Reinserts `deliveries`, which a rolled-back transaction had settled.
    pub(super) fn restore(&mut self, deliveries: impl Iterator<Item = Delivery>) {
        deliveries.for_each(|delivery| self.push(delivery));
        self.slots.retain(|(_, delivery)| delivery.is_some());
        self.slots.make_contiguous().sort_by_key(|(tag, _)| *tag);
    }

    #[inline]
    fn find_index(&self, tag: u64) -> Option<usize> {
        // Tags are usually consecutive, so the offset from the first tag is usually the index.
        let expected_index = usize::try_from(tag.checked_sub(self.slots.front()?.0)?).ok()?;
        let index = match self.slots.get(expected_index) {
            Some((slot_tag, _)) if *slot_tag == tag => expected_index,
            _ => self.slots.binary_search_by_key(&tag, |(tag, _)| *tag).ok()?,
        };
        self.slots[index].1.is_some().then_some(index)
    }

    /// Removes the deliveries that `tag` and `multiple` select, and passes them to `on_delivery`,
    /// oldest first. Returns false, and removes nothing, if `tag` is not outstanding.
    #[inline]
    pub(super) fn remove_deliveries(
        &mut self,
        tag: u64,
        multiple: bool,
        mut on_delivery: impl FnMut(Delivery),
    ) -> bool {
        let end = match self.find_index(tag) {
            Some(index) => index + 1,
            None if multiple && tag == 0 => self.slots.len(),
            None => return false,
        };
        let mut remove = |delivery| {
            self.len -= 1;
            on_delivery(delivery);
        };
        if multiple {
            self.slots.drain(..end).filter_map(|(_, delivery)| delivery).for_each(remove);
        } else if let Some(delivery) = self.slots[end - 1].1.take() {
            remove(delivery);
        }
        while self.slots.front().is_some_and(|(_, delivery)| delivery.is_none()) {
            self.slots.pop_front();
        }
        if self.slots.len() > 4 * self.len + 64 {
            self.slots.retain(|(_, delivery)| delivery.is_some());
        }
        true
    }
}
