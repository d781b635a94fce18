//! A connection's stream and read buffer, and the I/O faults that a test can inject.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, BytesMut};
use leveret_wire::Outgoing;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    engine::{connection_handle::ConnectionHandle, fault_state::Direction, node::Node},
    net::stream::Transport,
};

/// The read buffer starts at this size, to keep idle connections small, and doubles while reads
/// fill it.
const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 256 << 10;
const MAX_WRITE_SLICES: usize = 128;

/// Numbers of bytes read and written.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TransferCounts {
    pub(super) read: usize,
    pub(super) written: usize,
}

pub(super) struct ConnectionIo {
    pub(super) input: BytesMut,
    pub(super) handle: Arc<ConnectionHandle>,
    node: Arc<Node>,
    stream: Box<dyn Transport>,
    read_size: usize,
    needs_flush: bool,
}

impl ConnectionIo {
    pub(super) fn new(
        node: Arc<Node>,
        handle: Arc<ConnectionHandle>,
        stream: Box<dyn Transport>,
    ) -> Self {
        Self {
            input: BytesMut::new(),
            handle,
            node,
            stream,
            read_size: MIN_READ_BYTES,
            needs_flush: false,
        }
    }

    /// Writes as much of `output` as possible, then reads available input if `should_read` is true.
    /// Returns `Ready` if any bytes were transferred.
    pub(super) fn poll_transfer(
        &mut self,
        cx: &mut Context<'_>,
        output: &mut Outgoing,
        should_read: bool,
    ) -> Poll<io::Result<TransferCounts>> {
        self.handle.register_waker(cx.waker());
        if self.handle.is_aborted() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        if self.handle.is_silent() {
            return Poll::Pending;
        }
        let mut transferred = TransferCounts::default();
        while !output.is_empty() && !self.handle.is_aborted() {
            match self.poll_write(cx, output) {
                Poll::Ready(Ok(written)) => transferred.written += written,
                // Discard the output, but still process what the client sent before it
                // disconnected.
                Poll::Ready(Err(_)) if should_read => output.advance(output.len()),
                Poll::Ready(Err(error)) => return Poll::Ready(Err(error)),
                Poll::Pending => break,
            }
        }
        if self.needs_flush && Pin::new(&mut self.stream).poll_flush(cx).is_ready() {
            self.needs_flush = false;
        }
        if should_read
            && !self.handle.is_aborted()
            && let Poll::Ready(read) = self.poll_read(cx)?
        {
            transferred.read = read;
        }
        if transferred.read + transferred.written == 0 {
            return Poll::Pending;
        }
        self.handle.bytes_received.fetch_add(transferred.read as u64, Relaxed);
        self.handle.bytes_sent.fetch_add(transferred.written as u64, Relaxed);
        Poll::Ready(Ok(transferred))
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        output: &mut Outgoing,
    ) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut self.stream);
        let byte_limit = self.node.faults.get_bytes_until_disconnect(Direction::ToClient);
        let written = if byte_limit < output.len() || output.chunk().len() == output.len() {
            ready!(stream.poll_write(cx, &output.chunk()[..byte_limit.min(output.chunk().len())]))?
        } else {
            let mut slices = [IoSlice::new(&[]); MAX_WRITE_SLICES];
            let slice_count = output.chunks_vectored(&mut slices);
            ready!(stream.poll_write_vectored(cx, &slices[..slice_count]))?
        };
        output.advance(written);
        self.needs_flush = true;
        Poll::Ready(self.record_transfer(Direction::ToClient, written))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.input.reserve(self.read_size);
        let byte_limit = self.node.faults.get_bytes_until_disconnect(Direction::ToBroker);
        let mut read_buffer = (&mut self.input).limit(byte_limit.min(MAX_READ_BYTES));
        let read = ready!(pin!(self.stream.read_buf(&mut read_buffer)).poll(cx))?;
        if read >= self.read_size {
            self.read_size = MAX_READ_BYTES.min(self.read_size * 2);
        }
        Poll::Ready(self.record_transfer(Direction::ToBroker, read))
    }

    /// Counts `bytes` towards an injected disconnect. A transfer of zero bytes is an end-of-file
    /// error.
    fn record_transfer(&self, direction: Direction, bytes: usize) -> io::Result<usize> {
        if self.node.faults.count_transferred_bytes(direction, bytes) {
            self.handle.abort_connection();
        }
        if bytes == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
    }

    /// Performs one transfer, for the handshake and closing phases, which wait for no other events.
    pub(super) async fn transfer_bytes(
        &mut self,
        output: &mut Outgoing,
        should_read: bool,
    ) -> io::Result<()> {
        let transferred = poll_fn(|cx| self.poll_transfer(cx, output, should_read)).await?;
        let mut totals = self.node.context.totals.lock();
        totals.bytes_received += transferred.read as u64;
        totals.bytes_sent += transferred.written as u64;
        Ok(())
    }

    /// Writes the remaining output, and reads until the client disconnects. Closing a socket with
    /// unread bytes would reset the connection, which could discard the last frames in transit.
    pub(super) async fn drain_and_close(&mut self, output: &mut Outgoing) -> io::Result<()> {
        while !output.is_empty() {
            self.input.clear();
            self.transfer_bytes(output, true).await?;
        }
        self.handle.wait_while_silent().await;
        self.stream.shutdown().await?;
        self.discard_input(output).await
    }

    /// Writes `output` and discards all input until the client disconnects, which is an error.
    pub(super) async fn discard_input(&mut self, output: &mut Outgoing) -> io::Result<()> {
        loop {
            self.input.clear();
            self.transfer_bytes(output, true).await?;
        }
    }

    /// Frees the read buffer of an idle connection.
    pub(super) fn free_read_buffer(&mut self) {
        if self.input.is_empty() {
            (self.input, self.read_size) = (BytesMut::new(), MIN_READ_BYTES);
        }
    }
}
