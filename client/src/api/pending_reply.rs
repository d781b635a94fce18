//! Waits for the reply to a request that is published with direct reply-to.

use std::{
    future::poll_fn,
    task::{Poll, ready},
};

use futures::FutureExt;

use super::{
    channel::Channel,
    confirm::{Confirm, Pipelined},
    publish::Publish,
};
use crate::{envelope::Envelope, error::Result, io::ChannelOwner};

/// The registration of one correlation id on a channel. Dropping the registration discards the
/// reply, and cancels the request if it has not been sent.
pub(crate) struct PendingReply<'a> {
    channel: &'a ChannelOwner,
    correlation_id: u64,
    confirm: Option<Confirm>,
}

impl<'a> PendingReply<'a> {
    /// Allocates a correlation id on `channel`.
    pub(crate) fn new(channel: &'a Channel) -> Self {
        let channel = &*channel.owner;
        let correlation_id =
            channel.shared.with_locked_state(|state| state.replies(channel.key).register_call());
        Self { channel, correlation_id, confirm: None }
    }

    /// Returns the correlation id, which is unique on the channel.
    pub(crate) fn get_correlation_id(&self) -> u64 {
        self.correlation_id
    }

    /// Publishes `request` and waits for its reply. Returns `None` if the broker accepted the
    /// request and the channel then closed, which invalidates the reply address.
    pub(crate) async fn send_request(&mut self, request: Publish<'_>) -> Result<Option<Envelope>> {
        let (ChannelOwner { shared, key, .. }, id) = (self.channel, self.correlation_id);
        let confirm = self.confirm.insert(Pipelined::new(request.correlation_id(id), true).await?);
        let sequence = confirm.sequence().unwrap_or(0);
        poll_fn(|cx| {
            let reply = shared
                .with_locked_state(|state| state.replies(*key).poll(id, sequence, cx.waker()));
            // A reply proves that the broker accepted the request, so the confirm is awaited only
            // while there is no reply.
            if let Poll::Pending | Poll::Ready(None) = reply {
                ready!(confirm.poll_unpin(cx))?;
            }
            reply.map(Ok)
        })
        .await
    }
}

impl Drop for PendingReply<'_> {
    fn drop(&mut self) {
        let ChannelOwner { shared, key, atomics, .. } = self.channel;
        let sequence = self.confirm.as_ref().and_then(Confirm::sequence);
        let unconfirmed_sequence = sequence.filter(|sequence| !atomics.is_confirmed(*sequence));
        shared.with_locked_state(|state| {
            state.end_remote_call(*key, self.correlation_id, unconfirmed_sequence)
        });
    }
}

impl Channel {
    /// Returns the number of [`PendingReply`] values that exist for this channel.
    pub(crate) fn count_pending_replies(&self) -> usize {
        self.shared().with_locked_state(|state| state.replies(self.owner.key).pending_count())
    }
}
