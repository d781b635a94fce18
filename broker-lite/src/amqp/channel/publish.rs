//! Assembles published messages from their frames, and routes them.

use std::sync::atomic::Ordering::Relaxed;

use leveret_wire::{ContentHeader, Frame, FrameKind, Return};

use super::{Channel, ConnectionContext};
use crate::{
    engine::{
        publish::{IncomingPublish, Publish, RoutingResult},
        vhost::Topology,
    },
    model::{
        error::Refusal,
        message::{Message, PartialMessage},
    },
    storage::CommitSequence,
};

const BASIC_CLASS_ID: u16 = 60;
/// The maximum total size of a connection's partially received bodies, in addition to one body of
/// `max_message_size`. The memory alarm cannot bound them, because a blocked connection could never
/// complete them.
const MAX_PARTIAL_BODY_BYTES: usize = 256 << 20;

/// The state of the message that is being received.
#[derive(Debug, Default)]
pub(super) struct IncomingMessage {
    expected_frame: ExpectedFrame,
    /// The exchange name, followed by the routing key.
    exchange_and_key: Vec<u8>,
    routing_key_offset: usize,
    mandatory: bool,
    /// `None` while the body of a refused message is skipped.
    partial_message: Option<PartialMessage>,
    body_size: usize,
}

impl IncomingMessage {
    #[inline]
    pub(super) fn take_partial_message(
        &mut self,
        cx: &mut ConnectionContext,
    ) -> Option<PartialMessage> {
        self.partial_message.take().inspect(|_| cx.partial_body_bytes -= self.body_size)
    }
}

/// The next frame that the channel expects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ExpectedFrame {
    #[default]
    Method,
    Header,
    /// A body frame, with the number of body bytes that remain.
    Body(u64),
}

impl Channel {
    #[inline]
    pub(crate) fn is_expecting_content(&self) -> bool {
        self.incoming.expected_frame != ExpectedFrame::Method
    }

    #[inline]
    pub(crate) fn check_no_content_expected(&self) -> Result<(), Refusal> {
        if self.is_expecting_content() { Err(self.unexpected_frame_error()) } else { Ok(()) }
    }

    fn unexpected_frame_error(&self) -> Refusal {
        Refusal::unexpected_frame(match self.incoming.expected_frame {
            ExpectedFrame::Header => {
                "expected content header for class 60, got non content header frame instead"
            }
            _ => "expected content body, got non content body frame instead",
        })
    }

    #[inline]
    pub(crate) fn on_publish(
        &mut self,
        publish: &leveret_wire::Publish<'_>,
    ) -> Result<(), Refusal> {
        if publish.immediate && !self.is_closing {
            return Err(Refusal::not_implemented("immediate=true"));
        }
        let incoming = &mut self.incoming;
        incoming.exchange_and_key.clear();
        incoming.exchange_and_key.extend_from_slice(publish.exchange);
        incoming.exchange_and_key.extend_from_slice(publish.routing_key);
        (incoming.routing_key_offset, incoming.mandatory) =
            (publish.exchange.len(), publish.mandatory);
        incoming.expected_frame = ExpectedFrame::Header;
        Ok(())
    }

    #[inline]
    pub(crate) fn on_content(
        &mut self,
        cx: &mut ConnectionContext,
        topology: &Topology,
        frame: Frame<'_>,
    ) -> Result<(), Refusal> {
        match (frame.kind, self.incoming.expected_frame) {
            (FrameKind::Header, ExpectedFrame::Header) => {
                self.on_header(cx, topology, frame.payload)?
            }
            (FrameKind::Body, ExpectedFrame::Body(remaining_bytes)) => {
                if !(1..=remaining_bytes).contains(&(frame.payload.len() as u64))
                    && cx.behavior().validates_body_frame_size
                {
                    return Err(Refusal::frame_error(if frame.payload.is_empty() {
                        "empty content body frame while content body is incomplete"
                    } else {
                        "content body frame exceeds remaining content size"
                    }));
                }
                let remaining_bytes =
                    remaining_bytes.checked_sub(frame.payload.len() as u64).ok_or_else(|| {
                        Refusal::unexpected_frame(
                            "the content body exceeds body_size in its header",
                        )
                    })?;
                self.expect_body_bytes(remaining_bytes);
                self.incoming
                    .partial_message
                    .iter_mut()
                    .for_each(|partial_message| partial_message.append_body(frame.payload));
            }
            _ => return Err(self.unexpected_frame_error()),
        }
        if !self.is_expecting_content()
            && let Some(partial_message) = self.incoming.take_partial_message(cx)
        {
            self.stage_publish(cx, topology, partial_message.into_message())?;
        }
        Ok(())
    }

