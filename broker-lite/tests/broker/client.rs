//! A frame-level AMQP test client, which exposes every method that the broker sends.

use std::{io, time::Duration};

use bytes::{Buf, BytesMut};
use leveret_broker::{
    Broker, PropertiesBuf, QueueDefinition,
    types::{AMQPValue, FieldTable},
};
use leveret_wire::{
    Body, ContentHeader, Frame, FrameKind, Method, Outgoing, PROTOCOL_HEADER, Properties, Publish,
    protocol::{AMQPClass, basic, channel, confirm, connection, queue},
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
const FRAME_MAX: usize = 131_072;

/// `method!(queue::Purge { queue: "jobs" })`, with the other fields at their defaults.
macro_rules! method {
    ($module:ident::$name:ident $({ $($field:ident: $value:expr),* $(,)? })?) => {{
        use leveret_wire::protocol::$module;
        #[allow(clippy::needless_update)]
        let fields = $module::$name { $($($field: $value.into(),)*)? ..Default::default() };
        $crate::client::IntoClass::into_class($module::AMQPMethod::$name(fields))
    }};
}
pub(crate) use method;

pub(crate) trait IntoClass {
    fn into_class(self) -> AMQPClass;
}

macro_rules! impl_into_class {
    ($($module:ident $class:ident),*) => {$(
        impl IntoClass for leveret_wire::protocol::$module::AMQPMethod {
            fn into_class(self) -> AMQPClass {
                AMQPClass::$class(self)
            }
        }
    )*};
}
impl_into_class!(basic Basic, channel Channel, confirm Confirm, connection Connection);
impl_into_class!(exchange Exchange, queue Queue, tx Tx);

pub(crate) fn build_table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    FieldTable::from(std::collections::BTreeMap::from(
        entries.map(|(name, value)| (name.into(), value)),
    ))
}

