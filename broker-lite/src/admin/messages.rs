//! Publishes, gets and peeks at messages without a connection.

use bytes::Bytes;
use leveret_wire::{Outgoing, PropertiesBuf};

use crate::{
    admin::VhostAdmin,
    engine::{
        access::PermissionKind,
        batch::{EnqueueOutcome, PublishBatch},
        message_conversion,
        publish::{IncomingPublish, Publish, RoutingResult},
        queue::{Queue, QueueEntry, Settlement},
        route_trace::Route,
        vhost::check_short_string,
    },
    model::{error::Refusal, message_info::MessageInfo, totals::Totals},
    storage::SegmentReader,
};

/// The maximum bytes that one peek or get loads, because a backlog can be far larger than memory.
const MAX_LOADED_BYTES: usize = 64 << 20;

/// A message to publish, or to trace the route of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Publication {
    /// The exchange name, which is empty for the default exchange.
    pub exchange: String,
    /// The routing key.
    pub routing_key: String,
    /// The message's properties and headers.
    pub properties: PropertiesBuf,
    /// The message body.
    pub body: Bytes,
}

impl Publication {
    /// Creates a persistent message without headers.
    pub fn new(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        body: impl Into<Bytes>,
    ) -> Self {
        let (exchange, routing_key) = (exchange.into(), routing_key.into());
        Self { exchange, routing_key, properties: PropertiesBuf::persistent(), body: body.into() }
    }
}

/// The result of publishing a [`Publication`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Published {
    /// Every queue that the message was routed to accepted it.
    Routed,
    /// The message was routed to no queue.
    Unrouted,
    /// A full queue refused the message.
    Nacked,
}

/// How [`VhostAdmin::get`] settles the messages that it retrieves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Disposal {
    /// The messages are removed from the queue.
    Ack,
    /// The messages are requeued and marked as redelivered.
    Requeue,
    /// The messages are dead-lettered or dropped.
    Reject,
}

impl VhostAdmin {
    /// Publishes as a client would, and waits until a persistent message is synced. During an
    /// alarm, the publish is refused with reply code 506.
    pub async fn publish(&self, publication: &Publication) -> Result<Published, Refusal> {
        let broker_context = &self.node.context;
        if broker_context.resource_monitor.has_alarm() {
            broker_context.check_store()?;
            return Err(Refusal::new(
                506,
                format!("publishers are blocked: {:?}", broker_context.resource_monitor.alarms()),
            ));
        }
        let (mut batch, mut totals) = (PublishBatch::default(), Totals::default());
        let result = self.stage_publication(publication, &mut batch, &mut totals);
        broker_context.totals.lock().add(totals);
        let is_routed = matches!(result?, RoutingResult::Routed);
        let mut outcome = EnqueueOutcome::default();
        batch.enqueue_and_merge_outcomes(&mut outcome);
        if let Some(store) = &broker_context.store {
            store.wait_until_synced(outcome.commit_sequence).await?;
        }
        Ok(match (is_routed, outcome.is_refused) {
            (false, _) => Published::Unrouted,
            (true, false) => Published::Routed,
            (true, true) => Published::Nacked,
        })
    }

    /// Returns the route that a message without headers would take. Nothing is published.
    pub fn route(&self, exchange: &str, routing_key: &str) -> Result<Route, Refusal> {
        self.route_of(&Publication::new(exchange, routing_key, ""))
    }

    /// Returns the route that `publication` would take. Nothing is published.
    pub fn route_of(&self, publication: &Publication) -> Result<Route, Refusal> {
        let topology = self.vhost.topology();
        let exchange =
            self.vhost.find_target_exchange(&topology, publication.exchange.as_bytes())?;
        let mut partial_message = self
            .convert_publication(publication)?
            .validate_for_trace(&self.vhost, &self.principal)?;
        partial_message.append_body(&publication.body);
        Ok(Route::trace_message(&topology, exchange, &partial_message.into_message()))
    }

    /// Validates and routes `publication` under the topology's lock, and adds it to `batch`.
    fn stage_publication(
        &self,
        publication: &Publication,
        batch: &mut PublishBatch,
        totals: &mut Totals,
    ) -> Result<RoutingResult, Refusal> {
        let (incoming, topology) = (self.convert_publication(publication)?, self.vhost.topology());
        let mut partial_message =
            incoming.validate(&self.vhost, &topology, &self.principal, &mut Default::default())?;
        partial_message.append_body(&publication.body);
        let message = partial_message.into_message();
        Publish::new(&self.vhost, &topology, &self.principal, message, false, totals)?
            .stage_in_batch(batch, totals)
    }

