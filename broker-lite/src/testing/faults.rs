//! Fault injection for tests.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use crate::{
    engine::{connection_handle::ConnectionEvent, fault_state::Direction, node::Node},
    model::{error::Refusal, resource_monitor::Alarm},
};

/// The fault injection handle that [`Broker::faults`](crate::Broker::faults) returns. Faults apply
/// to TCP, TLS and in-memory connections, and remain active until they are disabled.
///
/// ```
/// use leveret_broker::{Broker, Publication};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), leveret_broker::Error> {
/// let broker = Broker::start().await?;
/// let message = Publication::new("amq.topic", "order.created", "order 7");
/// broker.faults().memory_alarm(true);
/// assert!(broker.publish(&message).await.is_err());
/// broker.faults().clear();
/// broker.publish(&message).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Faults {
    pub(crate) node: Arc<Node>,
}

impl Faults {
    /// Aborts every connection, without `connection.close`.
    pub fn cut_connections(&self) {
        self.node.list_connection_handles().iter().for_each(|handle| handle.abort_connection());
    }

    /// Transfers `bytes` more bytes of AMQP, counted over all connections and both directions, and
    /// then aborts the connection that transferred the last byte. The fault triggers once.
    pub fn cut_after(&self, bytes: usize) {
        self.node.faults.set_disconnect_trigger(Some((None, bytes)));
    }

    /// Like [`cut_after`](Self::cut_after), but counts only the bytes that the broker reads.
    pub fn cut_after_receiving(&self, bytes: usize) {
        self.node.faults.set_disconnect_trigger(Some((Some(Direction::ToBroker), bytes)));
    }

    /// Like [`cut_after`](Self::cut_after), but counts only the bytes that the broker writes.
    pub fn cut_after_sending(&self, bytes: usize) {
        self.node.faults.set_disconnect_trigger(Some((Some(Direction::ToClient), bytes)));
    }

    /// Stops or resumes reading and writing on every connection, including new ones, without
    /// closing any. The broker's heartbeat check continues, so the unacked deliveries of a silent
    /// connection are requeued when it times out.
    pub fn go_silent(&self, silent: bool) {
        self.node.faults.is_silent.store(silent, SeqCst);
        self.node.list_connection_handles().iter().for_each(|handle| handle.set_silent(silent));
    }

    /// Like [`go_silent`](Self::go_silent), but new connections are unaffected, which simulates
    /// half-open connections.
    pub fn silence_connections(&self) {
        self.node.list_connection_handles().iter().for_each(|handle| handle.set_silent(true));
    }

    /// Sets whether new connections are refused. The port remains bound, so TCP connections are
    /// accepted and closed immediately.
    pub fn refuse_connections(&self, refuse: bool) {
        self.node.faults.is_refusing_connections.store(refuse, SeqCst);
    }

    /// Raises or clears a memory alarm, which blocks each connection that publishes.
    pub fn memory_alarm(&self, raised: bool) {
        self.node.context.resource_monitor.set_forced_alarm(Alarm::Memory, raised);
    }

    /// Raises or clears a disk alarm, which blocks each connection that publishes.
    pub fn disk_alarm(&self, raised: bool) {
        self.node.context.resource_monitor.set_forced_alarm(Alarm::Disk, raised);
    }

    /// Drops and nacks the next `publish_count` publishes on channels in confirm mode.
    pub fn nack_next(&self, publish_count: usize) {
        self.node.faults.remaining_nack_count.store(publish_count, SeqCst);
    }

    /// Withholds confirms, or releases them. The messages themselves are enqueued as usual.
    pub fn hold_confirms(&self, hold: bool) {
        self.node.faults.is_holding_confirms.store(hold, SeqCst);
        self.node
            .list_connection_handles()
            .iter()
            .for_each(|handle| handle.send_event(ConnectionEvent::FaultsChanged));
    }

    /// Sends confirms that are ready at the same time individually, newest first. Use
    /// [`hold_confirms`](Self::hold_confirms) to ensure that several are ready.
    pub fn reorder_confirms(&self, reorder: bool) {
        self.node.faults.is_reordering_confirms.store(reorder, SeqCst);
    }

    /// Sends `basic.cancel` to the consumers of every queue named `queue`, as a failover would.
    /// Returns the number of cancelled consumers.
    pub fn cancel_consumers(&self, queue: &str) -> usize {
        self.node.cancel_consumers(queue)
    }

    /// Closes `channel` on the connection whose id is `connection`, with the reply `code` and
    /// `reason`.
    pub fn close_channel(&self, connection: u64, channel: u16, code: u16, reason: &str) {
        let handle = self.node.connections.lock().get(&connection).cloned();
        if let Some(handle) = handle {
            handle.send_event(ConnectionEvent::CloseChannel {
                channel,
                refusal: Refusal::new(code, reason),
            });
        }
    }

    /// Closes every open channel with the reply `code` and `reason`.
    pub fn close_channels(&self, code: u16, reason: &str) {
        for handle in self.node.list_connection_handles() {
            for &channel in handle.channels.lock().keys() {
                handle.send_event(ConnectionEvent::CloseChannel {
                    channel,
                    refusal: Refusal::new(code, reason),
                });
            }
        }
    }

    /// Sends `connection.close` to every connection, with the reply `code` and `reason`.
    pub fn close_connections(&self, code: u16, reason: &str) {
        self.node
            .list_connection_handles()
            .iter()
            .for_each(|handle| handle.request_close(Refusal::new(code, reason)));
    }

    /// Performs the first half of a restart: clients receive `connection.close`, and new
    /// connections are refused until [`boot`](Self::boot).
    ///
    /// A data directory is closed and then recovered as at startup. If that fails, the error is
    /// logged and the broker never boots. Do not change the broker through an
    /// [`Admin`](crate::Admin) or [`VhostAdmin`](crate::VhostAdmin) until this call returns.
    pub async fn shut_down(&self) {
        self.node.restart_node(true).await;
    }

    /// Like [`shut_down`](Self::shut_down), but aborts the connections without `connection.close`.
    /// A data directory records no clean stop, so every recovered message is marked as redelivered.
    pub async fn crash(&self) {
        self.node.restart_node(false).await;
    }

    /// Performs the second half of a restart: the broker accepts connections again.
    pub fn boot(&self) {
        self.node.faults.set_down(false);
    }

    /// Disables every fault, and boots the broker if it is shut down.
    pub fn clear(&self) {
        self.node.faults.set_disconnect_trigger(None);
        self.go_silent(false);
        self.refuse_connections(false);
        self.memory_alarm(false);
        self.disk_alarm(false);
        self.nack_next(0);
        self.reorder_confirms(false);
        self.hold_confirms(false);
        self.boot();
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.faults.fmt(f)
    }
}