    #[inline]
    fn expect_body_bytes(&mut self, remaining_bytes: u64) {
        self.incoming.expected_frame = if remaining_bytes == 0 {
            ExpectedFrame::Method
        } else {
            ExpectedFrame::Body(remaining_bytes)
        };
    }

    #[inline]
    fn on_header(
        &mut self,
        cx: &mut ConnectionContext,
        topology: &Topology,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let ContentHeader { class_id, body_size, properties } = ContentHeader::parse(payload)
            .map_err(|error| Refusal::frame_error(error.to_string()))?;
        // The weight field, which follows the class id, must be 0.
        if payload[2..4] != [0, 0] {
            return Err(self.unexpected_frame_error());
        }
        if class_id != BASIC_CLASS_ID {
            return Err(Refusal::unexpected_frame(format!(
                "expected content header for class 60, got one for class {class_id} instead"
            )));
        }
        self.expect_body_bytes(body_size);
        if self.is_closing {
            return Ok(());
        }
        let (exchange, routing_key) =
            self.incoming.exchange_and_key.split_at(self.incoming.routing_key_offset);
        let reply_queue =
            self.reply_source.map(|key| self.sources[key].queue.definition.name.as_str());
        let publish = IncomingPublish { exchange, routing_key, properties, body_size, reply_queue };
        let partial_message =
            publish.validate(&cx.vhost, topology, &cx.principal, &mut cx.permission_cache)?;
        // The validation has bounded `body_size` by `max_size`.
        let (body_size, max_size) = (body_size as usize, cx.node.context.config.max_message_size);
        if cx.partial_body_bytes + body_size > MAX_PARTIAL_BODY_BYTES + max_size {
            return Err(Refusal::precondition(format!(
                "the unfinished messages of this connection would take more than {} bytes",
                MAX_PARTIAL_BODY_BYTES + max_size
            )));
        }
        self.incoming.partial_message = Some(partial_message);
        self.incoming.body_size = body_size;
        cx.partial_body_bytes += body_size;
        Ok(())
    }

    #[inline]
    fn stage_publish(
        &mut self,
        cx: &mut ConnectionContext,
        topology: &Topology,
        message: Message,
    ) -> Result<(), Refusal> {
        let mandatory = self.incoming.mandatory;
        let publish =
            Publish::new(&cx.vhost, topology, &cx.principal, message, mandatory, &mut cx.totals)?;
        if let Some(transaction) = &mut self.transaction {
            return transaction.add_publish(&cx.node.context, publish.defer_until_commit()?);
        }
        let needs_confirm = self.confirms.is_some();
        cx.batch_channels.push(if needs_confirm { self.number } else { 0 });
        if needs_confirm && cx.node.faults.take_injected_nack() {
            cx.batch.stage_refused_message();
            return Ok(());
        }
        if let RoutingResult::Returned(message) =
            publish.stage_in_batch(&mut cx.batch, &mut cx.totals)?
        {
            self.return_message(cx, &message);
        }
        Ok(())
    }

    /// Sends `basic.return` for a mandatory message that has no route.
    pub(super) fn return_message(&self, cx: &mut ConnectionContext, message: &Message) {
        let (exchange, routing_key) = (message.exchange(), message.routing_key());
        let returned = Return { reply_code: 312, reply_text: b"NO_ROUTE", exchange, routing_key };
        if cx.output.returned(self.number, &returned).is_ok() {
            message.write_content(&mut cx.output, self.number, message.properties(), cx.frame_max);
        }
    }

    /// Sends the ready confirms. Returns whether more are pending, and the commit sequence that the
    /// next pending confirm waits for.
    pub(crate) fn send_confirms(
        &mut self,
        cx: &mut ConnectionContext,
    ) -> (bool, Option<CommitSequence>) {
        let Some(confirms) = &mut self.confirms else { return (false, None) };
        let (synced_sequence, has_store_failed) =
            cx.node.context.store.as_ref().map_or((0, false), |store| store.sync_progress());
        let commit_sequence = confirms.advance_to_synced(synced_sequence, has_store_failed);
        if !cx.node.faults.holds_confirms() {
            confirms.write_confirms(
                &mut cx.output,
                self.number,
                cx.node.faults.reorders_confirms(),
                &mut cx.totals,
            );
        }
        self.handle.status.unconfirmed.store(confirms.pending_count() as usize, Relaxed);
        (confirms.pending_count() > 0, commit_sequence)
    }
}
