//! Starts and stops consumers, and sends messages to the client.

use std::{
    iter, mem,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use leveret_wire::{
    Deliver, GetOk,
    protocol::{AMQPClass, basic},
    types::ShortString,
};

use super::{Channel, ConnectionContext, Reply, unacked::Delivery};
use crate::{
    engine::{
        access::PermissionKind,
        message_conversion,
        queue::{ConsumerRegistration, Queue, QueueEntry, Settlement},
        vhost::{REPLY_TO, check_short_string},
    },
    model::{
        clock::{Millis, NEVER},
        definition::QueueKind,
        error::Refusal,
        message::Message,
        random,
    },
};

/// The source of deliveries: a consumer, or one `basic.get`. It is retained until all of its
/// deliveries are settled.
#[derive(Debug)]
pub(super) struct DeliverySource {
    pub(super) queue: Arc<Queue>,
    pub(super) registration: Option<Arc<ConsumerRegistration>>,
    pub(super) is_subscribed: bool,
    /// Whether the ack timeout has requeued these deliveries, so that only their tags remain.
    pub(super) is_timed_out: bool,
    /// After an ack timeout, the time at which the consumer is removed without `basic.cancel-ok`.
    pub(super) cancel_ok_deadline: Millis,
    pub(super) unsettled_count: usize,
    /// Entries that the client has settled, and whose settlement is not yet applied to the queue.
    pub(super) settled_entries: Vec<QueueEntry>,
}

impl DeliverySource {
    pub(super) fn new(queue: Arc<Queue>, registration: Option<Arc<ConsumerRegistration>>) -> Self {
        Self {
            queue,
            is_subscribed: registration.is_some(),
            registration,
            is_timed_out: false,
            cancel_ok_deadline: NEVER,
            unsettled_count: 0,
            settled_entries: Vec::new(),
        }
    }

    pub(super) fn consumer_id(&self) -> Option<u64> {
        self.registration.as_ref().map(|registration| registration.id)
    }
}

/// The AMQP method that a message is sent with.
#[derive(Clone, Copy)]
enum DeliveryMethod<'a> {
    Deliver(&'a ConsumerRegistration),
    Get { remaining_count: usize, no_ack: bool },
}

impl Channel {
    pub(super) fn on_qos(
        &mut self,
        cx: &ConnectionContext,
        qos: &basic::Qos,
        payload: &[u8],
    ) -> Reply {
        // amq-protocol discards `prefetch_size`, which follows the class id and method id in
        // `payload`.
        if let Some(&[_, _, _, _, size @ ..]) = payload.first_chunk::<8>()
            && size != [0; 4]
        {
            let reason = format!("prefetch_size!=0 ({})", u32::from_be_bytes(size));
            return Err(Refusal::not_implemented(reason));
        }
        let is_global = qos.global && cx.behavior().has_global_qos;
        let was_limited = self.handle.limiter.is_active();
        self.handle
            .limiter
            .set_limit(if is_global { qos.prefetch_count } else { 0 }, self.unacked.len());
        if !is_global {
            self.handle.status.prefetch.store(qos.prefetch_count, Relaxed);
        }
        if was_limited {
            self.resume_consumers();
        }
        Ok(Some(AMQPClass::Basic(basic::AMQPMethod::QosOk(basic::QosOk {}))))
    }

    pub(super) fn on_consume(
        &mut self,
        cx: &mut ConnectionContext,
        consume: basic::Consume,
    ) -> Reply {
        let basic::Consume { queue, consumer_tag, no_ack, exclusive, nowait, arguments, .. } =
            consume;
        let name = self.resolve_queue_name(queue.as_str())?;
        if self.consumers_by_tag.contains_key(consumer_tag.as_str()) {
            let reason = format!("attempt to reuse consumer tag '{consumer_tag}'");
            return Err(Refusal::not_allowed(reason));
        }
        check_short_string("consumer tag", consumer_tag.as_str())?;
        let tag = if consumer_tag.is_empty() {
            random::generate_name("amq.ctag-")?
        } else {
            consumer_tag.into()
        };
        cx.vhost.check_not_reply_address(name, false)?;
        let is_reply_consumer = name == REPLY_TO;
        let queue = match (is_reply_consumer, no_ack, self.reply_source) {
            (false, ..) => cx.vhost.find_readable_queue(&cx.principal, name)?,
            (true, false, _) => {
                return Err(Refusal::precondition("reply consumer cannot acknowledge"));
            }
            (true, true, Some(_)) => {
                return Err(Refusal::precondition("reply consumer already set"));
            }
            (true, true, None) => cx.vhost.open_reply_queue()?,
        };
        let registration = Arc::new(ConsumerRegistration {
            id: cx.node.context.allocate_id(),
            channel: self.handle.clone(),
            tag: tag.clone(),
            prefetch: self.handle.status.prefetch.load(Relaxed),
            no_ack,
            exclusive,
            arguments: if is_reply_consumer { Default::default() } else { arguments },
        });
        queue.add_consumer(&registration)?;

        let id = registration.id;
        let key = self.sources.insert(DeliverySource::new(queue, Some(registration)));
        self.consumers.insert(id, key);
        self.consumers_by_tag.insert(tag.clone(), key);
        self.reply_source = self.reply_source.or(is_reply_consumer.then_some(key));
        self.handle.status.consumers.store(self.consumers.len(), Relaxed);
        let reply = basic::ConsumeOk { consumer_tag: ShortString::truncated(tag) };
        Ok((!nowait).then_some(AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(reply))))
    }

    pub(super) fn on_cancel(&mut self, cx: &mut ConnectionContext, cancel: basic::Cancel) -> Reply {
        let basic::Cancel { consumer_tag, nowait } = cancel;
        check_short_string("consumer tag", consumer_tag.as_str())?;
        if let Some(key) = self.consumers_by_tag.get(consumer_tag.as_str()) {
            self.stop_consumer(cx, *key)?;
        }
        let reply = basic::AMQPMethod::CancelOk(basic::CancelOk { consumer_tag });
        Ok((!nowait).then_some(AMQPClass::Basic(reply)))
    }

    /// Handles a cancellation by the broker, such as when the consumer's queue is deleted.
    pub(crate) fn on_cancelled(
        &mut self,
        cx: &mut ConnectionContext,
        consumer_id: u64,
    ) -> Result<(), Refusal> {
        if let Some(key) = self.consumers.get(&consumer_id)
            && let Some(registration) = self.stop_consumer(cx, *key)?
            && cx.supports_cancel_notify
        {
            self.send_cancel(cx, &registration.tag);
        }
        Ok(())
    }

    pub(super) fn send_cancel(&self, cx: &mut ConnectionContext, consumer_tag: &str) {
        let cancel =
            basic::Cancel { consumer_tag: ShortString::truncated(consumer_tag), nowait: true };
        self.send_method(cx, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
    }

    /// Cancels the consumers of the queues that the connection's user may no longer read.
    pub(crate) fn cancel_unauthorized_consumers(
        &mut self,
        cx: &mut ConnectionContext,
    ) -> Result<(), Refusal> {
        for (consumer_id, key) in self.consumers.clone() {
            let resource = self.sources[key].queue.resource();
            if self.reply_source != Some(key)
                && cx.principal.check_permission(PermissionKind::Read, resource).is_err()
            {
                self.on_cancelled(cx, consumer_id)?;
            }
        }
        Ok(())
    }

    /// Stops the consumer at `key` in `sources`. Messages that the queue has already assigned to
    /// the consumer are still sent.
    pub(super) fn stop_consumer(
        &mut self,
        cx: &mut ConnectionContext,
        key: usize,
    ) -> Result<Option<Arc<ConsumerRegistration>>, Refusal> {
        let source = &mut self.sources[key];
        let (queue, Some(registration)) = (source.queue.clone(), source.registration.clone())
        else {
            return Ok(None);
        };
        source.is_subscribed = false;
        self.consumers.remove(&registration.id);
        self.consumers_by_tag.remove(&registration.tag);
        self.reply_source.take_if(|reply_source| *reply_source == key);
        self.handle.status.consumers.store(self.consumers.len(), Relaxed);

        let mut outbox = queue.with_locked_state(|queue| {
            let outbox = queue.remove_consumer(registration.id);
            queue.count_deliveries(&outbox);
            queue.dispatch_messages();
            outbox
        });
        let send_result =
            self.send_entries(cx, key, &mut outbox, DeliveryMethod::Deliver(&registration));
        queue.auto_delete_if_unused();
        send_result.map(|()| Some(registration))
    }

    pub(super) fn on_get(&mut self, cx: &mut ConnectionContext, get: &basic::Get) -> Reply {
        let name = self.resolve_queue_name(get.queue.as_str())?;
        cx.vhost.check_not_reply_address(name, true)?;
        let queue = cx.vhost.find_readable_queue(&cx.principal, name)?;
        let previous_tag = self.last_tag;
        // The loop repeats only to skip a message that is damaged on disk.
        while self.last_tag == previous_tag {
            let Some((entry, remaining_count)) = queue.get_message(get.no_ack)? else {
                return Ok(Some(AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {}))));
            };
            let key = self.sources.insert(DeliverySource::new(queue.clone(), None));
            self.send_entries(
                cx,
                key,
                &mut vec![entry],
                DeliveryMethod::Get { remaining_count, no_ack: get.no_ack },
            )?;
        }
        Ok(None)
    }

    /// Sends the messages in the outbox of the consumer `consumer_id`.
    pub(crate) fn deliver_outbox(
        &mut self,
        cx: &mut ConnectionContext,
        consumer_id: u64,
    ) -> Result<(), Refusal> {
        let Some(&key) = self.consumers.get(&consumer_id) else { return Ok(()) };
        let DeliverySource { queue, registration: Some(registration), .. } = &self.sources[key]
        else {
            return Ok(());
        };
        let (registration, mut entries) = (registration.clone(), mem::take(&mut cx.entries));
        queue.with_locked_state(|queue| queue.take_outbox(consumer_id, &mut entries));
        self.send_entries(cx, key, &mut entries, DeliveryMethod::Deliver(&registration))?;
        cx.entries = entries;
        Ok(())
    }

    /// Sends `entries` from the source at `key`. If a disk read fails, the remaining entries are
    /// returned to their queue, and the caller must close the connection.
    fn send_entries(
        &mut self,
        cx: &mut ConnectionContext,
        key: usize,
        entries: &mut Vec<QueueEntry>,
        delivery_method: DeliveryMethod<'_>,
    ) -> Result<(), Refusal> {
        let queue = self.sources[key].queue.clone();
        let ack_deadline = cx.now.saturating_add(self.sources[key].get_ack_timeout());
        let (no_ack, filter) = match delivery_method {
            DeliveryMethod::Deliver(registration) => {
                (registration.no_ack, Some(&registration.arguments))
            }
            DeliveryMethod::Get { no_ack, .. } => (no_ack, None),
        };
        let filter = filter.filter(|_| queue.settings.kind == QueueKind::Stream);
        let (mut auto_acked, mut unreadable) = (Vec::new(), Vec::new());
        let (mut unsent, mut result) = (Vec::new(), Ok(()));

        let mut entries = entries.drain(..);
        while let Some(entry) = entries.next() {
            let loaded = match entry.message {
                Some(_) => None,
                None => match queue.load_message(&entry, &mut cx.reader) {
                    Ok(loaded) => loaded,
                    Err(refusal) => {
                        (unsent, result) =
                            (iter::once(entry).chain(entries).collect(), Err(refusal));
                        break;
                    }
                },
            };
            let Some(message) = entry.message.as_ref().or(loaded.as_ref()) else {
                unreadable.push(entry);
                continue;
            };
            let matches_filter = filter
                .is_none_or(|filter| message_conversion::matches_stream_filter(filter, message));
            if matches_filter {
                self.write_delivery(cx, &queue, &entry, message, delivery_method);
            }
            if no_ack || !matches_filter {
                auto_acked.push(entry);
            } else {
                self.sources[key].unsettled_count += 1;
                self.unacked.push(Delivery {
                    tag: self.last_tag,
                    source: key,
                    ack_deadline,
                    entry,
                });
                cx.ack_deadline = cx.ack_deadline.min(ack_deadline);
            }
        }

        if auto_acked.len() + unreadable.len() + unsent.len() > 0 {
            let consumer_id = self.sources[key].consumer_id();
            self.handle.limiter.release_slots(unreadable.len());
            queue.with_locked_state(|queue| {
                queue.settle_entries(consumer_id, Settlement::AutoAck, auto_acked.into_iter());
                queue.settle_entries(consumer_id, Settlement::Unreadable, unreadable.into_iter());
                queue.settle_entries(consumer_id, Settlement::Unsent, unsent.into_iter());
                queue.dispatch_messages();
            });
        }
        self.remove_source_if_unused(key);
        self.update_unacked_count();
        result
    }

    #[inline]
    fn write_delivery(
        &mut self,
        cx: &mut ConnectionContext,
        queue: &Queue,
        entry: &QueueEntry,
        message: &Message,
        delivery_method: DeliveryMethod<'_>,
    ) {
        self.last_tag += 1;
        let (delivery_tag, redelivered) = (self.last_tag, queue.is_redelivery(entry));
        let (exchange, routing_key) = (message.exchange(), message.routing_key());
        let write_result = match delivery_method {
            DeliveryMethod::Deliver(registration) => {
                let consumer_tag = registration.tag.as_bytes();
                let deliver =
                    Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key };
                cx.output.deliver(self.number, &deliver)
            }
            DeliveryMethod::Get { remaining_count, .. } => {
                let message_count = remaining_count.try_into().unwrap_or(u32::MAX);
                let get_ok =
                    GetOk { delivery_tag, redelivered, exchange, routing_key, message_count };
                cx.output.get_ok(self.number, &get_ok)
            }
        };
        // Each name was received as a short string, so encoding it as one cannot fail.
        if write_result.is_ok() {
            let annotated = message_conversion::build_delivery_properties(queue, entry, message);
            let properties =
                annotated.as_ref().map_or(message.properties(), |properties| properties.view());
            message.write_content(&mut cx.output, self.number, properties, cx.frame_max);
        }
        cx.totals.delivered += 1;
        cx.totals.redelivered += u64::from(redelivered);
    }
}
