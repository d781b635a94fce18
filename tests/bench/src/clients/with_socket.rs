//! The baseline without a client library. It writes pre-encoded frames directly to a tokio socket,
//! and only counts the frames that it reads.

use std::sync::{Arc, Mutex};

use bytes::{Buf, BytesMut};
use leveret_wire::{
    Body, ContentHeader, Frame, FrameKind, Method, Outgoing, PROTOCOL_HEADER, PropertiesBuf,
    Publish,
    protocol::{AMQPClass as M, basic, channel, confirm, connection, queue},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Notify,
};

use super::*;

const FRAME_MAX: usize = 128 * 1024;

/// Returns whether the kernel or the broker, rather than the client, may be the bottleneck.
pub(super) fn has_baseline_for(config: &WorkloadConfig, is_rabbitmq: bool) -> bool {
    match config.workload {
        _ if config.payload != Payload::Plain => false,
        Workload::SingleConfirm | Workload::SingleRpc => true,
        Workload::Tasks { channels, .. } => channels > 1,
        Workload::Consume if is_rabbitmq => config.body.len() <= 1024,
        Workload::Publish | Workload::Consume => !is_rabbitmq && config.body.len() >= 64 << 10,
        _ => false,
    }
}

struct RawConnection {
    stream: TcpStream,
    input: BytesMut,
    method_count: usize,
    /// Ids of the channels that received a confirm in the last read.
    confirmed_channels: Vec<u16>,
    message_count: usize,
    remaining_body_len: usize,
}

impl RawConnection {
    /// Reads from the socket once, and counts the complete frames.
    async fn read_frames(&mut self) -> Result {
        self.input.reserve(2 * FRAME_MAX);
        self.confirmed_channels.clear();
        if self.stream.read_buf(&mut self.input).await? == 0 {
            return Err("the server closed the connection".into());
        }
        while let Some(frame) = Frame::parse(&self.input, usize::MAX)? {
            match frame.kind {
                FrameKind::Method => match Method::parse(frame.payload)? {
                    Method::Deliver(_) => {}
                    Method::Ack { .. } => {
                        self.method_count += 1;
                        self.confirmed_channels.push(frame.channel);
                    }
                    _ => self.method_count += 1,
                },
                FrameKind::Header => {
                    self.remaining_body_len =
                        ContentHeader::parse(frame.payload)?.body_size as usize
                }
                FrameKind::Body => {
                    self.remaining_body_len -= frame.payload.len();
                    self.message_count += usize::from(self.remaining_body_len == 0);
                }
                FrameKind::Heartbeat => {}
            }
            self.input.advance(frame.size());
        }
        Ok(())
    }

    /// Writes `frames`, and waits for the next method frame.
    async fn send_and_await_method(&mut self, mut frames: impl Buf) -> Result {
        let initial_method_count = self.method_count;
        self.stream.write_all_buf(&mut frames).await?;
        while self.method_count == initial_method_count {
            self.read_frames().await?;
        }
        Ok(())
    }

    async fn call_method(&mut self, channel: u16, method: M) -> Result {
        self.send_and_await_method(encode_method(channel, method)?).await
    }

    async fn open(url: &str) -> Result<Self> {
        use connection::AMQPMethod as C;
        let (credentials, rest) =
            url.trim_start_matches("amqp://").rsplit_once('@').ok_or("the URL has no user")?;
        let stream = TcpStream::connect(rest.split('/').next().unwrap_or(rest)).await?;
        stream.set_nodelay(true)?;
        let mut socket = Self {
            stream,
            input: BytesMut::new(),
            method_count: 0,
            confirmed_channels: Vec::new(),
            message_count: 0,
            remaining_body_len: 0,
        };
        socket.send_and_await_method(&PROTOCOL_HEADER[..]).await?;
        let response = format!("\0{}", credentials.replacen(':', "\0", 1)).into();
        let start =
            connection::StartOk { mechanism: "PLAIN".into(), response, ..Default::default() };
        socket.call_method(0, M::Connection(C::StartOk(start))).await?;
        let tune =
            connection::TuneOk { channel_max: 2047, frame_max: FRAME_MAX as u32, heartbeat: 0 };
        socket.stream.write_all_buf(&mut encode_method(0, M::Connection(C::TuneOk(tune)))?).await?;
        socket
            .call_method(0, M::Connection(C::Open(connection::Open { virtual_host: "/".into() })))
            .await?;
        Ok(socket)
    }

    async fn start_consumer(&mut self, queue: &str, prefetch_count: u16) -> Result {
        let qos = basic::Qos { prefetch_count, global: false };
        self.call_method(1, M::Basic(basic::AMQPMethod::Qos(qos))).await?;
        let (queue, consumer_tag) = (queue.into(), "consumer1".into());
        let consume = basic::Consume { queue, consumer_tag, ..Default::default() };
        self.call_method(1, M::Basic(basic::AMQPMethod::Consume(consume))).await
    }

