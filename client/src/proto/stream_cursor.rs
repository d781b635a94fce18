//! Resumes a stream consumer without skipping a message, or detects that this is impossible.
//!
//! RabbitMQ silently advances an offset that retention has removed, and waits for an offset that a
//! recreated stream has not reached. A consumer therefore resumes at a message that must still
//! exist, and verifies that message. No decision depends on the client's system clock being
//! correct.

use std::time::{Duration, Instant};

use leveret_wire::Value;

use super::{acks::DeliveryOrigin, time::Now};
use crate::{
    envelope::Envelope,
    model::{Arguments, QueueKind, STREAM_OFFSET},
};

const STREAM_FILTER: &str = "x-stream-filter";

/// How long the broker may take to deliver a message that is expected to exist.
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// The initial allowance for the time between computing an age and the broker applying it.
const MIN_AGE_MARGIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
enum StreamStatus {
    /// The queue type is not known, and nothing has been delivered.
    Unknown,
    /// Deliveries have an offset header, which may have been copied from a stream.
    Likely,
    Stream,
    NotStream,
}

/// Where the next `basic.consume` resumes.
enum Position {
    /// Nothing has been delivered, and the consumer started at a point in time.
    StartTime,
    /// Nothing has been delivered, and this offset is next.
    Offset(u64),
    /// The consumer can continue at `next_offset` if the stream's oldest message has an offset of
    /// at most `probe_offset`. Offsets have gaps, so no particular message is requested.
    Probe { probe_offset: u64, next_offset: u64 },
    /// The last delivery, and its offset.
    After(u64, Envelope),
}

/// The action to take for a delivery.
pub(super) enum DeliveryAction {
    Yield(DeliveryOrigin),
    /// The delivery was requested only to verify the position.
    Discard,
    /// Discard the delivery, cancel the consumer, and consume again from the new position.
    Restart,
    /// The consumer cannot continue, for this reason.
    Fail(String),
}

/// One consumer's position in its queue, if that is a stream.
pub(super) struct StreamCursor {
    status: StreamStatus,
    position: Position,
    /// When the first `basic.consume` was sent.
    started_at: Option<Now>,
    /// Whether the consumer has resumed, so that its next delivery must be checked against `position`.
    needs_check: bool,
    check_deadline: Option<Instant>,
    age_margin: Duration,
    /// When the age in the pending `basic.consume` was computed.
    age_computed_at: Option<Instant>,
}

impl StreamCursor {
    /// Creates the cursor for a consumer with `arguments`. `kind` is the queue type, if it is known.
    pub(super) fn new(kind: Option<QueueKind>, arguments: &Arguments) -> Self {
        let start = arguments.get(STREAM_OFFSET);
        let status = match kind {
            _ if start.is_some() => StreamStatus::Stream,
            Some(QueueKind::Stream) => StreamStatus::Stream,
            Some(_) => StreamStatus::NotStream,
            None => StreamStatus::Unknown,
        };
        let position = match start {
            None | Some(Value::Timestamp(_)) => Position::StartTime,
            // A filter can exclude the last chunk, so receiving nothing does not prove that the
            // stream is empty.
            Some(name)
                if name.as_str() == Some("last") && arguments.get(STREAM_FILTER).is_some() =>
            {
                Position::StartTime
            }
            // These offsets deliver immediately, unless the stream is empty.
            Some(name) if matches!(name.as_str(), Some("first" | "last")) => Position::Offset(0),
            Some(offset) => offset.as_i64().map_or(Position::StartTime, |offset| {
                Position::Offset(offset.try_into().unwrap_or(0))
            }),
        };
        Self {
            status,
            position,
            started_at: None,
            needs_check: false,
            check_deadline: None,
            age_margin: MIN_AGE_MARGIN,
            age_computed_at: None,
        }
    }

    /// Records that the first `basic.consume` is sent at `now`.
    pub(super) fn on_start(&mut self, now: Now) {
        self.started_at = Some(now);
    }

    /// Changes `arguments` so that a `basic.consume` that is sent at `now` resumes the consumer.
    pub(super) fn set_resume_arguments(&mut self, arguments: &mut Arguments, now: Now) {
        self.needs_check = self.status != StreamStatus::NotStream;
        (self.check_deadline, self.age_computed_at) = (None, None);
        match &self.position {
            _ if !self.needs_check => {}
            Position::Offset(offset) | Position::After(offset, _) => {
                arguments.set(STREAM_OFFSET, offset)
            }
            Position::Probe { .. } => {
                arguments.remove(STREAM_FILTER);
                arguments.set(STREAM_OFFSET, "first");
            }
            Position::StartTime
                if matches!(arguments.get(STREAM_OFFSET), Some(Value::Timestamp(_))) => {}
            // The broker subtracts an age from its own clock.
            Position::StartTime => {
                // The monotonic clock stops while the machine is suspended.
                let start = self.started_at.unwrap_or(now);
                let system_elapsed =
                    now.system_time.duration_since(start.system_time).unwrap_or_default();
                let elapsed = (now.instant - start.instant).max(system_elapsed);
                let initial_seconds =
                    arguments.get_str(STREAM_OFFSET).and_then(parse_age).unwrap_or(0);
                let seconds =
                    initial_seconds.saturating_add((elapsed + self.age_margin).as_secs() + 1);
                arguments.set(STREAM_OFFSET, format!("{seconds}s"));
                self.age_computed_at = Some(now.instant);
            }
        }
    }

