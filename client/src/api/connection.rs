//! The `Connection` handle.

use std::{fmt, sync::Arc, time::Duration};

use futures::future::BoxFuture;

use super::{
    channel::OpenChannel, declare::declare_topology, events::Events, verify::verify_topology,
};
use crate::{
    config::{Config, ConnectionBuilder},
    error::{Error, Result},
    io::{ConnectionOwner, SharedConnection, read_monotonic_clock, start_driver},
    model::{Declare, Difference, Status, Topology},
    proto::CONTROL_CHANNEL,
};

/// A connection to a broker. By default it reconnects when its socket fails.
///
/// Clones share the connection. It closes in the background when all clones, and all channels,
/// consumers and other values created from them, have been dropped. Call [`close`](Self::close) to
/// wait for the close and receive any error.
#[derive(Clone)]
pub struct Connection {
    pub(crate) owner: Arc<ConnectionOwner>,
    pub(crate) prefix: Arc<str>,
}

impl Connection {
    /// Connects to `url` with the default settings.
    ///
    /// The URL has the form `amqp://user:password@host:port/vhost`, with the scheme `amqps://` for
    /// TLS. Every component after the scheme is optional, and several hosts may be listed:
    /// `amqp://user:password@one,two:5673`.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder(url).await
    }

    /// Returns a builder with the settings from `url`. Await the builder to connect.
    pub fn builder(url: impl AsRef<str>) -> ConnectionBuilder {
        ConnectionBuilder::new(url.as_ref())
    }

    pub(crate) async fn open(config: Config) -> Result<Self> {
        let owner = Arc::new(ConnectionOwner(start_driver(config).await?));
        Ok(Self { owner, prefix: Arc::default() })
    }

    /// Opens another connection to the same broker, with this connection's settings as modified by
    /// `update_config`. `role` is appended to the connection name.
    pub(crate) async fn open_sibling(
        &self,
        role: &str,
        update_config: impl FnOnce(&mut Config),
    ) -> Result<Self> {
        let mut config = self.shared().config.clone();
        config.name =
            Some(config.name.map_or_else(|| role.to_owned(), |name| format!("{name} ({role})")));
        update_config(&mut config);
        Self::open(config).await
    }

    pub(crate) fn shared(&self) -> &Arc<SharedConnection> {
        &self.owner.0
    }

    /// Opens a channel. Publisher confirms are enabled by default.
    pub fn channel(&self) -> OpenChannel<'_> {
        OpenChannel::new(self)
    }

    /// Declares an exchange, a queue or a whole topology, together with every entity that it
    /// references. The declarations are repeated after each connection recovery.
    ///
    /// A refused declaration does not affect any of the application's channels.
    pub async fn declare<D: Declare>(&self, declaration: D) -> Result<D::Output> {
        declare_topology(self.shared(), CONTROL_CHANNEL, &self.prefix, declaration).await
    }

    /// Returns the entities of `declaration` that are missing on the broker or are declared
    /// differently there. Nothing is created.
    ///
    /// AMQP cannot query bindings or server-named queues, so they are not verified. The broker
    /// compares only the arguments that it recognizes.
    pub async fn verify(&self, declaration: impl Declare) -> Result<Vec<Difference>> {
        let topology = Topology::of(declaration).prefixed(&self.prefix);
        verify_topology(self, topology).await
    }

    /// Returns a handle to the same connection that prepends `prefix` to the name of every exchange
    /// and queue that is passed as a spec, derived type or typed message. A name that is passed as
    /// a plain string is not prefixed.
    #[must_use]
    pub fn prefixed(&self, prefix: &str) -> Self {
        Self { owner: self.owner.clone(), prefix: format!("{}{prefix}", self.prefix).into() }
    }

    /// Returns the current status of the connection, without contacting the broker.
    pub fn status(&self) -> Status {
        self.shared().with_locked_state(|state| state.status())
    }

    /// Returns a stream of the connection's events. The first events describe the current state.
    pub fn events(&self) -> Events {
        let (initial_events, receiver) = self.shared().subscribe_to_events();
        Events::new(initial_events, receiver)
    }

    /// Waits until the connection has closed permanently, and returns the reason.
    pub async fn closed(&self) -> Error {
        let shared = self.shared();
        shared.wait_until(&shared.lifecycle, |state| state.end_reason().cloned()).await
    }

    /// Waits for outstanding confirms, sends outstanding acks, and closes the connection for all
    /// clones.
    ///
    /// Returns an error if a publish whose confirm was not awaited has failed, or if the [close
    /// timeout](ConnectionBuilder::close_timeout) expires.
    pub async fn close(&self) -> Result<()> {
        self.close_with_timeout(None).await
    }

    /// Closes the connection within `timeout`, or within the configured close timeout if `timeout`
    /// is `None`.
    pub(crate) async fn close_with_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        let shared = self.shared();
        shared.with_locked_state(|state| state.begin_close(timeout, read_monotonic_clock()));
        shared.wait_until(&shared.lifecycle, |state| state.take_close_result()).await
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = &self.shared().config;
        f.debug_struct("Connection")
            .field("hosts", &config.hosts)
            .field("vhost", &config.vhost)
            .field("status", &self.status())
            .finish_non_exhaustive()
    }
}

impl IntoFuture for ConnectionBuilder {
    type Output = Result<Connection>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Connection::open(self.build()?).await })
    }
}
