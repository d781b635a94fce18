//! A queue's consumers, and the selection of the consumer that receives the next message.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use leveret_wire::types::FieldTable;

use super::{QueueEntry, QueueSettings};
use crate::{
    engine::{channel_handle::ChannelHandle, connection_handle::ConnectionEvent},
    model::{arguments, definition::QueueKind},
};

/// The limits of one consumer's outbox. They bound what is assigned to a consumer that stops
/// reading its socket.
const MAX_OUTBOX_MESSAGES: usize = 2048;
const MAX_OUTBOX_BYTES: usize = 512 * 1024;
/// The prefetch limit that a quorum queue applies when the prefetch count is 0.
const DEFAULT_QUORUM_PREFETCH: usize = 2000;

/// The parameters of a `basic.consume`.
#[derive(Debug)]
pub(crate) struct ConsumerRegistration {
    /// Unique in the broker. A newer consumer has a higher id.
    pub(crate) id: u64,
    pub(crate) channel: Arc<ChannelHandle>,
    pub(crate) tag: String,
    pub(crate) prefetch: u16,
    pub(crate) no_ack: bool,
    pub(crate) exclusive: bool,
    pub(crate) arguments: FieldTable,
}

#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) registration: Arc<ConsumerRegistration>,
    priority: i64,
    prefetch_limit: usize,
    /// The number of messages that are in the outbox, or sent and not yet settled.
    pub(super) unacked_count: usize,
    /// The number of deliveries that the ack timeout requeued and the client has not settled. The
    /// consumer receives no messages unless this is 0.
    pub(super) timed_out_count: usize,
    /// Messages that are assigned to this consumer and that its connection has not taken yet.
    outbox: Vec<QueueEntry>,
    outbox_bytes: usize,
    is_scheduled: bool,
    /// The value of `skip_count` when this consumer was first skipped after its last delivery.
    first_skip_number: Option<u64>,
    /// Whether the channel's global prefetch applies, which is the case only for classic queues.
    uses_global_prefetch: bool,
    /// The next offset to read from a stream.
    pub(super) next_offset: u64,
}

impl Consumer {
    #[inline]
    pub(super) fn has_capacity(&self) -> bool {
        self.unacked_count < self.prefetch_limit
            && self.timed_out_count == 0
            && self.outbox.len() < MAX_OUTBOX_MESSAGES
            && self.outbox_bytes < MAX_OUTBOX_BYTES
    }

    /// Returns whether the consumer can accept a message. If so, a global prefetch slot may have
    /// been acquired, so the caller must assign a message.
    #[inline]
    fn try_reserve_capacity(&self) -> bool {
        self.has_capacity()
            && (!self.uses_global_prefetch
                || self.registration.channel.limiter.try_acquire_slot(!self.registration.no_ack))
    }

    /// Appends `entry` to the outbox. Adds the consumer to `consumers_to_wake` if the outbox was
    /// empty.
    #[inline]
    pub(super) fn assign_entry(
        &mut self,
        entry: QueueEntry,
        consumers_to_wake: &mut Vec<Arc<ConsumerRegistration>>,
    ) {
        if self.outbox.is_empty() {
            consumers_to_wake.push(self.registration.clone());
        }
        self.unacked_count += 1;
        self.outbox_bytes += entry.size();
        self.outbox.push(entry);
    }

    /// Swaps the outbox with `destination`, which must be empty.
    pub(super) fn take_outbox(&mut self, destination: &mut Vec<QueueEntry>) {
        std::mem::swap(&mut self.outbox, destination);
        self.outbox_bytes = 0;
    }
}

impl ConsumerRegistration {
    pub(super) fn notify_deliveries(&self) {
        let event = ConnectionEvent::Deliveries { channel: self.channel.number, consumer: self.id };
        self.channel.connection.send_event(event);
    }

    /// Notifies the channel that the broker has cancelled this consumer.
    pub(crate) fn notify_cancelled(&self) {
        let event = ConnectionEvent::Cancelled { channel: self.channel.number, consumer: self.id };
        self.channel.connection.send_event(event);
    }
}

#[derive(Debug)]
pub(super) struct Consumers {
    kind: QueueKind,
    has_single_active_consumer: bool,
    consumers_by_id: HashMap<u64, Consumer>,
    /// The priority and id of each scheduled consumer, in delivery order. With a single active
    /// consumer, these are the standby consumers.
    ready_consumers: VecDeque<(i64, u64)>,
    /// The number of times that a scheduled consumer was skipped because it had no capacity.
    skip_count: u64,
    active_id: Option<u64>,
    /// Whether a consumer of higher priority is waiting to replace the active consumer, which
    /// receives no further messages while it settles its deliveries.
    is_handing_over: bool,
    has_exclusive_consumer: bool,
    /// The number of unsettled deliveries of each cancelled consumer, and of `basic.get` under the
    /// key `None`. A quorum queue counts each such consumer and each such get as a consumer.
    detached_deliveries: HashMap<Option<u64>, usize>,
}

