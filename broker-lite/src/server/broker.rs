//! The handle of a running broker.

use std::{
    fmt,
    future::{Ready, ready},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::Deref,
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use tokio::{io::DuplexStream, sync::oneshot, task::JoinSet};

use crate::{
    admin::{Admin, VhostAdmin},
    amqp::accept::spawn_connection,
    engine::{connection_handle::ConnectionState, node::Node},
    model::error::Error,
    net::stream::AcceptedStream,
    server::builder::Builder,
    storage::StopMode,
    testing::Faults,
};

/// The buffer size of an in-memory connection in each direction, similar to that of a socket.
const IN_MEMORY_BUFFER_BYTES: usize = 256 << 10;
/// The maximum time that [`Broker::stop`] waits for clients to read `connection.close`.
const CLIENT_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A running broker, which stops when it is dropped.
///
/// It dereferences to the [`VhostAdmin`] of the vhost `/`, so `broker.queue("jobs")` inspects a
/// queue there.
pub struct Broker {
    pub(crate) node: Arc<Node>,
    pub(crate) tasks: JoinSet<()>,
    pub(crate) amqp_addr: Option<SocketAddr>,
    pub(crate) amqps_addr: Option<SocketAddr>,
    #[cfg(feature = "http")]
    pub(crate) management: crate::server::management::ManagementAddrs,
    /// The thread of the broker's own runtime, which runs until the sender is dropped.
    pub(crate) thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    pub(crate) default_vhost: VhostAdmin,
}

impl Broker {
    /// Starts a broker that keeps everything in memory, on a free loopback port.
    pub async fn start() -> Result<Self, Error> {
        Self::builder().start().await
    }

    /// Returns a builder with the default options.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(node: Arc<Node>) -> Self {
        let default_vhost = Admin { node: node.clone() }.get_default_vhost();
        Self {
            node,
            tasks: JoinSet::new(),
            amqp_addr: None,
            amqps_addr: None,
            #[cfg(feature = "http")]
            management: Default::default(),
            thread: None,
            default_vhost,
        }
    }

    /// Returns the address of the plain AMQP listener, or `None` after [`Builder::without_tcp`].
    pub fn amqp_addr(&self) -> Option<SocketAddr> {
        self.amqp_addr
    }

    /// Returns the address of the TLS listener, if there is one.
    pub fn amqps_addr(&self) -> Option<SocketAddr> {
        self.amqps_addr
    }

    /// Returns a URL that logs in to the vhost `/` as `guest`. Without a plain listener, its host
    /// name is unresolvable, so that a client without the in-memory connector cannot reach a
    /// different broker.
    pub fn url(&self) -> String {
        let Some(mut addr) = self.amqp_addr else {
            // DNS cannot encode an empty label, so no search domain or wildcard can resolve this
            // name.
            return "amqp://guest:guest@in-memory..invalid/%2f".into();
        };
        match addr.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => addr.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => addr.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        format!("amqp://guest:guest@{addr}/%2f")
    }

    /// Returns a function that connects to this broker without a socket, so that a paused clock can
    /// drive both peers. The connections are subject to the [`faults`](Self::faults), and the
    /// function remains valid after a restart.
    pub fn in_memory(
        &self,
    ) -> impl Fn() -> Ready<io::Result<DuplexStream>> + Clone + Send + Sync + 'static + use<> {
        let node = Arc::downgrade(&self.node);
        move || {
            let (client, broker) = tokio::io::duplex(IN_MEMORY_BUFFER_BYTES);
            let stream_future = ready(Ok::<AcceptedStream, _>((Box::new(broker), None)));
            let is_accepted = node
                .upgrade()
                .is_some_and(|node| spawn_connection(&node, None, false, stream_future));
            ready(if is_accepted {
                Ok(client)
            } else {
                Err(io::ErrorKind::ConnectionRefused.into())
            })
        }
    }

    /// Returns the handle for managing vhosts, users and connections, and for reading totals.
    pub fn admin(&self) -> Admin {
        Admin { node: self.node.clone() }
    }

    /// Returns the handle for fault injection.
    pub fn faults(&self) -> Faults {
        Faults { node: self.node.clone() }
    }

    /// Restarts on the same port, as RabbitMQ would: clients receive `connection.close`, and only
    /// durable exchanges and queues and their persistent messages remain.
    pub async fn restart(&self) {
        let faults = self.faults();
        faults.shut_down().await;
        faults.boot();
    }

    /// Stops gracefully: clients receive `connection.close`, the listeners close, and all data is
    /// synced. Dropping the broker also syncs, but disconnects clients without `connection.close`.
    pub async fn stop(mut self) -> Result<(), Error> {
        self.node.shut_down_node(true).await;
        self.tasks.shutdown().await;
        let node = self.node.clone();
        self.admin()
            .wait_until_or_timeout(CLIENT_CLOSE_TIMEOUT, || node.connections.lock().is_empty())
            .await;
        if node.context.store.is_none() {
            return Ok(());
        }
        let stop =
            move || node.context.store.as_ref().map_or(Ok(()), |store| store.stop(StopMode::Clean));
        self.node.runtime.spawn_blocking(stop).await.map_err(|error| Error::Thread(error.into()))?
    }
}

impl Deref for Broker {
    type Target = VhostAdmin;

    fn deref(&self) -> &VhostAdmin {
        &self.default_vhost
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.node.faults.set_stopped();
        let handles = self.node.list_connection_handles();
        let is_idle = handles.iter().all(|handle| handle.state() == ConnectionState::Closed);
        if let Some(store) = &self.node.context.store
            && let Err(error) = store.stop(if is_idle { StopMode::Clean } else { StopMode::Abrupt })
        {
            tracing::error!("{error}");
        }
        handles.iter().for_each(|handle| handle.abort_connection());
        if let Some((shutdown_sender, thread)) = self.thread.take() {
            drop(shutdown_sender);
            let _ = thread.join();
        }
    }
}

/// Formats the broker's state: queues with their counts, bindings, consumers and connections.
impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.admin().fmt(f)
    }
}
