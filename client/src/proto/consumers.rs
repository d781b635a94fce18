//! The state of a channel's consumers, and their buffered deliveries.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    task::Waker,
    time::Instant,
};

use leveret_wire::protocol::{AMQPClass, basic};
use slab::Slab;

use super::{
    acks::{DeliveryId, DeliveryOrigin},
    context::ConnectionContext,
    registry::TopologyRegistry,
    request::{check_queue_support, resolve_queue_name, to_short_string},
    stream_cursor::{DeliveryAction, StreamCursor},
    time::Now,
};
use crate::{
    envelope::Envelope,
    error::{Error, Result},
    model::{Arguments, QueueKind, QueueSpec},
};

pub(crate) type ConsumerKey = usize;

/// A delivery that no caller has taken yet.
pub(crate) struct BufferedDelivery {
    pub(crate) envelope: Envelope,
    pub(crate) delivery_id: DeliveryId,
}

/// The options with which the user started a consumer.
#[derive(Clone, Debug, Default)]
pub(crate) struct ConsumeOptions {
    pub(crate) queue: String,
    pub(crate) tag: String,
    pub(crate) prefetch: u16,
    pub(crate) no_ack: bool,
    pub(crate) exclusive: bool,
    /// Whether deliveries are routed to pending remote calls instead of the consumer's handle.
    pub(crate) is_reply_consumer: bool,
    pub(crate) arguments: Arguments,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ConsumerPhase {
    /// The consumer's `basic.consume` is queued or in flight.
    Starting,
    Active,
    /// The consumer was active in an earlier channel session, and is waiting to be resumed.
    Interrupted,
    Ended,
}

pub(super) struct ConsumerState {
    pub(super) consume_options: ConsumeOptions,
    pub(super) phase: ConsumerPhase,
    /// Whether a cancel was requested, in which case the consumer must not be resumed.
    pub(super) is_cancelling: bool,
    /// Set when the handle is dropped: the deliveries to requeue after the broker has stopped
    /// sending.
    pub(super) unread_after_drop: Option<Vec<DeliveryId>>,
    /// Whether the consumer has been active, and so is counted in the `TopologyRegistry`.
    has_started: bool,
    pub(super) cursor: StreamCursor,
    /// Whether the consumer is being cancelled in order to resume at another stream offset.
    pub(super) is_restarting: bool,
    /// The error for which the consumer is being cancelled, if it cannot continue.
    pub(super) failure: Option<Error>,
    pub(super) buffer: VecDeque<BufferedDelivery>,
    /// The size of `buffer` in bytes if the consumer has no prefetch limit, and otherwise zero.
    backlog_bytes: usize,
    pub(super) error: Option<Error>,
    pub(super) waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Consumers {
    pub(super) by_key: Slab<ConsumerState>,
    by_tag: HashMap<Vec<u8>, ConsumerKey>,
    last_used_key: ConsumerKey,
}

impl Consumers {
    pub(super) fn has_tag(&self, tag: &str) -> bool {
        self.by_tag.contains_key(tag.as_bytes())
    }

    pub(super) fn add(
        &mut self,
        consume_options: ConsumeOptions,
        registry: &TopologyRegistry,
    ) -> (ConsumerKey, String) {
        let kind = match consume_options.no_ack || consume_options.prefetch == 0 {
            // A stream refuses a consumer that uses `no_ack` or has no prefetch limit.
            true => Some(QueueKind::Classic),
            false => registry.queue(&consume_options.queue).and_then(QueueSpec::get_known_kind),
        };
        let cursor = StreamCursor::new(kind, &consume_options.arguments);
        let tag = consume_options.tag.clone();
        let key = self.by_key.insert(ConsumerState {
            consume_options,
            phase: ConsumerPhase::Starting,
            is_cancelling: false,
            unread_after_drop: None,
            has_started: false,
            cursor,
            is_restarting: false,
            failure: None,
            buffer: VecDeque::new(),
            backlog_bytes: 0,
            error: None,
            waker: None,
        });
        self.by_tag.insert(tag.clone().into_bytes(), key);
        (key, tag)
    }

    #[inline]
    pub(super) fn find_by_tag(&mut self, tag: &[u8]) -> Option<ConsumerKey> {
        let has_matching_tag = |consumer: &ConsumerState| {
            consumer.phase != ConsumerPhase::Ended && consumer.consume_options.tag.as_bytes() == tag
        };
        if !self.by_key.get(self.last_used_key).is_some_and(has_matching_tag) {
            self.last_used_key = *self.by_tag.get(tag)?;
        }
        Some(self.last_used_key)
    }

    /// Ends the consumer `key`. Its handle yields the buffered deliveries, then `error`, and then
    /// ends.
    pub(super) fn end(
        &mut self,
        key: ConsumerKey,
        error: Option<&Error>,
        context: &mut ConnectionContext,
    ) {
        let Some(consumer) =
            self.by_key.get_mut(key).filter(|consumer| consumer.phase != ConsumerPhase::Ended)
        else {
            return;
        };
        consumer.phase = ConsumerPhase::Ended;
        consumer.error = consumer.failure.take().or(error.cloned());
        self.by_tag.remove(consumer.consume_options.tag.as_bytes());
        if consumer.has_started {
            context.registry.remove_consumer(&consumer.consume_options.queue);
        }
        context.effects.add_task_waker(consumer.waker.take());
    }

