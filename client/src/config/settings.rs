//! The resolved settings of a connection: addresses, authentication, limits and timeouts.

use std::{fmt, sync::Arc, time::Duration};

#[cfg(feature = "tls")]
use super::tls::TlsClient;
use super::{
    connector::Connector,
    credentials::{Credentials, CredentialsProvider},
};

/// The default maximum frame size in bytes, which is also RabbitMQ's default.
pub(crate) const DEFAULT_FRAME_MAX: u32 = 128 * 1024;

/// The upper bound of every configured duration, so that adding a duration to an `Instant` cannot
/// overflow.
const MAX_DURATION: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

pub(crate) fn clamp_duration(duration: Duration) -> Duration {
    duration.min(MAX_DURATION)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    pub(crate) name: String,
    pub(crate) port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.contains(':') {
            true => write!(f, "[{}]:{}", self.name, self.port),
            false => write!(f, "{}:{}", self.name, self.port),
        }
    }
}

/// The SASL authentication mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mechanism {
    Plain,
    External,
}

impl Mechanism {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::External => "EXTERNAL",
        }
    }
}

/// The settings that the protocol state machine uses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProtocolConfig {
    pub(crate) recover: bool,
    pub(crate) resend: bool,
    pub(crate) fail_fast: bool,
    pub(crate) publish_timeout: Duration,
    pub(crate) call_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) max_in_flight: usize,
    pub(crate) buffer_size: usize,
}

impl ProtocolConfig {
    /// Returns the interval at which deadlines are checked. Periodic checks avoid reading the clock
    /// for each publish.
    pub(crate) fn tick_interval(&self) -> Duration {
        let shortest_timeout = self.publish_timeout.min(self.call_timeout);
        (shortest_timeout / 100).clamp(Duration::from_millis(2), Duration::from_millis(250))
    }
}

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) hosts: Vec<Host>,
    pub(crate) vhost: String,
    pub(crate) credentials: Arc<dyn CredentialsProvider>,
    pub(crate) mechanism: Mechanism,
    pub(crate) name: Option<String>,
    pub(crate) heartbeat: Duration,
    pub(crate) channel_max: u16,
    pub(crate) frame_max: u32,
    pub(crate) connect_timeout: Duration,
    pub(crate) wait_for_broker: Duration,
    pub(crate) backoff: (Duration, Duration),
    pub(crate) connector: Option<Arc<dyn Connector>>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<TlsClient>,
    pub(crate) protocol: ProtocolConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hosts: Vec::new(),
            vhost: "/".into(),
            credentials: Arc::new(Credentials::new("guest", "guest")),
            mechanism: Mechanism::Plain,
            name: None,
            // A failed connection is detected within 20 s, which leaves time to resend a publish
            // before its 30 s timeout.
            heartbeat: Duration::from_secs(10),
            channel_max: u16::MAX,
            frame_max: DEFAULT_FRAME_MAX,
            connect_timeout: Duration::from_secs(10),
            wait_for_broker: Duration::ZERO,
            backoff: (Duration::from_millis(20), Duration::from_secs(3)),
            connector: None,
            #[cfg(feature = "tls")]
            tls: None,
            protocol: ProtocolConfig {
                recover: true,
                resend: true,
                fail_fast: false,
                publish_timeout: Duration::from_secs(30),
                call_timeout: Duration::from_secs(30),
                close_timeout: Duration::from_secs(10),
                // A queue that accepts 300 messages per second confirms this many publishes within
                // `publish_timeout`.
                max_in_flight: 8192,
                buffer_size: 32 * 1024 * 1024,
            },
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("hosts", &self.hosts)
            .field("vhost", &self.vhost)
            .field("name", &self.name)
            .field("protocol", &self.protocol)
            .finish_non_exhaustive()
    }
}
