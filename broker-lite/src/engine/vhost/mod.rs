//! A virtual host: its exchanges, queues and bindings, and RabbitMQ's rules for changing them.
//!
//! Invariant: locks are acquired in this order: `policy_update_lock`, the topology, one queue, the store.

mod bindings;
mod exchanges;
mod policies;
mod queues;
mod route;

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub(crate) use self::{
    queues::{REPLY_TO, is_direct_reply},
    route::RoutingStep,
};
use crate::{
    engine::{
        context::BrokerContext,
        policy::{PolicySet, SelectedPolicies},
        queue::{Queue, route_dead_letters},
        routing::{BindingSet, InlineName, Router},
    },
    model::{
        definition::{ExchangeDefinition, ExchangeKind, VhostDefinition},
        error::{Refusal, Resource},
    },
};

#[derive(Debug)]
pub(crate) struct Vhost {
    pub(crate) name: String,
    pub(crate) definition: Mutex<VhostDefinition>,
    pub(crate) context: Arc<BrokerContext>,
    topology: RwLock<Topology>,
    /// Held until a policy change has reached every queue, so that queues see changes in order.
    policy_update_lock: Mutex<()>,
}

/// The exchanges, queues and bindings of one vhost.
#[derive(Debug, Default)]
pub(crate) struct Topology {
    pub(crate) exchanges: HashMap<InlineName, Exchange>,
    queues: HashMap<Box<[u8]>, QueueRegistration>,
    /// The unlisted queues that implement direct reply-to addresses.
    reply_queues: HashMap<Box<[u8]>, Arc<Queue>>,
    policies: Arc<PolicySet>,
    is_deleted: bool,
}

#[derive(Debug)]
pub(crate) struct Exchange {
    pub(crate) definition: ExchangeDefinition,
    pub(crate) router: Router,
    pub(crate) policies: SelectedPolicies,
    alternate_exchange: Option<String>,
    incoming_bindings: BindingSet,
}

/// A queue in the topology, with the bindings whose destination it is.
#[derive(Debug)]
struct QueueRegistration {
    queue: Arc<Queue>,
    incoming_bindings: BindingSet,
}

impl Topology {
    pub(crate) fn find_queue(&self, name: &str) -> Option<&Arc<Queue>> {
        self.queues.get(name.as_bytes()).map(|registration| &registration.queue)
    }

    fn insert_exchange(
        &mut self,
        definition: ExchangeDefinition,
        alternate_exchange: Option<String>,
    ) {
        let (name, router) = (definition.name.as_bytes().into(), Router::new(&definition));
        let incoming_bindings = BindingSet::default();
        let policies = SelectedPolicies::default();
        let mut exchange =
            Exchange { definition, router, policies, alternate_exchange, incoming_bindings };
        exchange.apply_policies(&self.policies);
        self.exchanges.insert(name, exchange);
    }
}