    /// Consumes `load.count` messages, with one cumulative ack per read.
    async fn consume(&mut self, config: &WorkloadConfig) -> Result {
        self.start_consumer(&config.queue, config.window).await?;
        let (mut acked, mut output) = (0, Outgoing::default());
        while acked < config.count {
            if acked == self.message_count {
                self.read_frames().await?;
                continue;
            }
            acked = self.message_count;
            output.ack(1, acked as u64, true);
            self.stream.write_all_buf(&mut output).await?;
        }
        Ok(())
    }
}

fn encode_method(channel: u16, method: M) -> Result<Outgoing> {
    let mut output = Outgoing::default();
    output.method(channel, &method, FRAME_MAX)?;
    Ok(output)
}

/// Encodes `count` messages as contiguous bytes.
fn encode_messages(config: &WorkloadConfig, channel: u16, count: usize) -> Result<Vec<u8>> {
    let mut output = Outgoing::default();
    let routing_key = config.queue.as_bytes();
    output.publish(
        channel,
        &Publish { exchange: b"", routing_key, mandatory: true, immediate: false },
    )?;
    output.content(
        channel,
        PropertiesBuf::persistent().view().as_bytes(),
        Body::Shared(&config.body),
        FRAME_MAX,
    );
    Ok(output.copy_to_bytes(output.len()).repeat(count))
}

/// Measures one channel per task. Each task appends its frames to a shared buffer, and waits until
/// the I/O task reads its confirm.
async fn measure_channel_per_task(
    mut socket: RawConnection,
    tasks: usize,
    config: &WorkloadConfig,
) -> Result<Sample> {
    let mut channel_states = Vec::new();
    for channel_id in 1..=tasks as u16 {
        socket
            .call_method(channel_id, M::Channel(channel::AMQPMethod::Open(channel::Open {})))
            .await?;
        socket
            .call_method(channel_id, M::Confirm(confirm::AMQPMethod::Select(Default::default())))
            .await?;
        channel_states.push((encode_messages(config, channel_id, 1)?, Notify::new()));
    }
    let shared = Arc::new((channel_states, Mutex::new(Vec::new()), Notify::new()));
    let io_shared = shared.clone();
    let io_task = tokio::spawn(async move {
        let (channel_states, buffer, write_requested) = &*io_shared;
        loop {
            tokio::select! {
                () = write_requested.notified() => {
                    tokio::task::yield_now().await;
                    let frames = std::mem::take(&mut *buffer.lock().map_err(|_| "the mutex is poisoned")?);
                    socket.stream.write_all(&frames).await?;
                }
                read = socket.read_frames() => {
                    read?;
                    socket.confirmed_channels.iter().for_each(|channel_id| channel_states[usize::from(*channel_id) - 1].1.notify_one());
                }
            }
        }
    });
    let tasks = measure_concurrent(tasks, config.count, |index, count_per_task| {
        let shared = shared.clone();
        async move {
            let (channel_states, buffer, write_requested) = &*shared;
            for _ in 0..count_per_task {
                buffer
                    .lock()
                    .map_err(|_| "the mutex is poisoned")?
                    .extend_from_slice(&channel_states[index].0);
                write_requested.notify_one();
                channel_states[index].1.notified().await;
            }
            Ok(())
        }
    });
    tokio::select! {
        sample = tasks => sample,
        failure = io_task => failure?,
    }
}

pub(super) async fn run_workload(config: Arc<WorkloadConfig>) -> Result<Sample> {
    let mut socket = RawConnection::open(&config.url).await?;
    if let Workload::Tasks { tasks, .. } = config.workload {
        return measure_channel_per_task(socket, tasks, &config).await;
    }
    socket.call_method(1, M::Channel(channel::AMQPMethod::Open(channel::Open {}))).await?;
    let single_message = encode_messages(&config, 1, 1)?;
    if matches!(config.workload, Workload::SingleConfirm | Workload::SingleRpc) {
        socket.call_method(1, M::Confirm(confirm::AMQPMethod::Select(Default::default()))).await?;
        if config.workload == Workload::SingleRpc {
            socket.start_consumer(REPLY_TO, config.window).await?;
        }
        let socket = tokio::sync::Mutex::new(socket);
        return measure_sequential(config.count, |_| async {
            socket.lock().await.send_and_await_method(&single_message[..]).await
        })
        .await;
    }
    let batch_size = (512usize << 10).div_ceil(single_message.len());
    let batch = encode_messages(&config, 1, batch_size)?;
    let stopwatch = Stopwatch::start();
    if config.workload == Workload::Consume {
        socket.consume(&config).await?;
    } else {
        for sent in (0..config.count).step_by(batch_size) {
            socket
                .stream
                .write_all(&batch[..single_message.len() * batch_size.min(config.count - sent)])
                .await?;
        }
    }
    let passive_declare =
        queue::Declare { queue: config.queue.as_str().into(), passive: true, ..Default::default() };
    socket.call_method(1, M::Queue(queue::AMQPMethod::Declare(passive_declare))).await?;
    Ok(stopwatch.stop(config.count))
}
