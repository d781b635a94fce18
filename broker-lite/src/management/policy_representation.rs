//! Converts policies to and from RabbitMQ's JSON format.

use serde_json::{Value, json};

use super::json::{Fields, invalid_field_error, missing_field_error};
use crate::model::{
    error::Refusal,
    policy::{Policy, PolicyDefinition, PolicyKind},
};

/// The `component` of the runtime parameter that holds an operator policy in a definitions file.
pub(super) const OPERATOR_POLICY_COMPONENT: &str = "operator_policy";

pub(super) fn read_policy(
    kind: PolicyKind,
    name: &str,
    fields: Fields<'_>,
) -> Result<Policy, Refusal> {
    let priority = fields.get("priority").map_or(Some(0), Value::as_i64);
    Ok(Policy {
        kind,
        name: name.into(),
        pattern: fields.require_string("pattern")?.into(),
        apply_to: fields.get_string("apply-to")?.unwrap_or("all").parse()?,
        priority: priority.ok_or_else(|| invalid_field_error("priority", "an integer"))?,
        definition: read_definition(fields)?,
    })
}

/// Older RabbitMQ releases export an operator policy's definition as an array of pairs.
fn read_definition(fields: Fields<'_>) -> Result<PolicyDefinition, Refusal> {
    match fields.get("definition").ok_or_else(|| missing_field_error("definition"))? {
        Value::Object(definition) => Ok(definition.clone()),
        pairs => serde_json::from_value::<Vec<(String, Value)>>(pairs.clone())
            .map(PolicyDefinition::from_iter)
            .map_err(|_| invalid_field_error("definition", "an object")),
    }
}

fn serialize_settings(policy: &Policy) -> Value {
    json!({
        "pattern": policy.pattern,
        "apply-to": policy.apply_to.as_str(),
        "definition": policy.definition,
        "priority": policy.priority,
    })
}

pub(super) fn serialize_policy(vhost: &str, policy: &Policy) -> Value {
    super::json::merge_objects(
        json!({ "vhost": vhost, "name": policy.name }),
        serialize_settings(policy),
    )
}

/// Serializes an operator policy as an item of the `parameters` section of a definitions file.
pub(super) fn serialize_policy_parameter(vhost: &str, policy: &Policy) -> Value {
    json!({
        "vhost": vhost,
        "component": OPERATOR_POLICY_COMPONENT,
        "name": policy.name,
        "value": serialize_settings(policy),
    })
}
