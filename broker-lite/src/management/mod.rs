//! RabbitMQ's management interface: the HTTP API, definitions files, metrics and a page.
//!
//! `http` accepts, validates and authenticates requests, `api` handles them, and `representation`
//! defines the JSON format that the API and definitions files share. Requests reach the broker only
//! through an [`Admin`] handle.

mod api;
mod definitions;
mod http;
mod json;
mod limit_representation;
mod page;
mod policy_representation;
mod rates;
mod representation;

use std::{net::SocketAddr, sync::Arc};

use tokio::{net::TcpListener, sync::Mutex, task::JoinSet};

pub use self::definitions::Definitions;
pub(crate) use self::{
    definitions::prefix_refusal,
    http::{HttpTransport, parse_domain_name},
};
use self::{http::BulkExecutor, rates::RateSampler};
use crate::admin::Admin;

/// The name of the only node.
const NODE_NAME: &str = "leveret@localhost";
const PRODUCT: &str = "Leveret";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The reported RabbitMQ version, by which tools select the endpoints to call.
const RABBITMQ_VERSION: &str = "4.2.0";

/// State shared by all requests.
struct ServerState {
    admin: Admin,
    /// RabbitMQ's protocol name and the address of every listener of the broker.
    listeners: Vec<(&'static str, SocketAddr)>,
    allowed_hosts: Vec<String>,
    rates: RateSampler,
    /// Held while a request checks and then changes users, permissions or vhosts, so that no other
    /// request invalidates the check in between.
    access_lock: Mutex<()>,
    /// Held while a request reads, parses and imports definitions, which bounds their memory.
    import_lock: Arc<Mutex<()>>,
    bulk_executor: BulkExecutor,
}

/// Spawns on `tasks` an HTTP server for each of `listeners`, and the sampling of rates. `endpoints`
/// has the protocol and address of every listener of the broker, and `hosts` the allowed domains.
pub(crate) fn spawn_server(
    admin: Admin,
    listeners: Vec<(TcpListener, HttpTransport)>,
    endpoints: Vec<(&'static str, SocketAddr)>,
    allowed_hosts: Vec<String>,
    tasks: &mut JoinSet<()>,
) {
    let (rates, access_lock) = (RateSampler::new(&admin), Mutex::new(()));
    let server_state = Arc::new(ServerState {
        bulk_executor: BulkExecutor::new(admin.status().memory_limit),
        import_lock: Arc::default(),
        admin,
        listeners: endpoints,
        allowed_hosts,
        rates,
        access_lock,
    });
    let router = http::build_router(&server_state);
    for (listener, transport) in listeners {
        tasks.spawn(http::accept_connections(listener, transport, router.clone()));
    }
    tasks.spawn(async move { server_state.rates.run_sampling_loop(&server_state.admin).await });
}
