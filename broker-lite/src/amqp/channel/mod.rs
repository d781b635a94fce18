//! A channel: its state, and the methods that open, close and configure it.
//!
//! Invariant: only the task of its connection accesses a `Channel`. Other tasks use its
//! `ChannelHandle`.

mod ack_timeout;
mod confirms;
mod consume;
mod content;
mod context;
mod publish;
mod settle;
mod topology;
mod transaction;
mod unacked;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use foldhash::HashMap;
use leveret_wire::{
    Method,
    protocol::{AMQPClass, access, basic, channel, confirm},
};
use slab::Slab;

pub(crate) use self::context::ConnectionContext;

use self::{
    confirms::Confirms, consume::DeliverySource, publish::IncomingMessage,
    transaction::Transaction, unacked::UnackedDeliveries,
};
use crate::{
    amqp::method::{self, MethodId},
    engine::{channel_handle::ChannelHandle, limits::LimitPermit, queue::Settlement},
    model::{error::Refusal, limit::LimitKind},
    storage::CommitSequence,
};

/// Whether a channel remains open after a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChannelState {
    Open,
    Closed,
}

/// The reply to a method, if it has one.
type Reply = Result<Option<AMQPClass>, Refusal>;

#[derive(Debug)]
pub(crate) struct Channel {
    number: u16,
    handle: Arc<ChannelHandle>,
    _limit_permit: LimitPermit,
    /// Whether the broker has sent `channel.close`. If so, it ignores other methods until
    /// `close-ok`.
    is_closing: bool,
    incoming: IncomingMessage,
    confirms: Option<Confirms>,
    transaction: Option<Transaction>,
    /// The last declared queue, which an empty queue name refers to.
    last_queue: Option<String>,
    last_tag: u64,
    unacked: UnackedDeliveries,
    sources: Slab<DeliverySource>,
    /// The keys of the consumers in `sources`, by consumer id and by consumer tag.
    consumers: HashMap<u64, usize>,
    consumers_by_tag: HashMap<String, usize>,
    /// The key in `sources` of the direct reply-to consumer.
    reply_source: Option<usize>,
    /// The keys of the sources that have buffered settlements, all of the kind
    /// `pending_settlement`.
    settling_sources: Vec<usize>,
    pending_settlement: Settlement,
    /// The commit sequence of the publishes of the last `tx.commit`. The acks of that transaction
    /// must not be stored before it.
    last_commit_sequence: CommitSequence,
}

fn unimplemented_method_error() -> Refusal {
    Refusal::command_invalid("unimplemented method")
}

impl Channel {
    pub(crate) fn open(cx: &mut ConnectionContext, number: u16) -> Result<Self, Refusal> {
        let user = &cx.principal.user;
        let permit = cx.node.context.limits.acquire_permit(LimitKind::UserChannels, user);
        let permit = permit.map_err(|limit| {
            Refusal::not_allowed(format!(
                "number of channels opened for user '{user}' has reached the maximum allowed user \
                 limit of ({limit})"
            ))
        })?;
        let (connection, limiter, status) =
            (cx.connection.clone(), Default::default(), Default::default());
        let handle = Arc::new(ChannelHandle { connection, number, limiter, status });
        cx.connection.channels.lock().insert(number, handle.clone());
        cx.totals.channels_opened += 1;
        Ok(Self {
            number,
            handle,
            _limit_permit: permit,
            is_closing: false,
            incoming: IncomingMessage::default(),
            confirms: None,
            transaction: None,
            last_queue: None,
            last_tag: 0,
            unacked: UnackedDeliveries::default(),
            sources: Slab::new(),
            consumers: HashMap::default(),
            consumers_by_tag: HashMap::default(),
            reply_source: None,
            settling_sources: Vec::new(),
            pending_settlement: Settlement::Ack,
            last_commit_sequence: 0,
        })
    }

    /// Handles any method except a publish or a settlement.
    pub(crate) fn on_method(
        &mut self,
        cx: &mut ConnectionContext,
        method: Method<'_>,
        payload: &[u8],
    ) -> Result<ChannelState, Refusal> {
        use channel::AMQPMethod::{Close, CloseOk, Open};
        let class = if let Method::Other(class) = method { Some(*class) } else { None };
        match class {
            Some(AMQPClass::Channel(Open(_))) => {
                return Err(Refusal::channel_error("second 'channel.open' seen"));
            }
            Some(AMQPClass::Channel(CloseOk(_))) if self.is_closing => {
                return Ok(ChannelState::Closed);
            }
            Some(AMQPClass::Channel(Close(_))) => {
                self.release_resources(cx);
                self.send_method(cx, AMQPClass::Channel(CloseOk(channel::CloseOk {})));
                // If both peers sent `channel.close`, the client's `close-ok` is still expected.
                return Ok(if self.is_closing { ChannelState::Open } else { ChannelState::Closed });
            }
            _ if self.is_closing => {}
            class => {
                if let Some(reply) = self.dispatch_method(
                    cx,
                    class.ok_or_else(unimplemented_method_error)?,
                    payload,
                )? {
                    self.send_method(cx, reply);
                }
            }
        }
        Ok(ChannelState::Open)
    }

