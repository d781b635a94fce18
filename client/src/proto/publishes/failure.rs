//! Handles publishes that receive no confirm because their channel closes or their timeout expires.

use std::time::Instant;

use super::{InFlightWindow, PublishStage, Publishes};
use crate::{
    error::{Error, Outcome},
    proto::context::ConnectionContext,
};

/// The failure score at which a call or publish fails instead of being retried. The score increases
/// each time the operation is in flight when the connection or channel closes: by 1 for a transport
/// failure, and by more if the broker's close method implicates the operation.
pub(in crate::proto) const MAX_FAILURE_SCORE: u8 = 8;

impl Publishes {
    /// Adds `failure_score` to the oldest publish in flight, which may have caused the channel to
    /// close with `error`, and fails that publish at `MAX_FAILURE_SCORE`.
    pub(in crate::proto) fn add_failure_score(
        &mut self,
        error: &Error,
        failure_score: u8,
        context: &mut ConnectionContext,
    ) {
        if self.in_flight.count == 0 || failure_score == 0 {
            return;
        }
        // The first entry of `pending` is never settled, so if only one publish is in flight, it is
        // that entry.
        let (suspect_sequence, is_only_in_flight) =
            (self.first_sequence, self.in_flight.count == 1);
        let total_score =
            if self.failure_score.0 == suspect_sequence { self.failure_score.1 } else { 0 }
                + failure_score;
        if !is_only_in_flight || total_score < MAX_FAILURE_SCORE {
            // While other publishes are also in flight, the score increases only enough for the
            // publish to be resent on its own.
            self.failure_score = (
                suspect_sequence,
                if is_only_in_flight {
                    total_score
                } else {
                    total_score.min(MAX_FAILURE_SCORE / 2 - 1)
                },
            );
            if total_score >= MAX_FAILURE_SCORE / 2 {
                self.send_singly_until = self.send_singly_until.max(self.in_flight.next_to_send);
            }
            return;
        }
        let refusal = error.clone().with_outcome(if failure_score == MAX_FAILURE_SCORE {
            Outcome::Refused
        } else {
            Outcome::Unknown
        });
        let exchange = self.inspect_publish(suspect_sequence, |sent| sent.method.exchange.to_vec());
        self.settle(suspect_sequence, Some(&refusal), context);
        let mut bcc_end_sequence = 0;
        for sequence in suspect_sequence..self.next_sequence().min(self.send_singly_until) {
            let (has_same_exchange, has_bcc) = self
                .inspect_publish(sequence, |sent| {
                    (Some(sent.method.exchange) == exchange.as_deref(), sent.has_bcc())
                })
                .unwrap_or_default();
            // Each publish to the missing exchange would close the channel again.
            if has_same_exchange && error.code() == Some(404) {
                self.settle(sequence, Some(&refusal), context);
            } else if has_bcc {
                bcc_end_sequence = sequence + 1;
            }
        }
        (self.send_singly_until, self.window) = (bcc_end_sequence, Some(1));
        self.trim(context);
    }

    /// Handles the end of the channel session. The publishes in flight are queued again, or fail
    /// with `error` if `resend` is disabled.
    pub(in crate::proto) fn interrupt(&mut self, error: &Error, context: &mut ConnectionContext) {
        self.release_overdue(self.in_flight.next_to_send, context);
        for sequence in self.first_sequence..self.in_flight.next_to_send {
            if self.get_pending_mut(sequence).is_some_and(|publish| publish.is_cancelled) {
                self.settle(sequence, None, context);
            } else if !context.config.resend {
                self.abort(sequence, error, context);
            }
        }
        self.trim(context);
        self.in_flight =
            InFlightWindow { next_to_send: self.first_sequence, ..InFlightWindow::default() };
    }

    pub(in crate::proto) fn abort_all(&mut self, error: &Error, context: &mut ConnectionContext) {
        (self.first_sequence..self.next_sequence())
            .for_each(|sequence| self.abort(sequence, error, context));
        self.trim(context);
    }

    /// Assigns deadlines to new publishes, and fails those whose deadline is at or before `now`.
    /// Returns true if any failed.
    pub(in crate::proto) fn check_deadlines(
        &mut self,
        now: Instant,
        context: &mut ConnectionContext,
    ) -> bool {
        let (first_sequence, next_sequence) = (self.first_sequence, self.next_sequence());
        self.deadlines.retain(|(end_sequence, _)| *end_sequence > first_sequence);
        if self.deadlines.back().map_or(first_sequence, |(end_sequence, _)| *end_sequence)
            < next_sequence
        {
            self.deadlines.push_back((next_sequence, now + context.config.publish_timeout));
        }
        let expired_deadlines = self.deadlines.iter().take_while(|(_, deadline)| *deadline <= now);
        let mut expired: Vec<u64> = (first_sequence
            ..expired_deadlines.last().map_or(first_sequence, |(end_sequence, _)| *end_sequence))
            .collect();
        let expired_individual = self
            .individual_deadlines
            .extract_if(.., |(sequence, deadline)| *sequence < first_sequence || *deadline <= now);
        expired.extend(
            expired_individual
                .map(|(sequence, _)| sequence)
                .filter(|sequence| *sequence >= first_sequence),
        );
        expired.retain(|sequence| self.get_pending_mut(*sequence).is_some());
        if !expired.is_empty() {
            let error = context.create_timeout_error("the publish", context.config.publish_timeout);
            expired.iter().for_each(|sequence| self.stop_waiting(*sequence, Some(&error), context));
            context.notify_progress();
            self.trim(context);
        }
        !expired.is_empty()
    }

    /// Discards the publish `sequence`, so that it is not sent, resent or reported.
    pub(in crate::proto) fn withdraw(&mut self, sequence: u64, context: &mut ConnectionContext) {
        if let Some(publish) = self.get_pending_mut(sequence) {
            publish.waker = None;
            self.stop_waiting(sequence, None, context);
            self.trim(context);
        }
        let _discarded_result = self.errors.take(sequence);
    }

    /// Handles the drop of the future of the awaited publish `sequence`. The publish is not sent or
    /// resent, but if it is in flight, a flush still reports the broker's error.
    pub(in crate::proto) fn cancel(&mut self, sequence: u64, context: &mut ConnectionContext) {
        if sequence >= self.in_flight.next_to_send {
            self.withdraw(sequence, context);
        } else if let Some(publish) = self.get_pending_mut(sequence) {
            publish.is_cancelled = true;
        }
    }

    /// Stops waiting for the confirm of `sequence`, which may still arrive, and reports `error` if
    /// it is set.
    fn stop_waiting(
        &mut self,
        sequence: u64,
        error: Option<&Error>,
        context: &mut ConnectionContext,
    ) {
        let is_unprocessed = (self.in_flight.processed_end_sequence..self.in_flight.next_to_send)
            .contains(&sequence);
        match error {
            _ if is_unprocessed => {
                let error = error.map(|error| error.clone().with_outcome(Outcome::Unknown));
                self.complete_publish(sequence, error.as_ref(), PublishStage::Overdue, context);
            }
            Some(error) => self.abort(sequence, error, context),
            None => self.settle(sequence, None, context),
        }
    }

    /// Fails the publish `sequence`, which the broker has not confirmed, with `error`.
    pub(super) fn abort(&mut self, sequence: u64, error: &Error, context: &mut ConnectionContext) {
        let outcome =
            if sequence < self.sent_end_sequence { Outcome::Unknown } else { Outcome::NotSent };
        self.settle(sequence, Some(&error.clone().with_outcome(outcome)), context);
    }
}
