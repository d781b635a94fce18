//! The close sequence: the last frames of a connection, and when the broker closes its socket.
//!
//! As in RabbitMQ, the socket stays open after `connection.close` or `close-ok`, so that the client
//! does not read an end of file before it has processed that method.

use std::{io, time::Duration};

use bytes::Buf;
use leveret_wire::{
    FRAME_OVERHEAD, Frame, FrameKind, Outgoing,
    protocol::{AMQPClass, connection},
};
use tokio::time::{Instant, timeout, timeout_at};

use super::{CloseReason, MIN_FRAME_SIZE, connection_io::ConnectionIo, session::REPLY_WATERMARK};
use crate::{
    amqp::method::{MethodId, format_reply_text, send_method},
    model::error::Refusal,
};

/// The maximum time that the socket stays open after the broker's `connection.close` or `close-ok`.
/// A shorter heartbeat timeout replaces it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
/// The time that the socket stays open after a failed handshake or unparsable input.
const FAILURE_CLOSE_DELAY: Duration = Duration::from_secs(3);
/// The timeout for a client to read the last frames and the end of file.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends the last frames for `close_reason`, and returns when the socket may be dropped. An error
/// means that the client has disconnected or timed out.
pub(super) async fn close_connection(
    connection_io: &mut ConnectionIo,
    output: &mut Outgoing,
    close_reason: CloseReason,
) -> io::Result<()> {
    match close_reason {
        CloseReason::Disconnected => return Ok(()),
        CloseReason::Aborted(_) => {}
        CloseReason::HandshakeFailed(_) => discard_input_for_delay(connection_io, output).await?,
        CloseReason::LoginRefused(refusal) => {
            send_close(output, &refusal, (0, 0));
            discard_input_for_delay(connection_io, output).await?;
        }
        CloseReason::Refused(refusal, method_id) => {
            send_close(output, &refusal, method_id);
            wait_for_client_close(connection_io, output).await?;
        }
        CloseReason::ClosedByClient => wait_for_client_close(connection_io, output).await?,
    }
    timeout(DRAIN_TIMEOUT, connection_io.drain_and_close(output)).await?
}

fn send_close(output: &mut Outgoing, refusal: &Refusal, (class_id, method_id): MethodId) {
    let (reply_code, reply_text) = (refusal.code(), format_reply_text(refusal));
    let close = connection::Close { reply_code, reply_text, class_id, method_id };
    send_method(output, 0, AMQPClass::Connection(connection::AMQPMethod::Close(close)));
}

/// Writes `output` and discards all input for [`FAILURE_CLOSE_DELAY`].
async fn discard_input_for_delay(
    connection_io: &mut ConnectionIo,
    output: &mut Outgoing,
) -> io::Result<()> {
    timeout(FAILURE_CLOSE_DELAY, connection_io.discard_input(output)).await.unwrap_or(Ok(()))
}

/// Waits for `connection.close-ok` or the close timeout, and meanwhile sends heartbeats and replies
/// to `connection.close`.
async fn wait_for_client_close(
    connection_io: &mut ConnectionIo,
    output: &mut Outgoing,
) -> io::Result<()> {
    let (frame_max, heartbeat) = {
        let details = connection_io.handle.details.lock();
        (details.frame_max.max(MIN_FRAME_SIZE) as usize, details.heartbeat)
    };
    let heartbeat =
        if heartbeat == 0 { 2 * CLOSE_TIMEOUT } else { Duration::from_secs(heartbeat.into()) };
    let start = Instant::now();
    let (deadline, mut heartbeat_time) =
        (start + heartbeat.min(CLOSE_TIMEOUT), start + heartbeat / 2);
    while Instant::now() < deadline {
        let Ok(frame) = Frame::parse(&connection_io.input, frame_max + FRAME_OVERHEAD) else {
            return discard_input_for_delay(connection_io, output).await;
        };
        let Some(frame) = frame else {
            let transfer = connection_io.transfer_bytes(output, true);
            match timeout_at(deadline.min(heartbeat_time), transfer).await {
                Ok(result) => result?,
                Err(_) if heartbeat_time < deadline => {
                    output.heartbeat();
                    heartbeat_time = deadline;
                }
                Err(_) => break,
            }
            continue;
        };
        // Class 10 is `connection`, whose methods 50 and 51 are `close` and `close-ok`.
        match (frame.kind, frame.channel, frame.payload) {
            (FrameKind::Method, 0, [0, 10, 0, 51, ..]) => break,
            (FrameKind::Method, 0, [0, 10, 0, 50, ..]) if output.len() < REPLY_WATERMARK => {
                let reply = connection::AMQPMethod::CloseOk(connection::CloseOk {});
                send_method(output, 0, AMQPClass::Connection(reply));
            }
            _ => {}
        }
        connection_io.input.advance(frame.size());
    }
    Ok(())
}