    fn dispatch_method(
        &mut self,
        cx: &mut ConnectionContext,
        class: AMQPClass,
        payload: &[u8],
    ) -> Reply {
        match class {
            AMQPClass::Exchange(method) => self.on_exchange(cx, method),
            AMQPClass::Queue(method) => self.on_queue(cx, method),
            AMQPClass::Tx(method) => self.on_tx(cx, &method),
            AMQPClass::Basic(basic::AMQPMethod::Qos(qos)) => self.on_qos(cx, &qos, payload),
            AMQPClass::Basic(basic::AMQPMethod::Consume(consume)) => self.on_consume(cx, consume),
            AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)) => self.on_cancel(cx, cancel),
            AMQPClass::Basic(basic::AMQPMethod::CancelOk(cancel_ok)) => {
                self.on_cancel_ok(cx, &cancel_ok)
            }
            AMQPClass::Basic(basic::AMQPMethod::Get(get)) => self.on_get(cx, &get),
            AMQPClass::Basic(basic::AMQPMethod::RecoverAsync(recover)) => {
                self.on_recover(recover.requeue).map(|()| None)
            }
            AMQPClass::Basic(basic::AMQPMethod::Recover(recover)) => {
                self.on_recover(recover.requeue)?;
                Ok(Some(AMQPClass::Basic(basic::AMQPMethod::RecoverOk(basic::RecoverOk {}))))
            }
            AMQPClass::Confirm(confirm::AMQPMethod::Select(select)) => {
                if self.transaction.is_some() {
                    return Err(Refusal::precondition("cannot switch from tx to confirm mode"));
                }
                self.confirms.get_or_insert_default();
                self.handle.status.confirm.store(true, Relaxed);
                let reply = confirm::AMQPMethod::SelectOk(confirm::SelectOk {});
                Ok((!select.nowait).then_some(AMQPClass::Confirm(reply)))
            }
            AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active })) => {
                if !active {
                    return Err(Refusal::not_implemented("active=false"));
                }
                Ok(Some(AMQPClass::Channel(channel::AMQPMethod::FlowOk(channel::FlowOk {
                    active,
                }))))
            }
            AMQPClass::Access(access::AMQPMethod::Request(_)) => {
                Ok(Some(AMQPClass::Access(access::AMQPMethod::RequestOk(access::RequestOk {}))))
            }
            _ => Err(unimplemented_method_error()),
        }
    }

    /// Closes the channel from the broker's side, with the reply code and text of `refusal`.
    pub(crate) fn close_with_error(
        &mut self,
        cx: &mut ConnectionContext,
        refusal: &Refusal,
        (class_id, method_id): MethodId,
    ) {
        if self.is_closing {
            return;
        }
        tracing::info!(
            connection = cx.connection.id,
            channel = self.number,
            "{:?}",
            refusal.to_string()
        );
        self.release_resources(cx);
        self.is_closing = true;
        let (reply_code, reply_text) = (refusal.code(), method::format_reply_text(refusal));
        let close = channel::Close { reply_code, reply_text, class_id, method_id };
        self.send_method(cx, AMQPClass::Channel(channel::AMQPMethod::Close(close)));
    }

    /// Cancels the consumers, requeues unacked deliveries and discards pending confirms.
    pub(crate) fn release_resources(&mut self, cx: &mut ConnectionContext) {
        self.send_confirms(cx);
        self.confirms = None;
        cx.confirming_channels.retain(|number| *number != self.number);
        self.incoming.take_partial_message(cx);
        self.roll_back_transaction(cx);
        self.requeue_all_deliveries();
        cx.connection.channels.lock().remove(&self.number);
    }

    fn send_method(&self, cx: &mut ConnectionContext, method: AMQPClass) {
        method::send_method(&mut cx.output, self.number, method);
    }

    /// Returns `name`, or the name of the last declared queue if `name` is empty.
    fn resolve_queue_name<'a>(&'a self, name: &'a str) -> Result<&'a str, Refusal> {
        match (name, &self.last_queue) {
            ("", Some(last_name)) => Ok(last_name),
            ("", None) => Err(Refusal::not_found("no previously declared queue")),
            _ => Ok(name),
        }
    }
}
