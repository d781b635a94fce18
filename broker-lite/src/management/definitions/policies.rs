//! Imports and exports the policies and operator policies of a definitions file.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{InVhost, prefix_refusal};
use crate::{
    admin::{Admin, VhostAdmin, compile_policy},
    engine::policy::list_unknown_keys,
    management::policy_representation::{serialize_policy, serialize_policy_parameter},
    model::{
        error::Refusal,
        policy::{Policy, PolicyKind},
    },
};

/// Describes the keys of `policy` that have no effect, such as those of a plugin. They are stored,
/// because some of them determine which queue types the policy matches.
pub(super) fn describe_unknown_keys(policy: &Policy) -> Option<String> {
    let keys = list_unknown_keys(policy);
    (!keys.is_empty())
        .then(|| format!("the keys {keys:?} have no effect; the rest of the policy is imported"))
}

/// Appends the policies of `vhost` to `policies`, and its operator policies to `parameters`.
pub(super) fn export_policies(
    vhost: &VhostAdmin,
    policies: &mut Vec<Value>,
    parameters: &mut Vec<Value>,
) {
    for policy in vhost.vhost.list_policies() {
        match policy.kind {
            PolicyKind::Regular => policies.push(serialize_policy(vhost.vhost_name(), &policy)),
            PolicyKind::Operator => {
                parameters.push(serialize_policy_parameter(vhost.vhost_name(), &policy))
            }
        }
    }
}

impl Admin {
    /// Sets each vhost's `policies` together. Otherwise a policy that a later one overrides could
    /// evict messages in between.
    pub(super) fn import_policies(&self, policies: &[InVhost<Policy>]) -> Result<(), Refusal> {
        let mut policies_by_vhost = BTreeMap::<&str, Vec<_>>::new();
        for (vhost, policy) in policies {
            let compiled_policy = compile_policy(policy.clone()).map_err(|refusal| {
                prefix_refusal(format!("{} '{}' in '{vhost}'", policy.kind, policy.name), &refusal)
            })?;
            policies_by_vhost.entry(vhost).or_default().push(compiled_policy);
        }
        policies_by_vhost.into_iter().try_for_each(|(vhost, policies)| {
            self.require_vhost(vhost)?.vhost.put_policies(policies).map(drop)
        })
    }
}
