//! `leveret-broker serve`: maps command-line flags to builder options, and runs the broker.

use std::{
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use humantime::parse_duration;
use leveret_broker::{Broker, Builder, Hashing, Refusal, Rules};
use tracing::Level;

use crate::{CliResult, address, read_definitions};

#[derive(Args)]
pub(crate) struct Serve {
    /// The listen address for AMQP: HOST:PORT, or a port on loopback.
    #[arg(long, value_name = "ADDR", value_parser = address::parse)]
    #[arg(default_value = "127.0.0.1:5672")]
    amqp: SocketAddr,
    /// The listen address for the management API, its web page and /metrics.
    #[arg(long, value_name = "ADDR", value_parser = address::parse)]
    #[arg(default_value = "127.0.0.1:15672")]
    http: SocketAddr,
    /// Open no port for plain HTTP.
    #[arg(long, conflicts_with = "http")]
    no_http: bool,
    /// A domain name under which HTTP clients reach the broker. May be repeated.
    #[arg(long, value_name = "NAME")]
    http_host: Vec<String>,
    /// The directory for durable state.
    #[arg(long, value_name = "DIR", default_value = "leveret-data")]
    data_dir: PathBuf,
    /// Keep nothing on disk.
    #[arg(long, conflicts_with = "data_dir")]
    in_memory: bool,
    /// Import a RabbitMQ definitions file before accepting connections. May be repeated.
    #[arg(long, value_name = "FILE")]
    definitions: Vec<PathBuf>,
    /// The RabbitMQ release to behave like: 4.2, 4.3 or 4.4.
    #[arg(long, value_name = "RELEASE", default_value = "4.2", value_parser = parse_rules)]
    rules: Rules,
    /// Behave like the newest RabbitMQ release.
    #[arg(long, conflicts_with = "rules")]
    strict: bool,
    /// The minimum level that is logged to standard error, warn, info or debug.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: Level,
    #[command(flatten, next_help_heading = "Users and vhosts")]
    access: Access,
    #[cfg(feature = "tls")]
    #[command(flatten, next_help_heading = "TLS")]
    tls: TlsFlags,
    #[command(flatten, next_help_heading = "Limits")]
    limits: Limits,
}

#[derive(Args)]
struct Access {
    /// Add an administrator, unless the data directory has a user of that name.
    #[arg(long, env = "LEVERET_USER", value_name = "NAME", requires = "password")]
    user: Option<String>,
    /// That user's password. Other processes can read flags, so prefer the environment variable.
    #[arg(long, env = "LEVERET_PASSWORD", hide_env_values = true, allow_hyphen_values = true)]
    #[arg(requires = "user")]
    password: Option<String>,
    /// Add a vhost in addition to "/". May be repeated.
    #[arg(long, value_name = "NAME")]
    vhost: Vec<String>,
    /// Let guest log in from other machines.
    #[arg(long)]
    remote_guest: bool,
    /// The hashing algorithm for new passwords [default: argon2, or sha256 in memory]
    #[arg(long, value_name = "KIND")]
    password_hashing: Option<HashingFlag>,
}

#[derive(Clone, Copy, ValueEnum)]
enum HashingFlag {
    Argon2,
    Sha256,
    Sha512,
}

#[cfg(feature = "tls")]
#[derive(Args)]
#[command(group(clap::ArgGroup::new("tls_listener").args(["amqps", "https"]).multiple(true)))]
struct TlsFlags {
    /// The listen address for AMQP over TLS.
    #[arg(long, value_name = "ADDR", value_parser = address::parse, requires = "tls_cert")]
    amqps: Option<SocketAddr>,
    /// The listen address for the management API and web page over TLS.
    #[arg(long, value_name = "ADDR", value_parser = address::parse, requires = "tls_cert")]
    https: Option<SocketAddr>,
    /// Open no port for plain AMQP.
    #[arg(long, conflicts_with = "amqp", requires = "amqps")]
    no_amqp: bool,
    /// The broker's certificate and any intermediates, as PEM.
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "tls_listener"])]
    tls_cert: Option<PathBuf>,
    /// The broker's private key, as PEM.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Require AMQP clients to present a certificate from one of these authorities.
    #[arg(long, value_name = "FILE", requires = "amqps")]
    tls_client_ca: Option<PathBuf>,
    /// Also accept AMQP clients that have a password but no certificate.
    #[arg(long, requires = "tls_client_ca")]
    tls_client_optional: bool,
}

#[derive(Args)]
struct Limits {
    /// Block publishers while messages use more memory than this [default: 40% of total memory]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// Block publishers while the free disk space is below this [default: 50MB]
    #[arg(long, value_name = "SIZE")]
    min_free_disk: Option<ByteSize>,
    /// The maximum body size, up to 512MiB [default: 16MiB]
    #[arg(long, value_name = "SIZE")]
    max_message_size: Option<ByteSize>,
    /// The maximum frame size [default: 131072]
    #[arg(long, value_name = "BYTES")]
    frame_max: Option<u32>,
    /// The maximum number of channels per connection [default: 2047]
    #[arg(long, value_name = "COUNT")]
    channel_max: Option<u16>,
    /// The heartbeat timeout to propose [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    heartbeat: Option<Duration>,
    /// The timeout for a client's handshake [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    handshake_timeout: Option<Duration>,
    /// The timeout for acknowledging a delivery [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    ack_timeout: Option<Duration>,
}

