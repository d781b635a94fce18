//! Defines the JSON rows of `definitions.redb`, and converts them from and to the types of `model`.
//!
//! Every field and variant name here is part of the storage format, and cannot change without a
//! migration. No public type is serialized, so renaming one of its fields changes no stored data.

use leveret_wire::types::FieldTable;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Definition, limit_record::LimitRecord, policy_record::PolicyRecord};
use crate::model::{
    arguments,
    definition::{
        Binding, Destination, ExchangeDefinition, ExchangeKind, QueueDefinition, QueueKind,
        VhostDefinition,
    },
    password::{Hashing, PasswordHash},
    user::{Grant, Permissions, TopicGrant, User},
};

/// The stored form of a [`Definition`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum DefinitionRecord {
    Run {
        stopped_cleanly: bool,
        in_doubt_below: u32,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_manifest: bool,
    },
    Vhost(VhostRecord),
    User(UserRecord),
    Grant(GrantRecord),
    #[serde(rename = "topic_grant")]
    TopicGrant(TopicGrantRecord),
    Limit(LimitRecord),
    Exchange {
        vhost: String,
        exchange: ExchangeRecord,
    },
    Queue {
        vhost: String,
        id: u64,
        queue: QueueRecord,
    },
    Binding {
        vhost: String,
        binding: BindingRecord,
    },
    Policy {
        vhost: String,
        policy: PolicyRecord,
    },
}

impl DefinitionRecord {
    /// Encodes the row's key. Its first element sorts each row after the rows that it refers to.
    pub(super) fn encode_key(&self) -> String {
        let key = match self {
            Self::Run { .. } => json!([0]),
            Self::Vhost(vhost) => json!([1, vhost.name]),
            Self::User(user) => json!([2, user.name]),
            Self::Grant(grant) => json!([3, grant.user, grant.vhost]),
            Self::TopicGrant(grant) => json!([3, grant.user, grant.vhost, grant.exchange]),
            Self::Exchange { vhost, exchange } => json!([4, vhost, exchange.name]),
            Self::Queue { vhost, queue, .. } => json!([5, vhost, queue.name]),
            Self::Binding { vhost, binding } => {
                let (kind, name) = match &binding.destination {
                    DestinationRecord::Queue(name) => ("queue", name),
                    DestinationRecord::Exchange(name) => ("exchange", name),
                };
                let arguments = arguments::encode_table(&binding.arguments).unwrap_or_default();
                json!([6, vhost, binding.source, kind, name, binding.routing_key, arguments])
            }
            Self::Limit(limit) => json!([9, limit.kind, limit.owner]),
            // Keys are compared as text, so policies are restored after vhosts and before queues.
            Self::Policy { vhost, policy } => json!([10, vhost, policy.kind, policy.name]),
        };
        key.to_string()
    }
}

/// Implements `From` in both directions between two enums whose variants have the same names.
macro_rules! convert_enum {
    ($model:ident <=> $record:ident: $variants:tt) => {
        convert_enum!($model => $record: $variants);
        convert_enum!($record => $model: $variants);
    };
    ($source:ident => $target:ident: { $($variant:ident $(($value:ident))? $({ $($field:ident),* })?),* $(,)? }) => {
        impl From<$source> for $target {
            fn from(value: $source) -> Self {
                match value {
                    $($source::$variant $(($value))? $({ $($field),* })? =>
                        Self::$variant $(($value.into()))? $({ $($field: $field.into()),* })?,)*
                }
            }
        }
    };
}

pub(super) use convert_enum;

convert_enum!(Definition <=> DefinitionRecord: {
    Run { stopped_cleanly, in_doubt_below, has_manifest },
    Vhost(vhost),
    User(user),
    Grant(grant),
    TopicGrant(grant),
    Limit(limit),
    Exchange { vhost, exchange },
    Queue { vhost, id, queue },
    Binding { vhost, binding },
    Policy { vhost, policy },
});

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ExchangeKindRecord {
    Direct,
    Fanout,
    Topic,
    Headers,
    #[serde(rename = "x-consistent-hash")]
    ConsistentHash,
}

convert_enum!(ExchangeKind <=> ExchangeKindRecord: { Direct, Fanout, Topic, Headers, ConsistentHash });

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum QueueKindRecord {
    Classic,
    Quorum,
    Stream,
}

