//! Declaration, lookup and deletion of queues.

use std::sync::Arc;

use super::{
    QueueRegistration, Topology, Vhost, check_not_reserved, check_short_string, strip_line_breaks,
};
use crate::{
    engine::{
        access::{PermissionKind, Principal},
        policy::PolicySet,
        queue::{self, LockedQueue, Queue},
        routing::BindingSet,
    },
    model::{
        arguments,
        definition::{QueueDefinition, QueueKind},
        error::{Refusal, Resource},
        limit::LimitKind,
        message::Message,
        random,
    },
    storage::{Definition, DefinitionChange},
};

/// The name of the direct reply-to pseudo-queue.
pub(crate) const REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Returns whether `message` has a direct reply-to address, whether or not that consumer still
/// exists.
pub(crate) fn is_direct_reply(message: &Message) -> bool {
    let suffix = message.routing_key().strip_prefix(REPLY_TO.as_bytes());
    message.exchange().is_empty()
        && suffix.is_some_and(|suffix| suffix.len() == 1 + random::NAME_SUFFIX_LEN)
}

impl Vhost {
    /// Declares the queue `requested`. Returns the queue and whether it is new.
    pub(crate) fn declare_queue(
        self: &Arc<Self>,
        principal: &Principal,
        mut requested: QueueDefinition,
        is_exclusive: bool,
    ) -> Result<(Arc<Queue>, bool), Refusal> {
        let owner = principal.connection.filter(|_| is_exclusive);
        requested.durable &= !is_exclusive;
        queue::apply_default_queue_type(&mut requested, self.definition.lock().default_queue_type);
        requested.name = strip_line_breaks(&requested.name).into_owned();
        let behavior = self.context.config.rules.behavior();
        let name_prefix = queue::take_name_prefix(&mut requested, behavior)?;
        if requested.name.is_empty() {
            queue::check_server_named_type(&requested.arguments)?;
            requested.name = random::generate_name(&strip_line_breaks(&name_prefix))?;
        } else {
            check_not_reserved(self.queue_resource(&requested.name))?;
        }
        let resource = self.queue_resource(&requested.name);
        principal.check_permission(PermissionKind::Configure, resource)?;

        let mut topology = self.lock_topology_for_update()?;
        if let Some(queue) = topology.find_queue(&requested.name) {
            queue.check_equivalent(&requested, owner)?;
            return Ok((queue.clone(), false));
        }
        let argument_name = "x-dead-letter-exchange";
        if let Some(name) =
            arguments::get_exchange_name(&requested.arguments, argument_name, resource)?
        {
            principal.check_permission(PermissionKind::Read, resource)?;
            principal.check_permission(PermissionKind::Write, self.exchange_resource(&name))?;
        }
        check_short_string("queue name", &requested.name)?;
        queue::check_declaration(&requested, is_exclusive, resource, behavior)?;
        if let Some(limit) = self.context.limits.get_limit(LimitKind::VhostQueues, &self.name)
            && topology.queues.len() as u64 >= limit
        {
            return Err(Refusal::precondition(format!(
                "cannot declare queue '{}': queue limit in vhost '{}' ({limit}) is reached",
                requested.name, self.name
            )));
        }
        let id = u64::from_le_bytes(random::generate_bytes()?);
        Ok((self.register_queue(&mut topology, id, requested, owner), true))
    }

    /// Restores a stored queue without validation, which it passed when it was declared.
    pub(crate) fn restore_queue(self: &Arc<Self>, id: u64, queue: QueueDefinition) -> Arc<Queue> {
        self.register_queue(&mut self.topology.write(), id, queue, None)
    }

    /// Creates a queue, adds it to `topology`, and stores its definition if it is durable.
    fn register_queue(
        self: &Arc<Self>,
        topology: &mut Topology,
        id: u64,
        definition: QueueDefinition,
        owner: Option<u64>,
    ) -> Arc<Queue> {
        let name = definition.name.as_bytes().into();
        let queue = Queue::new(self, id, definition, &topology.policies, owner);
        if queue.definition.durable {
            self.context
                .save_definition_change(|| DefinitionChange::Put(self.build_queue_record(&queue)));
        }
        topology.queues.insert(
            name,
            QueueRegistration { queue: queue.clone(), incoming_bindings: BindingSet::default() },
        );
        queue
    }

