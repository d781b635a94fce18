//! The byte stream of a connection: TCP, TLS or in memory.

use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

/// A stream that is ready for AMQP, and the common name in the client's certificate, if any.
pub(crate) type AcceptedStream = (Box<dyn Transport>, Option<String>);
