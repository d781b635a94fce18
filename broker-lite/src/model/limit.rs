//! Limits on the connections, channels and queues of a vhost or a user.

use serde::{Deserialize, Serialize};

/// What a [`Limit`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LimitKind {
    /// A vhost's `max-connections`. A further connection is refused with 530.
    VhostConnections,
    /// A vhost's `max-queues`. A further declaration is refused with 406.
    VhostQueues,
    /// A user's `max-connections`, in all vhosts. A further connection is refused with 530.
    UserConnections,
    /// A user's `max-channels`, on all connections. A further channel closes its connection with 530.
    UserChannels,
}

impl LimitKind {
    pub(crate) const VHOST_KINDS: [Self; 2] = [Self::VhostConnections, Self::VhostQueues];
    pub(crate) const USER_KINDS: [Self; 2] = [Self::UserConnections, Self::UserChannels];

    /// Returns RabbitMQ's name for the limit, such as `max-queues`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::VhostConnections | Self::UserConnections => "max-connections",
            Self::VhostQueues => "max-queues",
            Self::UserChannels => "max-channels",
        }
    }
}

/// One limit of a vhost or a user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limit {
    /// What the limit counts.
    pub kind: LimitKind,
    /// The name of the vhost or user.
    pub owner: String,
    /// The maximum count.
    pub value: u64,
}
