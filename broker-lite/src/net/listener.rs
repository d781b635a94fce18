//! Binds TCP listeners and accepts connections from them.

use std::{net::SocketAddr, time::Duration};

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::model::error::Error;

/// The listen backlog, sized for ten thousand clients that reconnect at once. The operating system
/// may reduce it.
const LISTEN_BACKLOG: u32 = 4096;
/// The delay after a failed accept, which usually means that file descriptors are exhausted.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Returns a listener on `addr` and its bound address, which has the actual port if port 0 was
/// given.
pub(crate) fn bind_listener(addr: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let listen = || {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows, `SO_REUSEADDR` would let two processes bind the same port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(addr)?;
        let listener = socket.listen(LISTEN_BACKLOG)?;
        listener.local_addr().map(|bound_addr| (listener, bound_addr))
    };
    listen().map_err(|cause| Error::Listen { addr, cause })
}

/// Accepts the next connection, retrying after errors. Returns its stream and peer address.
pub(crate) async fn accept_stream(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if stream.set_nodelay(true).is_ok() => return (stream, peer),
            // `set_nodelay` failed, so the client has already disconnected.
            Ok(_) => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}
