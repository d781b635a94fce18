//! The state of the injected faults, which the broker reads while it serves connections.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

/// The direction in which bytes are transferred on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToBroker,
    ToClient,
}

/// A disconnect that occurs after `remaining_bytes` more bytes are transferred.
#[derive(Clone, Copy, Debug)]
struct DisconnectTrigger {
    /// The direction in which bytes are counted. `None` counts both directions.
    direction: Option<Direction>,
    remaining_bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct FaultState {
    pub(crate) is_refusing_connections: AtomicBool,
    pub(crate) is_silent: AtomicBool,
    pub(crate) is_holding_confirms: AtomicBool,
    pub(crate) is_reordering_confirms: AtomicBool,
    pub(crate) remaining_nack_count: AtomicUsize,
    /// Set while a restart recovers the data directory.
    pub(super) is_recovering: AtomicBool,
    is_down: AtomicBool,
    is_stopped: AtomicBool,
    /// Avoids locking `disconnect_trigger` for each read and write while no trigger is set.
    has_disconnect_trigger: AtomicBool,
    disconnect_trigger: Mutex<Option<DisconnectTrigger>>,
}

impl FaultState {
    pub(crate) fn refuses_connections(&self) -> bool {
        [&self.is_refusing_connections, &self.is_down, &self.is_recovering, &self.is_stopped]
            .iter()
            .any(|flag| flag.load(SeqCst))
    }

    pub(crate) fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, SeqCst);
    }

    pub(crate) fn set_stopped(&self) {
        self.is_stopped.store(true, SeqCst);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(SeqCst)
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.is_silent.load(SeqCst)
    }

    #[inline]
    pub(crate) fn holds_confirms(&self) -> bool {
        self.is_holding_confirms.load(SeqCst)
    }

    #[inline]
    pub(crate) fn reorders_confirms(&self) -> bool {
        self.is_reordering_confirms.load(SeqCst)
    }

    /// Returns whether the next publish must be nacked, and if so decrements
    /// `remaining_nack_count`.
    #[inline]
    pub(crate) fn take_injected_nack(&self) -> bool {
        self.remaining_nack_count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok()
    }

    /// Sets the direction and byte count after which a connection is aborted. `None` clears the
    /// trigger.
    pub(crate) fn set_disconnect_trigger(&self, trigger: Option<(Option<Direction>, usize)>) {
        let mut current_trigger = self.disconnect_trigger.lock();
        *current_trigger = trigger
            .map(|(direction, remaining_bytes)| DisconnectTrigger { direction, remaining_bytes });
        self.has_disconnect_trigger.store(current_trigger.is_some(), SeqCst);
    }

    /// Returns the number of bytes that may be transferred in `direction` before the trigger fires,
    /// or `usize::MAX` if no trigger applies.
    #[inline]
    pub(crate) fn get_bytes_until_disconnect(&self, direction: Direction) -> usize {
        if !self.has_disconnect_trigger.load(SeqCst) {
            return usize::MAX;
        }
        let trigger = self.disconnect_trigger.lock().filter(|trigger| {
            trigger.direction.is_none_or(|counted_direction| counted_direction == direction)
        });
        trigger.map_or(usize::MAX, |trigger| trigger.remaining_bytes)
    }

    /// Counts `byte_count` bytes against the trigger. Returns whether the trigger fired, in which
    /// case the caller must abort the connection.
    #[inline]
    pub(crate) fn count_transferred_bytes(&self, direction: Direction, byte_count: usize) -> bool {
        if !self.has_disconnect_trigger.load(SeqCst) {
            return false;
        }
        let mut trigger = self.disconnect_trigger.lock();
        let fired_trigger = trigger.take_if(|trigger| {
            trigger.direction.is_none_or(|counted_direction| counted_direction == direction) && {
                trigger.remaining_bytes = trigger.remaining_bytes.saturating_sub(byte_count);
                trigger.remaining_bytes == 0
            }
        });
        self.has_disconnect_trigger.store(trigger.is_some(), SeqCst);
        fired_trigger.is_some()
    }
}
