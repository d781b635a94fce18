//! The task of one connection: the handshake, the session, and the close sequence.
//!
//! Invariant: only this task reads and writes the connection's stream. Other tasks send it events
//! through the `ConnectionHandle`.

mod body_admission;
mod close;
mod connection_io;
mod frames;
mod handshake;
mod session;

use std::{io, sync::Arc};

use leveret_wire::Outgoing;
use tokio::time::{Instant, timeout_at};

pub(crate) use self::handshake::MIN_FRAME_SIZE;
use self::{connection_io::ConnectionIo, handshake::Handshake, session::Session};
use crate::{
    amqp::method::MethodId,
    engine::{
        connection_handle::{ConnectionHandle, ConnectionState},
        node::Node,
    },
    model::error::Refusal,
    net::stream::AcceptedStream,
};

/// The reason that a connection ends.
#[derive(Debug)]
enum CloseReason {
    /// An I/O error occurred, or the connection was aborted.
    Disconnected,
    /// The client sent `connection.close`, and `close-ok` is in the output buffer.
    ClosedByClient,
    /// The broker disconnects without `connection.close`, and logs this cause.
    Aborted(String),
    /// Like `Aborted`, but the broker closes the socket only after a delay.
    HandshakeFailed(String),
    /// The broker sends `connection.close` with this refusal, and closes the socket after a delay.
    LoginRefused(Refusal),
    /// The broker sends `connection.close` with this refusal and the id of the method that caused
    /// it.
    Refused(Refusal, MethodId),
}

impl From<io::Error> for CloseReason {
    fn from(_: io::Error) -> Self {
        Self::Disconnected
    }
}

impl From<Refusal> for CloseReason {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal, (0, 0))
    }
}

/// Removes the connection from the node's registry when its task ends for any reason.
struct RegistrationGuard<'a>(&'a Node, &'a ConnectionHandle);

impl Drop for RegistrationGuard<'_> {
    fn drop(&mut self) {
        self.0.connections.lock().remove(&self.1.id);
        self.0.context.change_notifier.notify_waiters();
    }
}

pub(super) async fn serve_connection(
    node: Arc<Node>,
    handle: Arc<ConnectionHandle>,
    stream_future: impl Future<Output = io::Result<AcceptedStream>>,
) {
    let _registration = RegistrationGuard(&node, &handle);
    let deadline = Instant::now() + node.context.config.handshake_timeout;
    let stream_result = tokio::select! {
        result = timeout_at(deadline, stream_future) => {
            result.unwrap_or_else(|elapsed| Err(elapsed.into()))
        }
        () = handle.wait_until_aborted() => return,
    };
    let (stream, certificate_name) = match stream_result {
        Ok(accepted) => accepted,
        Err(error) => {
            return tracing::warn!(
                connection = handle.info().name(),
                "TLS handshake failed: {error}"
            );
        }
    };
    let (mut connection_io, mut output) =
        (ConnectionIo::new(node.clone(), handle.clone(), stream), Outgoing::default());

    let handshake = Handshake {
        node: &node,
        connection_io: &mut connection_io,
        output: &mut output,
        certificate_name,
    };
    // Boxed, so that the handshake's state is freed instead of remaining in the connection's
    // future.
    let close_reason = match Box::pin(timeout_at(deadline, handshake.run())).await {
        Ok(Ok(parameters)) => {
            let mut session = Session::new(&node, &handle, parameters, output);
            let close_reason = session.run(&mut connection_io).await;
            output = session.into_output();
            close_reason
        }
        Ok(Err(close_reason)) => close_reason,
        Err(_) => CloseReason::Aborted("the handshake exceeded handshake_timeout".into()),
    };
    handle.details.lock().state = ConnectionState::Closed;
    node.context.change_notifier.notify_waiters();

    let name = || handle.info().name();
    match &close_reason {
        CloseReason::Disconnected | CloseReason::ClosedByClient => {
            tracing::debug!(connection = name(), "connection closed")
        }
        CloseReason::Refused(refusal, _) if refusal.code() == 320 => {
            tracing::debug!(connection = name(), "{refusal}")
        }
        CloseReason::Aborted(cause) | CloseReason::HandshakeFailed(cause) => {
            tracing::warn!(connection = name(), "{cause}")
        }
        CloseReason::Refused(refusal, _) | CloseReason::LoginRefused(refusal) => {
            tracing::warn!(connection = name(), "{:?}", refusal.to_string())
        }
    }
    handle.wait_while_silent().await;
    // The result is ignored: a client that disconnects first, or times out, needs no further
    // handling.
    let _ = close::close_connection(&mut connection_io, &mut output, close_reason).await;
}
