//! The synchronous requests on a channel, their responses, and their conversion to AMQP methods.

use std::time::Instant;

use futures::channel::oneshot;
use leveret_wire::{
    protocol::{AMQPClass, basic, channel, exchange, queue, tx},
    types::{FieldTable, ShortString},
};

use super::{
    acks::Settlement,
    consumers::{BufferedDelivery, ConsumerKey},
    registry::TopologyRegistry,
};
use crate::{
    error::{Error, Result},
    model::{Binding, Destination, ExchangeSpec, QueueKind, QueueSpec, Safeguard},
};

/// A request that has a response. A queue is identified by its key in the [`TopologyRegistry`],
/// which for a server-named queue is its first name.
#[derive(Debug)]
pub(crate) enum MethodRequest {
    /// Sends no method, and completes once the channel is open and configured.
    Ready,
    /// Completes once the broker has processed everything that was previously sent on the channel.
    Barrier,
    DeclareExchange(ExchangeSpec),
    CheckExchange(String),
    DeleteExchange {
        name: String,
        if_unused: bool,
    },
    /// `replaces` is the key of the server-named queue that the new queue replaces.
    DeclareQueue {
        spec: QueueSpec,
        replaces: Option<String>,
        /// The safeguards that have not been refused. The first is the one to send.
        safeguards: &'static [Safeguard],
        /// The refusal of the spec's own arguments, which is reported if no safeguard is accepted.
        original_refusal: Option<Error>,
    },
    CheckQueue(String),
    /// Checks whether a consumer could start, on a channel where a refusal affects no other
    /// consumer.
    Probe {
        queue: String,
        exclusive: bool,
    },
    DeleteQueue {
        name: String,
        if_unused: bool,
        if_empty: bool,
    },
    Purge(String),
    Bind(Binding),
    Unbind(Binding),
    Consume(ConsumerKey),
    Cancel(ConsumerKey),
    Get(String),
    Recover,
    /// Commits the transaction, together with these settlements.
    Commit(Vec<(u64, Settlement)>),
    Rollback,
}

pub(crate) enum MethodResponse {
    Done,
    Queue { key: String, message_count: u32, consumer_count: u32 },
    Count(u32),
    Message(BufferedDelivery),
}

/// The recipient of a call's result.
pub(super) enum Caller {
    User {
        reply: oneshot::Sender<Result<MethodResponse>>,
        deadline: Instant,
    },
    /// An internal call, or a user's call that has timed out.
    Detached,
    /// A call that recovery replays.
    Restore,
}

/// A request that is queued or in flight.
pub(super) struct PendingCall {
    pub(super) request: MethodRequest,
    /// The publishes before this sequence number are sent before the call, and all others after it.
    pub(super) publish_barrier: u64,
    pub(super) caller: Caller,
    /// See `MAX_FAILURE_SCORE`.
    pub(super) failure_score: u8,
}

impl PendingCall {
    pub(super) fn new(request: MethodRequest, publish_barrier: u64, caller: Caller) -> Self {
        Self { request, publish_barrier, caller, failure_score: 0 }
    }

