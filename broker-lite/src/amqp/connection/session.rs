//! The loop of an open connection: read, process frames, deliver messages, write.

use std::{
    collections::VecDeque,
    future::{pending, poll_fn},
    mem,
    pin::pin,
    sync::Arc,
    task::Poll,
};

use foldhash::HashMap;
use leveret_wire::{
    Outgoing,
    protocol::{AMQPClass, connection},
    types::ShortString,
};
use tokio::time::sleep_until;

use super::{
    CloseReason,
    body_admission::BodyAdmission,
    connection_io::{ConnectionIo, TransferCounts},
    handshake::NegotiatedParameters,
};
use crate::{
    amqp::{
        channel::{Channel, ConnectionContext},
        method,
    },
    engine::{
        connection_handle::{ConnectionEvent, ConnectionHandle, ConnectionState},
        limits::LimitPermit,
        node::Node,
    },
    model::{
        clock::{Millis, NEVER},
        resource_monitor::Alarm,
    },
    storage::{CommitSequence, SegmentReader},
};

/// Deliveries are encoded only while the output buffer has fewer bytes than this.
const DELIVERY_WATERMARK: usize = 128 << 10;
/// Reading pauses when this many bytes of replies are unsent, which bounds the memory used for a
/// client that sends requests but never reads.
pub(super) const REPLY_WATERMARK: usize = 32 << 20;
/// After a read of at least this many bytes, the task yields to other tasks.
const YIELD_THRESHOLD_BYTES: usize = 32 << 10;
/// The interval at which a connection without heartbeats frees its idle buffers.
const IDLE_TICK_INTERVAL: Millis = 30_000;
/// Two heartbeat periods, in ticks of half a period.
const MAX_TICKS_WITHOUT_INPUT: u8 = 4;

pub(super) struct Session {
    pub(super) cx: ConnectionContext,
    pub(super) channels: HashMap<u16, Box<Channel>>,
    pub(super) channel_max: usize,
    /// The channel whose acks are buffered and not yet applied.
    pub(super) settling_channel: Option<u16>,
    /// Whether a publish waits at the front of the input until the alarms clear.
    pub(super) is_blocked: bool,
    pub(super) body_admission: BodyAdmission,
    /// Whether the client has sent `connection.close`.
    pub(super) is_closed: bool,
    /// The bytes of replies that have been added since the output was last empty.
    pub(super) unsent_reply_bytes: usize,
    supports_blocked_notify: bool,
    users_version: u64,
    _limit_permits: [LimitPermit; 2],
    events: Vec<ConnectionEvent>,
    /// The channel number and id of each consumer whose outbox has messages to send.
    ready_consumers: VecDeque<(u16, u64)>,
    heartbeat: Millis,
    next_tick_at: Millis,
    bytes_since_tick: TransferCounts,
    ticks_without_input: u8,
}

impl Session {
    pub(super) fn new(
        node: &Arc<Node>,
        handle: &Arc<ConnectionHandle>,
        parameters: NegotiatedParameters,
        output: Outgoing,
    ) -> Self {
        let NegotiatedParameters {
            vhost,
            principal,
            limit_permits,
            tuning,
            supports_cancel_notify,
            supports_blocked_notify,
        } = parameters;
        let mut cx = ConnectionContext::new(node.clone(), handle.clone(), vhost, principal, output);
        (cx.frame_max, cx.supports_cancel_notify) =
            (tuning.frame_max as usize, supports_cancel_notify);
        cx.totals.connections_opened = 1;
        let mut session = Self {
            cx,
            channels: HashMap::default(),
            channel_max: tuning.channel_max.into(),
            settling_channel: None,
            is_blocked: false,
            body_admission: BodyAdmission::Idle,
            is_closed: false,
            unsent_reply_bytes: 0,
            supports_blocked_notify,
            users_version: u64::MAX,
            _limit_permits: limit_permits,
            events: Vec::new(),
            ready_consumers: VecDeque::new(),
            heartbeat: Millis::from(tuning.heartbeat) * 1000,
            next_tick_at: NEVER,
            bytes_since_tick: TransferCounts::default(),
            ticks_without_input: 0,
        };
        session.schedule_tick(node.context.clock.now());
        session
    }

    pub(super) async fn run(&mut self, connection_io: &mut ConnectionIo) -> CloseReason {
        match self.run_loop(connection_io).await {
            Ok(never) => match never {},
            Err(close_reason) => close_reason,
        }
    }

