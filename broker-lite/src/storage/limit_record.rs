//! Defines the stored form of a limit. Its field and variant names are part of the storage format.

use serde::{Deserialize, Serialize};

use super::definition_record::convert_enum;
use crate::model::limit::{Limit, LimitKind};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LimitKindRecord {
    VhostConnections,
    VhostQueues,
    UserConnections,
    UserChannels,
}

convert_enum!(LimitKind <=> LimitKindRecord: {
    VhostConnections, VhostQueues, UserConnections, UserChannels,
});

#[derive(Serialize, Deserialize)]
pub(super) struct LimitRecord {
    pub(super) kind: LimitKindRecord,
    pub(super) owner: String,
    value: u64,
}

impl From<Limit> for LimitRecord {
    fn from(Limit { kind, owner, value }: Limit) -> Self {
        Self { kind: kind.into(), owner, value }
    }
}

impl From<LimitRecord> for Limit {
    fn from(LimitRecord { kind, owner, value }: LimitRecord) -> Self {
        Self { kind: kind.into(), owner, value }
    }
}