    /// Sends `result` to the caller. Returns `result` if no caller is waiting for it.
    pub(super) fn respond(
        &mut self,
        result: Result<MethodResponse>,
    ) -> Option<Result<MethodResponse>> {
        match std::mem::replace(&mut self.caller, Caller::Detached) {
            Caller::User { reply, .. } => reply.send(result).err(),
            _ => Some(result),
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(&self.caller, Caller::User { reply, .. } if !reply.is_canceled())
    }

    pub(super) fn is_restore(&self) -> bool {
        matches!(self.caller, Caller::Restore)
    }

    pub(super) fn is_expired(&self, now: Instant) -> bool {
        matches!(self.caller, Caller::User { deadline, .. } if deadline <= now)
    }

    /// Whether to send the call. A cancel, commit or rollback is sent even if its caller was
    /// dropped.
    pub(super) fn should_be_sent(&self) -> bool {
        self.is_awaited()
            || self.is_restore()
            || matches!(
                self.request,
                MethodRequest::Cancel(_) | MethodRequest::Commit(_) | MethodRequest::Rollback
            )
    }
}

/// Converts `text` to an AMQP short string. `field_name` describes `text` in the error.
pub(super) fn to_short_string(field_name: &str, text: &str) -> Result<ShortString> {
    ShortString::try_new(text).map_err(|_| {
        Error::invalid(format_args!(
            "the {field_name} is {} bytes long, and AMQP allows 255",
            text.len()
        ))
    })
}

/// Returns the current name on the broker of the queue `key`.
pub(super) fn resolve_queue_name(key: &str, registry: &TopologyRegistry) -> Result<ShortString> {
    if key.is_empty() {
        // The broker interprets an empty name as the channel's last declared queue, which recovery
        // does not preserve.
        return Err(Error::invalid(
            "the queue name is empty; pass the queue that `declare` returned",
        ));
    }
    to_short_string("queue name", registry.current_name(key))
}

/// Fails if the queue `key` has one of the `unsupported_kinds`, for which RabbitMQ would refuse
/// `feature` by closing the whole connection.
pub(super) fn check_queue_support(
    feature: &str,
    unsupported_kinds: &[QueueKind],
    key: &str,
    registry: &TopologyRegistry,
) -> Result<()> {
    match registry.queue(key).map(QueueSpec::kind) {
        Some(kind) if unsupported_kinds.contains(&kind) => Err(Error::invalid(format_args!(
            "'{key}' is a {kind} queue, which does not support {feature}"
        ))),
        _ => Ok(()),
    }
}

impl MethodRequest {
    pub(crate) fn declare_queue(spec: QueueSpec, replaces: Option<String>) -> Self {
        Self::DeclareQueue {
            safeguards: spec.list_safeguards(),
            spec,
            replaces,
            original_refusal: None,
        }
    }

    /// Handles the broker's refusal of this request. Returns `Ok` if the request is a queue
    /// declaration that must be resent with its next safeguard.
    pub(super) fn advance_safeguard(
        &mut self,
        error: &Error,
        registry: &mut TopologyRegistry,
    ) -> Result<()> {
        let Self::DeclareQueue { spec, safeguards, original_refusal, .. } = self else {
            return Err(error.clone());
        };
        let ([refused, remaining @ ..], true) = (*safeguards, Safeguard::may_have_caused(error))
        else {
            return Err(error.clone());
        };
        if *refused == Safeguard::None {
            *original_refusal = Some(error.clone());
        }
        let is_invalid = error.reply_text().is_some_and(|text| text.contains("- invalid arg"));
        registry.default_type_refuses_delivery_limit |= is_invalid
            && *refused == Safeguard::MaxDeliveryLimit
            && spec.get_known_kind().is_none();
        *safeguards = remaining;
        if remaining.is_empty() {
            Err(original_refusal.take().unwrap_or_else(|| error.clone()))
        } else {
            Ok(())
        }
    }

    /// Skips a safeguard that the vhost's default queue type is known to refuse.
    pub(super) fn skip_refused_safeguards(&mut self, registry: &TopologyRegistry) {
        if let Self::DeclareQueue { spec, safeguards, .. } = self
            && registry.default_type_refuses_delivery_limit
            && spec.get_known_kind().is_none()
        {
            *safeguards = &[Safeguard::None];
        }
    }