    async fn run_loop(
        &mut self,
        connection_io: &mut ConnectionIo,
    ) -> Result<std::convert::Infallible, CloseReason> {
        let (broker_context, handle) = (self.cx.node.context.clone(), connection_io.handle.clone());
        let mut timer_deadline = self.next_tick_at;
        let mut timer = pin!(sleep_until(broker_context.clock.get_instant_at(timer_deadline)));
        loop {
            self.cx.now = broker_context.clock.now();
            self.process_events()?;
            if self.is_blocked {
                broker_context.check_store()?;
            }
            self.unblock_if_alarms_cleared();
            if !connection_io.input.is_empty() && !self.is_input_paused() {
                self.refresh_permissions();
                let result = self.process_frames(&mut connection_io.input);
                self.cx.wait_for_store().await?;
                result?;
                self.process_events()?;
            }
            self.process_timers(connection_io)?;
            let awaited_sequence = self.send_confirms();
            self.deliver_messages()?;
            broker_context.totals.lock().add(mem::take(&mut self.cx.totals));
            broker_context.change_notifier.notify_waiters();

            let reservation_deadline = self
                .body_admission
                .release_if_finished(self.cx.partial_body_bytes > 0, self.cx.now);
            let deadline = self.next_tick_at.min(self.cx.ack_deadline).min(reservation_deadline);
            if deadline != timer_deadline {
                timer_deadline = deadline;
                timer.as_mut().reset(broker_context.clock.get_instant_at(deadline));
            }
            let (is_blocked, should_read) = (self.is_blocked, self.is_reading());
            let can_deliver =
                !self.ready_consumers.is_empty() && self.cx.output.len() < DELIVERY_WATERMARK;
            let transfer = poll_fn(|cx| {
                match connection_io.poll_transfer(cx, &mut self.cx.output, should_read) {
                    Poll::Pending if can_deliver || handle.has_events() => {
                        Poll::Ready(Ok(TransferCounts::default()))
                    }
                    polled => polled,
                }
            });
            let synced = async {
                match broker_context.store.as_ref().zip(awaited_sequence) {
                    // A sync failure is reported to the client as nacks.
                    Some((store, commit_sequence)) => {
                        drop(store.wait_until_synced(commit_sequence).await)
                    }
                    None => pending().await,
                }
            };
            let transferred = tokio::select! {
                biased;
                () = self.body_admission.wait_until_granted() => TransferCounts::default(),
                transferred = transfer => transferred?,
                () = synced => TransferCounts::default(),
                () = broker_context.resource_monitor.wait_until_alarms_clear(), if is_blocked => {
                    TransferCounts::default()
                }
                () = &mut timer => TransferCounts::default(),
            };
            self.record_transfer(transferred);
            if transferred.read >= YIELD_THRESHOLD_BYTES {
                tokio::task::yield_now().await;
            } else {
                tokio::task::coop::consume_budget().await;
            }
        }
    }

    fn is_reading(&self) -> bool {
        !self.is_input_paused() && self.unsent_reply_bytes < REPLY_WATERMARK
    }

    /// Returns whether the frame at the front of the input waits for an alarm or for memory.
    fn is_input_paused(&self) -> bool {
        self.is_blocked || self.body_admission.is_waiting()
    }

    fn record_transfer(&mut self, transferred: TransferCounts) {
        self.bytes_since_tick.read += transferred.read;
        self.bytes_since_tick.written += transferred.written;
        self.cx.totals.bytes_received += transferred.read as u64;
        self.cx.totals.bytes_sent += transferred.written as u64;
        self.unsent_reply_bytes = self.unsent_reply_bytes.min(self.cx.output.len());
    }

    fn refresh_permissions(&mut self) {
        let version = self.cx.node.users.version();
        if mem::replace(&mut self.users_version, version) != version {
            self.cx.refresh_principal();
        }
    }

    fn process_events(&mut self) -> Result<(), CloseReason> {
        self.cx.connection.take_events(&mut self.events);
        for event in self.events.drain(..) {
            match event {
                ConnectionEvent::Deliveries { channel, consumer } => {
                    self.ready_consumers.push_back((channel, consumer));
                }
                ConnectionEvent::Cancelled { channel, consumer } => {
                    if let Some(channel) = self.channels.get_mut(&channel) {
                        channel.on_cancelled(&mut self.cx, consumer)?;
                    }
                }
                ConnectionEvent::CloseChannel { channel, refusal } => {
                    if let Some(channel) = self.channels.get_mut(&channel) {
                        channel.close_with_error(&mut self.cx, &refusal, (0, 0));
                    }
                }
                ConnectionEvent::Close(refusal) => return Err(refusal.into()),
                ConnectionEvent::FaultsChanged => {}
            }
        }
        Ok(())
    }

    fn deliver_messages(&mut self) -> Result<(), CloseReason> {
        // Each consumer is served at most once per iteration, so that none can starve reading.
        for _ in 0..self.ready_consumers.len() {
            if self.cx.output.len() >= DELIVERY_WATERMARK {
                break;
            }
            if let Some((channel, consumer)) = self.ready_consumers.pop_front()
                && let Some(channel) = self.channels.get_mut(&channel)
            {
                channel.deliver_outbox(&mut self.cx, consumer)?;
            }
        }
        Ok(())
    }

