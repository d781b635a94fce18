//! Formats the broker's state as text, for diagnosing a failed test.

use std::fmt::{self, Formatter};

use crate::{
    admin::{Admin, VhostAdmin},
    engine::{
        channel_handle::ChannelInfo,
        queue::{ConsumerInfo, QueueInfo},
    },
};

/// Longer lists are truncated, so that the cause of a failure remains visible in the output.
const MAX_LISTED_ITEMS: usize = 50;

fn format_list<T>(
    f: &mut Formatter<'_>,
    items: &[T],
    format_item: impl Fn(&mut Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    items.iter().take(MAX_LISTED_ITEMS).try_for_each(|item| format_item(f, item))?;
    match items.len().saturating_sub(MAX_LISTED_ITEMS) {
        0 => Ok(()),
        omitted_count => writeln!(f, "  and {omitted_count} more"),
    }
}

pub(super) fn format_vhost(vhost: &VhostAdmin, f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(f, "vhost '{}'", vhost.vhost_name())?;
    format_list(
        f,
        &vhost.queues(),
        |f, QueueInfo { definition, ready, unacked, consumers, counts, .. }| {
            writeln!(
                f,
                "  queue '{}': {ready} ready, {unacked} unacked, {consumers} consumers \
             ({} published, {} acked, {} discarded)",
                definition.name, counts.published, counts.acked, counts.discarded
            )
        },
    )?;
    format_list(f, &vhost.bindings(), |f, binding| writeln!(f, "  binding {binding}"))?;
    format_list(f, &vhost.consumers(), |f, consumer| {
        let ConsumerInfo { tag, queue, unacked, prefetch, .. } = consumer;
        writeln!(f, "  consumer '{tag}' of '{queue}': {unacked} unacked, prefetch {prefetch}")
    })
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.list_vhost_admins().iter().try_for_each(|vhost| format_vhost(vhost, f))?;
        format_list(f, &self.connections(), |f, connection| {
            writeln!(
                f,
                "connection {} of '{}': {:?}",
                connection.name(),
                connection.user,
                connection.state
            )?;
            format_list(
                f,
                &connection.channels,
                |f, ChannelInfo { number, unacked, unconfirmed, .. }| {
                    writeln!(f, "  channel {number}: {unacked} unacked, {unconfirmed} unconfirmed")
                },
            )
        })?;
        let totals = self.totals();
        let (published, unrouted) = (totals.published, totals.returned + totals.dropped);
        let alarms = self.node.context.resource_monitor.alarms();
        write!(f, "{published} published, {unrouted} of them unrouted; alarms: {alarms:?}")
    }
}
