//! Bounds the memory of the large bodies that all connections receive at the same time.
//!
//! The memory alarm counts only complete messages. A connection therefore reserves memory before it
//! reads a large body, and stops reading until the reservation is granted.

use std::{future::pending, mem, pin::Pin};

use tokio::sync::OwnedSemaphorePermit;

use crate::model::{
    clock::{Millis, NEVER},
    resource_monitor::ResourceMonitor,
};

/// A body of at most this size needs no reservation.
pub(super) const MAX_UNRESERVED_BYTES: u64 = 1 << 20;
/// The time after which a reservation ends even if its body is incomplete, so that a client that
/// stops sending cannot block the others indefinitely.
const RESERVATION_TIMEOUT: Millis = 10_000;

type Reservation = Option<OwnedSemaphorePermit>;

#[derive(Default)]
pub(super) enum BodyAdmission {
    #[default]
    Idle,
    /// A content header is at the front of the input until this future completes.
    Waiting(Pin<Box<dyn Future<Output = Reservation> + Send + Sync>>),
    Granted(Reservation),
    Receiving {
        _reservation: Reservation,
        deadline: Millis,
    },
}

impl BodyAdmission {
    /// Returns whether a body of `body_size` bytes may be received. Otherwise the caller must await
    /// [`wait_until_granted`](Self::wait_until_granted), and then call this again.
    pub(super) fn admit_body(
        &mut self,
        monitor: &ResourceMonitor,
        body_size: u64,
        now: Millis,
    ) -> bool {
        *self = match mem::take(self) {
            Self::Granted(_reservation) => {
                Self::Receiving { _reservation, deadline: now + RESERVATION_TIMEOUT }
            }
            waiting @ Self::Waiting(_) => waiting,
            previous => {
                let reservation_future = monitor.reserve_body_memory(body_size);
                // The previous body stays reserved while the connection waits for the store.
                Self::Waiting(Box::pin(async move {
                    drop(previous);
                    reservation_future.await
                }))
            }
        };
        !self.is_waiting()
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        matches!(self, Self::Waiting(_))
    }

    /// Never completes unless a reservation is awaited. Cancellation keeps its position in the queue.
    pub(super) async fn wait_until_granted(&mut self) {
        let Self::Waiting(reservation_future) = self else { return pending().await };
        *self = Self::Granted(reservation_future.await);
    }

    /// Ends the reservation if its body is complete or has timed out. Returns the time at which this
    /// must be called again.
    #[inline]
    pub(super) fn release_if_finished(&mut self, has_partial_body: bool, now: Millis) -> Millis {
        match *self {
            Self::Receiving { deadline, .. } if has_partial_body && now < deadline => {
                return deadline;
            }
            Self::Receiving { .. } | Self::Granted(_) => *self = Self::Idle,
            Self::Idle | Self::Waiting(_) => {}
        }
        NEVER
    }
}
