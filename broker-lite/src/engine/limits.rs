//! The limits of vhosts and users, and the counts of their connections and channels.
//!
//! Invariant: connections and channels are counted even without a limit, so that a new limit
//! includes those that are already open.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    engine::context::BrokerContext,
    model::limit::{Limit, LimitKind},
    storage::{Definition, DefinitionChange},
};

/// The kind of a limit, and the name of its vhost or user.
type LimitKey = (LimitKind, String);
type UsageCounts = Arc<Mutex<HashMap<LimitKey, u64>>>;

#[derive(Debug, Default)]
pub(crate) struct LimitRegistry {
    values: Mutex<BTreeMap<LimitKey, u64>>,
    usage_counts: UsageCounts,
}

/// Counts one connection or channel towards a limit until it is dropped.
#[derive(Debug)]
pub(crate) struct LimitPermit {
    key: LimitKey,
    usage_counts: UsageCounts,
}

impl LimitRegistry {
    pub(crate) fn get_limit(&self, kind: LimitKind, owner: &str) -> Option<u64> {
        self.values.lock().get(&(kind, owner.into())).copied()
    }

    pub(crate) fn list_limits(&self) -> Vec<Limit> {
        let values = self.values.lock();
        let limits = values.iter().map(|((kind, owner), value)| Limit {
            kind: *kind,
            owner: owner.clone(),
            value: *value,
        });
        limits.collect()
    }

    /// Counts one more connection or channel of `owner`. Fails with the limit if it is reached.
    pub(crate) fn acquire_permit(&self, kind: LimitKind, owner: &str) -> Result<LimitPermit, u64> {
        let (limit, key) = (self.get_limit(kind, owner), (kind, owner.to_owned()));
        let mut usage_counts = self.usage_counts.lock();
        let usage_count = usage_counts.get(&key).copied().unwrap_or(0);
        if let Some(limit) = limit.filter(|limit| usage_count >= *limit) {
            return Err(limit);
        }
        usage_counts.insert(key.clone(), usage_count + 1);
        Ok(LimitPermit { key, usage_counts: self.usage_counts.clone() })
    }
}

impl Drop for LimitPermit {
    fn drop(&mut self) {
        let mut usage_counts = self.usage_counts.lock();
        match usage_counts.get_mut(&self.key) {
            Some(usage_count @ 2..) => *usage_count -= 1,
            _ => drop(usage_counts.remove(&self.key)),
        }
    }
}

impl BrokerContext {
    /// Sets and stores a limit, or removes it if `value` is `None`. The caller must hold the lock
    /// that prevents the deletion of `owner`.
    pub(crate) fn set_limit(&self, kind: LimitKind, owner: &str, value: Option<u64>) {
        let build_definition =
            |value| Definition::Limit(Limit { kind, owner: owner.into(), value });
        let (mut values, key) = (self.limits.values.lock(), (kind, owner.into()));
        if let Some(value) = value {
            values.insert(key, value);
            self.save_definition_change(|| DefinitionChange::Put(build_definition(value)));
        } else if let Some(value) = values.remove(&key) {
            self.save_definition_change(|| DefinitionChange::Remove(build_definition(value)));
        }
    }
}
