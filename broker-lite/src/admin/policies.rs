//! Sets, clears and lists policies and operator policies.

use super::{Admin, check_name};
use crate::{
    engine::policy::{CompiledPolicy, check_no_unknown_keys},
    model::{
        error::Refusal,
        policy::{Policy, PolicyKind},
    },
};

/// Validates `policy`, except that it may have unknown keys.
pub(crate) fn compile_policy(policy: Policy) -> Result<CompiledPolicy, Refusal> {
    check_name("policy name", &policy.name)?;
    CompiledPolicy::new(policy)
}

impl Admin {
    /// Returns the policies of `vhost` and then its operator policies, each sorted by name.
    pub fn policies(&self, vhost: &str) -> Result<Vec<Policy>, Refusal> {
        Ok(self.vhost(vhost)?.vhost.list_policies())
    }

    /// Adds `policy` to `vhost`, or replaces the one of the same kind and name, and applies it to
    /// the existing queues and exchanges. Returns whether the policy is new.
    pub fn set_policy(&self, vhost: &str, policy: Policy) -> Result<bool, Refusal> {
        let vhost = self.vhost(vhost)?.vhost;
        check_no_unknown_keys(&policy)?;
        Ok(vhost.put_policies(vec![compile_policy(policy)?])? > 0)
    }

    /// Deletes the policy `name` of `kind` from `vhost`. Returns whether the policy existed.
    pub fn clear_policy(&self, vhost: &str, kind: PolicyKind, name: &str) -> Result<bool, Refusal> {
        self.vhost(vhost)?.vhost.delete_policy(kind, name)
    }
}
