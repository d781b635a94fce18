//! The definitions of policies and operator policies.

use std::{fmt, str::FromStr};

use serde_json::{Map, Value};

use crate::model::{definition::QueueKind, error::Refusal};

/// The keys and values of a policy, such as `"max-length": 10`.
pub type PolicyDefinition = Map<String, Value>;

/// Distinguishes policies from operator policies. Each kind has its own namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PolicyKind {
    /// An ordinary policy.
    Regular,
    /// An operator policy, which applies in addition to the ordinary policy and caps its limits.
    Operator,
}

impl fmt::Display for PolicyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Regular => "policy",
            Self::Operator => "operator policy",
        })
    }
}

/// A policy's `apply-to`: the type of the resources that it can match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PolicyTarget {
    /// Exchanges, and queues of every type.
    #[default]
    All,
    /// Exchanges.
    Exchanges,
    /// Queues of every type, including streams.
    Queues,
    /// Classic queues.
    ClassicQueues,
    /// Quorum queues.
    QuorumQueues,
    /// Streams.
    Streams,
}

impl PolicyTarget {
    /// Returns the value of `apply-to`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Exchanges => "exchanges",
            Self::Queues => "queues",
            Self::ClassicQueues => "classic_queues",
            Self::QuorumQueues => "quorum_queues",
            Self::Streams => "streams",
        }
    }

    /// Returns whether this target includes a queue of `queue_kind`, or an exchange for `None`.
    pub(crate) fn includes_resource(self, queue_kind: Option<QueueKind>) -> bool {
        match self {
            Self::All => true,
            Self::Exchanges => queue_kind.is_none(),
            Self::Queues => queue_kind.is_some(),
            Self::ClassicQueues => queue_kind == Some(QueueKind::Classic),
            Self::QuorumQueues => queue_kind == Some(QueueKind::Quorum),
            Self::Streams => queue_kind == Some(QueueKind::Stream),
        }
    }
}

impl FromStr for PolicyTarget {
    type Err = Refusal;

    fn from_str(name: &str) -> Result<Self, Refusal> {
        use PolicyTarget::{All, ClassicQueues, Exchanges, Queues, QuorumQueues, Streams};
        let targets = [All, Exchanges, Queues, ClassicQueues, QuorumQueues, Streams];
        targets.into_iter().find(|target| target.as_str() == name).ok_or_else(|| {
            let names = targets.map(Self::as_str).join(", ");
            Refusal::precondition(format!(
                "apply-to '{name}' unrecognised; expected one of {names}"
            ))
        })
    }
}

/// Settings for the queues and exchanges of one vhost whose names match a pattern.
///
/// ```
/// use leveret_broker::{Broker, Policy, Publication, QueueDefinition};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let broker = Broker::start().await?;
/// broker.admin().set_policy("/", Policy::new("short", "^jobs").key("max-length", 1))?;
/// broker.declare_queue(QueueDefinition::new("jobs"))?;
/// for body in ["first", "second"] {
///     broker.publish(&Publication::new("", "jobs", body)).await?;
/// }
/// assert_eq!(broker.messages("jobs")?[0].text(), "second");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// Whether this is an ordinary policy or an operator policy.
    pub kind: PolicyKind,
    /// The name, which is unique among the vhost's policies of the same kind.
    pub name: String,
    /// A regular expression, which may match any part of a queue's or exchange's name.
    pub pattern: String,
    /// The type of the resources that the policy can match.
    pub apply_to: PolicyTarget,
    /// Of the matching policies of one kind, only the one with the highest priority applies.
    pub priority: i64,
    /// The settings.
    pub definition: PolicyDefinition,
}

impl Policy {
    /// Creates an ordinary policy for all resource types, with priority 0 and no keys.
    pub fn new(name: impl Into<String>, pattern: impl Into<String>) -> Self {
        Self {
            kind: PolicyKind::Regular,
            name: name.into(),
            pattern: pattern.into(),
            apply_to: PolicyTarget::All,
            priority: 0,
            definition: PolicyDefinition::new(),
        }
    }

    /// Creates an operator policy for queues, with priority 0 and no keys.
    pub fn operator(name: impl Into<String>, pattern: impl Into<String>) -> Self {
        Self {
            kind: PolicyKind::Operator,
            apply_to: PolicyTarget::Queues,
            ..Self::new(name, pattern)
        }
    }

    /// Sets the key `name` of the definition, such as `message-ttl`, to `value`.
    #[must_use]
    pub fn key(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.definition.insert(name.into(), value.into());
        self
    }

    /// Sets the type of the resources that the policy can match.
    #[must_use]
    pub fn apply_to(self, apply_to: PolicyTarget) -> Self {
        Self { apply_to, ..self }
    }

    /// Sets the priority.
    #[must_use]
    pub fn priority(self, priority: i64) -> Self {
        Self { priority, ..self }
    }
}

/// The policies that apply to one queue or exchange.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AppliedPolicies {
    /// The name of the ordinary policy.
    pub policy: Option<String>,
    /// The name of the operator policy.
    pub operator_policy: Option<String>,
    /// The merged definition of both policies. It does not reflect the resource's arguments.
    pub definition: PolicyDefinition,
}
