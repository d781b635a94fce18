//! Processes the frames that have been read.
//!
//! Consecutive publishes, and consecutive acks, are batched and applied together. Any other frame
//! first applies the pending batch, so effects occur in frame order.

use bytes::{Buf, BytesMut};
use leveret_wire::{
    DecodeError, FRAME_OVERHEAD, Frame, FrameKind, Method,
    protocol::{AMQPClass, channel, connection},
};
use parking_lot::RwLockReadGuard;

use super::{
    CloseReason,
    body_admission::MAX_UNRESERVED_BYTES,
    session::{REPLY_WATERMARK, Session},
};
use crate::{
    amqp::{
        channel::{Channel, ChannelState},
        method::{self, MethodId},
    },
    engine::{
        queue::Settlement,
        vhost::{Topology, Vhost},
    },
    model::error::Refusal,
};

const BASIC_PUBLISH: MethodId = (60, 40);
const NO_METHOD: MethodId = (0, 0);

/// A lazily acquired read lock on the vhost's topology, which is held across consecutive publishes.
struct TopologyLock<'a> {
    vhost: &'a Vhost,
    guard: Option<RwLockReadGuard<'a, Topology>>,
}

fn parse_method_id(payload: &[u8]) -> MethodId {
    match *payload {
        [a, b, c, d, ..] => (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])),
        _ => NO_METHOD,
    }
}

fn to_frame_error(error: DecodeError) -> Refusal {
    Refusal::frame_error(error.to_string())
}

impl Session {
    pub(super) fn process_frames(&mut self, input: &mut BytesMut) -> Result<(), CloseReason> {
        let vhost = self.cx.vhost.clone();
        let mut topology_lock = TopologyLock { vhost: &vhost, guard: None };
        let (mut remaining, initial_unsent_bytes) = (&input[..], self.cx.unsent_bytes());
        // RabbitMQ applies `frame_max` to the payload alone, excluding the frame overhead.
        let frame_max = self.cx.frame_max + FRAME_OVERHEAD;
        let mut result = Ok(());
        while result.is_ok()
            && self.unsent_reply_bytes + (self.cx.unsent_bytes() - initial_unsent_bytes)
                < REPLY_WATERMARK
        {
            match Frame::parse(remaining, frame_max) {
                Ok(Some(frame)) => {
                    if frame.kind == FrameKind::Header && !self.admit_body(frame.payload) {
                        break;
                    }
                    if let Err((refusal, method_id)) = self.process_frame(frame, &mut topology_lock)
                    {
                        self.apply_publishes_and_acks(&mut topology_lock);
                        result = self.handle_refusal(frame.channel, refusal, method_id);
                    }
                    if self.is_blocked {
                        break;
                    }
                    remaining = &remaining[frame.size()..];
                    if self.is_closed {
                        result = Err(CloseReason::ClosedByClient);
                    }
                }
                Ok(None) => break,
                Err(error) => result = Err(CloseReason::Refused(to_frame_error(error), NO_METHOD)),
            }
        }
        self.apply_publishes_and_acks(&mut topology_lock);
        self.unsent_reply_bytes += self.cx.unsent_bytes() - initial_unsent_bytes;
        input.advance(input.len() - remaining.len());
        result
    }

    /// Returns whether the content header `payload` may be processed now. Otherwise reading pauses.
    #[inline]
    fn admit_body(&mut self, payload: &[u8]) -> bool {
        // The body size follows the class id and the weight.
        let size_bytes = payload.get(4..).and_then(<[u8]>::first_chunk);
        let body_size = size_bytes.map_or(0, |bytes| u64::from_be_bytes(*bytes));
        body_size <= MAX_UNRESERVED_BYTES || self.admit_large_body(body_size)
    }

    fn admit_large_body(&mut self, body_size: u64) -> bool {
        let context = &self.cx.node.context;
        // An oversized body is refused, and a pause would prevent a partial one from completing.
        if body_size > context.config.max_message_size as u64 || self.cx.partial_body_bytes > 0 {
            return true;
        }
        if context.resource_monitor.has_alarm() {
            self.block_publishing();
            return false;
        }
        self.body_admission.admit_body(&context.resource_monitor, body_size, self.cx.now)
    }

    /// Closes the channel `number`, or returns `Err` if `refusal` must close the connection.
    fn handle_refusal(
        &mut self,
        number: u16,
        refusal: Refusal,
        method_id: MethodId,
    ) -> Result<(), CloseReason> {
        self.send_confirms();
        match self.channels.get_mut(&number) {
            Some(channel) if !refusal.is_connection_error() => {
                channel.close_with_error(&mut self.cx, &refusal, method_id)
            }
            _ => return Err(CloseReason::Refused(refusal, method_id)),
        }
        Ok(())
    }

