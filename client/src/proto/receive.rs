//! Dispatches each decoded message from the broker to its channel or to the connection.

use leveret_wire::protocol::{AMQPClass, basic, channel, connection};

use super::{
    channel::{ChannelLifecycle, failure::CloseCause},
    connection::{ConnectionPhase, ConnectionState},
    decoder::{ContentKind, Decoder, InboundMessage},
    time::Now,
};
use crate::{
    error::{Error, Result},
    model::Event,
};

const CONNECTION_FORCED: u16 = 320;

impl ConnectionState {
    /// Handles every message that `decoder` has decoded by `now`. An error ends the TCP connection.
    pub(crate) fn receive(&mut self, decoder: &mut Decoder, now: Now) -> Result<()> {
        self.context.now = now;
        decoder
            .drain_messages()
            .try_for_each(|(channel_number, inbound)| self.receive_message(channel_number, inbound))
    }

    #[inline]
    fn receive_message(&mut self, channel_number: u16, inbound: InboundMessage) -> Result<()> {
        let Some(key) = usize::from(channel_number).checked_sub(1) else {
            return self.receive_on_connection(inbound);
        };
        // A frame may arrive after its channel has been removed.
        let Some(channel) = self.channels.get_mut(key) else { return Ok(()) };
        let is_delivery_or_confirm = matches!(
            inbound,
            InboundMessage::Content(ContentKind::Deliver(_), _) | InboundMessage::Confirm { .. }
        );
        let context = &mut self.context;
        match inbound {
            InboundMessage::Content(ContentKind::Deliver(tag), envelope) => {
                channel.on_deliver(tag, envelope, context)
            }
            InboundMessage::Content(ContentKind::Get(tag), envelope) => {
                channel.on_get(tag, envelope, context)?
            }
            InboundMessage::Content(ContentKind::Return(code), envelope) => {
                channel.on_return(code, envelope, context)
            }
            InboundMessage::Confirm { tag, multiple, ack } => {
                channel.on_confirm(tag, multiple, ack, context);
                if !channel.is_waiting_for_confirms() {
                    return Ok(());
                }
            }
            InboundMessage::Method(method) => match *method {
                AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                    let error =
                        Error::refused("channel", close.reply_code, close.reply_text.as_str());
                    channel.interrupt(
                        &error,
                        CloseCause::Channel(close.class_id, close.method_id),
                        context,
                    );
                    let response = channel::AMQPMethod::CloseOk(channel::CloseOk {});
                    self.pending_methods.push((channel_number, AMQPClass::Channel(response)));
                    self.restore_channel(key, &error);
                }
                AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active })) => {
                    channel.on_flow(active);
                    let response = channel::AMQPMethod::FlowOk(channel::FlowOk { active });
                    self.pending_methods.push((channel_number, AMQPClass::Channel(response)));
                }
                AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)) => {
                    channel.on_cancel(cancel.consumer_tag.as_str(), context);
                }
                response => channel.on_response(&response, context)?,
            },
        }
        let is_deferred = is_delivery_or_confirm
            && self.coalescer.is_coalescing()
            && matches!(self.channels[key].lifecycle, ChannelLifecycle::Open);
        self.mark_channel_dirty_or_defer(key, is_deferred);
        Ok(())
    }

    fn receive_on_connection(&mut self, inbound: InboundMessage) -> Result<()> {
        use connection::AMQPMethod as Connection;
        let InboundMessage::Method(method) = inbound else {
            return Err(Error::protocol("received content or a confirm on channel 0"));
        };
        match *method {
            AMQPClass::Connection(Connection::Close(close)) => {
                let error =
                    Error::refused("connection", close.reply_code, close.reply_text.as_str());
                let cause = match close.reply_code {
                    CONNECTION_FORCED => CloseCause::ConnectionLost,
                    _ => CloseCause::Connection(close.class_id, close.method_id),
                };
                self.on_disconnected(&error, cause);
                return Err(error);
            }
            AMQPClass::Connection(Connection::CloseOk(_))
                if self.phase == ConnectionPhase::Closing =>
            {
                self.end(&Error::closed("connection"));
            }
            AMQPClass::Connection(Connection::Blocked(blocked)) => {
                self.context.blocked_reason = Some(blocked.reason.to_string());
                self.context.emit_event(Event::Blocked(blocked.reason.into()));
            }
            AMQPClass::Connection(Connection::Unblocked(_)) => {
                self.context.blocked_reason = None;
                self.context.emit_event(Event::Unblocked);
            }
            AMQPClass::Connection(Connection::UpdateSecretOk(_)) => {}
            other => {
                let (class, method) = (other.get_amqp_class_id(), other.get_amqp_method_id());
                return Err(Error::protocol(format_args!(
                    "unexpected method {class}.{method} on channel 0"
                )));
            }
        }
        Ok(())
    }
}
