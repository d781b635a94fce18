//! The differences that result from comparing a topology with a broker.

use std::fmt;

/// An exchange or a queue, identified by name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Entity {
    /// An exchange.
    Exchange(String),
    /// A queue.
    Queue(String),
}

/// A difference between a topology and the broker, which
/// [`Connection::verify`](crate::Connection::verify) reports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Difference {
    /// The exchange or queue does not exist on the broker.
    Missing(Entity),
    /// The exchange or queue exists on the broker with a different value for an option.
    #[non_exhaustive]
    Option {
        /// The exchange or queue.
        entity: Entity,
        /// RabbitMQ's name for the option, such as `durable` or `x-message-ttl`.
        option: String,
        /// The value in the topology, or `None` if the option is not set there.
        expected: Option<String>,
        /// The value on the broker, or `None` if the option is not set there.
        found: Option<String>,
    },
    /// The broker rejects the declaration for another reason. The string is the broker's reply
    /// text.
    Refused(Entity, String),
}

impl fmt::Display for Entity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange(name) => write!(f, "exchange '{name}'"),
            Self::Queue(name) => write!(f, "queue '{name}'"),
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(entity) => write!(f, "{entity} is missing"),
            Self::Option { entity, option, expected, found } => {
                let [expected, found] =
                    [expected, found].map(|value| value.as_deref().unwrap_or("unset"));
                write!(f, "{entity}: {option} is {found}, and should be {expected}")
            }
            Self::Refused(entity, reason) => write!(f, "{entity}: {reason}"),
        }
    }
}
