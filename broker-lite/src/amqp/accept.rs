//! Accepts AMQP connections, and spawns a task for each.

use std::{io, net::SocketAddr, sync::Arc};

use tokio::net::{TcpListener, TcpStream};

use crate::{
    amqp::connection,
    engine::node::Node,
    net::{listener, stream::AcceptedStream},
    storage::allow_blocking_reads,
};

/// Accepts connections from `listener` until the task is aborted. `prepare_stream` performs the TLS
/// handshake, if any, on each stream.
pub(crate) async fn accept_connections<F>(
    node: Arc<Node>,
    listener: TcpListener,
    is_tls: bool,
    prepare_stream: impl Fn(TcpStream) -> F,
) where
    F: Future<Output = io::Result<AcceptedStream>> + Send + 'static,
{
    loop {
        let (stream, peer) = listener::accept_stream(&listener).await;
        // `local_addr` fails only if the client has already disconnected.
        if let Ok(local) = stream.local_addr() {
            spawn_connection(&node, Some((peer, local)), is_tls, prepare_stream(stream));
        }
    }
}

/// Spawns the task of one connection. Returns false if connections are being refused.
pub(crate) fn spawn_connection(
    node: &Arc<Node>,
    addrs: Option<(SocketAddr, SocketAddr)>,
    is_tls: bool,
    stream_future: impl Future<Output = io::Result<AcceptedStream>> + Send + 'static,
) -> bool {
    let Some(handle) = node.register_connection(addrs, is_tls) else { return false };
    let connection_future = connection::serve_connection(node.clone(), handle, stream_future);
    node.runtime.spawn(allow_blocking_reads(connection_future));
    true
}
