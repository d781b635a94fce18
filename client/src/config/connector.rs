//! The traits through which a program supplies its own transport in place of TCP.

use std::io;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

/// A byte stream to a broker.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

/// Opens a transport other than plain TCP, for example through a proxy, over a Unix socket or in
/// memory.
///
/// The trait is implemented for closures that take no arguments and return a future of
/// `io::Result<impl Transport>`.
#[async_trait]
pub trait Connector: Send + Sync + 'static {
    /// Opens a transport to `host` and `port`. It is called for the initial connection and for each
    /// reconnection. With `amqps://`, TLS is layered on the returned transport.
    async fn connect(&self, host: &str, port: u16) -> io::Result<Box<dyn Transport>>;
}

#[async_trait]
impl<F, ConnectFuture, T> Connector for F
where
    F: Fn() -> ConnectFuture + Send + Sync + 'static,
    ConnectFuture: Future<Output = io::Result<T>> + Send,
    T: Transport,
{
    async fn connect(&self, _: &str, _: u16) -> io::Result<Box<dyn Transport>> {
        Ok(Box::new(self().await?))
    }
}
