//! The server side of the TLS handshake, and the common name in the client's certificate.

use std::io;

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use x509_cert::{Certificate, der::Decode};

use crate::net::stream::AcceptedStream;

pub(crate) async fn accept_tls_stream(
    acceptor: TlsAcceptor,
    stream: TcpStream,
) -> io::Result<AcceptedStream> {
    // Boxed, so that the handshake's state is freed instead of remaining in the connection's
    // future.
    let stream = Box::pin(acceptor.accept(stream)).await?;
    let name =
        stream.get_ref().1.peer_certificates().and_then(|chain| parse_common_name(chain.first()?));
    Ok((Box::new(stream), name))
}

fn parse_common_name(certificate: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(certificate).ok()?;
    Some(certificate.tbs_certificate().subject().common_name().ok()??.value().into_owned())
}
