//! Tracks a channel's publishes from submission to confirm, across any number of reconnects.
//!
//! Each publish is identified by a sequence number, which is never reset. The broker's delivery
//! tags restart in each channel session, and `InFlightWindow` maps them to sequence numbers.

mod confirms;
pub(super) mod errors;
pub(super) mod failure;
mod log;
mod sent;

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Poll, Waker},
    time::Instant,
};

use leveret_wire::{Body, CHAIN_FROM, Outgoing, Properties, Publish};

use self::{
    errors::{PublishErrors, PublisherId},
    log::PublishLog,
    sent::{SentPublish, flatten_frames},
};
use super::{context::ConnectionContext, effects::PendingEffects};
use crate::{
    error::{Error, Result},
    model::MessageIdGenerator,
};

/// While connected, publishers wait when this many bytes are unsent, so that the encoded bytes are
/// still in the CPU cache when they are written.
const MAX_UNSENT_BYTES: u64 = 512 * 1024;

/// Deferred publishes are written once there are this many.
const FULL_WRITE_PUBLISH_COUNT: u64 = 512;
/// Deferred publishes are written once their total size reaches this many bytes.
const FULL_WRITE_BYTES: u64 = 256 * 1024;

/// A message to encode.
pub(crate) struct PublishRequest<'a> {
    pub(crate) method: Publish<'a>,
    pub(crate) properties: Properties<'a>,
    pub(crate) body: Body<'a>,
    /// The deadline, if the publish has already spent part of its timeout waiting for buffer
    /// capacity.
    pub(crate) deadline: Option<Instant>,
    /// The waker of the task that awaits the confirm. `None` if the publish is pipelined.
    pub(crate) waiter: Option<&'a Waker>,
    pub(crate) publisher: PublisherId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PublishStage {
    Pending,
    /// The caller has received a timeout error, but the broker may still return or refuse the
    /// publish, and that must not be attributed to another publish.
    Overdue,
    Settled,
}

struct PendingPublish {
    /// The log offset at which the frames of this publish end.
    end_offset: u64,
    waker: Option<Waker>,
    stage: PublishStage,
    /// Whether the `Confirm` of this publish still exists.
    has_confirm: bool,
    /// Whether the caller dropped the publish after it was sent, so that it must not be resent.
    is_cancelled: bool,
    publisher: PublisherId,
}

/// Consecutive publishes that were sent with consecutive delivery tags, starting at `tag`.
struct TagRun {
    tag: u64,
    sequences: Range<u64>,
}

/// The publishes that were sent in the current channel session.
#[derive(Default)]
struct InFlightWindow {
    runs: VecDeque<TagRun>,
    last_tag: u64,
    /// The sequence number of the next publish to send.
    next_to_send: u64,
    /// The number of publishes that are sent and not settled.
    count: u64,
    /// Returns arrive in publish order, so the next return is for this sequence number or a later
    /// one.
    next_return_sequence: u64,
    /// The broker has processed every publish before this sequence number.
    processed_end_sequence: u64,
    overdue_count: usize,
}

#[derive(Default)]
pub(super) struct Publishes {
    log: PublishLog,
    message_ids: MessageIdGenerator,
    pending: VecDeque<PendingPublish>,
    /// The sequence number of the first entry of `pending`.
    first_sequence: u64,
    /// The log offset of the first entry of `pending`.
    start_offset: u64,
    in_flight: InFlightWindow,
    /// The publishes before this sequence number have been sent at least once.
    sent_end_sequence: u64,
    /// The publishes before this sequence number are sent one at a time, so that a return or
    /// refusal identifies exactly one publish.
    send_singly_until: u64,
    /// The maximum number of publishes in flight after a refusal. It increases with each confirm.
    window: Option<u64>,
    /// The sequence number of the oldest publish, and its failure score.
    failure_score: (u64, u8),
    /// The largest `frame_max` with which any publish in the log was encoded.
    encoded_frame_max: usize,
    /// Sequence numbers, each with the deadline of all publishes before it.
    deadlines: VecDeque<(u64, Instant)>,
    /// The sequence numbers and deadlines of the publishes that set `PublishRequest::deadline`.
    individual_deadlines: Vec<(u64, Instant)>,
    pub(super) errors: PublishErrors,
    /// No publish before this sequence number has an error to report. A `Confirm` reads this value
    /// without the lock.
    pub(super) confirmed_before: Arc<AtomicU64>,
}