pub(crate) fn string_value(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(crate) fn integer_value(number: i64) -> AMQPValue {
    AMQPValue::LongLongInt(number)
}

pub(crate) fn declare_queue<const N: usize>(
    broker: &Broker,
    name: &str,
    arguments: [(&str, AMQPValue); N],
) {
    let mut queue = QueueDefinition::new(name);
    queue.arguments = build_table(arguments);
    broker.declare_queue(queue).unwrap();
}

pub(crate) fn get_bodies(broker: &Broker, queue: &str) -> Vec<String> {
    broker.messages(queue).unwrap().iter().map(|message| message.text().into()).collect()
}

/// Starts a broker with a queue `jobs`, and connects a client with channel 1 open.
pub(crate) async fn start_broker_and_client() -> (Broker, TestClient) {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    declare_queue(&broker, "jobs", []);
    let client = TestClient::connect(&broker).await;
    (broker, client)
}

/// A method received from the broker, or the end of the connection.
#[derive(Debug, PartialEq)]
pub(crate) enum ReceivedMethod {
    Message(Delivery),
    Ack(u64, bool),
    Nack(u64, bool),
    ChannelClosed(u16, String),
    ConnectionClosed(u16, String),
    Other(AMQPClass),
    Disconnected,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Delivery {
    pub(crate) tag: u64,
    pub(crate) redelivered: bool,
    pub(crate) body: String,
    pub(crate) properties: PropertiesBuf,
}

impl ReceivedMethod {
    pub(crate) fn code(&self) -> Option<u16> {
        match self {
            Self::ChannelClosed(code, _) | Self::ConnectionClosed(code, _) => Some(*code),
            _ => None,
        }
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Copy)]
pub(crate) struct Login<'a> {
    pub(crate) mechanism: &'a str,
    pub(crate) user: &'a str,
    pub(crate) password: &'a str,
    pub(crate) vhost: &'a str,
    pub(crate) heartbeat: u16,
}

pub(crate) const GUEST: Login<'_> =
    Login { mechanism: "PLAIN", user: "guest", password: "guest", vhost: "/", heartbeat: 0 };

pub(crate) struct TestClient {
    stream: Box<dyn Stream>,
    input: BytesMut,
    pub(crate) output: Outgoing,
    pub(crate) heartbeats: usize,
}

impl TestClient {
    pub(crate) fn from_stream(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self {
            stream: Box::new(stream),
            input: BytesMut::new(),
            output: Outgoing::default(),
            heartbeats: 0,
        }
    }

    pub(crate) async fn open_transport(broker: &Broker) -> Self {
        Self::from_stream(broker.in_memory()().await.unwrap())
    }

    pub(crate) async fn connect(broker: &Broker) -> Self {
        Self::open_transport(broker).await.log_in(GUEST).await.unwrap()
    }

    /// Performs the handshake and opens channel 1, or returns the unexpected method that was
    /// received.
    pub(crate) async fn log_in(mut self, login: Login<'_>) -> Result<Self, ReceivedMethod> {
        let enabled = AMQPValue::Boolean(true);
        let capabilities =
            ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"];
        let capabilities =
            AMQPValue::FieldTable(build_table(capabilities.map(|name| (name, enabled.clone()))));
        let start_ok = method!(connection::StartOk {
            client_properties: build_table([
                ("capabilities", capabilities),
                ("connection_name", string_value("peer"))
            ]),
            mechanism: login.mechanism,
            response: format!("\0{}\0{}", login.user, login.password),
        });
        let tune_ok = method!(connection::TuneOk {
            channel_max: 2047u16,
            frame_max: FRAME_MAX as u32,
            heartbeat: login.heartbeat
        });
        self.output.put(PROTOCOL_HEADER);
        self.receive_reply().await?;
        self.send(0, start_ok).receive_reply().await?;
        self.send(0, tune_ok)
            .send(0, method!(connection::Open { virtual_host: login.vhost }))
            .receive_reply()
            .await?;
        self.send(1, method!(channel::Open)).receive_reply().await?;
        Ok(self)
    }

    /// Buffers `method`. The next [`flush`](Self::flush) or [`receive`](Self::receive) sends it.
    pub(crate) fn send(&mut self, channel: u16, method: AMQPClass) -> &mut Self {
        self.output.method(channel, &method, FRAME_MAX).unwrap();
        self
    }

    pub(crate) fn publish(&mut self, queue: &str, body: impl AsRef<[u8]>) -> &mut Self {
        self.publish_to("", queue, &PropertiesBuf::persistent(), body)
    }

    pub(crate) fn publish_to(
        &mut self,
        exchange: &str,
        key: &str,
        properties: &PropertiesBuf,
        body: impl AsRef<[u8]>,
    ) -> &mut Self {
        let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
        self.output.publish(1, &Publish { exchange, routing_key, ..Publish::default() }).unwrap();
        self.output.content(
            1,
            properties.view().as_bytes(),
            Body::Borrowed(body.as_ref()),
            FRAME_MAX,
        );
        self
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.output).await?;
        self.stream.flush().await
    }

    /// Sends a method on channel 1, and returns its reply.
    pub(crate) async fn call(&mut self, method: AMQPClass) -> Result<AMQPClass, ReceivedMethod> {
        self.send(1, method).receive_reply().await
    }

    /// Performs a round trip, and fails if any other method arrives before the reply.
    pub(crate) async fn round_trip(&mut self) -> Result<(), ReceivedMethod> {
        let reply = self.call(method!(channel::Flow { active: true })).await?;
        let is_expected_reply = matches!(reply, AMQPClass::Channel(channel::AMQPMethod::FlowOk(_)));
        if is_expected_reply { Ok(()) } else { Err(ReceivedMethod::Other(reply)) }
    }

    pub(crate) async fn enable_confirms(&mut self) {
        self.call(confirm::AMQPMethod::Select(confirm::Select::default()).into_class())
            .await
            .unwrap();
    }

    pub(crate) async fn consume(&mut self, queue: &str, prefetch: u16) {
        self.call(method!(basic::Qos { prefetch_count: prefetch })).await.unwrap();
        self.call(method!(basic::Consume { queue: queue, consumer_tag: queue })).await.unwrap();
    }

    pub(crate) async fn declare_queue(
        &mut self,
        declare: queue::Declare,
    ) -> Result<AMQPClass, ReceivedMethod> {
        self.call(queue::AMQPMethod::Declare(declare).into_class()).await
    }

    pub(crate) async fn receive_delivery(&mut self) -> Delivery {
        match self.receive().await {
            ReceivedMethod::Message(delivery) => delivery,
            other => panic!("expected a message, got {other:?}"),
        }
    }

    pub(crate) async fn receive_cancel(&mut self) -> String {
        match self.receive().await {
            ReceivedMethod::Other(AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel))) => {
                cancel.consumer_tag.into()
            }
            other => panic!("expected basic.cancel, got {other:?}"),
        }
    }

    async fn receive_reply(&mut self) -> Result<AMQPClass, ReceivedMethod> {
        match self.receive().await {
            ReceivedMethod::Other(reply) => Ok(reply),
            other => Err(other),
        }
    }

    pub(crate) async fn receive(&mut self) -> ReceivedMethod {
        // If the broker has closed the connection, the frames that it sent earlier can still be
        // read.
        let _ = self.flush().await;
        self.read_method().await.unwrap_or(ReceivedMethod::Disconnected)
    }

    async fn read_method(&mut self) -> Option<ReceivedMethod> {
        let payload = self.read_frame().await?;
        let (tag, redelivered) = match Method::parse(&payload).unwrap() {
            Method::Deliver(deliver) => (deliver.delivery_tag, deliver.redelivered),
            Method::GetOk(get_ok) => (get_ok.delivery_tag, get_ok.redelivered),
            Method::Ack { tag, multiple } => return Some(ReceivedMethod::Ack(tag, multiple)),
            Method::Nack { tag, multiple, .. } => return Some(ReceivedMethod::Nack(tag, multiple)),
            Method::Other(class) => {
                return Some(match *class {
                    AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                        ReceivedMethod::ChannelClosed(close.reply_code, close.reply_text.into())
                    }
                    AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                        let _ = self.send(0, method!(connection::CloseOk)).flush().await;
                        ReceivedMethod::ConnectionClosed(close.reply_code, close.reply_text.into())
                    }
                    other => ReceivedMethod::Other(other),
                });
            }
            _ => (0, false),
        };
        let header = self.read_frame().await?;
        let (header, mut body) = (ContentHeader::parse(&header).unwrap(), Vec::new());
        while body.len() < header.body_size as usize {
            body.extend(self.read_frame().await?);
        }
        let (body, properties) =
            (String::from_utf8_lossy(&body).into(), Properties::new(header.properties).into());
        Some(ReceivedMethod::Message(Delivery { tag, redelivered, body, properties }))
    }

    async fn read_frame(&mut self) -> Option<Vec<u8>> {
        loop {
            let Some(frame) = Frame::parse(&self.input, FRAME_MAX).unwrap() else {
                self.input.reserve(16 << 10);
                self.stream
                    .read_buf(&mut self.input)
                    .await
                    .ok()
                    .filter(|byte_count| *byte_count > 0)?;
                continue;
            };
            let (kind, payload) = (frame.kind, frame.payload.to_vec());
            self.input.advance(frame.size());
            match kind {
                FrameKind::Heartbeat => self.heartbeats += 1,
                _ => return Some(payload),
            }
        }
    }

    /// Returns whether nothing is received within an hour. Requires a paused clock.
    pub(crate) async fn receives_nothing(&mut self) -> bool {
        tokio::time::timeout(HOUR, self.receive()).await.is_err()
    }
}
