//! The outputs of the state machine other than bytes: tasks to wake and notifications to deliver.

use std::task::Waker;

use smallvec::SmallVec;

use crate::{error::Error, model::Event};

/// An occurrence that the I/O layer logs, counts or passes to the handles.
#[derive(Debug)]
pub(crate) enum Notification {
    Event(Event),
    /// The server-named queue `key` has a new `name`, or was removed if `name` is `None`.
    QueueRenamed {
        key: String,
        name: Option<String>,
    },
    /// The broker returned a message.
    Returned,
    /// The first failure of an unawaited publish since the channel's last flush.
    UnawaitedPublishFailed(Error),
    /// A method that has no caller could not be encoded.
    MethodNotSent(Error),
}

/// The effects that have accumulated since the last call to `take_effects`.
#[derive(Default)]
pub(crate) struct PendingEffects {
    pub(crate) task_wakers: SmallVec<[Waker; 4]>,
    /// The driver's waker, if the driver is idle and has work.
    pub(crate) driver_waker: Option<Waker>,
    /// Whether publishes were sent or settled while a task was waiting for that.
    pub(crate) has_progress: bool,
    /// Whether a channel or the connection opened or closed.
    pub(crate) has_lifecycle_change: bool,
    pub(crate) confirmed_count: u64,
    pub(crate) notifications: Vec<Notification>,
}

impl PendingEffects {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.task_wakers.is_empty()
            && self.driver_waker.is_none()
            && !(self.has_progress || self.has_lifecycle_change)
            && self.confirmed_count == 0
            && self.notifications.is_empty()
    }

    #[inline]
    pub(super) fn add_task_waker(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.task_wakers.push(waker);
        }
    }
}
