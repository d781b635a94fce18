//! A vhost's set of policies, and the selection of those that apply to a queue or an exchange.

mod keys;

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use fancy_regex::Regex;

#[cfg(feature = "http")]
pub(crate) use self::keys::list_unknown_keys;
pub(crate) use self::keys::{check_no_unknown_keys, resolve_queue_arguments};
use crate::{
    engine::access::create_bounded_regex_builder,
    model::{
        definition::QueueKind,
        error::Refusal,
        policy::{AppliedPolicies, Policy, PolicyKind},
    },
};

/// A [`Policy`] with valid values and a compiled pattern.
#[derive(Debug)]
pub(crate) struct CompiledPolicy {
    pub(crate) policy: Policy,
    regex: Regex,
}

impl CompiledPolicy {
    /// Validates `policy`. Unknown keys are accepted, and have no effect.
    pub(crate) fn new(policy: Policy) -> Result<Self, Refusal> {
        keys::check_values(&policy)?;
        let pattern = &policy.pattern;
        let regex = create_bounded_regex_builder(pattern).build().map_err(|error| {
            Refusal::precondition(format!("invalid regular expression '{pattern}': {error}"))
        })?;
        Ok(Self { policy, regex })
    }

    fn matches_resource(&self, name: &str, queue_kind: Option<QueueKind>) -> bool {
        self.policy.apply_to.includes_resource(queue_kind)
            // A pattern that exceeds the backtracking limit is treated as not matching.
            && self.regex.is_match(name).unwrap_or(false)
            && queue_kind.is_none_or(|kind| keys::supports_all_keys(kind, &self.policy.definition))
    }
}

/// The policies and operator policies of one vhost, ordered by kind and name.
#[derive(Clone, Debug, Default)]
pub(crate) struct PolicySet(BTreeMap<(PolicyKind, String), Arc<CompiledPolicy>>);

impl PolicySet {
    /// Adds or replaces a policy. Returns whether it is new.
    pub(crate) fn insert(&mut self, compiled_policy: CompiledPolicy) -> bool {
        let key = (compiled_policy.policy.kind, compiled_policy.policy.name.clone());
        self.0.insert(key, Arc::new(compiled_policy)).is_none()
    }

    pub(crate) fn remove(&mut self, kind: PolicyKind, name: &str) -> Option<Policy> {
        self.0.remove(&(kind, name.into())).map(|removed| removed.policy.clone())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Policy> {
        self.0.values().map(|compiled_policy| &compiled_policy.policy)
    }

    /// Selects the policies for the queue `name` of `queue_kind`, or for the exchange `name` if
    /// that is `None`. Among equal priorities, the first policy by name applies.
    pub(crate) fn select_policies(
        &self,
        name: &str,
        queue_kind: Option<QueueKind>,
    ) -> SelectedPolicies {
        let select_policy = |kind| {
            let candidates = self.0.values().filter(|candidate| {
                candidate.policy.kind == kind && candidate.matches_resource(name, queue_kind)
            });
            candidates.min_by_key(|candidate| Reverse(candidate.policy.priority)).cloned()
        };
        SelectedPolicies([PolicyKind::Regular, PolicyKind::Operator].map(select_policy))
    }
}

/// The policy and the operator policy of one queue or exchange.
#[derive(Clone, Debug, Default)]
pub(crate) struct SelectedPolicies([Option<Arc<CompiledPolicy>>; 2]);

impl SelectedPolicies {
    fn get_policies(&self) -> [Option<&Policy>; 2] {
        self.0.each_ref().map(|selected| selected.as_ref().map(|selected| &selected.policy))
    }

    pub(crate) fn merge_policies(&self) -> AppliedPolicies {
        let [policy, operator_policy] = self.get_policies();
        let mut definition = policy.map(|policy| policy.definition.clone()).unwrap_or_default();
        if let Some(operator_policy) = operator_policy {
            keys::merge_operator_definition(&mut definition, &operator_policy.definition);
        }
        AppliedPolicies {
            policy: policy.map(|policy| policy.name.clone()),
            operator_policy: operator_policy.map(|policy| policy.name.clone()),
            definition,
        }
    }
}

impl PartialEq for SelectedPolicies {
    fn eq(&self, other: &Self) -> bool {
        self.get_policies() == other.get_policies()
    }
}
