//! An in-memory copy of a broker's definitions, on which changes can be validated.

use crate::{
    admin::Admin,
    engine::{access::Principal, node::Node},
    model::{config::Config, error::Refusal},
};

impl Admin {
    /// Creates an in-memory broker with the same vhosts, users, exchanges and queues as this one.
    pub(crate) fn create_dry_run_copy(&self) -> Result<Self, Refusal> {
        let config = Config { data_dir: None, hashing: None, ..self.node.context.config.clone() };
        let node = Node::open(config, self.node.runtime.clone(), |_, _| Ok(()));
        let copy = Self { node: node.map_err(|error| Refusal::internal(error.to_string()))? };
        for user in self.users() {
            copy.put_user(user)?;
        }
        for source_vhost in self.list_vhost_admins() {
            copy.put_vhost(source_vhost.vhost.definition.lock().clone())?;
            let copied_vhost = copy.vhost(source_vhost.vhost_name())?;
            for exchange in source_vhost.exchanges() {
                // Only the default exchange is refused, and it already exists in every vhost.
                let _ = copied_vhost.declare_exchange(exchange);
            }
            for queue in source_vhost.vhost.list_queues() {
                if queue.owner.is_none() {
                    copied_vhost.vhost.restore_queue(queue.id, queue.definition.clone());
                    continue;
                }
                let mut owner = Principal::unrestricted();
                owner.connection = queue.owner;
                // Only a server-generated name is refused. A binding to that exclusive queue fails
                // whether or not it is copied.
                let _ = copied_vhost.vhost.declare_queue(&owner, queue.definition.clone(), true);
            }
        }
        for limit in self.limits() {
            copy.node.context.set_limit(limit.kind, &limit.owner, Some(limit.value));
        }
        Ok(copy)
    }
}
