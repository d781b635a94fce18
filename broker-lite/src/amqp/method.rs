//! Encodes the methods that connections and channels send.

use leveret_wire::{Outgoing, protocol::AMQPClass, types::ShortString};

use crate::model::error::Refusal;

/// The class id and method id of the method that caused a refusal, or zeros if there is none.
pub(crate) type MethodId = (u16, u16);

pub(crate) fn format_reply_text(refusal: &Refusal) -> ShortString {
    ShortString::truncated(refusal.to_string().replace('\0', "\\0"))
}

/// Encodes `method` to `output`. The caller has validated or truncated its fields to their length
/// limits.
pub(crate) fn send_method(output: &mut Outgoing, channel: u16, method: AMQPClass) {
    if let Err(error) = output.method(channel, &method, usize::MAX) {
        tracing::error!("cannot encode a method for channel {channel}: {error}");
    }
}
