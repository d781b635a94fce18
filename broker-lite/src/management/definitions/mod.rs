//! Parsing, import and export of definitions files: vhosts, users and topology, without messages.
//!
//! An import is validated on a copy of the broker first, so an invalid file changes nothing.

mod export;
mod file;
mod import;
mod omissions;
mod parse;
mod policies;

use super::{limit_representation::LimitChange, representation::NewUser};
use crate::model::{
    definition::{Binding, ExchangeDefinition, QueueDefinition, VhostDefinition},
    error::Refusal,
    policy::Policy,
    user::{Grant, TopicGrant},
};

/// A parsed definitions file in RabbitMQ's export format, ready to import.
///
/// ```
/// use leveret_broker::{Broker, Definitions};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let file = r#"{"queues": [{"name": "jobs", "vhost": "/", "durable": true}]}"#;
/// let broker = Broker::builder().definitions(Definitions::parse(file)?).start().await?;
/// assert!(broker.queue("jobs").is_some());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Definitions {
    vhosts: Vec<VhostDefinition>,
    users: Vec<NewUser>,
    permissions: Vec<Grant>,
    policies: Vec<InVhost<Policy>>,
    topic_permissions: Vec<TopicGrant>,
    exchanges: Vec<InVhost<ExchangeDefinition>>,
    queues: Vec<InVhost<QueueDefinition>>,
    bindings: Vec<InVhost<Binding>>,
    limits: Vec<LimitChange>,
    unsupported: Vec<String>,
}

type InVhost<T> = (String, T);

impl Definitions {
    /// Maximum file size in bytes. RabbitMQ's limit over HTTP is 20 MB.
    pub const MAX_SIZE: usize = 32 << 20;

    /// Parses the contents of a definitions file. An item without a `vhost` field is assigned to
    /// the vhost that the file was exported from, or otherwise to `/`. Fails if skipping an
    /// unsupported item would widen access or lose messages.
    pub fn parse(json: impl AsRef<[u8]>) -> Result<Self, Refusal> {
        parse::parse(json.as_ref(), None)
    }

    /// Parses only the topology in `json`, and assigns every item to `vhost`.
    pub(super) fn parse_for_vhost(json: &[u8], vhost: &str) -> Result<Self, Refusal> {
        parse::parse(json, Some(vhost))
    }

    /// The users that an import adds or replaces, in order.
    pub(super) fn users(&self) -> &[NewUser] {
        &self.users
    }

    /// Returns one line per item in the file that this broker does not support, such as a shovel.
    /// An import skips those items.
    pub fn unsupported(&self) -> &[String] {
        &self.unsupported
    }
}

/// Prefixes the reason of `refusal` with `location`, the part of the file that caused it.
pub(crate) fn prefix_refusal(location: impl std::fmt::Display, refusal: &Refusal) -> Refusal {
    Refusal::new(refusal.code(), format!("{location}: {}", refusal.reason()))
}