impl Publishes {
    pub(super) fn is_empty(&self) -> bool {
        self.is_settled_before(self.next_sequence())
    }

    #[inline]
    pub(super) fn next_sequence(&self) -> u64 {
        self.first_sequence + self.pending.len() as u64
    }

    /// The sequence numbers of the publishes that a new channel session would send.
    pub(super) fn iter_pending_sequences(&self) -> impl Iterator<Item = u64> {
        (self.first_sequence..)
            .zip(&self.pending)
            .filter(|(_, publish)| publish.stage == PublishStage::Pending)
            .map(|(sequence, _)| sequence)
    }

    /// Whether every publish before `sequence` has been sent in the current session.
    pub(super) fn is_sent_before(&self, sequence: u64) -> bool {
        self.in_flight.next_to_send >= sequence
    }

    /// Whether every publish before `sequence` is settled or overdue.
    pub(super) fn is_settled_before(&self, sequence: u64) -> bool {
        self.pending
            .iter()
            .take(sequence.saturating_sub(self.first_sequence) as usize)
            .all(|publish| publish.stage != PublishStage::Pending)
    }

    #[inline]
    pub(super) fn has_capacity(&self, is_connected: bool, context: &ConnectionContext) -> bool {
        self.pending.len() < context.config.max_in_flight
            && context.unsettled_bytes < context.config.buffer_size
            && (!is_connected || self.unsent_bytes() < MAX_UNSENT_BYTES)
    }

    #[inline]
    pub(super) fn has_full_write(&self) -> bool {
        self.next_sequence() - self.in_flight.next_to_send >= FULL_WRITE_PUBLISH_COUNT
            || self.unsent_bytes() >= FULL_WRITE_BYTES
    }

    #[inline]
    fn unsent_bytes(&self) -> u64 {
        self.log.end_offset() - self.get_offset(self.in_flight.next_to_send)
    }

    /// Encodes `publish_request` into the log, and returns its sequence number.
    #[inline]
    pub(super) fn push(
        &mut self,
        channel: u16,
        publish_request: &PublishRequest<'_>,
        has_confirm: bool,
        context: &mut ConnectionContext,
    ) -> Result<u64> {
        let properties = publish_request.properties.as_bytes();
        Outgoing::check_properties(properties, context.frame_max)?;
        let copied_bytes = match publish_request.body {
            Body::Shared(bytes) if bytes.len() >= CHAIN_FROM => 0,
            body => body.as_ref().len(),
        };
        let start_offset = self.log.end_offset();
        // Reserve extra capacity for the frame overhead of a body that spans many frames.
        let output = self.log.reserve_output(
            copied_bytes + copied_bytes / 512 + properties.len() + 192,
            &mut context.buffer_pool,
        );
        if let Err(error) = output.publish(channel, &publish_request.method) {
            // An idle channel must not retain the reserved capacity.
            self.log.trim(self.start_offset);
            return Err(error.into());
        }
        let sequence = self.first_sequence + self.pending.len() as u64;
        if has_confirm {
            let message_id = self.message_ids.format_id(sequence);
            output.content_with_default_id(
                channel,
                publish_request.properties,
                message_id,
                publish_request.body,
                context.frame_max,
            );
        } else {
            output.content(channel, properties, publish_request.body, context.frame_max);
        }

        let (end_offset, publisher) = (self.log.end_offset(), publish_request.publisher);
        self.errors.register_publisher(publisher);
        let waker = publish_request.waiter.filter(|_| has_confirm).cloned();
        self.pending.push_back(PendingPublish {
            end_offset,
            waker,
            stage: PublishStage::Pending,
            has_confirm,
            is_cancelled: false,
            publisher,
        });
        self.encoded_frame_max = self.encoded_frame_max.max(context.frame_max);
        context.unsettled_bytes += (end_offset - start_offset) as usize;
        // The broker strips the BCC header from a returned message, so the return cannot be
        // distinguished from adjacent publishes.
        if has_confirm
            && publish_request.method.mandatory
            && publish_request.properties.headers().get("BCC").is_some()
        {
            self.send_singly_until = sequence + 1;
        }
        if let Some(deadline) = publish_request.deadline {
            self.individual_deadlines.push((sequence, deadline));
        }
        Ok(sequence)
    }

