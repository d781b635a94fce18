//! Tries each configured host and each of its addresses once, until a connection opens.

use std::net::SocketAddr;

use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use super::transport::{OpenTransport, convert_io_error, perform_handshake};
use crate::{
    config::{Config, Host, Transport},
    error::{Error, ErrorKind, Result},
};

/// Whether a retry cannot succeed, as with a wrong password, vhost or certificate.
fn is_fatal(error: &Error) -> bool {
    !error.is_transient()
}

/// The error after every host has been tried once.
pub(super) struct ConnectFailure {
    pub(super) error: Error,
    /// Whether every host failed with a non-transient error.
    pub(super) is_fatal: bool,
}

/// Connects to the first host that accepts the connection. `attempt` rotates the order of the
/// hosts, so that recovery does not begin with the node that has just failed.
pub(super) async fn connect_to_any_host(
    config: &Config,
    attempt: usize,
) -> Result<OpenTransport, ConnectFailure> {
    let mut errors = Vec::new();
    for host in rotate_items(config.hosts.iter().collect(), attempt) {
        match connect_to_host(config, host, attempt / config.hosts.len()).await {
            Ok(transport) => return Ok(transport),
            Err(error) => errors.push(error.context(format_args!("cannot connect to {host}"))),
        }
    }
    Err(ConnectFailure { is_fatal: errors.iter().all(is_fatal), error: combine_errors(errors) })
}

/// Tries each address of `host`, in an order rotated by `attempt`. If all fail, returns the first
/// fatal error, or else the first error.
async fn connect_to_host(config: &Config, host: &Host, attempt: usize) -> Result<OpenTransport> {
    let addresses = match config.connector {
        Some(_) => vec![None],
        None => {
            let lookup = async {
                let lookup_result = lookup_host((host.name.as_str(), host.port)).await;
                lookup_result.map_err(|error| {
                    Error::from_cause(ErrorKind::Disconnected, "the host name lookup failed", error)
                })
            };
            await_with_connect_timeout(config, lookup).await?.map(Some).collect()
        }
    };
    let mut errors = Vec::new();
    for address in rotate_items(addresses, attempt) {
        match await_with_connect_timeout(config, open_transport(config, host, address)).await {
            Ok(transport) => return Ok(transport),
            Err(error) => errors.push(error),
        }
    }
    errors.truncate(1 + errors.iter().position(is_fatal).unwrap_or(0));
    Err(errors.pop().unwrap_or_else(|| {
        Error::new(ErrorKind::Disconnected, "the host name resolved to no address")
    }))
}

/// Opens a stream to `address`, or through the custom connector, and performs the TLS and AMQP
/// handshakes.
async fn open_transport(
    config: &Config,
    host: &Host,
    address: Option<SocketAddr>,
) -> Result<OpenTransport> {
    let stream: Box<dyn Transport> = match (&config.connector, address) {
        (Some(connector), _) => {
            connector.connect(&host.name, host.port).await.map_err(convert_io_error)?
        }
        (None, address) => {
            let stream = TcpStream::connect(address.as_slice()).await.map_err(convert_io_error)?;
            stream.set_nodelay(true).map_err(convert_io_error)?;
            Box::new(stream)
        }
    };
    #[cfg(feature = "tls")]
    let stream = match &config.tls {
        Some(tls) => tls.perform_handshake(stream, &host.name).await.map_err(convert_io_error)?,
        None => stream,
    };
    perform_handshake(stream, config).await
}

async fn await_with_connect_timeout<T>(
    config: &Config,
    operation: impl Future<Output = Result<T>>,
) -> Result<T> {
    let connect_timeout = config.connect_timeout;
    let create_timeout_error = || {
        Error::new(
            ErrorKind::TimedOut,
            format_args!("no response within connect_timeout={connect_timeout:?}"),
        )
    };
    timeout(connect_timeout, operation).await.map_err(|_| create_timeout_error())?
}

fn rotate_items<T>(mut items: Vec<T>, offset: usize) -> Vec<T> {
    let offset = offset.checked_rem(items.len()).unwrap_or(0);
    items.rotate_left(offset);
    items
}

/// Combines the errors of all hosts. The result has the kind of a fatal error if there is one, and
/// the other errors as context.
fn combine_errors(mut errors: Vec<Error>) -> Error {
    errors.sort_by_key(is_fatal);
    let last_error = errors.pop().unwrap_or_else(|| Error::invalid("no host is configured"));
    errors
        .iter()
        .rev()
        .fold(last_error, |combined, error| combined.context(format_args!("{error}; then")))
}