impl Consumers {
    pub(super) fn new(settings: &QueueSettings) -> Self {
        let QueueSettings { kind, has_single_active_consumer, .. } = *settings;
        let (consumers_by_id, ready_consumers) = (HashMap::default(), VecDeque::new());
        Self {
            kind,
            has_single_active_consumer,
            consumers_by_id,
            ready_consumers,
            skip_count: 0,
            active_id: None,
            is_handing_over: false,
            has_exclusive_consumer: false,
            detached_deliveries: HashMap::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.consumers_by_id.len()
    }

    /// Returns the consumer count for `queue.declare-ok`.
    pub(super) fn get_reported_count(&self) -> usize {
        let extra_get_count =
            self.detached_deliveries.get(&None).map_or(0, |get_count| get_count - 1);
        match self.kind {
            QueueKind::Stream => 0,
            QueueKind::Quorum if self.has_single_active_consumer => {
                self.len().min(1) + self.detached_deliveries.len()
            }
            _ => self.len() + self.detached_deliveries.len() + extra_get_count,
        }
    }

    /// Returns whether there are neither consumers nor detached deliveries.
    pub(super) fn is_unused(&self) -> bool {
        self.consumers_by_id.is_empty() && self.detached_deliveries.is_empty()
    }

    /// Records `count` unsettled deliveries of a removed consumer, or of `basic.get` if
    /// `consumer_id` is `None`. Only quorum queues track them.
    pub(super) fn add_detached_deliveries(&mut self, consumer_id: Option<u64>, count: usize) {
        if self.kind == QueueKind::Quorum && count > 0 {
            *self.detached_deliveries.entry(consumer_id).or_default() += count;
        }
    }

    /// Subtracts `count` settled messages from the unacked count of `consumer_id`, and reschedules
    /// that consumer.
    #[inline]
    pub(super) fn restore_credit(&mut self, consumer_id: Option<u64>, count: usize) {
        if let Some(id) = consumer_id
            && let Some(consumer) = self.consumers_by_id.get_mut(&id)
        {
            consumer.unacked_count -= count;
            self.schedule_consumer(id);
        } else if let Some(unacked_count) = self.detached_deliveries.get_mut(&consumer_id) {
            *unacked_count -= count;
            if *unacked_count == 0 {
                self.detached_deliveries.remove(&consumer_id);
            }
        }
    }

    /// Subtracts `count` from the `timed_out_count` of the consumer `id`, and reschedules it.
    pub(super) fn settle_timed_out(&mut self, id: u64, count: usize) {
        if let Some(consumer) = self.consumers_by_id.get_mut(&id) {
            consumer.timed_out_count -= count;
            self.schedule_consumer(id);
            self.update_active_consumer();
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.consumers_by_id.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Consumer> {
        self.consumers_by_id.values_mut()
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut Consumer> {
        self.consumers_by_id.get_mut(&id)
    }

    pub(super) fn is_active(&self, id: u64) -> bool {
        !self.has_single_active_consumer || self.active_id == Some(id)
    }

    /// Adds a consumer. Returns false if that conflicts with exclusive consumption, which only
    /// classic queues support.
    pub(super) fn add_consumer(
        &mut self,
        registration: Arc<ConsumerRegistration>,
        next_offset: u64,
    ) -> bool {
        let is_classic = self.kind == QueueKind::Classic;
        let is_exclusive = is_classic && registration.exclusive;
        if self.has_exclusive_consumer
            || is_exclusive && (self.has_single_active_consumer || !self.consumers_by_id.is_empty())
        {
            return false;
        }
        self.has_exclusive_consumer = is_exclusive;
        let priority = arguments::get_argument(&registration.arguments, "x-priority")
            .and_then(arguments::as_integer);
        let prefetch_limit = match registration.prefetch {
            _ if registration.no_ack => usize::MAX,
            0 if is_classic => usize::MAX,
            0 => DEFAULT_QUORUM_PREFETCH,
            count => count.into(),
        };
        let id = registration.id;
        let consumer = Consumer {
            registration,
            priority: priority.unwrap_or(0),
            prefetch_limit,
            unacked_count: 0,
            timed_out_count: 0,
            outbox: Vec::new(),
            outbox_bytes: 0,
            is_scheduled: false,
            first_skip_number: None,
            uses_global_prefetch: is_classic,
            next_offset,
        };
        self.consumers_by_id.insert(id, consumer);
        self.schedule_consumer(id);
        self.update_active_consumer();
        true
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<Consumer> {
        let consumer = self.consumers_by_id.remove(&id)?;
        self.add_detached_deliveries(Some(id), consumer.unacked_count);
        self.has_exclusive_consumer = false;
        self.active_id.take_if(|active_id| *active_id == id);
        // The consumer's item in `ready_consumers` is removed lazily: when it reaches the front, or
        // when stale items are the majority.
        if self.ready_consumers.len() > 2 * self.consumers_by_id.len() {
            self.ready_consumers.retain(|(_, id)| self.consumers_by_id.contains_key(id));
        }
        self.update_active_consumer();
        Some(consumer)
    }

    /// Adds the consumer `id` to `ready_consumers`, if it is not scheduled and has capacity.
    #[inline]
    pub(super) fn schedule_consumer(&mut self, id: u64) {
        if self.active_id == Some(id) {
            return self.update_active_consumer();
        }
        if let Some(consumer) = self.consumers_by_id.get_mut(&id)
            && !consumer.is_scheduled
            && (consumer.has_capacity()
                || self.has_single_active_consumer && consumer.timed_out_count == 0)
        {
            consumer.is_scheduled = true;
            insert_by_priority(&mut self.ready_consumers, consumer.priority, id);
        }
    }

    /// Schedules the consumers in `ids`, starting with those that have waited longest.
    pub(super) fn schedule_consumers(&mut self, ids: &mut [u64]) {
        ids.sort_by_key(|id| {
            self.consumers_by_id.get(id).map(|consumer| consumer.first_skip_number)
        });
        ids.iter().for_each(|id| self.schedule_consumer(*id));
    }

    /// Selects the consumer for the next message. The caller must assign a message to that
    /// consumer.
    #[inline]
    pub(super) fn select_next_consumer(&mut self) -> Option<&mut Consumer> {
        if self.has_single_active_consumer {
            let is_handing_over = self.is_handing_over;
            return self
                .consumers_by_id
                .get_mut(&self.active_id?)
                .filter(|consumer| !is_handing_over && consumer.try_reserve_capacity());
        }
        let id = loop {
            let (priority, id) = self.ready_consumers.pop_front()?;
            let Some(consumer) = self.consumers_by_id.get_mut(&id) else { continue };
            let is_reserved = consumer.try_reserve_capacity();
            // A classic queue detects that a consumer is full only when that consumer is next
            // selected.
            consumer.is_scheduled = is_reserved
                && (consumer.uses_global_prefetch
                    || consumer.unacked_count + 1 < consumer.prefetch_limit);
            if consumer.is_scheduled {
                insert_by_priority(&mut self.ready_consumers, priority, id);
            }
            if is_reserved {
                consumer.first_skip_number = None;
                break id;
            }
            self.skip_count += 1;
            consumer.first_skip_number.get_or_insert(self.skip_count);
        };
        self.consumers_by_id.get_mut(&id)
    }

    /// Returns whether a standby consumer of a quorum queue has a higher priority than the active
    /// consumer. It becomes active once the active consumer has no unacked messages.
    fn has_higher_priority_waiter(&self) -> bool {
        let active_consumer = self.active_id.and_then(|id| self.consumers_by_id.get(&id));
        let first_waiter =
            self.ready_consumers.iter().find(|(_, id)| self.consumers_by_id.contains_key(id));
        self.kind == QueueKind::Quorum
            && active_consumer
                .zip(first_waiter)
                .is_some_and(|(consumer, (priority, _))| *priority > consumer.priority)
    }

    /// With a single active consumer, completes a pending handover and fills a vacant active role.
    fn update_active_consumer(&mut self) {
        if !self.has_single_active_consumer {
            return;
        }
        // A consumer with timed-out deliveries is not a standby consumer until it settles them.
        if let Some(consumer) = self.active_id.and_then(|id| self.consumers_by_id.get_mut(&id))
            && consumer.timed_out_count > 0
            && consumer.unacked_count == 0
        {
            (consumer.is_scheduled, self.active_id) = (false, None);
        }
        self.is_handing_over |= self.has_higher_priority_waiter();
        if self.is_handing_over
            && let Some(id) = self.active_id.take_if(|id| {
                self.consumers_by_id.get(id).is_some_and(|consumer| consumer.unacked_count == 0)
            })
        {
            // Among consumers of equal priority, the oldest has precedence.
            let priority = self.consumers_by_id.get(&id).map_or(0, |consumer| consumer.priority);
            let has_precedence = |&(other_priority, other_id): &(i64, u64)| {
                (other_priority, id) > (priority, other_id)
            };
            self.ready_consumers
                .insert(self.ready_consumers.partition_point(has_precedence), (priority, id));
        }
        while self.active_id.is_none()
            && let Some((_, id)) = self.ready_consumers.pop_front()
        {
            self.active_id = self.consumers_by_id.contains_key(&id).then_some(id);
            self.is_handing_over = false;
        }
    }
}

/// Inserts the consumer `id` after all consumers of the same or a higher priority.
#[inline]
fn insert_by_priority(ready_consumers: &mut VecDeque<(i64, u64)>, priority: i64, id: u64) {
    if ready_consumers.back().is_none_or(|(last_priority, _)| *last_priority >= priority) {
        ready_consumers.push_back((priority, id));
    } else {
        ready_consumers.insert(
            ready_consumers.partition_point(|(other_priority, _)| *other_priority >= priority),
            (priority, id),
        );
    }
}
