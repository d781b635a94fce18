//! Manages the group of AMQP channels that implement one `Channel` handle.
//!
//! The broker refuses a method by closing its channel, which requeues every unacked delivery and
//! counts against a quorum queue's delivery limit. Deliveries therefore arrive on child channels:
//! one for each consumer, and one for each queue that `get` reads. A barrier keeps calls in order
//! across the group.

use std::time::Instant;

use futures::channel::oneshot;

use super::{
    channel::{ChannelAtomics, ChannelLifecycle, ChannelMode},
    connection::{ChannelKey, ConnectionState},
    request::{Caller, MethodRequest, MethodResponse},
};
use crate::error::Result;

/// Receives the broker's response to one call.
pub(crate) type ResponseReceiver = oneshot::Receiver<Result<MethodResponse>>;

impl ConnectionState {
    /// Adds a child of the channel `parent`. Returns `None` if deliveries have to use an existing
    /// channel: in a transaction, without recovery, or when half of the channel numbers are taken.
    pub(crate) fn add_child_channel(
        &mut self,
        parent: ChannelKey,
    ) -> Option<(ChannelKey, ChannelAtomics)> {
        let channel = &self.channels[parent];
        if channel.check_accepts_work().is_err()
            || channel.mode == ChannelMode::Transactional
            || !self.context.config.recover
            || self.channels.len() >= usize::from(self.channel_max / 2)
        {
            return None;
        }
        let (key, atomics) = self.add_channel(ChannelMode::Unconfirmed).ok()?;
        self.channels[key].parent = Some(parent);
        self.channels[parent].children.push(key);
        Some((key, atomics))
    }

    /// The keys of every channel in the group of `key`, including `key`.
    pub(super) fn list_group(&self, key: ChannelKey) -> impl Iterator<Item = ChannelKey> {
        let parent = self.channels[key].parent.unwrap_or(key);
        self.channels[parent].children.iter().copied().chain([parent])
    }

    /// Removes the channel `key` from its group, before its number is reused.
    pub(super) fn remove_from_group(&mut self, key: ChannelKey) {
        if let Some(parent) = self.channels[key].parent {
            self.channels[parent].children.retain(|child| *child != key);
        }
        for child in std::mem::take(&mut self.channels[key].children) {
            self.channels[child].parent = None;
        }
    }

    /// Submits the calls that must complete on the other channels of the group before `request` is
    /// sent on `key`.
    pub(crate) fn submit_to_group(
        &mut self,
        key: ChannelKey,
        request: &MethodRequest,
        now: Instant,
    ) -> Vec<ResponseReceiver> {
        let is_recover = matches!(request, MethodRequest::Recover);
        let is_affected = |other_key: &ChannelKey| {
            let channel = &self.channels[*other_key];
            *other_key != key
                && !matches!(channel.lifecycle, ChannelLifecycle::Closed(_))
                && (is_recover || channel.needs_barrier())
        };
        let other_keys: Vec<ChannelKey> = self.list_group(key).filter(is_affected).collect();
        let submit_request = |other_key: ChannelKey| {
            let (reply, receiver) = oneshot::channel();
            let deadline = now + self.context.config.call_timeout;
            let request = if is_recover { MethodRequest::Recover } else { MethodRequest::Barrier };
            self.channels[other_key].enqueue(request, Caller::User { reply, deadline });
            self.mark_channel_dirty(other_key);
            self.context.wake_driver();
            receiver
        };
        other_keys.into_iter().map(submit_request).collect()
    }
}