    /// Converts `publication`, enforcing the length limits that framing imposes on a publish over
    /// AMQP.
    fn convert_publication<'a>(
        &self,
        publication: &'a Publication,
    ) -> Result<IncomingPublish<'a>, Refusal> {
        let Publication { exchange, routing_key, properties, body } = publication;
        let (config, properties) = (&self.node.context.config, properties.view().as_bytes());
        check_short_string("exchange name", exchange)
            .map_err(|_| self.vhost.exchange_resource(exchange).not_found_error())?;
        check_short_string("routing key", routing_key)?;
        Outgoing::check_properties(properties, config.frame_max as usize)
            .map_err(|error| Refusal::precondition(error.to_string()))?;
        Ok(IncomingPublish {
            exchange: exchange.as_bytes(),
            routing_key: routing_key.as_bytes(),
            properties,
            body_size: body.len() as u64,
            reply_queue: None,
        })
    }

    /// Returns copies of all ready messages in `queue`, in delivery order.
    pub fn messages(&self, queue: &str) -> Result<Vec<MessageInfo>, Refusal> {
        self.copy_messages(queue, usize::MAX, usize::MAX)
    }

    /// Returns copies of the first ready messages in `queue`, up to `limit` messages or until their
    /// size exceeds 64 MiB. Streams and exclusive queues are supported.
    pub fn peek(&self, queue: &str, limit: usize) -> Result<Vec<MessageInfo>, Refusal> {
        self.copy_messages(queue, limit, MAX_LOADED_BYTES)
    }

    /// Like [`peek`](Self::peek), but also stops at a sixteenth of the memory limit, because a
    /// response takes several times the memory of its messages.
    #[cfg(feature = "http")]
    pub(crate) fn peek_for_response(
        &self,
        queue: &str,
        limit: usize,
    ) -> Result<Vec<MessageInfo>, Refusal> {
        let max_bytes = self.node.context.resource_monitor.memory_limit() / 16;
        self.copy_messages(queue, limit, max_bytes.clamp(1 << 20, MAX_LOADED_BYTES as u64) as usize)
    }

    fn copy_messages(
        &self,
        queue: &str,
        limit: usize,
        max_bytes: usize,
    ) -> Result<Vec<MessageInfo>, Refusal> {
        let resource = self.vhost.queue_resource(queue);
        self.principal.check_permission(PermissionKind::Read, resource)?;
        let queue = self.find_queue(queue).ok_or_else(|| resource.not_found_error())?;
        let (mut copies, mut bytes, mut reader) = (Vec::new(), 0, SegmentReader::default());
        for entry in queue.peek_entries(limit.min(max_bytes / size_of::<MessageInfo>())) {
            if bytes < max_bytes
                && let Some(info) = load_message_info(&queue, &entry, &mut reader)?
            {
                bytes += info.memory_size();
                copies.push(info);
            }
        }
        Ok(copies)
    }

    /// Retrieves messages as `basic.get` would, up to `limit` messages or until their size exceeds
    /// 64 MiB, and settles them according to `disposal`.
    pub fn get(
        &self,
        queue: &str,
        limit: usize,
        disposal: Disposal,
    ) -> Result<Vec<MessageInfo>, Refusal> {
        Ok(self
            .get_with_remaining_counts(queue, limit, disposal)?
            .into_iter()
            .map(|(message, _)| message)
            .collect())
    }

    /// Like [`get`](Self::get), but returns each message with the number of messages that remained
    /// in the queue after it.
    pub(crate) fn get_with_remaining_counts(
        &self,
        queue: &str,
        limit: usize,
        disposal: Disposal,
    ) -> Result<Vec<(MessageInfo, usize)>, Refusal> {
        let queue = self.vhost.find_readable_queue(&self.principal, queue)?;
        let (mut messages, mut bytes, mut reader) = (Vec::new(), 0, SegmentReader::default());
        let (mut loaded_entries, mut unreadable, mut failure) = (Vec::new(), Vec::new(), None);
        // Only the first `get_message` can be refused, because that depends only on the queue type.
        while messages.len() < limit
            && bytes < MAX_LOADED_BYTES
            && let Some((entry, remaining_count)) = queue.get_message(false)?
        {
            match load_message_info(&queue, &entry, &mut reader) {
                Ok(Some(info)) => {
                    bytes += info.memory_size();
                    messages.push((info, remaining_count));
                    loaded_entries.push(entry);
                }
                Ok(None) => unreadable.push(entry),
                Err(refusal) => {
                    loaded_entries.push(entry);
                    failure = Some(refusal);
                    break;
                }
            }
        }
        let settlement = match disposal {
            _ if failure.is_some() => Settlement::Unsent,
            Disposal::Ack => Settlement::Ack,
            Disposal::Requeue => Settlement::Requeue,
            Disposal::Reject => Settlement::Reject,
        };
        self.node.context.totals.lock().delivered += messages.len() as u64;
        queue.with_locked_state(|queue| {
            queue.settle_entries(None, settlement, loaded_entries.into_iter());
            queue.settle_entries(None, Settlement::Unreadable, unreadable.into_iter());
            queue.dispatch_after_settlement(settlement);
        });
        failure.map_or(Ok(messages), Err)
    }
}

fn load_message_info(
    queue: &Queue,
    entry: &QueueEntry,
    reader: &mut SegmentReader,
) -> Result<Option<MessageInfo>, Refusal> {
    let Some(message) = queue.load_message(entry, reader)? else { return Ok(None) };
    let mut info =
        MessageInfo { redelivered: queue.is_redelivery(entry), ..MessageInfo::new(&message) };
    if let Some(properties) = message_conversion::build_delivery_properties(queue, entry, &message)
    {
        info.properties = properties;
    }
    Ok(Some(info))
}
