//! Converts the limits of vhosts and users to and from RabbitMQ's JSON format.

use serde_json::Value;

use super::json::{Fields, invalid_field_error};
use crate::{
    admin::Admin,
    model::{error::Refusal, limit::LimitKind},
};

/// The component of the runtime parameter that holds a vhost's limits.
pub(super) const VHOST_LIMITS_COMPONENT: &str = "vhost-limits";

/// The arguments of one call of [`Admin::set_limit`].
#[derive(Clone, Debug)]
pub(super) struct LimitChange {
    kind: LimitKind,
    owner: String,
    value: Option<u64>,
}

impl LimitChange {
    /// Parses the limit `name`, which must be one of `kinds`. A negative `value` removes the limit.
    pub(super) fn read(
        kinds: [LimitKind; 2],
        owner: &str,
        name: &str,
        value: &Value,
    ) -> Result<Self, Refusal> {
        let kind = kinds.into_iter().find(|kind| kind.as_str() == name).ok_or_else(|| {
            let names = kinds.map(LimitKind::as_str).join(" or ");
            Refusal::precondition(format!("unknown limit '{name}'; expected {names}"))
        })?;
        let value = value.as_i64().ok_or_else(|| invalid_field_error(name, "an integer"))?;
        Ok(Self { kind, owner: owner.into(), value: value.try_into().ok() })
    }

    /// Parses an object that maps the names of limits to their values.
    pub(super) fn read_all(
        kinds: [LimitKind; 2],
        owner: &str,
        limits: Fields<'_>,
    ) -> Result<Vec<Self>, Refusal> {
        limits.iter().map(|(name, value)| Self::read(kinds, owner, name, value)).collect()
    }

    pub(super) fn apply_to(&self, admin: &Admin) -> Result<(), Refusal> {
        admin.set_limit(self.kind, &self.owner, self.value)
    }
}

/// Returns an object that maps the name of each limit of `owner` among `kinds` to its value.
pub(super) fn serialize_limits(admin: &Admin, kinds: [LimitKind; 2], owner: &str) -> Value {
    let limits = &admin.node.context.limits;
    kinds
        .into_iter()
        .filter_map(|kind| Some((kind.as_str(), limits.get_limit(kind, owner)?)))
        .collect()
}
