//! A stub broker (`peer` in the row labels) that does minimal work, so that the client is the
//! bottleneck.
//!
//! It confirms and discards each publish. A consumer of `replay.N` receives N copies of the last
//! message published with the routing key `keep`, subject to its prefetch count. A publish is
//! echoed to the channel's direct reply-to consumer, if there is one.

use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

use bytes::Buf;
use leveret::rustls::{
    ServerConfig, ServerConnection, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer,
};
use leveret_wire::{
    Body, ContentHeader, Deliver, Frame, FrameKind, Method, Outgoing,
    protocol::{AMQPClass, basic, channel, confirm, connection, queue},
};

use crate::{Result, tls_stream::TlsStream};

pub const CA_FILE: &str = "ca.pem";
const FRAME_MAX: usize = 128 * 1024;
/// Approximate size in bytes of one write of deliveries.
const WRITE_BATCH_BYTES: usize = 256 * 1024;

/// Encoded properties and body of the message that is replayed.
static REPLAY_MESSAGE: Mutex<(Vec<u8>, Vec<u8>)> = Mutex::new((Vec::new(), Vec::new()));

pub fn serve(tls: bool) -> Result {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let config = tls.then(create_tls_config).transpose()?;
    let scheme = if tls { "amqps://guest:guest@localhost" } else { "amqp://guest:guest@127.0.0.1" };
    println!("{scheme}:{}/%2f", listener.local_addr()?.port());
    for socket in listener.incoming() {
        let (socket, config) = (socket?, config.clone());
        socket.set_nodelay(true)?;
        std::thread::spawn(move || match config {
            Some(config) => {
                serve_connection(TlsStream::new(ServerConnection::new(config)?, socket))
            }
            None => serve_connection(socket),
        });
    }
    Ok(())
}

fn create_tls_config() -> Result<Arc<ServerConfig>> {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    std::fs::write(CA_FILE, identity.cert.pem())?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(Arc::new(builder.with_single_cert(vec![identity.cert.der().clone()], key.into())?))
}

#[derive(Clone, Default)]
struct Channel {
    is_confirm_mode: bool,
    published_count: u64,
    confirmed_count: u64,
    prefetch: u64,
    reply_tag: Option<String>,
    /// Properties and body of the incoming message, if it is to be stored or echoed.
    incoming: Option<(Vec<u8>, Vec<u8>)>,
    remaining_body_len: usize,
}

/// State of the connection's single replay consumer.
#[derive(Default)]
struct ReplayConsumer {
    /// Encoded copies of the message, whose delivery tags are overwritten before each write.
    frames: Vec<u8>,
    message_len: usize,
    tag_offset: usize,
    total_count: u64,
    sent_count: u64,
    acked_count: u64,
    prefetch: u64,
}

#[derive(Default)]
struct StubConnection {
    output: Outgoing,
    channels: Vec<Channel>,
    unconfirmed_channels: Vec<u16>,
    replay: ReplayConsumer,
}

fn serve_connection(mut stream: impl Read + Write) -> Result {
    stream.read_exact(&mut [0; 8])?;
    let mut stub = StubConnection::default();
    let (mechanisms, locales) = ("PLAIN".into(), "en_US".into());
    let start = connection::Start { version_minor: 9, mechanisms, locales, ..Default::default() };
    stub.output.method(
        0,
        &AMQPClass::Connection(connection::AMQPMethod::Start(start)),
        FRAME_MAX,
    )?;
    let (mut input, mut buffered_len) = (vec![0; 4 * FRAME_MAX], 0);
    loop {
        stub.write_pending_frames(&mut stream)?;
        match stream.read(&mut input[buffered_len..])? {
            0 => return Ok(()),
            count => buffered_len += count,
        }
        let mut offset = 0;
        while let Some(frame) = Frame::parse(&input[offset..buffered_len], 2 * FRAME_MAX)? {
            offset += frame.size();
            stub.handle_frame(frame)?;
        }
        input.copy_within(offset..buffered_len, 0);
        buffered_len -= offset;
    }
}

impl StubConnection {
    fn write_pending_frames(&mut self, stream: &mut impl Write) -> Result {
        for channel_id in self.unconfirmed_channels.drain(..) {
            let channel = &mut self.channels[usize::from(channel_id)];
            self.output.ack(
                channel_id,
                channel.published_count,
                channel.published_count > channel.confirmed_count + 1,
            );
            channel.confirmed_count = channel.published_count;
        }
        while !self.output.is_empty() {
            self.output.advance(stream.write(self.output.chunk())?);
        }
        let replay = &mut self.replay;
        let limit = replay.total_count.min(replay.acked_count + replay.prefetch);
        while replay.sent_count < limit {
            let count = (replay.frames.len() / replay.message_len)
                .min((limit - replay.sent_count) as usize);
            let frames = &mut replay.frames[..count * replay.message_len];
            for message in frames.chunks_mut(replay.message_len) {
                replay.sent_count += 1;
                message[replay.tag_offset..][..8].copy_from_slice(&replay.sent_count.to_be_bytes());
            }
            stream.write_all(frames)?;
        }
        Ok(stream.flush()?)
    }

