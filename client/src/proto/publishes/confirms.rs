//! Matches the broker's confirms and returns to the publishes in flight.

use super::{Publishes, sent::SentPublish};
use crate::{envelope::Envelope, error::Error, proto::context::ConnectionContext};

impl Publishes {
    /// Handles `basic.ack` for `tag`, or `basic.nack` if `nack_error` is set.
    pub(in crate::proto) fn on_confirm(
        &mut self,
        tag: u64,
        multiple: bool,
        nack_error: Option<&Error>,
        context: &mut ConnectionContext,
    ) {
        let tag = if multiple && tag == 0 { self.in_flight.last_tag } else { tag };
        let Some(run) = self.in_flight.runs.iter().rev().find(|run| run.tag <= tag) else { return };
        let last_sequence = run.sequences.start.saturating_add(tag - run.tag);
        if last_sequence >= run.sequences.end {
            return;
        }
        let previous_count = self.in_flight.count;
        for sequence in
            self.first_sequence.max(if multiple { 0 } else { last_sequence })..=last_sequence
        {
            self.settle(sequence, nack_error, context);
        }
        let settled_count = previous_count - self.in_flight.count;
        self.release_overdue(last_sequence + 1, context);
        self.window = self.window.map(|window| window.saturating_add(settled_count));
        if nack_error.is_none() {
            context.effects.confirmed_count += settled_count;
        }
        self.trim(context);
    }

    /// Fails the publish that matches the `returned` message with `error`.
    pub(in crate::proto) fn on_return(
        &mut self,
        returned: &Envelope,
        error: &Error,
        context: &mut ConnectionContext,
    ) {
        let mut matched_sequence = None;
        for sequence in self.first_sequence.max(self.in_flight.next_return_sequence)
            ..self.in_flight.next_to_send
        {
            let compare_with_returned = |sent: &SentPublish<'_>| {
                sent.has_route_and_body_of(returned).then(|| sent.has_properties_of(returned))
            };
            match self.inspect_publish(sequence, compare_with_returned).flatten() {
                Some(true) => {
                    matched_sequence = Some(sequence);
                    break;
                }
                // Fall back to a match of route and body, because a broker plugin may have changed
                // the properties.
                Some(false) => matched_sequence = matched_sequence.or(Some(sequence)),
                None => {}
            }
        }
        if let Some(sequence) = matched_sequence {
            self.in_flight.next_return_sequence = sequence + 1;
            self.settle(sequence, Some(error), context);
            self.trim(context);
        }
    }
}
