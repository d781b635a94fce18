//! Handles the methods of the AMQP `exchange` and `queue` classes.

use std::sync::Arc;

use leveret_wire::{
    protocol::{AMQPClass, exchange, queue},
    types::{FieldTable, ShortString},
};

use super::{Channel, ConnectionContext, Reply, unimplemented_method_error};
use crate::{
    engine::vhost::REPLY_TO,
    model::{
        definition::{Binding, Destination, ExchangeDefinition, QueueDefinition},
        error::Refusal,
    },
};

fn to_saturated_u32(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

fn build_binding(
    source: ShortString,
    destination: Destination,
    key: String,
    arguments: FieldTable,
) -> Binding {
    Binding { arguments, ..Binding::new(source, destination, key) }
}

impl Channel {
    pub(super) fn on_exchange(
        &mut self,
        cx: &mut ConnectionContext,
        method: exchange::AMQPMethod,
    ) -> Reply {
        use exchange::{AMQPMethod as M, *};
        let (nowait, reply) = match method {
            M::Declare(Declare { exchange, passive: true, nowait, .. }) => {
                cx.vhost.check_exchange(&cx.principal, exchange.as_str())?;
                (nowait, M::DeclareOk(DeclareOk {}))
            }
            M::Declare(declare) => {
                let Declare { durable, auto_delete, internal, arguments, .. } = declare;
                let (name, kind) = (declare.exchange.to_string(), declare.kind.as_str().parse()?);
                let definition =
                    ExchangeDefinition { name, kind, durable, auto_delete, internal, arguments };
                cx.vhost.declare_exchange(&cx.principal, definition)?;
                cx.withhold_reply_until_stored(declare.exchange.as_str());
                (declare.nowait, M::DeclareOk(DeclareOk {}))
            }
            M::Delete(Delete { exchange, if_unused, nowait }) => {
                cx.vhost.delete_exchange(&cx.principal, exchange.as_str(), if_unused)?;
                cx.withhold_reply_until_stored(exchange.as_str());
                (nowait, M::DeleteOk(DeleteOk {}))
            }
            M::Bind(Bind { destination, source, routing_key, nowait, arguments }) => {
                let destination = Destination::Exchange(destination.into());
                let binding = build_binding(source, destination, routing_key.into(), arguments);
                cx.vhost.add_binding(&cx.principal, &binding)?;
                cx.withhold_reply_until_stored(binding.destination.name());
                (nowait, M::BindOk(BindOk {}))
            }
            M::Unbind(Unbind { destination, source, routing_key, nowait, arguments }) => {
                let destination = Destination::Exchange(destination.into());
                let binding = build_binding(source, destination, routing_key.into(), arguments);
                cx.vhost.delete_binding(&cx.principal, &binding)?;
                cx.withhold_reply_until_stored(binding.destination.name());
                (nowait, M::UnbindOk(UnbindOk {}))
            }
            _ => return Err(unimplemented_method_error()),
        };
        Ok((!nowait).then_some(AMQPClass::Exchange(reply)))
    }

    pub(super) fn on_queue(
        &mut self,
        cx: &mut ConnectionContext,
        method: queue::AMQPMethod,
    ) -> Reply {
        use queue::{AMQPMethod as M, *};
        let (nowait, reply) = match method {
            M::Declare(declare) => (declare.nowait, M::DeclareOk(self.declare_queue(cx, declare)?)),
            M::Bind(Bind { queue, exchange, routing_key, nowait, arguments }) => {
                let (destination, key) = self.resolve_queue_and_key(&queue, routing_key)?;
                let binding = build_binding(exchange, destination, key, arguments);
                cx.vhost.add_binding(&cx.principal, &binding)?;
                cx.withhold_reply_until_stored(binding.destination.name());
                (nowait, M::BindOk(BindOk {}))
            }
            M::Unbind(Unbind { queue, exchange, routing_key, arguments }) => {
                let (destination, key) = self.resolve_queue_and_key(&queue, routing_key)?;
                let binding = build_binding(exchange, destination, key, arguments);
                cx.vhost.delete_binding(&cx.principal, &binding)?;
                cx.withhold_reply_until_stored(binding.destination.name());
                (false, M::UnbindOk(UnbindOk {}))
            }
            M::Purge(Purge { queue, nowait }) => {
                let purged_count = cx
                    .vhost
                    .find_readable_queue(&cx.principal, self.resolve_queue_name(queue.as_str())?)?
                    .purge_messages()?;
                (nowait, M::PurgeOk(PurgeOk { message_count: to_saturated_u32(purged_count) }))
            }
            M::Delete(Delete { queue, if_unused, if_empty, nowait }) => {
                let name = self.resolve_queue_name(queue.as_str())?;
                let deleted_count =
                    cx.vhost.delete_queue(&cx.principal, name, if_unused, if_empty)?;
                cx.withhold_reply_until_stored(name);
                (
                    nowait,
                    M::DeleteOk(DeleteOk {
                        message_count: to_saturated_u32(deleted_count.unwrap_or(0)),
                    }),
                )
            }
            _ => return Err(unimplemented_method_error()),
        };
        Ok((!nowait).then_some(AMQPClass::Queue(reply)))
    }

    /// Returns the destination and key of a queue binding. If `queue` and `key` are both empty,
    /// both are replaced by the name of the last declared queue.
    fn resolve_queue_and_key(
        &self,
        queue: &ShortString,
        key: ShortString,
    ) -> Result<(Destination, String), Refusal> {
        let name = self.resolve_queue_name(queue.as_str())?;
        let key = if queue.is_empty() && key.is_empty() { name.into() } else { key.into() };
        Ok((Destination::Queue(name.into()), key))
    }

    fn declare_queue(
        &mut self,
        cx: &mut ConnectionContext,
        declare: queue::Declare,
    ) -> Result<queue::DeclareOk, Refusal> {
        let queue::Declare { queue, passive, durable, exclusive, auto_delete, arguments, .. } =
            declare;
        let name = String::from(queue);
        let (name, (ready_count, consumer_count)) = if name.starts_with(REPLY_TO) {
            cx.vhost.check_reply_address(&name)?;
            (name, (0, 1))
        } else {
            let (queue, is_new) = if passive {
                (cx.vhost.check_queue(&cx.principal, &name)?, false)
            } else {
                let definition = QueueDefinition { name, durable, auto_delete, arguments };
                let (queue, is_new) =
                    cx.vhost.declare_queue(&cx.principal, definition, exclusive)?;
                cx.withhold_reply_until_stored(&queue.definition.name);
                (queue, is_new)
            };
            if is_new && exclusive {
                if cx.exclusive_queues.len() == cx.exclusive_queues.capacity() {
                    cx.exclusive_queues.retain(|queue| queue.strong_count() > 0);
                    cx.exclusive_queues.reserve(cx.exclusive_queues.len());
                }
                cx.exclusive_queues.push(Arc::downgrade(&queue));
            }
            (
                queue.definition.name.clone(),
                queue.with_locked_state(|queue| queue.refresh_and_get_counts()),
            )
        };
        Ok(queue::DeclareOk {
            queue: ShortString::truncated(self.last_queue.insert(name).as_str()),
            message_count: to_saturated_u32(ready_count),
            consumer_count: to_saturated_u32(consumer_count),
        })
    }
}