    /// Appends the sendable publishes before `end_sequence` to `output`. If `has_confirms` is
    /// false, sending a publish also settles it.
    pub(super) fn send(
        &mut self,
        channel: u16,
        end_sequence: u64,
        has_confirms: bool,
        output: &mut Outgoing,
        context: &mut ConnectionContext,
    ) {
        let window = if self.first_sequence < self.send_singly_until {
            1
        } else {
            self.window.unwrap_or(u64::MAX)
        };
        while self.in_flight.next_to_send < end_sequence && self.in_flight.count < window {
            let start_sequence = self.in_flight.next_to_send;
            let needs_reframe = self.encoded_frame_max > context.frame_max;
            let max_count = if needs_reframe {
                1
            } else {
                (end_sequence - start_sequence).min(window - self.in_flight.count)
            };
            let pending_publishes = self
                .pending
                .range(self.get_index(start_sequence)..)
                .take_while(|publish| publish.stage == PublishStage::Pending);
            let run = start_sequence
                ..start_sequence + pending_publishes.take(max_count as usize).count() as u64;
            if run.is_empty() {
                self.in_flight.next_to_send += 1;
                continue;
            }
            if !needs_reframe {
                self.log.read(self.get_offset(run.start)..self.get_offset(run.end), output);
            } else if let Some(Err(error)) = self.inspect_publish(start_sequence, |sent| {
                sent.reframe(channel, context.frame_max, output)
            }) {
                self.abort(start_sequence, &error, context);
                continue;
            }
            self.mark_range_sent(run.clone());
            if !has_confirms {
                run.for_each(|sequence| self.settle(sequence, None, context));
            }
            context.notify_progress();
        }
        self.trim(context);
    }