    /// Builds the method to send. Returns `None` for the requests that the channel builds or
    /// completes itself.
    pub(super) fn build_method(&self, registry: &TopologyRegistry) -> Result<Option<AMQPClass>> {
        use {
            basic::AMQPMethod as Basic, exchange::AMQPMethod as Exchange,
            queue::AMQPMethod as Queue,
        };
        let convert_exchange_name = |name: &str| to_short_string("exchange name", name);
        Ok(Some(match self {
            Self::Ready | Self::Consume(_) | Self::Cancel(_) => return Ok(None),
            // The broker responds to `channel.flow` without any other effect.
            Self::Barrier => {
                AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active: true }))
            }
            Self::DeclareExchange(spec) => {
                AMQPClass::Exchange(Exchange::Declare(exchange::Declare {
                    exchange: convert_exchange_name(&spec.name)?,
                    kind: to_short_string("exchange type", spec.kind.as_str())?,
                    durable: spec.durable,
                    auto_delete: spec.auto_delete,
                    internal: spec.internal,
                    arguments: spec.arguments.to_table()?,
                    ..Default::default()
                }))
            }
            Self::CheckExchange(name) => {
                AMQPClass::Exchange(Exchange::Declare(exchange::Declare {
                    exchange: convert_exchange_name(name)?,
                    passive: true,
                    ..Default::default()
                }))
            }
            Self::DeleteExchange { name, if_unused } => {
                let (exchange, if_unused) = (convert_exchange_name(name)?, *if_unused);
                AMQPClass::Exchange(Exchange::Delete(exchange::Delete {
                    exchange,
                    if_unused,
                    nowait: false,
                }))
            }
            Self::DeclareQueue { spec, safeguards, .. } => {
                AMQPClass::Queue(Queue::Declare(queue::Declare {
                    queue: to_short_string("queue name", &spec.name)?,
                    durable: spec.durable,
                    exclusive: spec.exclusive,
                    auto_delete: spec.auto_delete,
                    arguments: spec
                        .build_arguments(*safeguards.first().unwrap_or(&Safeguard::None))
                        .to_table()?,
                    ..Default::default()
                }))
            }
            Self::CheckQueue(key) | Self::Probe { queue: key, .. } => {
                AMQPClass::Queue(Queue::Declare(queue::Declare {
                    queue: resolve_queue_name(key, registry)?,
                    passive: true,
                    ..Default::default()
                }))
            }
            &Self::DeleteQueue { ref name, if_unused, if_empty } => {
                if if_unused || if_empty {
                    check_queue_support(
                        "a conditional delete",
                        &[QueueKind::Quorum],
                        name,
                        registry,
                    )?;
                }
                let queue = resolve_queue_name(name, registry)?;
                AMQPClass::Queue(Queue::Delete(queue::Delete {
                    queue,
                    if_unused,
                    if_empty,
                    nowait: false,
                }))
            }
            Self::Purge(key) => {
                check_queue_support("purge", &[QueueKind::Stream], key, registry)?;
                AMQPClass::Queue(Queue::Purge(queue::Purge {
                    queue: resolve_queue_name(key, registry)?,
                    nowait: false,
                }))
            }
            Self::Bind(binding) => build_binding_method(binding, true, registry)?,
            Self::Unbind(binding) => build_binding_method(binding, false, registry)?,
            Self::Get(key) => {
                check_queue_support("get", &[QueueKind::Stream], key, registry)?;
                AMQPClass::Basic(Basic::Get(basic::Get {
                    queue: resolve_queue_name(key, registry)?,
                    no_ack: false,
                }))
            }
            Self::Recover => AMQPClass::Basic(Basic::Recover(basic::Recover { requeue: true })),
            Self::Commit(_) => AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {})),
            Self::Rollback => AMQPClass::Tx(tx::AMQPMethod::Rollback(tx::Rollback {})),
        }))
    }

    /// Returns the key of the queue that this request declares, checks or binds.
    pub(super) fn queue_key(&self) -> Option<&str> {
        match self {
            Self::DeclareQueue { spec, replaces, .. } => {
                Some(replaces.as_ref().unwrap_or(&spec.name))
            }
            Self::CheckQueue(key)
            | Self::Bind(Binding { destination: Destination::Queue(key), .. }) => Some(key),
            _ => None,
        }
    }
}

fn build_binding_method(
    binding: &Binding,
    is_bind: bool,
    registry: &TopologyRegistry,
) -> Result<AMQPClass> {
    use {exchange::AMQPMethod as Exchange, queue::AMQPMethod as Queue};
    let source = to_short_string("exchange name", &binding.source)?;
    let routing_key = to_short_string("binding key", &binding.key)?;
    let (arguments, nowait): (FieldTable, bool) = (binding.arguments.to_table()?, false);
    Ok(match &binding.destination {
        Destination::Queue(key) => {
            let (queue, exchange) = (resolve_queue_name(key, registry)?, source);
            AMQPClass::Queue(match is_bind {
                true => {
                    Queue::Bind(queue::Bind { queue, exchange, routing_key, nowait, arguments })
                }
                false => Queue::Unbind(queue::Unbind { queue, exchange, routing_key, arguments }),
            })
        }
        Destination::Exchange(name) => {
            let destination = to_short_string("exchange name", name)?;
            AMQPClass::Exchange(match is_bind {
                true => Exchange::Bind(exchange::Bind {
                    destination,
                    source,
                    routing_key,
                    nowait,
                    arguments,
                }),
                false => Exchange::Unbind(exchange::Unbind {
                    destination,
                    source,
                    routing_key,
                    nowait,
                    arguments,
                }),
            })
        }
    })
}