convert_enum!(QueueKind <=> QueueKindRecord: { Classic, Quorum, Stream });

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum HashingRecord {
    Argon2,
    Sha256,
    Sha512,
    Md5,
}

convert_enum!(Hashing <=> HashingRecord: { Argon2, Sha256, Sha512, Md5 });

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DestinationRecord {
    Queue(String),
    Exchange(String),
}

convert_enum!(Destination <=> DestinationRecord: { Queue(name), Exchange(name) });

#[derive(Serialize, Deserialize)]
pub(super) struct VhostRecord {
    name: String,
    description: String,
    tags: Vec<String>,
    default_queue_type: QueueKindRecord,
}

impl From<VhostDefinition> for VhostRecord {
    fn from(vhost: VhostDefinition) -> Self {
        Self {
            name: vhost.name,
            description: vhost.description,
            tags: vhost.tags,
            default_queue_type: vhost.default_queue_type.into(),
        }
    }
}

impl From<VhostRecord> for VhostDefinition {
    fn from(record: VhostRecord) -> Self {
        Self {
            name: record.name,
            description: record.description,
            tags: record.tags,
            default_queue_type: record.default_queue_type.into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct UserRecord {
    name: String,
    password: Option<PasswordRecord>,
    tags: Vec<String>,
}

impl From<User> for UserRecord {
    fn from(user: User) -> Self {
        Self { name: user.name, password: user.password.map(Into::into), tags: user.tags }
    }
}

impl From<UserRecord> for User {
    fn from(record: UserRecord) -> Self {
        Self { name: record.name, password: record.password.map(Into::into), tags: record.tags }
    }
}

#[derive(Serialize, Deserialize)]
struct PasswordRecord {
    hashing: HashingRecord,
    encoded: String,
}

impl From<PasswordHash> for PasswordRecord {
    fn from(hash: PasswordHash) -> Self {
        Self { hashing: hash.hashing().into(), encoded: hash.encoded().into() }
    }
}

impl From<PasswordRecord> for PasswordHash {
    fn from(record: PasswordRecord) -> Self {
        Self::from_stored(record.hashing.into(), record.encoded)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct GrantRecord {
    user: String,
    vhost: String,
    permissions: PermissionsRecord,
}

impl From<Grant> for GrantRecord {
    fn from(grant: Grant) -> Self {
        Self { user: grant.user, vhost: grant.vhost, permissions: grant.permissions.into() }
    }
}

impl From<GrantRecord> for Grant {
    fn from(record: GrantRecord) -> Self {
        Self { user: record.user, vhost: record.vhost, permissions: record.permissions.into() }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct TopicGrantRecord {
    user: String,
    vhost: String,
    exchange: String,
    write: String,
    read: String,
}

impl From<TopicGrant> for TopicGrantRecord {
    fn from(TopicGrant { user, vhost, exchange, write, read }: TopicGrant) -> Self {
        Self { user, vhost, exchange, write, read }
    }
}

impl From<TopicGrantRecord> for TopicGrant {
    fn from(TopicGrantRecord { user, vhost, exchange, write, read }: TopicGrantRecord) -> Self {
        Self { user, vhost, exchange, write, read }
    }
}

#[derive(Serialize, Deserialize)]
struct PermissionsRecord {
    configure: String,
    write: String,
    read: String,
}

impl From<Permissions> for PermissionsRecord {
    fn from(permissions: Permissions) -> Self {
        Self { configure: permissions.configure, write: permissions.write, read: permissions.read }
    }
}

impl From<PermissionsRecord> for Permissions {
    fn from(record: PermissionsRecord) -> Self {
        Self { configure: record.configure, write: record.write, read: record.read }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct ExchangeRecord {
    name: String,
    kind: ExchangeKindRecord,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    #[serde(with = "arguments::base64_table")]
    arguments: FieldTable,
}

impl From<ExchangeDefinition> for ExchangeRecord {
    fn from(exchange: ExchangeDefinition) -> Self {
        Self {
            name: exchange.name,
            kind: exchange.kind.into(),
            durable: exchange.durable,
            auto_delete: exchange.auto_delete,
            internal: exchange.internal,
            arguments: exchange.arguments,
        }
    }
}

impl From<ExchangeRecord> for ExchangeDefinition {
    fn from(record: ExchangeRecord) -> Self {
        Self {
            name: record.name,
            kind: record.kind.into(),
            durable: record.durable,
            auto_delete: record.auto_delete,
            internal: record.internal,
            arguments: record.arguments,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct QueueRecord {
    name: String,
    durable: bool,
    auto_delete: bool,
    #[serde(with = "arguments::base64_table")]
    arguments: FieldTable,
}

impl From<QueueDefinition> for QueueRecord {
    fn from(queue: QueueDefinition) -> Self {
        Self {
            name: queue.name,
            durable: queue.durable,
            auto_delete: queue.auto_delete,
            arguments: queue.arguments,
        }
    }
}

impl From<QueueRecord> for QueueDefinition {
    fn from(record: QueueRecord) -> Self {
        Self {
            name: record.name,
            durable: record.durable,
            auto_delete: record.auto_delete,
            arguments: record.arguments,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct BindingRecord {
    source: String,
    destination: DestinationRecord,
    routing_key: String,
    #[serde(with = "arguments::base64_table")]
    arguments: FieldTable,
}

impl From<Binding> for BindingRecord {
    fn from(binding: Binding) -> Self {
        Self {
            source: binding.source,
            destination: binding.destination.into(),
            routing_key: binding.routing_key,
            arguments: binding.arguments,
        }
    }
}

impl From<BindingRecord> for Binding {
    fn from(record: BindingRecord) -> Self {
        Self {
            source: record.source,
            destination: record.destination.into(),
            routing_key: record.routing_key,
            arguments: record.arguments,
        }
    }
}

#[test]
fn stored_rows_keep_their_keys_and_values() {
    let rows = [
        ("[0]", r#"{"run":{"stopped_cleanly":true,"in_doubt_below":3}}"#),
        ("[0]", r#"{"run":{"stopped_cleanly":true,"in_doubt_below":3,"has_manifest":true}}"#),
        (
            r#"[1,"v"]"#,
            r#"{"vhost":{"name":"v","description":"d","tags":["t"],"default_queue_type":"quorum"}}"#,
        ),
        (
            r#"[2,"u"]"#,
            r#"{"user":{"name":"u","password":{"hashing":"sha512","encoded":"e"},"tags":["t"]}}"#,
        ),
        (
            r#"[2,"u"]"#,
            r#"{"user":{"name":"u","password":{"hashing":"md5","encoded":"e"},"tags":[]}}"#,
        ),
        (
            r#"[3,"u","v"]"#,
            r#"{"grant":{"user":"u","vhost":"v","permissions":{"configure":"c","write":"w","read":"r"}}}"#,
        ),
        (
            r#"[3,"u","v","e"]"#,
            r#"{"topic_grant":{"user":"u","vhost":"v","exchange":"e","write":"w","read":"r"}}"#,
        ),
        (r#"[9,"vhost_queues","v"]"#, r#"{"limit":{"kind":"vhost_queues","owner":"v","value":3}}"#),
        (
            r#"[4,"v","e"]"#,
            r#"{"exchange":{"vhost":"v","exchange":{"name":"e","kind":"topic","durable":true,"auto_delete":false,"internal":true,"arguments":""}}}"#,
        ),
        (
            r#"[5,"v","q"]"#,
            r#"{"queue":{"vhost":"v","id":7,"queue":{"name":"q","durable":true,"auto_delete":false,"arguments":"AWF0AQ=="}}}"#,
        ),
        (
            r#"[6,"v","e","queue","q","k",[1,97,116,1]]"#,
            r#"{"binding":{"vhost":"v","binding":{"source":"e","destination":{"queue":"q"},"routing_key":"k","arguments":"AWF0AQ=="}}}"#,
        ),
    ];
    for (key, value) in rows {
        let definition = Definition::from(serde_json::from_str::<DefinitionRecord>(value).unwrap());
        let record = DefinitionRecord::from(definition);
        assert_eq!(record.encode_key(), key);
        assert_eq!(serde_json::to_string(&record).unwrap(), value);
    }
}