    /// Handles `basic.consume-ok`. Returns false if the consumer must be restarted, because the
    /// broker may have applied its age too late.
    pub(super) fn on_consume_ok(&mut self, now: Instant) -> bool {
        if self.needs_check && matches!(self.position, Position::Probe { .. } | Position::After(..))
        {
            self.check_deadline = Some(now + CHECK_TIMEOUT);
        }
        if self.needs_check {
            // Other queue types refuse an offset.
            self.status = StreamStatus::Stream;
        }
        let latency =
            self.age_computed_at.take().map_or(Duration::ZERO, |computed_at| now - computed_at);
        let is_in_time = latency <= self.age_margin;
        self.age_margin = if is_in_time { MIN_AGE_MARGIN } else { 2 * latency };
        is_in_time
    }

    /// Whether it is still unknown if the queue is a stream.
    pub(super) fn has_unknown_queue_type(&self) -> bool {
        matches!(self.status, StreamStatus::Unknown | StreamStatus::Likely)
    }

    /// Whether an offset is sent without knowing that the queue is a stream.
    pub(super) fn is_offset_speculative(&self) -> bool {
        self.needs_check && self.has_unknown_queue_type()
    }

    /// Records that the broker refused the offset, so the queue is not a stream.
    pub(super) fn on_offset_refused(&mut self) {
        (self.status, self.needs_check) = (StreamStatus::NotStream, false);
    }

    /// The deadline by which the message that is being verified must arrive.
    pub(super) fn check_deadline(&self) -> Option<Instant> {
        self.check_deadline
    }

    /// Records the offset of `envelope`, after checking it if it is the first since a resume.
    #[inline]
    pub(super) fn on_delivery(&mut self, envelope: &Envelope) -> DeliveryAction {
        if self.status == StreamStatus::NotStream {
            return DeliveryAction::Yield(DeliveryOrigin::Queue);
        }
        let offset = envelope.stream_offset();
        if self.status == StreamStatus::Unknown {
            self.status =
                if offset.is_some() { StreamStatus::Likely } else { StreamStatus::NotStream };
        }
        if let Some(offset) = offset {
            if std::mem::take(&mut self.needs_check)
                && let Some(action) = self.check_first_delivery(offset, envelope)
            {
                return action;
            }
            self.position = Position::After(offset, envelope.clone());
        }
        DeliveryAction::Yield(match self.status {
            StreamStatus::Stream => DeliveryOrigin::Stream,
            StreamStatus::Likely => DeliveryOrigin::MaybeStream,
            StreamStatus::Unknown | StreamStatus::NotStream => DeliveryOrigin::Queue,
        })
    }

    /// Returns `None` if the delivery at `offset` is the next one to yield.
    #[cold]
    fn check_first_delivery(&mut self, offset: u64, envelope: &Envelope) -> Option<DeliveryAction> {
        self.check_deadline = None;
        let create_retention_failure = |offset| {
            DeliveryAction::Fail(format!(
                "retention has removed unread messages before offset {offset}"
            ))
        };
        self.position = match self.position {
            Position::After(last_offset, ref last_envelope) => {
                let is_same_message = last_envelope.body() == envelope.body()
                    && last_envelope.properties().message_id()
                        == envelope.properties().message_id();
                return match offset.checked_sub(last_offset) {
                    Some(0) if is_same_message => Some(DeliveryAction::Discard),
                    Some(1) => None,
                    Some(2..) => Some(create_retention_failure(offset)),
                    _ => Some(DeliveryAction::Fail(format!(
                        "the message at offset {last_offset} has changed, so the stream was recreated"
                    ))),
                };
            }
            Position::Probe { probe_offset, .. } if offset > probe_offset => {
                return Some(create_retention_failure(offset));
            }
            Position::Probe { next_offset, .. } => Position::Offset(next_offset),
            Position::Offset(expected) if offset <= expected => return None,
            Position::Offset(probe_offset) => Position::Probe { probe_offset, next_offset: offset },
            // If an older message still exists, retention has removed no newer one.
            Position::StartTime => {
                Position::Probe { probe_offset: offset.checked_sub(1)?, next_offset: offset }
            }
        };
        Some(DeliveryAction::Restart)
    }
}

/// Parses an age such as `2h` into seconds, with RabbitMQ's units.
fn parse_age(text: &str) -> Option<u64> {
    const DAY: u64 = 86_400;
    let units = [('Y', 365 * DAY), ('M', 30 * DAY), ('D', DAY), ('h', 3600), ('m', 60), ('s', 1)];
    units.into_iter().find_map(|(unit, seconds)| {
        text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(seconds)
    })
}