    fn handle_frame(&mut self, frame: Frame<'_>) -> Result {
        let channel_id = frame.channel;
        if self.channels.len() <= channel_id.into() {
            self.channels.resize(usize::from(channel_id) + 1, Channel::default());
        }
        let channel = &mut self.channels[usize::from(channel_id)];
        match frame.kind {
            FrameKind::Heartbeat => self.output.heartbeat(),
            FrameKind::Method => match Method::parse(frame.payload)? {
                Method::Publish(publish)
                    if channel.reply_tag.is_some() || publish.routing_key == b"keep" =>
                {
                    channel.incoming = Some(Default::default());
                }
                Method::Ack { tag, multiple: true } => {
                    self.replay.acked_count = tag.max(self.replay.acked_count + 1)
                }
                Method::Ack { .. } => self.replay.acked_count += 1,
                Method::Other(method) => self.handle_method(channel_id, *method)?,
                _ => {}
            },
            FrameKind::Header => {
                let header = ContentHeader::parse(frame.payload)?;
                channel.remaining_body_len = header.body_size as usize;
                if let Some((properties, _)) = &mut channel.incoming {
                    properties.extend(header.properties);
                }
            }
            FrameKind::Body => {
                channel.remaining_body_len -= frame.payload.len();
                if let Some((_, body)) = &mut channel.incoming {
                    body.extend(frame.payload);
                }
                if channel.remaining_body_len == 0 {
                    self.finish_publish(channel_id)?;
                }
            }
        }
        Ok(())
    }

    fn finish_publish(&mut self, channel_id: u16) -> Result {
        let channel = &mut self.channels[usize::from(channel_id)];
        if channel.is_confirm_mode && channel.published_count == channel.confirmed_count {
            self.unconfirmed_channels.push(channel_id);
        }
        channel.published_count += 1;
        match (channel.incoming.take(), &channel.reply_tag) {
            (Some(message), Some(tag)) => write_delivery(
                &mut self.output,
                channel_id,
                tag,
                channel.published_count,
                &message,
            )?,
            (Some(message), None) => {
                *REPLAY_MESSAGE.lock().map_err(|_| "the mutex is poisoned")? = message
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn handle_method(&mut self, channel_id: u16, method: AMQPClass) -> Result {
        use {
            AMQPClass as M, basic::AMQPMethod as B, channel::AMQPMethod as Ch,
            connection::AMQPMethod as C,
        };
        let channel = &mut self.channels[usize::from(channel_id)];
        let reply = match method {
            M::Connection(C::StartOk(_)) => M::Connection(C::Tune(connection::Tune {
                channel_max: 2047,
                frame_max: FRAME_MAX as u32,
                heartbeat: 60,
            })),
            M::Connection(C::Open(_)) => M::Connection(C::OpenOk(Default::default())),
            M::Connection(C::Close(_)) => M::Connection(C::CloseOk(Default::default())),
            M::Channel(Ch::Open(_)) => {
                *channel = Channel::default();
                M::Channel(Ch::OpenOk(Default::default()))
            }
            M::Channel(Ch::Close(_)) => M::Channel(Ch::CloseOk(Default::default())),
            M::Confirm(_) => {
                channel.is_confirm_mode = true;
                M::Confirm(confirm::AMQPMethod::SelectOk(Default::default()))
            }
            M::Queue(queue::AMQPMethod::Declare(queue::Declare { queue, .. })) => {
                M::Queue(queue::AMQPMethod::DeclareOk(queue::DeclareOk {
                    queue,
                    ..Default::default()
                }))
            }
            M::Basic(B::Qos(qos)) => {
                channel.prefetch = qos.prefetch_count.into();
                M::Basic(B::QosOk(Default::default()))
            }
            M::Basic(B::Consume(basic::Consume { queue, consumer_tag, .. })) => {
                match queue.as_str().strip_prefix("replay.") {
                    Some(total_count) => {
                        self.replay = ReplayConsumer::new(
                            channel_id,
                            consumer_tag.as_str(),
                            total_count.parse()?,
                            channel.prefetch,
                        )?
                    }
                    None => channel.reply_tag = Some(consumer_tag.to_string()),
                }
                M::Basic(B::ConsumeOk(basic::ConsumeOk { consumer_tag }))
            }
            M::Basic(B::Cancel(basic::Cancel { consumer_tag, nowait: false })) => {
                M::Basic(B::CancelOk(basic::CancelOk { consumer_tag }))
            }
            _ => return Ok(()),
        };
        Ok(self.output.method(channel_id, &reply, FRAME_MAX)?)
    }
}

impl ReplayConsumer {
    fn new(channel: u16, tag: &str, total_count: u64, prefetch: u64) -> Result<Self> {
        let mut output = Outgoing::default();
        write_delivery(
            &mut output,
            channel,
            tag,
            0,
            &*REPLAY_MESSAGE.lock().map_err(|_| "the mutex is poisoned")?,
        )?;
        let message_len = output.len();
        let frames =
            output.copy_to_bytes(message_len).repeat(WRITE_BATCH_BYTES.div_ceil(message_len));
        // The delivery tag follows the frame header, the class and method ids, and the consumer
        // tag.
        Ok(Self {
            frames,
            message_len,
            tag_offset: 7 + 4 + 1 + tag.len(),
            total_count,
            prefetch,
            ..Self::default()
        })
    }
}

fn write_delivery(
    output: &mut Outgoing,
    channel: u16,
    tag: &str,
    delivery_tag: u64,
    message: &(Vec<u8>, Vec<u8>),
) -> Result {
    let consumer_tag = tag.as_bytes();
    output.deliver(
        channel,
        &Deliver { consumer_tag, delivery_tag, routing_key: b"bench", ..Deliver::default() },
    )?;
    output.content(channel, &message.0, Body::Borrowed(&message.1), FRAME_MAX);
    Ok(())
}
