//! The options, listeners and startup import of the management API.

use std::net::SocketAddr;

use tokio::net::TcpListener;

use crate::{
    admin::Admin,
    management::{self, Definitions, HttpTransport, parse_domain_name, prefix_refusal},
    model::error::{Error, Refusal},
    net::listener,
    server::{broker::Broker, builder::Builder},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct ManagementOptions {
    http: Option<SocketAddr>,
    #[cfg(feature = "tls")]
    https: Option<(SocketAddr, crate::server::tls_config::Tls)>,
    hosts: Vec<String>,
    definitions: Vec<Definitions>,
}

impl Builder {
    /// Also serves the management API, its web page and `/metrics` on `addr`. Port 0 selects a free
    /// port.
    pub fn http(mut self, addr: SocketAddr) -> Self {
        self.management.http = Some(addr);
        self
    }

    /// Serves the same endpoints as [`http`](Self::http), over TLS.
    #[cfg(feature = "tls")]
    pub fn https(mut self, addr: SocketAddr, tls: crate::server::tls_config::Tls) -> Self {
        self.management.https = Some((addr, tls));
        self
    }

    /// Accepts HTTP requests for the domain `name`. Requests for other domains are refused, because
    /// any web site could point its own domain at the broker (DNS rebinding). IP addresses,
    /// `localhost` and names without a dot are always accepted.
    pub fn http_host(mut self, name: impl Into<String>) -> Self {
        self.management.hosts.push(name.into());
        self
    }

    /// Imports `definitions` before the first connection is accepted, and logs a warning for each
    /// item that is skipped.
    pub fn definitions(mut self, definitions: Definitions) -> Self {
        self.management.definitions.push(definitions);
        self
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ManagementAddrs {
    http: Option<SocketAddr>,
    https: Option<SocketAddr>,
}

impl Broker {
    /// Returns the address of the management API and web page, if [`Builder::http`] enabled them.
    pub fn http_addr(&self) -> Option<SocketAddr> {
        self.management.http
    }

    /// Returns the TLS address of the management API and web page, if there is one.
    pub fn https_addr(&self) -> Option<SocketAddr> {
        self.management.https
    }
}

/// The bound management listeners. They are bound before the data directory is opened, so that
/// startup modifies nothing if a port is in use.
pub(crate) struct ManagementListeners {
    options: ManagementOptions,
    addrs: ManagementAddrs,
    listeners: Vec<(TcpListener, HttpTransport)>,
}

impl ManagementOptions {
    pub(crate) fn bind_listeners(mut self) -> Result<ManagementListeners, Error> {
        self.hosts =
            self.hosts.iter().map(|name| parse_domain_name(name)).collect::<Result<_, _>>()?;
        let (mut addrs, mut listeners) = (ManagementAddrs::default(), Vec::new());
        if let Some((listener, addr)) = self.http.map(listener::bind_listener).transpose()? {
            listeners.push((listener, HttpTransport::Plain));
            addrs.http = Some(addr);
        }
        #[cfg(feature = "tls")]
        if let Some((addr, tls)) = &self.https {
            let (listener, addr) = listener::bind_listener(*addr)?;
            listeners.push((listener, HttpTransport::Tls(tls.build_acceptor()?)));
            addrs.https = Some(addr);
        }
        Ok(ManagementListeners { options: self, addrs, listeners })
    }
}

impl ManagementListeners {
    pub(crate) async fn import_definitions(&mut self, admin: &Admin) -> Result<(), Refusal> {
        for definitions in std::mem::take(&mut self.options.definitions) {
            let result = admin.import_definitions(definitions).await;
            result.map_err(|refusal| prefix_refusal("cannot import the definitions", &refusal))?;
        }
        Ok(())
    }

    pub(crate) fn start_server(self, broker: &mut Broker) {
        if self.listeners.is_empty() {
            return;
        }
        let ManagementAddrs { http, https } = self.addrs;
        let addrs_by_protocol = [
            ("amqp", broker.amqp_addr),
            ("amqp/ssl", broker.amqps_addr),
            ("http", http),
            ("https", https),
        ];
        let endpoints =
            addrs_by_protocol.into_iter().filter_map(|(name, addr)| Some((name, addr?))).collect();
        management::spawn_server(
            broker.admin(),
            self.listeners,
            endpoints,
            self.options.hosts,
            &mut broker.tasks,
        );
        broker.management = self.addrs;
    }
}
