//! The TLS handshake on an open transport.

use std::io;

use tokio::io::BufReader;
use tokio_rustls::rustls::{self, pki_types::ServerName};

use crate::config::{TlsClient, Transport};

impl TlsClient {
    /// Performs the TLS handshake on `stream`. The certificate must match `server_name` if that is
    /// set, and otherwise `host`.
    pub(crate) async fn perform_handshake(
        &self,
        stream: Box<dyn Transport>,
        host: &str,
    ) -> io::Result<Box<dyn Transport>> {
        let server_name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        // rustls reads only 4 KiB at a time. A larger buffer would increase the memory use of an
        // idle connection.
        let stream = BufReader::with_capacity(16 * 1024, stream);
        Ok(Box::new(self.connector.connect(server_name, stream).await?))
    }
}

/// Whether `error` is a TLS protocol or certificate error, rather than a failure of the underlying
/// transport.
pub(crate) fn is_tls_rejection(error: &io::Error) -> bool {
    use rustls::{AlertDescription::InternalError, Error::AlertReceived};
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>());
    cause.is_some_and(|cause| *cause != AlertReceived(InternalError))
}
