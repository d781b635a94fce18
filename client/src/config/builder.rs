//! The builder of a connection's settings.

use std::{str::FromStr, sync::Arc, time::Duration};

#[cfg(feature = "tls")]
use super::tls::Tls;
use super::{
    connector::Connector,
    credentials::CredentialsProvider,
    settings::{Config, Mechanism, clamp_duration},
    url,
};
use crate::error::{Error, Result};

/// The minimum `frame_max`. RabbitMQ 4.1 and later close a connection that requests a smaller
/// value.
const FRAME_MIN: u32 = 8192;

/// The settings of a connection. Await the builder to connect.
///
/// A setting that is made on the builder overrides the same setting in the URL.
#[derive(Clone, Debug)]
#[must_use = "it connects only when awaited"]
pub struct ConnectionBuilder {
    config: Config,
    uses_tls: bool,
    #[cfg(feature = "tls")]
    tls: Option<Tls>,
    error: Option<Error>,
}

impl ConnectionBuilder {
    pub(crate) fn new(url: &str) -> Self {
        let default_builder = Self {
            config: Config::default(),
            uses_tls: false,
            #[cfg(feature = "tls")]
            tls: None,
            error: None,
        };
        default_builder
            .clone()
            .apply_url(url)
            .unwrap_or_else(|error| Self { error: Some(error), ..default_builder })
    }

    fn apply_url(mut self, text: &str) -> Result<Self> {
        let url = url::parse_url(text)?;
        (self.uses_tls, self.config.hosts) = (url.uses_tls, url.hosts);
        self = url.credentials.into_iter().fold(self, Self::credentials);
        self = url.vhost.into_iter().fold(self, Self::vhost);
        url.options
            .iter()
            .try_fold(self, |builder, (name, value)| builder.apply_url_option(name, value))
    }

    fn apply_url_option(self, name: &str, value: &str) -> Result<Self> {
        fn parse_number<T: FromStr>(name: &str, value: &str) -> Result<T> {
            value.parse().map_err(|_| {
                url::create_url_error(format_args!("`{name}` is not an integer in the valid range"))
            })
        }
        Ok(match (name, value.to_ascii_lowercase().as_str()) {
            ("heartbeat", _) => {
                self.heartbeat(Duration::from_secs(parse_number::<u16>(name, value)?.into()))
            }
            ("connection_timeout", _) => {
                self.connect_timeout(Duration::from_millis(parse_number(name, value)?))
            }
            ("channel_max", _) => self.channel_max(parse_number(name, value)?),
            ("frame_max", _) => self.frame_max(parse_number(name, value)?),
            ("connection_name", _) => self.name(value),
            ("auth_mechanism", "plain") | ("verify", "verify_peer") => self,
            ("auth_mechanism", "external") => self.external_auth(),
            ("auth_mechanism", _) => {
                return Err(url::create_url_error(
                    "`auth_mechanism` must be `plain` or `external`",
                ));
            }
            ("verify", _) => {
                return Err(url::create_url_error(
                    "certificates are always verified; specify the CA certificate in `cacertfile`",
                ));
            }
            #[cfg(feature = "tls")]
            ("cacertfile" | "certfile" | "keyfile" | "server_name_indication", _) => {
                let tls = self.tls.clone().unwrap_or_default();
                self.tls(tls.with_url_option(name, value))
            }
            _ => {
                return Err(url::create_url_error(format_args!(
                    "`{name}` is not a supported option"
                )));
            }
        })
    }

    fn update_config(mut self, update: impl FnOnce(&mut Config)) -> Self {
        update(&mut self.config);
        self
    }

    /// Adds a broker node to the list of hosts. `host` has the form `host` or `host:port`.
    pub fn host(mut self, host: &str) -> Self {
        match url::parse_host(host, self.uses_tls) {
            Ok(host) => self.config.hosts.push(host),
            Err(error) => self.error = self.error.or(Some(error)),
        }
        self
    }

    /// Sets the virtual host. The default is `/`.
    pub fn vhost(self, vhost: impl Into<String>) -> Self {
        self.update_config(|config| config.vhost = vhost.into())
    }

    /// Sets the [`Credentials`](crate::Credentials), or a [`CredentialsProvider`]. The default user
    /// name and password are `guest`.
    pub fn credentials(self, provider: impl CredentialsProvider) -> Self {
        self.update_config(|config| config.credentials = Arc::new(provider))
    }

    /// Authenticates with SASL EXTERNAL, as the subject of the client certificate.
    pub fn external_auth(self) -> Self {
        self.update_config(|config| config.mechanism = Mechanism::External)
    }

