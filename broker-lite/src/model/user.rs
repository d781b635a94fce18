//! Users, and their permissions in each vhost.

use serde::{Deserialize, Serialize};

use crate::model::password::PasswordHash;

/// A user account.
///
/// ```
/// use leveret_broker::{Broker, Hashing, PasswordHash, Permissions, User};
///
/// let broker = Broker::builder().start_blocking()?;
/// let password = PasswordHash::new("secret", Hashing::Sha256)?;
/// broker.admin().put_user(User::new("billing", Some(password)))?;
/// broker.admin().set_permissions("billing", "/", Permissions::new("", "", "^invoices$"))?;
/// let result = broker.as_user("billing")?.purge("orders");
/// assert!(result.is_err_and(|refusal| refusal.code() == 403));
/// # Ok::<(), leveret_broker::Error>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct User {
    /// The user name: any string of 1 to 255 bytes.
    pub name: String,
    /// The password hash, or `None` for a user who can only log in with a certificate.
    pub password: Option<PasswordHash>,
    /// Tags such as `administrator`, `monitoring`, `management` and `impersonator`.
    pub tags: Vec<String>,
}

impl User {
    /// Creates a user without tags.
    pub fn new(name: impl Into<String>, password: Option<PasswordHash>) -> Self {
        Self { name: name.into(), password, tags: Vec::new() }
    }

    /// Returns whether the user has `tag`.
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|user_tag| user_tag == tag)
    }
}

/// Three regular expressions over the names of queues and exchanges, as in RabbitMQ. Each may match
/// anywhere in a name, and an empty expression matches no name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    /// Matches the resources that the user may declare and delete.
    pub configure: String,
    /// Matches the resources that the user may publish to, or use as the destination of a binding.
    pub write: String,
    /// Matches the resources that the user may consume from, purge, or use as the source of a
    /// binding.
    pub read: String,
}

impl Permissions {
    /// Creates permissions from patterns in the order of `rabbitmqctl set_permissions`.
    pub fn new(configure: &str, write: &str, read: &str) -> Self {
        Self { configure: configure.into(), write: write.into(), read: read.into() }
    }

    /// Creates permissions that allow every operation on every resource.
    pub fn all() -> Self {
        Self::new(".*", ".*", ".*")
    }
}

/// One user's permissions in one vhost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    /// The user's name.
    pub user: String,
    /// The vhost's name.
    pub vhost: String,
    /// The user's permissions in that vhost.
    pub permissions: Permissions,
}

/// The routing keys that one user may use with one topic exchange, in addition to the user's
/// [`Permissions`]. A user without a `TopicGrant` for an exchange may use every key.
///
/// Each pattern may match anywhere in a key, and an empty pattern matches only the empty key.
/// `{username}` and `{vhost}` in a pattern match those names literally.
///
/// ```
/// use leveret_broker::{Broker, Publication, TopicGrant};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let broker = Broker::start().await?;
/// let grant = TopicGrant::new("guest", "/", "amq.topic", r"^{username}\.", ".*");
/// broker.admin().set_topic_permissions(grant)?;
/// let guest = broker.as_user("guest")?;
/// guest.publish(&Publication::new("amq.topic", "guest.created", "")).await?;
/// let result = guest.publish(&Publication::new("amq.topic", "ann.created", "")).await;
/// assert!(result.is_err_and(|refusal| refusal.code() == 403));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TopicGrant {
    /// The user's name.
    pub user: String,
    /// The vhost's name.
    pub vhost: String,
    /// The exchange's name. The grant applies whenever a topic exchange has that name.
    pub exchange: String,
    /// Matches the routing keys, including `CC` and `BCC` keys, that the user may publish with.
    pub write: String,
    /// Matches the binding keys that the user may bind and unbind with.
    pub read: String,
}

impl TopicGrant {
    /// Creates a grant. The last three parameters are in the order of
    /// `rabbitmqctl set_topic_permissions`.
    pub fn new(user: &str, vhost: &str, exchange: &str, write: &str, read: &str) -> Self {
        let [user, vhost, exchange, write, read] =
            [user, vhost, exchange, write, read].map(String::from);
        Self { user, vhost, exchange, write, read }
    }
}
