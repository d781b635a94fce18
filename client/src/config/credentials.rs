//! Credentials, and the hook that provides and refreshes them.

use std::{fmt, time::Duration};

use async_trait::async_trait;

use super::settings::clamp_duration;
use crate::error::{BoxError, Result};

/// A user name with a password or token. `Debug` hides the secret.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) username: String,
    pub(crate) password: String,
    pub(crate) lifetime: Option<Duration>,
}

impl Credentials {
    /// Creates credentials that do not expire.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: username.into(), password: password.into(), lifetime: None }
    }

    /// Sets the lifetime of the credentials. Before `lifetime` elapses, the client calls the
    /// provider again and sends the new secret to the broker with `update-secret`.
    #[must_use]
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(clamp_duration(lifetime));
        self
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// A source of credentials that change, such as OAuth 2 tokens.
#[async_trait]
pub trait CredentialsProvider: Send + Sync + 'static {
    /// Returns the current credentials. It is called for each connection attempt, and before the
    /// previous credentials expire.
    async fn credentials(&self) -> Result<Credentials, BoxError>;
}

#[async_trait]
impl CredentialsProvider for Credentials {
    async fn credentials(&self) -> Result<Credentials, BoxError> {
        Ok(self.clone())
    }
}
