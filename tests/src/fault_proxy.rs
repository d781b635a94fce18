//! A TCP proxy that injects connection faults between the client and any broker.

use std::{io, sync::Arc};

use leveret::{Connector, Transport, async_trait};
use tokio::{
    io::{copy_bidirectional, duplex},
    net::TcpStream,
    sync::watch,
};

/// A `Connector` that proxies TCP connections, and can disconnect or refuse them.
#[derive(Clone, Default)]
pub struct FaultProxy(Arc<watch::Sender<FaultState>>);

#[derive(Clone, Copy, Default)]
struct FaultState {
    disconnect_count: u64,
    is_refusing: bool,
    /// While `true`, the broker-side socket of a disconnected connection stays open.
    is_half_open: bool,
}

impl FaultProxy {
    /// Closes every connection. New connections are still accepted.
    pub fn disconnect(&self) {
        self.0.send_modify(|faults| faults.disconnect_count += 1);
    }

    /// Closes every connection, and refuses new ones until `accept_connections` is called.
    pub fn refuse_connections(&self) {
        self.0.send_modify(|faults| {
            (faults.disconnect_count, faults.is_refusing) = (faults.disconnect_count + 1, true)
        });
    }

    /// Closes only the client side of every connection, so that the broker does not detect the
    /// disconnect until `accept_connections` is called.
    pub fn disconnect_half_open(&self) {
        self.0.send_modify(|faults| {
            (faults.disconnect_count, faults.is_half_open) = (faults.disconnect_count + 1, true)
        });
    }

    /// Accepts new connections again, and closes the half-open ones.
    pub fn accept_connections(&self) {
        self.0.send_modify(|faults| (faults.is_refusing, faults.is_half_open) = (false, false));
    }
}

#[async_trait]
impl Connector for FaultProxy {
    async fn connect(&self, host: &str, port: u16) -> io::Result<Box<dyn Transport>> {
        let mut faults = self.0.subscribe();
        let FaultState { disconnect_count, is_refusing, .. } = *faults.borrow();
        if is_refusing {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let mut broker_socket = TcpStream::connect((host, port)).await?;
        broker_socket.set_nodelay(true)?;
        let (client_stream, mut proxy_stream) = duplex(64 * 1024);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                Ok(_) = faults.wait_for(|faults| faults.disconnect_count != disconnect_count) => {}
                _ = copy_bidirectional(&mut proxy_stream, &mut broker_socket) => {}
            }
            drop(proxy_stream);
            let _ = faults.wait_for(|faults| !faults.is_half_open).await;
        });
        Ok(Box::new(client_stream))
    }
}
