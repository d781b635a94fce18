//! A byte stream on which the AMQP handshake has completed.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use leveret_wire::Outgoing;
use tokio::io::AsyncWriteExt;

#[cfg(feature = "tls")]
use super::tls::is_tls_rejection;
use crate::{
    config::{Config, Transport},
    error::{Error, ErrorKind, Result},
    proto::{Decoder, Handshake, Tuning},
};

/// An open connection to one broker node.
pub(super) struct OpenTransport {
    pub(super) stream: Box<dyn Transport>,
    /// Holds any bytes that followed the handshake.
    pub(super) decoder: Decoder,
    pub(super) tuning: Tuning,
    /// How long the credentials that opened this transport stay valid.
    pub(super) credentials_lifetime: Option<Duration>,
}

/// Gets credentials, and performs the AMQP handshake on `stream`.
pub(super) async fn perform_handshake(
    mut stream: Box<dyn Transport>,
    config: &Config,
) -> Result<OpenTransport> {
    let credentials = config.credentials.credentials().await.map_err(|error| {
        Error::from_cause(ErrorKind::Disconnected, "the credentials provider failed", error)
    })?;
    let (mut decoder, mut output) = (Decoder::new(), Outgoing::default());
    let mut handshake = Handshake::begin(config, &credentials, &mut output);
    let tuning = loop {
        let progress = handshake.receive(decoder.input_buffer(), &mut output);
        let write_result = write_and_flush(&mut *stream, &mut output).await;
        // The broker's reason for closing takes precedence over a failure to acknowledge it.
        if let Some(tuning) = progress? {
            break tuning;
        }
        write_result.map_err(convert_io_error)?;
        poll_fn(|cx| poll_read(&mut *stream, &mut decoder, cx)).await?;
    };
    decoder.set_frame_max(tuning.frame_max);
    Ok(OpenTransport { stream, decoder, tuning, credentials_lifetime: credentials.lifetime })
}

async fn write_and_flush(stream: &mut dyn Transport, output: &mut Outgoing) -> io::Result<()> {
    Pin::new(&mut *stream).write_all_buf(output).await?;
    stream.flush().await
}

/// Reads at least one byte into `decoder`. Returns true if more bytes are probably available.
pub(super) fn poll_read(
    stream: &mut dyn Transport,
    decoder: &mut Decoder,
    cx: &mut Context<'_>,
) -> Poll<Result<bool>> {
    let result =
        ready!(tokio_util::io::poll_read_buf(Pin::new(stream), cx, decoder.input_buffer()));
    let result = match result {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the broker closed the socket")),
        result => result.map(|byte_count| decoder.on_read(byte_count)),
    };
    Poll::Ready(result.map_err(convert_io_error))
}

/// Classifies `error` as a TLS failure or a disconnect.
pub(super) fn convert_io_error(error: io::Error) -> Error {
    #[cfg(feature = "tls")]
    if is_tls_rejection(&error) {
        return Error::from_cause(ErrorKind::Tls, "TLS failed", error);
    }
    Error::from_cause(ErrorKind::Disconnected, "I/O error on the connection", error)
}
