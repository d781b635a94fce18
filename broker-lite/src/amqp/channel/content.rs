//! Encodes a message as content header and body frames.

use leveret_wire::{Body, CHAIN_FROM, Outgoing, Properties};

use crate::model::message::Message;

impl Message {
    /// Writes the content frames that follow `basic.deliver`, `basic.get-ok` or `basic.return`.
    #[inline]
    pub(super) fn write_content(
        &self,
        output: &mut Outgoing,
        channel: u16,
        properties: Properties<'_>,
        frame_max: usize,
    ) {
        let (properties, body) = (properties.as_bytes(), self.body());
        if body.len() < CHAIN_FROM {
            output.content(channel, properties, Body::Borrowed(body), frame_max);
        } else {
            output.content(channel, properties, Body::Shared(&self.shared_body()), frame_max);
        }
    }
}
