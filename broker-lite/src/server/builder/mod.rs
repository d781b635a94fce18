//! `Builder`, which collects a broker's options.
//!
//! Invariant: the setters only store values. Validation and all side effects happen in `start`.

mod start;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use crate::model::{clock::to_millis, config::Config, password::Hashing, rules::Rules};

/// A user name and a password. The `Debug` output omits the password.
#[derive(Clone)]
struct Credentials(String, String);

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Options for a [`Broker`](crate::Broker). The limits default to RabbitMQ's.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    config: Config,
    amqp: Option<SocketAddr>,
    #[cfg(feature = "tls")]
    amqps: Option<(SocketAddr, crate::server::tls_config::Tls)>,
    #[cfg(feature = "http")]
    pub(crate) management: crate::server::management::ManagementOptions,
    vhosts: Vec<String>,
    users: Vec<Credentials>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            config: Config {
                data_dir: None,
                rules: Rules::default(),
                remote_guest: false,
                hashing: None,
                max_message_size: 16 << 20,
                frame_max: 131_072,
                channel_max: 2047,
                heartbeat: 60,
                handshake_timeout: Duration::from_secs(10),
                ack_timeout: 30 * 60 * 1000,
                memory_limit: None,
                min_free_disk: 50_000_000,
            },
            amqp: Some((Ipv4Addr::LOCALHOST, 0).into()),
            #[cfg(feature = "tls")]
            amqps: None,
            #[cfg(feature = "http")]
            management: Default::default(),
            vhosts: Vec::new(),
            users: Vec::new(),
        }
    }
}

impl Builder {
    /// Sets the listen address for plain AMQP. The default is a free port on loopback.
    pub fn amqp(mut self, addr: SocketAddr) -> Self {
        self.amqp = Some(addr);
        self
    }

    /// Opens no port for plain AMQP. Clients connect through
    /// [`Broker::in_memory`](crate::Broker::in_memory), or to a port that another option opens.
    pub fn without_tcp(mut self) -> Self {
        self.amqp = None;
        self
    }

    /// Also listens for AMQP over TLS.
    #[cfg(feature = "tls")]
    pub fn amqps(mut self, addr: SocketAddr, tls: crate::server::tls_config::Tls) -> Self {
        self.amqps = Some((addr, tls));
        self
    }

    /// Stores durable state in `directory`. Without a data directory, all state is in memory.
    pub fn data_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.config.data_dir = Some(directory.into());
        self
    }

    /// Adds a vhost in addition to `/`, unless it exists in the data directory. `guest` may use the
    /// vhost.
    pub fn vhost(mut self, name: impl Into<String>) -> Self {
        self.vhosts.push(name.into());
        self
    }

    /// Adds an administrator with full permissions in `/` and in each [`vhost`](Self::vhost),
    /// unless the data directory already has a user called `name`.
    pub fn user(mut self, name: impl Into<String>, password: impl Into<String>) -> Self {
        self.users.push(Credentials(name.into(), password.into()));
        self
    }

    /// Sets whether `guest` may log in from other machines.
    pub fn remote_guest(mut self, allowed: bool) -> Self {
        self.config.remote_guest = allowed;
        self
    }

    /// Sets the algorithm for hashing new passwords. The default is Argon2 with a data directory,
    /// and salted SHA-256 without one.
    pub fn password_hashing(mut self, hashing: Hashing) -> Self {
        self.config.hashing = Some(hashing);
        self
    }

    /// Sets the RabbitMQ release that the broker behaves like. The default is 4.2.
    pub fn rules(mut self, rules: Rules) -> Self {
        self.config.rules = rules;
        self
    }

    /// Sets the maximum body size, up to 512 MiB. The default is 16 MiB.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.config.max_message_size = bytes;
        self
    }

    /// Sets the maximum frame size, at least 8,192 bytes. The default is 131,072.
    pub fn frame_max(mut self, bytes: u32) -> Self {
        self.config.frame_max = bytes;
        self
    }

    /// Sets the maximum number of channels per connection, at least 1. The default is 2,047.
    pub fn channel_max(mut self, channels: u16) -> Self {
        self.config.channel_max = channels;
        self
    }

    /// Sets the heartbeat timeout that the broker proposes. `period` is rounded up to whole seconds
    /// and capped at AMQP's maximum of 65,535. The default is 60 seconds, and zero proposes no
    /// heartbeats.
    pub fn heartbeat(mut self, period: Duration) -> Self {
        self.config.heartbeat = to_millis(period).div_ceil(1000).try_into().unwrap_or(u16::MAX);
        self
    }

    /// Sets the timeout for a client's handshake, including TLS. The default is 10 seconds.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.config.handshake_timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        self
    }

    /// Sets how long a delivery may remain unacked before its channel is closed. The default is 30
    /// minutes. A queue's `x-consumer-timeout` overrides this timeout.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.config.ack_timeout = to_millis(timeout);
        self
    }

    /// Blocks publishers while messages use more than `bytes` of memory. The default is 40% of the
    /// memory of the machine or container.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.config.memory_limit = Some(bytes);
        self
    }

    /// Blocks publishers while the data directory's disk has less than `bytes` of free space. The
    /// default is 50 MB.
    pub fn min_free_disk(mut self, bytes: u64) -> Self {
        self.config.min_free_disk = bytes;
        self
    }
}
