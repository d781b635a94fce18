//! Declares, deletes and lists the resources of one vhost.

use std::{fmt, sync::Arc};

use crate::{
    engine::{
        access::Principal,
        node::Node,
        queue::{ConsumerInfo, Queue, QueueInfo},
        vhost::Vhost,
    },
    model::{
        definition::{Binding, ExchangeDefinition, QueueDefinition},
        error::Refusal,
        policy::AppliedPolicies,
    },
};

/// A handle to one vhost. Its operations pass the same validation as over AMQP, and are refused
/// with the same reply codes. Listing and peeking have no side effects.
#[derive(Clone)]
pub struct VhostAdmin {
    pub(crate) node: Arc<Node>,
    pub(crate) vhost: Arc<Vhost>,
    pub(crate) principal: Principal,
}

impl VhostAdmin {
    /// Returns the name of the vhost.
    pub fn vhost_name(&self) -> &str {
        &self.vhost.name
    }

    /// Returns a handle to the same vhost with the current permissions of `user`. Fails with reply
    /// code 403 if the user has no permissions in the vhost.
    pub fn as_user(&self, user: &str) -> Result<Self, Refusal> {
        let principal = self.node.users.get_principal(user, &self.vhost.name, None);
        if !principal.has_vhost_access() {
            let reason = format!("access to vhost '{}' refused for user '{user}'", self.vhost.name);
            return Err(Refusal::access_refused(reason));
        }
        Ok(Self { principal, ..self.clone() })
    }

    /// Declares `exchange`. Returns whether the exchange is new.
    pub fn declare_exchange(&self, exchange: ExchangeDefinition) -> Result<bool, Refusal> {
        self.vhost.declare_exchange(&self.principal, exchange)
    }

    /// Deletes the exchange `name` with its bindings. Returns whether the exchange existed.
    pub fn delete_exchange(&self, name: &str) -> Result<bool, Refusal> {
        self.vhost.delete_exchange(&self.principal, name, false)
    }

    /// Declares `queue`. Returns its name if it is new, and `None` if an equivalent queue exists.
    pub fn declare_queue(&self, queue: QueueDefinition) -> Result<Option<String>, Refusal> {
        let (queue, is_new) = self.vhost.declare_queue(&self.principal, queue, false)?;
        Ok(is_new.then(|| queue.definition.name.clone()))
    }

    /// Deletes the queue `name`. Returns its number of ready messages, or `None` if the queue did
    /// not exist.
    pub fn delete_queue(&self, name: &str) -> Result<Option<usize>, Refusal> {
        self.vhost.delete_queue(&self.principal, name, false, false)
    }

    /// Discards the ready messages in `queue`, and returns their number.
    pub fn purge(&self, queue: &str) -> Result<usize, Refusal> {
        self.vhost.find_readable_queue(&self.principal, queue)?.purge_messages()
    }

    /// Adds `binding`. Returns whether the binding is new.
    pub fn bind(&self, binding: &Binding) -> Result<bool, Refusal> {
        self.vhost.add_binding(&self.principal, binding)
    }

    /// Removes `binding`. Returns whether the binding existed.
    pub fn unbind(&self, binding: &Binding) -> Result<bool, Refusal> {
        self.vhost.delete_binding(&self.principal, binding)
    }

    /// Returns every exchange, sorted by name, including the default and `amq.*` exchanges.
    pub fn exchanges(&self) -> Vec<ExchangeDefinition> {
        let topology = self.vhost.topology();
        let mut exchanges: Vec<_> =
            topology.exchanges.values().map(|exchange| exchange.definition.clone()).collect();
        drop(topology);
        exchanges.sort_by(|a, b| a.name.cmp(&b.name));
        exchanges
    }

    /// Returns the exchange `name`, if it exists.
    pub fn exchange(&self, name: &str) -> Option<ExchangeDefinition> {
        self.vhost
            .topology()
            .exchanges
            .get(name.as_bytes())
            .map(|exchange| exchange.definition.clone())
    }

    /// Returns the policies that apply to the exchange `name`, if that exchange exists.
    pub fn exchange_policies(&self, name: &str) -> Option<AppliedPolicies> {
        let topology = self.vhost.topology();
        topology.exchanges.get(name.as_bytes()).map(|exchange| exchange.policies.merge_policies())
    }

    /// Returns every queue, sorted by name.
    pub fn queues(&self) -> Vec<QueueInfo> {
        self.list_sorted_queues().iter().map(|queue| queue.info()).collect()
    }

    /// Returns the queue `name`, if it exists.
    pub fn queue(&self, name: &str) -> Option<QueueInfo> {
        self.find_queue(name).map(|queue| queue.info())
    }

    /// Returns every binding, sorted by source, destination and key. The implicit bindings of the
    /// default exchange are omitted.
    pub fn bindings(&self) -> Vec<Binding> {
        let topology = self.vhost.topology();
        let bindings = topology.exchanges.values().flat_map(|exchange| exchange.router.bindings());
        let mut bindings: Vec<_> = bindings.cloned().collect();
        drop(topology);
        bindings.sort_by(|a, b| a.identity().cmp(&b.identity()));
        bindings.iter().map(|binding| binding.to_binding()).collect()
    }

    /// Returns every consumer, sorted by queue and age.
    pub fn consumers(&self) -> Vec<ConsumerInfo> {
        self.list_sorted_queues().iter().flat_map(|queue| queue.list_consumer_infos()).collect()
    }

    /// Returns the name of every queue, sorted. Unlike [`queues`](Self::queues), it locks none.
    #[cfg(feature = "http")]
    pub(crate) fn list_queue_names(&self) -> Vec<String> {
        let queues = self.vhost.list_queues();
        let mut names: Vec<_> = queues.iter().map(|queue| queue.definition.name.clone()).collect();
        names.sort_unstable();
        names
    }

    pub(crate) fn find_queue(&self, name: &str) -> Option<Arc<Queue>> {
        self.vhost.topology().find_queue(name).cloned()
    }

    fn list_sorted_queues(&self) -> Vec<Arc<Queue>> {
        let mut queues = self.vhost.list_queues();
        queues.sort_by(|a, b| a.definition.name.cmp(&b.definition.name));
        queues
    }
}

impl fmt::Debug for VhostAdmin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::report::format_vhost(self, f)
    }
}
