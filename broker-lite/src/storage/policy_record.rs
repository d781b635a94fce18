//! Defines the stored form of a policy. Its field and variant names are part of the storage format.

use serde::{Deserialize, Serialize};

use super::definition_record::convert_enum;
use crate::model::policy::{Policy, PolicyDefinition, PolicyKind, PolicyTarget};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PolicyKindRecord {
    Regular,
    Operator,
}

convert_enum!(PolicyKind <=> PolicyKindRecord: { Regular, Operator });

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PolicyTargetRecord {
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

convert_enum!(PolicyTarget <=> PolicyTargetRecord: {
    All, Exchanges, Queues, ClassicQueues, QuorumQueues, Streams,
});

#[derive(Serialize, Deserialize)]
pub(super) struct PolicyRecord {
    pub(super) kind: PolicyKindRecord,
    pub(super) name: String,
    pattern: String,
    apply_to: PolicyTargetRecord,
    priority: i64,
    definition: PolicyDefinition,
}

impl From<Policy> for PolicyRecord {
    fn from(Policy { kind, name, pattern, apply_to, priority, definition }: Policy) -> Self {
        Self { kind: kind.into(), name, pattern, apply_to: apply_to.into(), priority, definition }
    }
}

impl From<PolicyRecord> for Policy {
    fn from(record: PolicyRecord) -> Self {
        let PolicyRecord { kind, name, pattern, apply_to, priority, definition } = record;
        Self { kind: kind.into(), name, pattern, apply_to: apply_to.into(), priority, definition }
    }
}

#[test]
fn policy_rows_keep_their_keys_and_values() {
    use super::{Definition, definition_record::DefinitionRecord};

    let value = r#"{"policy":{"vhost":"v","policy":{"kind":"operator","name":"p","pattern":"^q","apply_to":"quorum_queues","priority":-1,"definition":{"max-length":3}}}}"#;
    let definition = Definition::from(serde_json::from_str::<DefinitionRecord>(value).unwrap());
    let record = DefinitionRecord::from(definition);
    assert_eq!(record.encode_key(), r#"[10,"v","operator","p"]"#);
    assert_eq!(serde_json::to_string(&record).unwrap(), value);
}
