//! The shared state of a connection, through which other tasks inspect it and send events to it.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    mem,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    task::{Poll, Waker},
    time::SystemTime,
};

use atomic_waker::AtomicWaker;
use leveret_wire::types::FieldTable;
use parking_lot::Mutex;

use crate::{
    engine::channel_handle::{ChannelHandle, ChannelInfo},
    model::{arguments, error::Refusal},
};

/// A notification from another task to the task that serves a connection.
#[derive(Debug)]
pub(crate) enum ConnectionEvent {
    /// The outbox of `consumer` is no longer empty.
    Deliveries {
        channel: u16,
        consumer: u64,
    },
    Cancelled {
        channel: u16,
        consumer: u64,
    },
    CloseChannel {
        channel: u16,
        refusal: Refusal,
    },
    Close(Refusal),
    /// An injected fault was enabled or disabled, so withheld confirms may now be sendable.
    FaultsChanged,
}

/// The lifecycle phase of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// The handshake has not finished.
    Starting,
    /// The connection is open.
    Running,
    /// The client tried to publish during a resource alarm, so the broker does not read its socket.
    Blocked,
    /// All channels are closed, and only the socket remains.
    Closed,
}

/// A snapshot of a connection.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// The connection's id, which is unique in this broker.
    pub id: u64,
    /// The client's address and the broker's address, or `None` for an in-memory connection.
    pub addrs: Option<(SocketAddr, SocketAddr)>,
    /// Whether the TLS listener accepted the connection.
    pub tls: bool,
    /// The lifecycle phase.
    pub state: ConnectionState,
    /// The name of the authenticated user.
    pub user: String,
    /// The name of the vhost that the client opened.
    pub vhost: String,
    /// The SASL mechanism: `PLAIN`, `AMQPLAIN` or `EXTERNAL`.
    pub mechanism: String,
    /// The properties that the client sent in `connection.start-ok`.
    pub client_properties: FieldTable,
    /// The negotiated heartbeat timeout in seconds, or 0 if heartbeats are disabled.
    pub heartbeat: u16,
    /// The negotiated maximum frame size in bytes.
    pub frame_max: u32,
    /// The negotiated maximum number of channels.
    pub channel_max: u16,
    /// The time at which the connection was accepted.
    pub connected_at: SystemTime,
    /// The number of bytes read from the connection.
    pub bytes_received: u64,
    /// The number of bytes written to the connection.
    pub bytes_sent: u64,
    /// The open channels.
    pub channels: Vec<ChannelInfo>,
}

impl ConnectionInfo {
    /// Returns the name in RabbitMQ's format, such as `127.0.0.1:50000 -> 127.0.0.1:5672`.
    pub fn name(&self) -> String {
        match self.addrs {
            Some((peer, local)) => format!("{peer} -> {local}"),
            None => format!("memory:{}", self.id),
        }
    }

    /// Returns the `connection_name` client property, if the client set one.
    pub fn client_name(&self) -> Option<String> {
        arguments::get_argument(&self.client_properties, "connection_name")
            .map(arguments::format_value)
    }
}

/// The state that a connection's task shares with queues, inspection and fault injection.
#[derive(Debug)]
pub(crate) struct ConnectionHandle {
    pub(crate) id: u64,
    pub(crate) channels: Mutex<BTreeMap<u16, Arc<ChannelHandle>>>,
    /// Every field of the snapshot except the byte counts and the channels, which `info` fills in.
    pub(crate) details: Mutex<ConnectionInfo>,
    pub(crate) bytes_received: AtomicU64,
    pub(crate) bytes_sent: AtomicU64,
    events: Mutex<Vec<ConnectionEvent>>,
    has_events: AtomicBool,
    is_aborted: AtomicBool,
    is_silent: AtomicBool,
    waker: AtomicWaker,
}

impl ConnectionHandle {
    pub(crate) fn new(id: u64, addrs: Option<(SocketAddr, SocketAddr)>, tls: bool) -> Self {
        let details = ConnectionInfo {
            id,
            addrs,
            tls,
            state: ConnectionState::Starting,
            user: String::new(),
            vhost: String::new(),
            mechanism: String::new(),
            client_properties: FieldTable::default(),
            heartbeat: 0,
            frame_max: 0,
            channel_max: 0,
            connected_at: SystemTime::now(),
            bytes_received: 0,
            bytes_sent: 0,
            channels: Vec::new(),
        };
        Self {
            id,
            channels: Mutex::default(),
            details: details.into(),
            bytes_received: 0.into(),
            bytes_sent: 0.into(),
            events: Mutex::default(),
            has_events: false.into(),
            is_aborted: false.into(),
            is_silent: false.into(),
            waker: AtomicWaker::new(),
        }
    }

    pub(crate) fn info(&self) -> ConnectionInfo {
        let channels = self.channels.lock().values().map(|channel| channel.info()).collect();
        ConnectionInfo {
            bytes_received: self.bytes_received.load(SeqCst),
            bytes_sent: self.bytes_sent.load(SeqCst),
            channels,
            ..self.details.lock().clone()
        }
    }

    pub(crate) fn state(&self) -> ConnectionState {
        self.details.lock().state
    }

    pub(crate) fn send_event(&self, event: ConnectionEvent) {
        let mut events = self.events.lock();
        events.push(event);
        let is_first_event = !self.has_events.swap(true, SeqCst);
        drop(events);
        if is_first_event {
            self.waker.wake();
        }
    }

    /// Requests a `connection.close` with `refusal`, or aborts the connection if the handshake has
    /// not finished.
    pub(crate) fn request_close(&self, refusal: Refusal) {
        match self.state() {
            ConnectionState::Starting => self.abort_connection(),
            _ => self.send_event(ConnectionEvent::Close(refusal)),
        }
    }

    /// Makes the connection's task close the socket without sending `connection.close`.
    pub(crate) fn abort_connection(&self) {
        self.is_aborted.store(true, SeqCst);
        self.waker.wake();
    }

    pub(crate) fn set_silent(&self, is_silent: bool) {
        self.is_silent.store(is_silent, SeqCst);
        self.waker.wake();
    }

    pub(crate) async fn wait_until_aborted(&self) {
        poll_fn(|cx| {
            self.register_waker(cx.waker());
            if self.is_aborted() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Waits while the silence fault is active and the connection is not aborted, because the
    /// client would observe a closed socket.
    pub(crate) async fn wait_while_silent(&self) {
        poll_fn(|cx| {
            self.register_waker(cx.waker());
            let should_wait = self.is_silent() && !self.is_aborted();
            if should_wait { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.is_aborted.load(SeqCst)
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.is_silent.load(SeqCst)
    }

    pub(crate) fn has_events(&self) -> bool {
        self.has_events.load(SeqCst)
    }

    pub(crate) fn register_waker(&self, waker: &Waker) {
        self.waker.register(waker);
    }

    /// Moves the pending events into `destination`, which must be empty.
    pub(crate) fn take_events(&self, destination: &mut Vec<ConnectionEvent>) {
        if self.has_events() {
            let mut events = self.events.lock();
            self.has_events.store(false, SeqCst);
            mem::swap(&mut *events, destination);
        }
    }
}