    fn mark_range_sent(&mut self, sequences: Range<u64>) {
        let in_flight = &mut self.in_flight;
        let (tag, count) = (in_flight.last_tag + 1, sequences.end - sequences.start);
        in_flight.last_tag += count;
        in_flight.count += count;
        in_flight.next_to_send = sequences.end;
        self.sent_end_sequence = self.sent_end_sequence.max(sequences.end);
        match in_flight.runs.back_mut() {
            Some(run) if run.sequences.end == sequences.start => run.sequences.end = sequences.end,
            _ => in_flight.runs.push_back(TagRun { tag, sequences }),
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, sequence: u64, waker: &Waker) -> Poll<Result<()>> {
        match self.get_pending_mut(sequence) {
            Some(PendingPublish { waker: Some(old_waker), .. }) => old_waker.clone_from(waker),
            Some(publish) => publish.waker = Some(waker.clone()),
            None => return Poll::Ready(self.errors.take(sequence)),
        }
        Poll::Pending
    }

    /// Handles the drop of the `Confirm` for `sequence`.
    #[inline]
    pub(super) fn abandon(&mut self, sequence: u64, effects: &mut PendingEffects) {
        match self.get_pending_mut(sequence) {
            Some(publish) => (publish.has_confirm, publish.waker) = (false, None),
            None => self.errors.abandon(sequence, effects),
        }
    }

    #[inline]
    fn settle(&mut self, sequence: u64, failure: Option<&Error>, context: &mut ConnectionContext) {
        let Some(publish) = self.get_unsettled_mut(sequence) else { return };
        if publish.stage == PublishStage::Overdue {
            publish.stage = PublishStage::Settled;
            self.in_flight.overdue_count -= 1;
        }
        self.complete_publish(sequence, failure, PublishStage::Settled, context);
        self.in_flight.count -= u64::from(sequence < self.in_flight.next_to_send);
    }

    /// Moves the pending publish `sequence` to `stage`, and reports `failure` or success to its
    /// caller.
    #[inline]
    fn complete_publish(
        &mut self,
        sequence: u64,
        failure: Option<&Error>,
        stage: PublishStage,
        context: &mut ConnectionContext,
    ) {
        let Some(publish) = self.get_pending_mut(sequence) else { return };
        publish.stage = stage;
        let (waker, has_confirm, publisher) =
            (publish.waker.take(), publish.has_confirm, publish.publisher);
        match failure {
            Some(error) if has_confirm => {
                self.errors.hold_error(sequence, error.clone(), publisher, waker.is_some())
            }
            Some(error) => self.errors.add_unawaited(error, Some(publisher), &mut context.effects),
            None => {}
        }
        self.in_flight.overdue_count += usize::from(stage == PublishStage::Overdue);
        context.effects.add_task_waker(waker);
    }

    /// Settles the overdue publishes before `end_sequence`, which the broker can no longer return
    /// or refuse.
    fn release_overdue(&mut self, end_sequence: u64, context: &mut ConnectionContext) {
        let unprocessed =
            self.in_flight.processed_end_sequence.max(self.first_sequence)..end_sequence;
        self.in_flight.processed_end_sequence =
            self.in_flight.processed_end_sequence.max(end_sequence);
        if self.in_flight.overdue_count > 0 {
            for sequence in unprocessed {
                if self.get_pending_mut(sequence).is_none() {
                    self.settle(sequence, None, context);
                }
            }
        }
    }

    /// Frees the settled publishes at the front of `pending`.
    #[inline]
    fn trim(&mut self, context: &mut ConnectionContext) {
        if self.pending.front().is_some_and(|publish| publish.stage == PublishStage::Settled) {
            self.trim_settled(context);
        }
    }

    fn trim_settled(&mut self, context: &mut ConnectionContext) {
        let previous_offset = self.start_offset;
        while let Some(publish) =
            self.pending.pop_front_if(|publish| publish.stage == PublishStage::Settled)
        {
            (self.first_sequence, self.start_offset) =
                (self.first_sequence + 1, publish.end_offset);
        }
        context.unsettled_bytes -= (self.start_offset - previous_offset) as usize;
        context.notify_progress();
        let first_failure = self.errors.first_held_sequence().unwrap_or(u64::MAX);
        self.confirmed_before.store(self.first_sequence.min(first_failure), Ordering::Release);
        self.log.trim(self.start_offset);
        self.in_flight.next_to_send = self.in_flight.next_to_send.max(self.first_sequence);
        while self
            .in_flight
            .runs
            .front()
            .is_some_and(|run| run.sequences.end <= self.first_sequence)
        {
            self.in_flight.runs.pop_front();
        }
        if self.pending.is_empty() {
            self.encoded_frame_max = 0;
        }
    }

    /// Decodes the publish `sequence` and passes it to `inspector`. Returns `None` if the publish
    /// is settled.
    fn inspect_publish<T>(
        &mut self,
        sequence: u64,
        inspector: impl FnOnce(&SentPublish<'_>) -> T,
    ) -> Option<T> {
        self.get_unsettled_mut(sequence)?;
        let mut frames = Outgoing::default();
        self.log.read(self.get_offset(sequence)..self.get_offset(sequence + 1), &mut frames);
        SentPublish::parse(&flatten_frames(frames)).as_ref().map(inspector)
    }

    #[inline]
    fn get_unsettled_mut(&mut self, sequence: u64) -> Option<&mut PendingPublish> {
        self.pending
            .get_mut(sequence.checked_sub(self.first_sequence)? as usize)
            .filter(|publish| publish.stage != PublishStage::Settled)
    }

    #[inline]
    fn get_pending_mut(&mut self, sequence: u64) -> Option<&mut PendingPublish> {
        self.get_unsettled_mut(sequence).filter(|publish| publish.stage == PublishStage::Pending)
    }

    #[inline]
    fn get_index(&self, sequence: u64) -> usize {
        (sequence - self.first_sequence) as usize
    }

    /// The log offset at which the publish `sequence` starts.
    #[inline]
    fn get_offset(&self, sequence: u64) -> u64 {
        self.get_index(sequence)
            .checked_sub(1)
            .map_or(self.start_offset, |previous_index| self.pending[previous_index].end_offset)
    }
}
