//! A deque that grows and shrinks by pages, so that a long backlog holds little unused capacity.

use std::{collections::VecDeque, fmt::Debug, mem};

const PAGE_LENGTH: usize = 1024;
/// The capacity that an empty deque retains, so that a low rate of items causes no allocations.
const MIN_RETAINED_CAPACITY: usize = 16;

/// The representation of a full page of items in the middle of a deque.
pub(super) trait Page<T>: From<Vec<T>> + Into<VecDeque<T>> + Debug {
    fn get_item(&self, index: usize) -> Option<T>;
}

impl<T: Clone + Debug> Page<T> for Vec<T> {
    fn get_item(&self, index: usize) -> Option<T> {
        self.get(index).cloned()
    }
}

#[derive(Debug)]
pub(super) struct PagedDeque<T, P = Vec<T>> {
    /// Empty only if `middle_pages` and `tail` are empty too.
    head: VecDeque<T>,
    middle_pages: VecDeque<P>,
    tail: Vec<T>,
}

impl<T, P> Default for PagedDeque<T, P> {
    fn default() -> Self {
        Self { head: VecDeque::new(), middle_pages: VecDeque::new(), tail: Vec::new() }
    }
}

impl<T: Clone, P: Page<T>> PagedDeque<T, P> {
    #[inline]
    pub(super) fn front(&self) -> Option<&T> {
        self.head.front()
    }

    pub(super) fn get(&self, index: usize) -> Option<T> {
        let Some(index) = index.checked_sub(self.head.len()) else {
            return self.head.get(index).cloned();
        };
        match self.middle_pages.get(index / PAGE_LENGTH) {
            Some(page) => page.get_item(index % PAGE_LENGTH),
            None => self.tail.get(index - self.middle_pages.len() * PAGE_LENGTH).cloned(),
        }
    }

    /// Yields copies of the first `limit` items.
    pub(super) fn iter_first(&self, limit: usize) -> impl Iterator<Item = T> {
        (0..limit).map_while(|index| self.get(index))
    }

    #[inline]
    pub(super) fn push(&mut self, item: T) {
        if self.tail.is_empty() && self.head.len() < PAGE_LENGTH {
            return self.head.push_back(item);
        }
        if self.tail.len() == PAGE_LENGTH {
            self.middle_pages
                .push_back(mem::replace(&mut self.tail, Vec::with_capacity(PAGE_LENGTH)).into());
        }
        self.tail.push(item);
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<T> {
        let item = self.head.pop_front();
        if self.head.is_empty() {
            match self.middle_pages.pop_front() {
                Some(page) => self.head = page.into(),
                None if self.tail.is_empty() => self.head.shrink_to(MIN_RETAINED_CAPACITY),
                None => self.head = mem::take(&mut self.tail).into(),
            }
        }
        item
    }
}