trait BuilderExt: Sized {
    /// Calls the setter `set` once for each of `values`.
    fn apply_each<T>(
        self,
        values: impl IntoIterator<Item = T>,
        set: impl Fn(Self, T) -> Self,
    ) -> Self {
        values.into_iter().fold(self, set)
    }
}

impl BuilderExt for Builder {}

impl Access {
    fn configure_builder(self, builder: Builder) -> Builder {
        let hashing = self.password_hashing.map(|flag| match flag {
            HashingFlag::Argon2 => Hashing::Argon2,
            HashingFlag::Sha256 => Hashing::Sha256,
            HashingFlag::Sha512 => Hashing::Sha512,
        });
        builder
            .remote_guest(self.remote_guest)
            .apply_each(hashing, Builder::password_hashing)
            .apply_each(self.vhost, Builder::vhost)
            .apply_each(self.user.zip(self.password), |builder, (name, password)| {
                builder.user(name, password)
            })
    }
}

#[cfg(feature = "tls")]
impl TlsFlags {
    fn configure_builder(self, builder: Builder) -> Builder {
        let Some((chain, key)) = self.tls_cert.zip(self.tls_key) else { return builder };
        let server_tls = leveret_broker::Tls::new(chain, key);
        let mut mutual_tls =
            self.tls_client_ca.into_iter().fold(server_tls.clone(), |tls, ca| tls.client_ca(ca));
        if self.tls_client_optional {
            mutual_tls = mutual_tls.client_certificate_optional();
        }
        let builder = if self.no_amqp { builder.without_tcp() } else { builder };
        builder
            .apply_each(self.amqps, |builder, addr| builder.amqps(addr, mutual_tls.clone()))
            .apply_each(self.https, |builder, addr| builder.https(addr, server_tls.clone()))
    }
}

impl Limits {
    fn configure_builder(self, builder: Builder) -> Builder {
        let max_message_size =
            self.max_message_size.map(|size| size.0.try_into().unwrap_or(usize::MAX));
        builder
            .apply_each(self.memory_limit.map(|size| size.0), Builder::memory_limit)
            .apply_each(self.min_free_disk.map(|size| size.0), Builder::min_free_disk)
            .apply_each(max_message_size, Builder::max_message_size)
            .apply_each(self.frame_max, Builder::frame_max)
            .apply_each(self.channel_max, Builder::channel_max)
            .apply_each(self.heartbeat, Builder::heartbeat)
            .apply_each(self.handshake_timeout, Builder::handshake_timeout)
            .apply_each(self.ack_timeout, Builder::ack_timeout)
    }
}

fn parse_rules(release: &str) -> Result<Rules, String> {
    release.parse().map_err(|refusal: Refusal| refusal.reason().to_owned())
}

impl Serve {
    pub(crate) async fn run(self) -> CliResult {
        tracing_subscriber::fmt()
            .with_writer(io::stderr)
            .with_target(false)
            // If standard error is closed, reporting the write failure would panic in the task that
            // was logging.
            .log_internal_errors(false)
            .with_max_level(self.log)
            .init();
        let builder = self.into_builder()?;
        // Each connection uses a file descriptor, and a shell's default limit is usually 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        // Install the signal handlers first, so that a signal during startup does not kill the
        // process.
        let stop = listen_for_stop_signal()?;
        let broker = builder.start().await?;
        print_listeners(&broker);
        stop.await;
        Ok(broker.stop().await?)
    }

    fn into_builder(self) -> CliResult<Builder> {
        let mut builder = Broker::builder()
            .amqp(self.amqp)
            .rules(if self.strict { Rules::NEWEST } else { self.rules })
            .apply_each((!self.no_http).then_some(self.http), Builder::http)
            .apply_each(self.http_host, Builder::http_host)
            .apply_each((!self.in_memory).then_some(self.data_dir), Builder::data_dir);
        for path in &self.definitions {
            builder = builder.definitions(read_definitions(path)?.1);
        }
        #[cfg(feature = "tls")]
        let builder = self.tls.configure_builder(builder);
        Ok(self.limits.configure_builder(self.access.configure_builder(builder)))
    }
}

fn print_listeners(broker: &Broker) {
    let listeners = [
        ("amqp", broker.amqp_addr()),
        ("amqps", broker.amqps_addr()),
        ("http", broker.http_addr()),
        ("https", broker.https_addr()),
    ];
    for (scheme, addr) in listeners {
        if let Some(addr) = addr {
            // Write errors are ignored: a script may close the pipe after reading the first line.
            let _ = writeln!(io::stdout(), "listening on {scheme}://{addr}");
        }
    }
}

#[cfg(unix)]
fn listen_for_stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn listen_for_stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await.unwrap_or_default() })
}
