//! Changes to a vhost's policies, and their propagation to its queues and exchanges.

use std::sync::Arc;

use super::{Exchange, Topology, Vhost};
use crate::{
    engine::policy::{CompiledPolicy, PolicySet},
    model::{
        arguments,
        error::Refusal,
        policy::{Policy, PolicyKind},
    },
    storage::{Definition, DefinitionChange},
};

impl Exchange {
    /// Selects this exchange's policies from `policy_set`, and updates its alternate exchange.
    pub(super) fn apply_policies(&mut self, policy_set: &PolicySet) {
        const KEY: &str = super::exchanges::ALTERNATE_EXCHANGE_ARGUMENT;
        self.policies = policy_set.select_policies(&self.definition.name, None);
        // The argument has precedence, and the default exchange never has an alternate exchange.
        if arguments::get_argument(&self.definition.arguments, KEY).is_none()
            && !self.definition.name.is_empty()
        {
            let definition = self.policies.merge_policies().definition;
            self.alternate_exchange =
                definition.get(KEY).and_then(|name| name.as_str()).map(String::from);
        }
    }
}

impl Vhost {
    pub(crate) fn list_policies(&self) -> Vec<Policy> {
        let policy_set = self.topology().policies.clone();
        policy_set.iter().cloned().collect()
    }

    /// Adds or replaces `policies` in one step, so that no queue is subject to a part of them.
    /// Returns the number of new policies.
    pub(crate) fn put_policies(&self, policies: Vec<CompiledPolicy>) -> Result<usize, Refusal> {
        self.update_policies(|policy_set| {
            let mut new_count = 0;
            for compiled_policy in policies {
                self.context.save_definition_change(|| {
                    DefinitionChange::Put(self.build_policy_record(&compiled_policy.policy))
                });
                new_count += usize::from(policy_set.insert(compiled_policy));
            }
            new_count
        })
    }

    /// Deletes the policy `name` of `kind`, and returns whether it existed.
    pub(crate) fn delete_policy(&self, kind: PolicyKind, name: &str) -> Result<bool, Refusal> {
        self.update_policies(|policy_set| {
            policy_set.remove(kind, name).map(|policy| self.save_policy_removal(&policy)).is_some()
        })
    }

    /// Removes every policy of a vhost that is being deleted.
    pub(super) fn remove_all_policies(&self, topology: &mut Topology) {
        std::mem::take(&mut topology.policies)
            .iter()
            .for_each(|policy| self.save_policy_removal(policy));
    }

    /// Runs `update` under the topology's lock, and applies the result to every exchange and queue.
    fn update_policies<T>(&self, update: impl FnOnce(&mut PolicySet) -> T) -> Result<T, Refusal> {
        let _guard = self.policy_update_lock.lock();
        let mut topology = self.lock_topology_for_update()?;
        let result = update(Arc::make_mut(&mut topology.policies));
        let policy_set = topology.policies.clone();
        topology.exchanges.values_mut().for_each(|exchange| exchange.apply_policies(&policy_set));
        drop(topology);
        // A queue may dead-letter messages, so it is updated without the topology's lock. A queue
        // that is declared meanwhile already uses `policy_set`.
        self.list_queues().iter().for_each(|queue| queue.apply_policies(&policy_set));
        Ok(result)
    }

    fn save_policy_removal(&self, policy: &Policy) {
        self.context
            .save_definition_change(|| DefinitionChange::Remove(self.build_policy_record(policy)));
    }

    fn build_policy_record(&self, policy: &Policy) -> Definition {
        Definition::Policy { vhost: self.name.clone(), policy: policy.clone() }
    }
}