    /// Sets the connection name, which the broker's management UI displays.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.update_config(|config| config.name = Some(name.into()))
    }

    /// Sets the heartbeat interval, which is rounded up to seconds. The default is 10 s, and zero
    /// disables heartbeats. A connection that receives nothing for two intervals is treated as
    /// failed.
    pub fn heartbeat(self, interval: Duration) -> Self {
        self.update_config(|config| config.heartbeat = interval)
    }

    /// Sets the maximum number of channels. The broker's limit applies if it is lower, or if
    /// `count` is zero. The connection uses one channel internally.
    pub fn channel_max(self, count: u16) -> Self {
        self.update_config(|config| config.channel_max = if count == 0 { u16::MAX } else { count })
    }

    /// Sets the maximum frame size in bytes. The default is 128 KiB, and the minimum is 8 KiB. The
    /// broker's limit applies if it is lower, or if `bytes` is zero.
    pub fn frame_max(self, bytes: u32) -> Self {
        self.update_config(|config| {
            config.frame_max = if bytes == 0 { u32::MAX } else { bytes.max(FRAME_MIN) }
        })
    }

    /// Sets the timeout for opening the connection to one address. The default is 10 s.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.update_config(|config| config.connect_timeout = clamp_duration(timeout))
    }

    /// Retries the initial connection until `timeout` expires, for a broker that is still starting.
    /// By default, each address is tried once.
    pub fn wait_for_broker(self, timeout: Duration) -> Self {
        self.update_config(|config| config.wait_for_broker = clamp_duration(timeout))
    }

    /// Sets the timeout of a publish, measured from the call to the confirm. The default is 30 s.
    pub fn publish_timeout(self, timeout: Duration) -> Self {
        self.update_config(|config| config.protocol.publish_timeout = clamp_duration(timeout))
    }

    /// Sets the timeout of a declare, consume, get or other call. The default is 30 s.
    pub fn call_timeout(self, timeout: Duration) -> Self {
        self.update_config(|config| config.protocol.call_timeout = clamp_duration(timeout))
    }

    /// Sets the timeout for closing a channel or the connection. The default is 10 s.
    pub fn close_timeout(self, timeout: Duration) -> Self {
        self.update_config(|config| config.protocol.close_timeout = clamp_duration(timeout))
    }

    /// Sets the initial and maximum delay between reconnection attempts. The defaults are 20 ms and
    /// 3 s. Random jitter shortens each delay by up to half.
    pub fn backoff(self, initial_delay: Duration, max_delay: Duration) -> Self {
        let initial_delay = clamp_duration(initial_delay).max(Duration::from_millis(2));
        self.update_config(|config| {
            config.backoff = (initial_delay, clamp_duration(max_delay).max(initial_delay))
        })
    }

    /// Sets the maximum number of unconfirmed publishes per channel. At the limit, the next publish
    /// waits. The default is 8,192.
    pub fn max_in_flight(self, count: usize) -> Self {
        self.update_config(|config| config.protocol.max_in_flight = count.max(1))
    }

    /// Sets the maximum total size in bytes of the connection's unconfirmed publishes. At the
    /// limit, the next publish waits. The default is 32 MiB.
    pub fn buffer_size(self, bytes: usize) -> Self {
        self.update_config(|config| config.protocol.buffer_size = bytes.max(1))
    }

    /// Makes a publish fail immediately while the connection is down, instead of waiting for
    /// recovery.
    pub fn fail_fast(self) -> Self {
        self.update_config(|config| config.protocol.fail_fast = true)
    }

    /// Makes the publishes that are unconfirmed at a connection failure fail with
    /// [`Outcome::Unknown`](crate::Outcome::Unknown), instead of resending them.
    pub fn no_resend(self) -> Self {
        self.update_config(|config| config.protocol.resend = false)
    }

    /// Disables recovery. A transport failure then closes the connection permanently, and a channel
    /// error closes its channel permanently.
    pub fn no_recovery(self) -> Self {
        self.update_config(|config| config.protocol.recover = false)
    }

    /// Opens the transport with `connector` instead of TCP.
    pub fn connector(self, connector: impl Connector) -> Self {
        self.update_config(|config| config.connector = Some(Arc::new(connector)))
    }

    /// Sets the TLS settings for an `amqps://` URL, such as a private CA, a client certificate or a
    /// different server name.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    pub(crate) fn build(self) -> Result<Config> {
        self.error.map_or(Ok(()), Err)?;
        #[cfg(feature = "tls")]
        return match (self.uses_tls, self.tls) {
            (true, tls) => {
                Ok(Config { tls: Some(tls.unwrap_or_default().create_client()?), ..self.config })
            }
            (false, None) => Ok(self.config),
            (false, Some(_)) => {
                Err(url::create_url_error("TLS settings need amqps://, not amqp://"))
            }
        };
        #[cfg(not(feature = "tls"))]
        match self.uses_tls {
            true => Err(url::create_url_error("amqps:// needs leveret's `tls` feature")),
            false => Ok(self.config),
        }
    }
}
