//! Moves bytes between one transport and the protocol state, until either ends.

use std::{
    io, mem,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use leveret_wire::{
    Outgoing,
    protocol::{AMQPClass, connection},
};
use tokio::{
    io::AsyncWriteExt,
    task::{coop, yield_now},
    time::timeout,
};

use super::{
    clock::{DeadlineTimer, read_clocks, read_monotonic_clock},
    shared::SharedConnection,
    transport::{OpenTransport, convert_io_error, poll_read},
};
use crate::{
    error::Result,
    proto::{HeartbeatMonitor, Now},
};

/// Buffers that were not used for this long are freed.
const BUFFER_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for sending `connection.close-ok`.
const CLOSE_OK_TIMEOUT: Duration = Duration::from_millis(100);
/// If one read wakes at least this many tasks, they run before the next write so that their output
/// shares that write.
const MIN_TASKS_TO_YIELD: usize = 4;

/// The protocol state's result for one iteration of the loop.
struct IterationResult {
    /// When the state must be advanced again.
    deadline: Option<Instant>,
    /// Whether nothing was read or encoded. The state then wakes the driver when it has more work.
    is_idle: bool,
}

/// The read and write loop of one TCP connection.
pub(super) struct IoLoop {
    transport: OpenTransport,
    heartbeat: HeartbeatMonitor,
    timer: DeadlineTimer,
    output: Outgoing,
    needs_flush: bool,
    may_read: bool,
    /// Whether the last read woke at least [`MIN_TASKS_TO_YIELD`] tasks.
    has_many_tasks: bool,
    /// Whether to let other tasks run before the next iteration.
    should_yield: bool,
    /// Whether messages were sent or received since buffers were last released.
    has_traffic: bool,
    release_buffers_at: Option<Instant>,
}

impl IoLoop {
    pub(super) fn new(transport: OpenTransport) -> Self {
        Self {
            heartbeat: HeartbeatMonitor::new(transport.tuning.heartbeat, read_monotonic_clock()),
            transport,
            timer: DeadlineTimer::new(),
            output: Outgoing::default(),
            needs_flush: false,
            may_read: true,
            has_many_tasks: false,
            should_yield: false,
            has_traffic: false,
            release_buffers_at: None,
        }
    }

    /// Returns `Ok` when the connection has ended permanently, and an error when only the transport
    /// has failed.
    pub(super) fn poll(
        &mut self,
        shared: &SharedConnection,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        loop {
            if mem::take(&mut self.should_yield) {
                ready!(pin!(yield_now()).poll(cx));
            }
            let now = read_clocks();
            let has_read = self.read_input(now.instant, cx)?;
            let Some(iteration) = self.update_protocol_state(shared, now, has_read, cx)? else {
                return Poll::Ready(Ok(()));
            };
            let had_output = !self.output.is_empty();
            if let Err(error) = self.write_output(now.instant, cx) {
                // The broker may have sent `connection.close` before it closed the socket.
                while self.read_input(now.instant, cx).unwrap_or(false) {
                    self.update_protocol_state(shared, now, true, cx)?;
                }
                return Poll::Ready(Err(error));
            }
            let deadlines = [
                iteration.deadline,
                self.release_buffers(now.instant),
                self.heartbeat.advance(now.instant, &mut self.output)?,
            ];
            // If `output` was drained, the state can encode more. If `output` was empty and no
            // longer is, a heartbeat must be written.
            let is_idle = iteration.is_idle && had_output != self.output.is_empty();
            if is_idle
                && self
                    .timer
                    .poll(deadlines.into_iter().flatten().min(), now.instant, cx)
                    .is_pending()
            {
                // tokio runs a woken task next, so without a yield each task would cause a separate
                // write.
                self.should_yield = self.has_many_tasks;
                return Poll::Pending;
            }
            // Not every transport consumes the task's cooperative scheduling budget.
            ready!(coop::poll_proceed(cx)).made_progress();
        }
    }

    /// Reads once and decodes, outside the lock. Returns false if no bytes were available.
    fn read_input(&mut self, now: Instant, cx: &mut Context<'_>) -> Result<bool> {
        if !self.may_read {
            // Reads are paused for backpressure, so the heartbeat timeout must not expire.
            self.heartbeat.on_read(now);
            return Ok(false);
        }
        let OpenTransport { stream, decoder, .. } = &mut self.transport;
        let read_result = poll_read(&mut **stream, decoder, cx)?;
        decoder.decode()?;
        self.has_traffic |= decoder.has_messages();
        if let Poll::Ready(has_more) = read_result {
            self.heartbeat.on_read(now);
            // Yield so that consumers process a large read while it is in the CPU cache, which
            // frees its buffer.
            self.should_yield = has_more && decoder.has_messages();
        }
        Ok(read_result.is_ready())
    }

    /// Passes the decoded messages to the state and takes its output, under one lock. Returns
    /// `None` if the connection has ended.
    fn update_protocol_state(
        &mut self,
        shared: &SharedConnection,
        now: Now,
        has_read: bool,
        cx: &Context<'_>,
    ) -> Result<Option<IterationResult>> {
        shared.with_locked_state(|state| {
            state.set_driver_waker(None);
            state.receive(&mut self.transport.decoder, now)?;
            let can_write = self.output.is_empty();
            let deadline = state.advance(now, can_write.then_some(&mut self.output));
            let has_encoded = can_write && !self.output.is_empty();
            self.has_traffic |= has_encoded;
            // Waking a running task would wake a second thread, so the waker is set only when idle.
            let is_idle = !has_read && !has_encoded;
            if is_idle {
                state.set_driver_waker(Some(cx.waker().clone()));
            }
            if has_read {
                self.has_many_tasks = state.woken_task_count() >= MIN_TASKS_TO_YIELD;
                self.should_yield |= self.has_many_tasks;
            }
            if state.may_read() && !self.may_read {
                cx.waker().wake_by_ref();
            }
            self.may_read = state.may_read();
            Ok(state.end_reason().is_none().then_some(IterationResult { deadline, is_idle }))
        })
    }

    /// Writes and flushes as much of `output` as the transport accepts.
    fn write_output(&mut self, now: Instant, cx: &mut Context<'_>) -> Result<()> {
        let mut stream = Pin::new(&mut *self.transport.stream);
        while !self.output.is_empty() {
            let result = tokio_util::io::poll_write_buf(stream.as_mut(), cx, &mut self.output);
            match result.map_err(convert_io_error)? {
                Poll::Ready(0) => return Err(convert_io_error(io::ErrorKind::WriteZero.into())),
                Poll::Ready(_) => self.heartbeat.on_write(now),
                Poll::Pending => return Ok(()),
            }
            self.needs_flush = true;
        }
        if self.needs_flush {
            self.needs_flush = stream.poll_flush(cx).map_err(convert_io_error)?.is_pending();
        }
        Ok(())
    }

    /// Frees the buffers that are no longer used, and returns the time of the next check.
    fn release_buffers(&mut self, now: Instant) -> Option<Instant> {
        let is_due = self.release_buffers_at.take_if(|deadline| *deadline <= now).is_some();
        let has_traffic = self.has_traffic || !self.output.is_empty();
        if is_due {
            self.transport.decoder.release_buffers(!has_traffic);
            self.has_traffic = false;
        }
        if has_traffic {
            self.release_buffers_at.get_or_insert(now + BUFFER_IDLE_TIMEOUT);
        } else if is_due {
            self.output = Outgoing::default();
        }
        self.release_buffers_at
    }

    /// Responds to the broker's `connection.close`, unless a frame is partly written.
    pub(super) async fn acknowledge_close(mut self) {
        let close_ok =
            AMQPClass::Connection(connection::AMQPMethod::CloseOk(connection::CloseOk {}));
        let OpenTransport { stream, tuning, .. } = &mut self.transport;
        if self.output.is_empty() && self.output.method(0, &close_ok, tuning.frame_max).is_ok() {
            let send_and_shut_down = async {
                stream.write_all_buf(&mut self.output).await?;
                stream.shutdown().await
            };
            let _ = timeout(CLOSE_OK_TIMEOUT, send_and_shut_down).await;
        }
    }
}