impl Vhost {
    pub(crate) fn new(definition: VhostDefinition, context: Arc<BrokerContext>) -> Arc<Self> {
        let mut topology = Topology::default();
        for (name, kind) in [
            ("", ExchangeKind::Direct),
            ("amq.direct", ExchangeKind::Direct),
            ("amq.fanout", ExchangeKind::Fanout),
            ("amq.headers", ExchangeKind::Headers),
            ("amq.match", ExchangeKind::Headers),
            ("amq.rabbitmq.trace", ExchangeKind::Topic),
            ("amq.topic", ExchangeKind::Topic),
        ] {
            let internal = name == "amq.rabbitmq.trace";
            let definition = ExchangeDefinition { internal, ..ExchangeDefinition::new(name, kind) };
            topology.insert_exchange(definition, None);
        }
        let name = definition.name.clone();
        Arc::new(Self {
            name,
            definition: definition.into(),
            context,
            topology: topology.into(),
            policy_update_lock: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn topology(&self) -> RwLockReadGuard<'_, Topology> {
        self.topology.read()
    }

    /// Acquires the topology's write lock and notifies waiters. Fails if the vhost is deleted.
    fn lock_topology_for_update(&self) -> Result<RwLockWriteGuard<'_, Topology>, Refusal> {
        let topology = self.topology.write();
        if topology.is_deleted {
            return Err(vhost_not_found_error(&self.name));
        }
        self.context.change_notifier.notify_waiters();
        Ok(topology)
    }

    pub(crate) fn list_queues(&self) -> Vec<Arc<Queue>> {
        self.topology().queues.values().map(|registration| registration.queue.clone()).collect()
    }

    /// Marks the vhost as deleted, so that every later change is refused.
    pub(crate) fn mark_deleted(&self) {
        self.topology.write().is_deleted = true;
    }

    /// Removes all queues, exchanges and bindings, and refuses every later change. The caller must
    /// hold a transaction.
    pub(crate) fn delete_all_resources(&self) {
        let Ok(mut topology) = self.lock_topology_for_update() else { return };
        topology.is_deleted = true;
        let named_queues = topology.queues.values().map(|registration| &registration.queue);
        let queues: Vec<_> = named_queues.chain(topology.reply_queues.values()).cloned().collect();
        let mut dead_letters = Vec::new();
        for queue in &queues {
            queue.lock(&mut dead_letters).mark_deleted();
            self.unregister_queue(&mut topology, queue);
        }
        self.retain_exchanges(&mut topology, |_| false);
        self.remove_all_policies(&mut topology);
        drop(topology);
        route_dead_letters(dead_letters);
        queues.iter().for_each(Queue::release_all_messages);
    }

    /// Drops the non-durable queues and exchanges and the transient messages, as a restart of
    /// RabbitMQ would.
    pub(crate) fn drop_transient_resources(&self) {
        for queue in self.list_queues() {
            if queue.definition.durable {
                queue.with_locked_state(|queue| {
                    queue.drop_transient_messages();
                    queue.resume_after_restart();
                });
            } else {
                self.delete_queue_if(&queue, |_| true);
            }
        }
        if let Ok(mut topology) = self.lock_topology_for_update() {
            self.retain_exchanges(&mut topology, |exchange| exchange.durable);
        }
    }

    /// Deletes every queue, and every exchange that a new vhost does not have.
    pub(crate) fn delete_declared_resources(&self) {
        self.list_queues().iter().for_each(|queue| self.delete_queue_if(queue, |_| true));
        if let Ok(mut topology) = self.lock_topology_for_update() {
            self.retain_exchanges(&mut topology, |exchange| {
                exchange.name.is_empty() || exchange.name.starts_with("amq.")
            });
        }
    }

    pub(crate) fn queue_resource<'a>(&'a self, name: &'a str) -> Resource<'a> {
        Resource { kind: "queue", name, vhost: &self.name }
    }

    pub(crate) fn exchange_resource<'a>(&'a self, name: &'a str) -> Resource<'a> {
        Resource { kind: "exchange", name, vhost: &self.name }
    }
}

pub(crate) fn vhost_not_found_error(name: &str) -> Refusal {
    Refusal::not_found(format!("vhost {name} not found"))
}

/// Removes CR and LF from `name`, as RabbitMQ does for the names in most methods.
pub(crate) fn strip_line_breaks(name: &str) -> Cow<'_, str> {
    if name.contains(['\r', '\n']) { name.replace(['\r', '\n'], "").into() } else { name.into() }
}

fn check_not_reserved(resource: Resource<'_>) -> Result<(), Refusal> {
    let Resource { kind, name, .. } = resource;
    if name.starts_with("amq.") {
        let reason = format!("{kind} name '{name}' contains reserved prefix 'amq.*'");
        return Err(Refusal::access_refused(reason));
    }
    Ok(())
}

fn check_not_default(resource: Resource<'_>) -> Result<(), Refusal> {
    if resource.kind == "exchange" && resource.name.is_empty() {
        return Err(Refusal::access_refused("operation not permitted on the default exchange"));
    }
    Ok(())
}

/// Checks that `text` is a valid short string, which is not guaranteed unless it arrived over AMQP.
/// `field_name` identifies the value in the error.
pub(crate) fn check_short_string(field_name: &str, text: &str) -> Result<(), Refusal> {
    if leveret_wire::types::is_sendable_short_string(text) {
        return Ok(());
    }
    Err(Refusal::precondition(format!(
        "the {field_name} has more than 255 bytes, or a NUL character"
    )))
}