    #[inline]
    fn process_frame(
        &mut self,
        frame: Frame<'_>,
        topology_lock: &mut TopologyLock<'_>,
    ) -> Result<(), (Refusal, MethodId)> {
        let Frame { kind, channel: number, payload } = frame;
        match (kind, number) {
            (FrameKind::Method, _) => self.process_method(number, payload, topology_lock),
            (FrameKind::Heartbeat, _) if !payload.is_empty() => Err((
                Refusal::frame_error("a heartbeat frame must have an empty payload"),
                NO_METHOD,
            )),
            (FrameKind::Heartbeat, 0) => Ok(()),
            (FrameKind::Heartbeat, _) | (_, 0) => {
                let reason = format!("type {} on channel {number}", kind as u8);
                Err((Refusal::unexpected_frame(reason), NO_METHOD))
            }
            (FrameKind::Header | FrameKind::Body, _) => {
                self.apply_acks();
                let channel =
                    self.channels.get_mut(&number).filter(|channel| channel.is_expecting_content());
                let Some(channel) = channel else {
                    let reason = "expected method frame, got non method frame instead";
                    return Err((Refusal::unexpected_frame(reason), NO_METHOD));
                };
                let topology =
                    topology_lock.guard.get_or_insert_with(|| topology_lock.vhost.topology());
                channel
                    .on_content(&mut self.cx, topology, frame)
                    .map_err(|refusal| (refusal, BASIC_PUBLISH))?;
                if self.cx.batch.is_full() {
                    self.apply_publishes(topology_lock);
                }
                Ok(())
            }
        }
    }

    #[inline]
    fn process_method(
        &mut self,
        number: u16,
        payload: &[u8],
        topology_lock: &mut TopologyLock<'_>,
    ) -> Result<(), (Refusal, MethodId)> {
        let with_method_id = |refusal| (refusal, parse_method_id(payload));
        let method =
            Method::parse(payload).map_err(|error| with_method_id(to_frame_error(error)))?;
        if !matches!(method, Method::Publish(_)) {
            self.apply_publishes(topology_lock);
        }
        let settlement = match method {
            Method::Ack { tag, multiple } => Some((tag, multiple, Settlement::Ack)),
            Method::Nack { tag, multiple, requeue } => {
                Some((tag, multiple, Settlement::from_nack(requeue)))
            }
            Method::Reject { tag, requeue } => Some((tag, false, Settlement::from_reject(requeue))),
            _ => None,
        };
        if settlement.is_none() || self.settling_channel != Some(number) {
            self.apply_acks();
        }
        let Some(channel) = self.channels.get_mut(&number) else {
            return self.process_method_without_channel(number, method, parse_method_id(payload));
        };
        channel.check_no_content_expected().map_err(|refusal| (refusal, BASIC_PUBLISH))?;

        match (method, settlement) {
            (Method::Publish(_), _) if self.cx.node.context.resource_monitor.has_alarm() => {
                self.cx.node.context.check_store().map_err(with_method_id)?;
                self.block_publishing();
            }
            (Method::Publish(publish), _) => {
                channel.on_publish(&publish).map_err(with_method_id)?
            }
            (_, Some((tag, multiple, settlement))) => {
                self.settling_channel = Some(number);
                channel.on_settle(tag, multiple, settlement).map_err(with_method_id)?;
            }
            (method, None) => {
                if channel.on_method(&mut self.cx, method, payload).map_err(with_method_id)?
                    == ChannelState::Closed
                {
                    self.channels.remove(&number);
                }
            }
        }
        Ok(())
    }

    /// Handles a method on channel 0, or on a channel that is not open.
    fn process_method_without_channel(
        &mut self,
        number: u16,
        method: Method<'_>,
        method_id: MethodId,
    ) -> Result<(), (Refusal, MethodId)> {
        use connection::AMQPMethod::{Close, CloseOk, UpdateSecret, UpdateSecretOk};
        let channel_count = self.channels.len();
        let class = if let Method::Other(class) = method { Some(*class) } else { None };
        let reply = match (number, class) {
            (0, Some(AMQPClass::Connection(Close(_)))) => {
                self.send_confirms();
                self.release_resources();
                self.is_closed = true;
                AMQPClass::Connection(CloseOk(connection::CloseOk {}))
            }
            // RabbitMQ's internal user store also accepts any secret, because only tokens expire.
            (0, Some(AMQPClass::Connection(UpdateSecret(_)))) => {
                if self.cx.behavior().reauthorizes_consumers {
                    for channel in self.channels.values_mut() {
                        channel
                            .cancel_unauthorized_consumers(&mut self.cx)
                            .map_err(|refusal| (refusal, method_id))?;
                    }
                }
                AMQPClass::Connection(UpdateSecretOk(connection::UpdateSecretOk {}))
            }
            (0, _) => {
                let reason = "unexpected method in connection state running";
                return Err((Refusal::channel_error(reason), method_id));
            }
            _ if channel_count >= self.channel_max => {
                let reason = format!(
                    "number of channels opened ({channel_count}) has reached the negotiated \
                     channel_max ({channel_count})"
                );
                return Err((Refusal::not_allowed(reason), NO_METHOD));
            }
            (_, Some(AMQPClass::Channel(channel::AMQPMethod::Open(_)))) => {
                let channel =
                    Channel::open(&mut self.cx, number).map_err(|refusal| (refusal, NO_METHOD))?;
                self.channels.insert(number, Box::new(channel));
                AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {}))
            }
            _ => return Err((Refusal::channel_error("expected 'channel.open'"), method_id)),
        };
        method::send_method(&mut self.cx.output, number, reply);
        Ok(())
    }

    fn apply_publishes_and_acks(&mut self, topology_lock: &mut TopologyLock<'_>) {
        self.apply_publishes(topology_lock);
        self.apply_acks();
    }

    #[inline]
    fn apply_publishes(&mut self, topology_lock: &mut TopologyLock<'_>) {
        topology_lock.guard = None;
        if !self.cx.batch.is_empty() {
            self.cx.enqueue_batch(&mut self.channels);
        }
    }

    #[inline]
    fn apply_acks(&mut self) {
        if let Some(channel) =
            self.settling_channel.take().and_then(|number| self.channels.get_mut(&number))
        {
            channel.apply_settlements();
        }
    }
}