    pub(super) fn list_keys(&self) -> Vec<ConsumerKey> {
        self.by_key.iter().map(|(key, _)| key).collect()
    }
}

impl ConsumerState {
    pub(super) fn build_consume_method(
        &mut self,
        registry: &TopologyRegistry,
        now: Now,
    ) -> Result<AMQPClass> {
        let consume_options = &self.consume_options;
        if consume_options.no_ack {
            check_queue_support(
                "`no_ack`",
                &[QueueKind::Stream],
                &consume_options.queue,
                registry,
            )?;
        }
        let mut arguments = consume_options.arguments.clone();
        if self.has_started {
            self.cursor.set_resume_arguments(&mut arguments, now);
        } else {
            self.cursor.on_start(now);
        }
        Ok(AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
            queue: resolve_queue_name(&consume_options.queue, registry)?,
            consumer_tag: to_short_string("consumer tag", &consume_options.tag)?,
            no_ack: consume_options.no_ack,
            exclusive: consume_options.exclusive,
            arguments: arguments.to_table()?,
            ..Default::default()
        })))
    }

    /// Fails if `count` sets a global prefetch and the consumer's queue type does not support one.
    pub(super) fn check_global_prefetch(
        &self,
        count: u16,
        registry: &TopologyRegistry,
    ) -> Result<()> {
        if count == 0 || self.phase == ConsumerPhase::Ended {
            return Ok(());
        }
        check_queue_support(
            "a global prefetch",
            &[QueueKind::Quorum, QueueKind::Stream],
            &self.consume_options.queue,
            registry,
        )
    }

    pub(super) fn build_cancel_method(&self) -> Result<AMQPClass> {
        let consumer_tag = to_short_string("consumer tag", &self.consume_options.tag)?;
        Ok(AMQPClass::Basic(basic::AMQPMethod::Cancel(basic::Cancel {
            consumer_tag,
            nowait: false,
        })))
    }

    /// Handles `basic.consume-ok`. Returns false if the consumer must be restarted.
    pub(super) fn activate(&mut self, registry: &mut TopologyRegistry, now: Instant) -> bool {
        self.phase = ConsumerPhase::Active;
        if !mem::replace(&mut self.has_started, true) {
            registry.add_consumer(&self.consume_options.queue);
        }
        self.cursor.on_consume_ok(now)
    }

    /// The deadline by which the stream must deliver the message at which the consumer resumed.
    pub(super) fn check_deadline(&self) -> Option<Instant> {
        let is_waiting =
            self.phase == ConsumerPhase::Active && !self.is_cancelling && !self.is_restarting;
        self.cursor.check_deadline().filter(|_| is_waiting)
    }

    /// Returns the action for the delivery `envelope`, and records its offset if the queue is a
    /// stream.
    #[inline]
    pub(super) fn track_delivery(&mut self, envelope: &Envelope) -> DeliveryAction {
        match self.consume_options.no_ack {
            true => DeliveryAction::Yield(DeliveryOrigin::NoAck),
            false if self.is_restarting || self.failure.is_some() => DeliveryAction::Discard,
            false => self.cursor.on_delivery(envelope),
        }
    }

    #[inline]
    pub(super) fn push_delivery(
        &mut self,
        buffered_delivery: BufferedDelivery,
        context: &mut ConnectionContext,
    ) {
        if let Some(unread) = &mut self.unread_after_drop {
            return unread
                .extend((!self.consume_options.no_ack).then_some(buffered_delivery.delivery_id));
        }
        if self.consume_options.no_ack || self.consume_options.prefetch == 0 {
            let size = size_of::<BufferedDelivery>()
                + buffered_delivery.envelope.head.len()
                + buffered_delivery.envelope.body.len();
            self.backlog_bytes += size;
            context.backlog_bytes += size;
        }
        self.buffer.push_back(buffered_delivery);
        context.effects.add_task_waker(self.waker.take());
    }

    /// Handles the drop of the consumer's handle, which still held the deliveries in `unread`.
    pub(super) fn abandon(
        &mut self,
        unread: VecDeque<BufferedDelivery>,
        context: &mut ConnectionContext,
    ) {
        let mut buffered = VecDeque::new();
        self.swap_buffer(&mut buffered, context);
        self.unread_after_drop = Some(
            unread
                .into_iter()
                .chain(buffered)
                .map(|buffered_delivery| buffered_delivery.delivery_id)
                .collect(),
        );
        self.is_cancelling = true;
    }

    /// Swaps `buffer` with `empty_buffer`, and wakes the driver if the backlog had paused reads.
    #[inline]
    pub(super) fn swap_buffer(
        &mut self,
        empty_buffer: &mut VecDeque<BufferedDelivery>,
        context: &mut ConnectionContext,
    ) {
        mem::swap(&mut self.buffer, empty_buffer);
        if self.backlog_bytes > 0 {
            if !context.may_read() {
                context.wake_driver();
            }
            context.backlog_bytes -= mem::take(&mut self.backlog_bytes);
        }
    }
}