    /// Returns the queue called `name`. Fails if it does not exist or is exclusive to another
    /// connection.
    fn find_accessible_queue(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<Arc<Queue>, Refusal> {
        let queue = self.topology().find_queue(name).cloned();
        let queue = queue.ok_or_else(|| self.queue_resource(name).not_found_error())?;
        queue.check_exclusive_access(principal)?;
        Ok(queue)
    }

    /// Checks that `principal` has any permission on `resource`, if the rules require that.
    pub(super) fn authorize_passive_declare(
        &self,
        principal: &Principal,
        resource: Resource<'_>,
    ) -> Result<(), Refusal> {
        if !self.context.config.rules.behavior().authorizes_passive_declares {
            return Ok(());
        }
        principal
            .check_permission(PermissionKind::Read, resource)
            .or_else(|_| principal.check_permission(PermissionKind::Write, resource))
            .or_else(|_| principal.check_permission(PermissionKind::Configure, resource))
    }

    /// Performs a passive `queue.declare`.
    pub(crate) fn check_queue(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<Arc<Queue>, Refusal> {
        let name = strip_line_breaks(name);
        self.authorize_passive_declare(principal, self.queue_resource(&name))?;
        self.find_accessible_queue(principal, &name)
    }

    /// Returns the queue called `name` for a consume, get or purge, which require read permission.
    pub(crate) fn find_readable_queue(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<Arc<Queue>, Refusal> {
        principal.check_permission(PermissionKind::Read, self.queue_resource(name))?;
        self.find_accessible_queue(principal, name)
    }

    /// Deletes the queue called `name`. Returns its ready message count, or `None` if it did not
    /// exist.
    pub(crate) fn delete_queue(
        &self,
        principal: &Principal,
        name: &str,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<Option<usize>, Refusal> {
        let name = strip_line_breaks(name);
        let resource = self.queue_resource(&name);
        principal.check_permission(PermissionKind::Configure, resource)?;
        let Some(queue) = self.topology().find_queue(&name).cloned() else { return Ok(None) };
        queue.check_exclusive_access(principal)?;
        let kind = queue.settings.kind;
        if kind == QueueKind::Quorum && (if_unused || if_empty) {
            let flag = if if_unused { "if-unused" } else { "if-empty" };
            return Err(Refusal::not_implemented(format!(
                "cannot delete {resource}. queue.delete operations with {flag} flag set are not \
                 supported by quorum queues"
            )));
        }
        let mut outcome = Ok(None);
        self.delete_queue_if(&queue, |queue| {
            outcome = match (kind, queue.ready_count(), queue.consumer_count()) {
                (QueueKind::Stream, ..) => Ok(Some(0)),
                (_, 1.., _) if if_empty => Err("not empty"),
                (_, _, 1..) if if_unused => Err("in use"),
                (_, ready_count, _) => Ok(Some(ready_count)),
            };
            outcome.is_ok()
        });
        outcome.map_err(|reason| Refusal::precondition(format!("{resource} {reason}")))
    }

    /// Deletes `queue` if it is not deleted yet and `should_delete`, which is called under the
    /// queue's lock, returns true.
    pub(crate) fn delete_queue_if(
        &self,
        queue: &Arc<Queue>,
        should_delete: impl FnOnce(&LockedQueue<'_>) -> bool,
    ) {
        let Ok(mut topology) = self.lock_topology_for_update() else { return };
        let mut dead_letters = Vec::new();
        let mut locked_queue = queue.lock(&mut dead_letters);
        if locked_queue.is_deleted() || !should_delete(&locked_queue) {
            return;
        }
        let transaction = queue.definition.durable.then(|| self.context.begin_transaction());
        locked_queue.mark_deleted();
        drop(locked_queue);
        self.unregister_queue(&mut topology, queue);
        drop((transaction, topology));
        queue::route_dead_letters(dead_letters);
        queue.release_all_messages();
    }

    /// Removes `queue` and its bindings from `topology`. If `queue` is durable, the caller must
    /// hold a transaction.
    pub(super) fn unregister_queue(&self, topology: &mut Topology, queue: &Queue) {
        let name = queue.definition.name.as_bytes();
        topology.reply_queues.remove(name);
        let Some(registration) = topology.queues.get(name) else { return };
        let mut unused_exchanges = Vec::new();
        for binding in registration.incoming_bindings.clone() {
            self.remove_binding(topology, &binding, &mut unused_exchanges);
        }
        self.remove_exchanges(topology, unused_exchanges);
        topology.queues.remove(name);
        if queue.definition.durable {
            self.context.save_definition_change(|| {
                DefinitionChange::Remove(self.build_queue_record(queue))
            });
        }
    }

    /// Creates an unlisted queue for direct replies, which is deleted with its consumer.
    pub(crate) fn open_reply_queue(self: &Arc<Self>) -> Result<Arc<Queue>, Refusal> {
        let name = random::generate_name(&format!("{REPLY_TO}."))?;
        let definition =
            QueueDefinition { durable: false, auto_delete: true, ..QueueDefinition::new(&name) };
        let id = u64::from_le_bytes(random::generate_bytes()?);
        let queue = Queue::new(self, id, definition, &PolicySet::default(), None);
        self.lock_topology_for_update()?.reply_queues.insert(name.as_bytes().into(), queue.clone());
        Ok(queue)
    }

    /// Handles a declaration of the reply address `name`, which tests whether its requester still
    /// exists.
    pub(crate) fn check_reply_address(&self, name: &str) -> Result<(), Refusal> {
        if name == REPLY_TO || self.topology().reply_queues.contains_key(name.as_bytes()) {
            return Ok(());
        }
        Err(self.queue_resource(name).not_found_error())
    }

    /// Refuses a `basic.get` or `basic.consume` if `name` is an active direct reply-to address.
    pub(crate) fn check_not_reply_address(
        &self,
        name: &str,
        is_basic_get: bool,
    ) -> Result<(), Refusal> {
        if !name.starts_with(REPLY_TO)
            || !self.topology().reply_queues.contains_key(name.as_bytes())
        {
            return Ok(());
        }
        let queue = self.queue_resource(name);
        Err(match is_basic_get {
            true => {
                Refusal::not_implemented(format!("basic.get not supported by volatile {queue}"))
            }
            false => {
                Refusal::precondition(format!("only creator channel may consume from {queue}"))
            }
        })
    }

    fn build_queue_record(&self, queue: &Queue) -> Definition {
        let (vhost, id) = (self.name.clone(), queue.id);
        Definition::Queue { vhost, id, queue: queue.definition.clone() }
    }
}