    /// Sends the ready confirms of all channels. Returns the lowest commit sequence that a confirm
    /// still waits for.
    pub(super) fn send_confirms(&mut self) -> Option<CommitSequence> {
        let (mut channel_numbers, mut lowest_sequence) =
            (mem::take(&mut self.cx.confirming_channels), None);
        channel_numbers.retain(|number| {
            let Some(channel) = self.channels.get_mut(number) else { return false };
            let (has_pending, commit_sequence) = channel.send_confirms(&mut self.cx);
            lowest_sequence = lowest_sequence.into_iter().chain(commit_sequence).min();
            has_pending
        });
        self.cx.confirming_channels = channel_numbers;
        lowest_sequence
    }

    pub(super) fn block_publishing(&mut self) {
        self.is_blocked = true;
        self.cx.connection.details.lock().state = ConnectionState::Blocked;
        let alarms = self.cx.node.context.resource_monitor.alarms();
        let resource_names =
            alarms.iter().map(|alarm| if *alarm == Alarm::Disk { "disk" } else { "memory" });
        let reason = format!("low on {}", resource_names.collect::<Vec<_>>().join(" & "));
        let reason = ShortString::truncated(reason);
        self.send_blocked_notification(connection::AMQPMethod::Blocked(connection::Blocked {
            reason,
        }));
    }

    fn unblock_if_alarms_cleared(&mut self) {
        if self.is_blocked && !self.cx.node.context.resource_monitor.has_alarm() {
            self.is_blocked = false;
            self.cx.connection.details.lock().state = ConnectionState::Running;
            self.send_blocked_notification(connection::AMQPMethod::Unblocked(
                connection::Unblocked {},
            ));
        }
    }

    fn send_blocked_notification(&mut self, method: connection::AMQPMethod) {
        if self.supports_blocked_notify {
            method::send_method(&mut self.cx.output, 0, AMQPClass::Connection(method));
        }
    }

    fn schedule_tick(&mut self, now: Millis) {
        self.next_tick_at =
            now + if self.heartbeat == 0 { IDLE_TICK_INTERVAL } else { self.heartbeat / 2 };
    }

    /// Checks the ack and heartbeat timeouts, frees idle buffers, and sends a heartbeat if one is
    /// due.
    fn process_timers(&mut self, connection_io: &mut ConnectionIo) -> Result<(), CloseReason> {
        if self.cx.now >= self.cx.ack_deadline {
            self.cx.ack_deadline = NEVER;
            self.channels
                .values_mut()
                .try_for_each(|channel| channel.check_ack_timeout(&mut self.cx))?;
        }
        if self.cx.now < self.next_tick_at {
            return Ok(());
        }
        self.schedule_tick(self.cx.now);
        let TransferCounts { read, written } = mem::take(&mut self.bytes_since_tick);
        // While reads are paused, the absence of input must not count as missed heartbeats.
        let is_alive = read > 0 || self.is_input_paused() || !self.is_reading() && written > 0;
        self.ticks_without_input =
            if is_alive || self.heartbeat == 0 { 0 } else { self.ticks_without_input + 1 };
        if self.ticks_without_input >= MAX_TICKS_WITHOUT_INPUT {
            return Err(CloseReason::Aborted("missed heartbeats from the client".into()));
        }
        // A heartbeat frame is 8 bytes, so larger counts indicate other traffic.
        if read <= 16 && written <= 16 && self.cx.output.is_empty() {
            connection_io.free_read_buffer();
            (self.cx.output, self.cx.reader) = (Outgoing::default(), SegmentReader::default());
            (self.cx.batch, self.cx.entries) = Default::default();
        }
        if self.heartbeat > 0 && written <= 8 && self.cx.output.is_empty() {
            self.cx.output.heartbeat();
        }
        Ok(())
    }

    /// Requeues the unacked deliveries and deletes the exclusive queues.
    pub(super) fn release_resources(&mut self) {
        self.channels.values_mut().for_each(|channel| channel.unsubscribe_all());
        for (_, mut channel) in self.channels.drain() {
            channel.release_resources(&mut self.cx);
        }
        for queue in self.cx.exclusive_queues.drain(..).filter_map(|queue| queue.upgrade()) {
            queue.delete_if(|_| true);
        }
    }

    /// Ends the session, and returns the output that is not yet written.
    pub(super) fn into_output(mut self) -> Outgoing {
        mem::take(&mut self.cx.output)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.release_resources();
        self.cx.node.context.totals.lock().add(self.cx.totals);
    }
}
