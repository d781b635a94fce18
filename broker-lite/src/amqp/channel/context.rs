//! The state that all channels of one connection share.

use std::{
    mem,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use leveret_wire::Outgoing;

use super::Channel;
use crate::{
    engine::{
        access::Principal,
        batch::PublishBatch,
        connection_handle::ConnectionHandle,
        node::Node,
        publish::WritePermissionCache,
        queue::{Queue, QueueEntry, route_dead_letters},
        vhost::{self, Vhost},
    },
    model::{
        clock::{Millis, NEVER},
        error::Refusal,
        rules::ReleaseBehavior,
        totals::Totals,
    },
    storage::{CommitSequence, SegmentReader},
};

#[derive(Debug)]
pub(crate) struct ConnectionContext {
    pub(crate) node: Arc<Node>,
    pub(crate) connection: Arc<ConnectionHandle>,
    pub(crate) vhost: Arc<Vhost>,
    pub(crate) output: Outgoing,
    pub(crate) frame_max: usize,
    pub(crate) supports_cancel_notify: bool,
    /// The time at the start of the current iteration of the connection's loop.
    pub(crate) now: Millis,
    /// The time of the next check for deliveries that have exceeded the ack timeout.
    pub(crate) ack_deadline: Millis,
    /// Counters that are not yet added to the broker's totals.
    pub(crate) totals: Totals,
    pub(crate) batch: PublishBatch,
    /// The numbers of the channels that have unsent confirms.
    pub(crate) confirming_channels: Vec<u16>,
    pub(crate) exclusive_queues: Vec<Weak<Queue>>,
    pub(crate) reader: SegmentReader,
    /// A reusable buffer, which is empty between uses and retained for its capacity.
    pub(crate) entries: Vec<QueueEntry>,
    pub(super) principal: Principal,
    /// For each message in `batch`, its channel number if it requires a confirm, and otherwise 0.
    pub(super) batch_channels: Vec<u16>,
    /// The total declared size of the partially received bodies on all channels.
    pub(crate) partial_body_bytes: usize,
    pub(super) permission_cache: WritePermissionCache,
    /// Set while `output` contains replies that must wait for a sync: the commit sequence to wait
    /// for, and the frames that were written before those replies.
    barrier: Option<(CommitSequence, Outgoing)>,
}

impl ConnectionContext {
    #[inline]
    pub(crate) fn behavior(&self) -> &'static ReleaseBehavior {
        self.node.context.config.rules.behavior()
    }

    pub(crate) fn new(
        node: Arc<Node>,
        connection: Arc<ConnectionHandle>,
        vhost: Arc<Vhost>,
        principal: Principal,
        output: Outgoing,
    ) -> Self {
        Self {
            node,
            connection,
            vhost,
            output,
            frame_max: 0,
            supports_cancel_notify: false,
            now: 0,
            ack_deadline: NEVER,
            totals: Totals::default(),
            batch: PublishBatch::default(),
            confirming_channels: Vec::new(),
            exclusive_queues: Vec::new(),
            reader: SegmentReader::default(),
            entries: Vec::new(),
            principal,
            batch_channels: Vec::new(),
            partial_body_bytes: 0,
            permission_cache: WritePermissionCache::default(),
            barrier: None,
        }
    }

    pub(crate) fn refresh_principal(&mut self) {
        let Principal { user, connection, .. } = &self.principal;
        self.principal = self.node.users.get_principal(user, &self.vhost.name, *connection);
        self.permission_cache.clear();
    }

    /// Enqueues the batched publishes. The caller must not hold a lock.
    pub(crate) fn enqueue_batch(&mut self, channels: &mut HashMap<u16, Box<Channel>>) {
        let mut dead_letters = Vec::new();
        let mut outcomes = self.batch.enqueue_messages(&mut dead_letters);
        for channel_numbers in self.batch_channels.chunk_by(|a, b| a == b) {
            let mut confirms =
                channels.get_mut(&channel_numbers[0]).and_then(|channel| channel.confirms.as_mut());
            if confirms.as_ref().is_some_and(|confirms| confirms.pending_count() == 0) {
                self.confirming_channels.push(channel_numbers[0]);
            }
            for outcome in outcomes.by_ref().take(channel_numbers.len()) {
                confirms.iter_mut().for_each(|confirms| confirms.record_outcome(outcome));
            }
        }
        drop(outcomes);
        self.batch_channels.clear();
        route_dead_letters(dead_letters);
    }

    /// Returns the number of bytes that are not yet written to the socket.
    #[inline]
    pub(crate) fn unsent_bytes(&self) -> usize {
        self.output.len()
            + self.barrier.as_ref().map_or(0, |(_, earlier_output)| earlier_output.len())
    }

    /// Withholds all subsequent output from the client until `commit_sequence` is synced.
    pub(super) fn withhold_output_until_synced(&mut self, commit_sequence: CommitSequence) {
        if self
            .node
            .context
            .store
            .as_ref()
            .is_some_and(|store| store.sync_progress().0 < commit_sequence)
        {
            let (barrier_sequence, _) =
                self.barrier.get_or_insert_with(|| (0, mem::take(&mut self.output)));
            *barrier_sequence = commit_sequence.max(*barrier_sequence);
        }
    }

    /// Withholds the reply to an operation on the queue or exchange `name`, or on a binding to it,
    /// until the definitions are stored.
    pub(super) fn withhold_reply_until_stored(&mut self, name: &str) {
        if let Some(store) = &self.node.context.store {
            self.withhold_output_until_synced(
                store.get_reply_commit_sequence(&self.vhost.name, &vhost::strip_line_breaks(name)),
            );
        }
    }

    /// Waits for the store if replies are withheld, or if publishers are too far ahead of its
    /// writes.
    pub(crate) async fn wait_for_store(&mut self) -> Result<(), Refusal> {
        let Some(store) = &self.node.context.store else { return Ok(()) };
        if let Some((commit_sequence, earlier_output)) = self.barrier.take() {
            let mut withheld_output = mem::replace(&mut self.output, earlier_output);
            store.wait_until_synced(commit_sequence).await?;
            while let Some(bytes) = withheld_output.pop() {
                self.output.put_shared(&bytes, 0..bytes.len());
            }
        }
        if self.totals.published > 0 {
            store.wait_for_capacity().await;
        }
        Ok(())
    }
}
