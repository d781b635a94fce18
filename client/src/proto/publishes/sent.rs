//! Decodes a publish from its logged frames, to identify the publish that the broker returned.

use bytes::{Buf, Bytes};
use leveret_wire::{
    Body, ContentHeader, Frame, FrameKind, Method, Outgoing, Properties, Property, Publish, Table,
};

use crate::{envelope::Envelope, error::Result, model::REPLY_TO};

/// Headers that RabbitMQ strips from a message, or that its interceptors add.
const REWRITTEN_HEADERS: [&str; 3] = ["BCC", "timestamp_in_ms", "x-routed-by"];

pub(super) struct SentPublish<'a> {
    pub(super) method: Publish<'a>,
    properties: Properties<'a>,
    body: Vec<&'a [u8]>,
}

/// Returns the `frames` of one publish as contiguous bytes.
pub(super) fn flatten_frames(mut frames: Outgoing) -> Bytes {
    frames.copy_to_bytes(frames.len())
}

impl<'a> SentPublish<'a> {
    pub(super) fn parse(mut frames: &'a [u8]) -> Option<Self> {
        let mut take_frame = || {
            let frame = Frame::parse(frames, usize::MAX).ok()??;
            frames = &frames[frame.size()..];
            Some(frame)
        };
        let Method::Publish(method) = Method::parse(take_frame()?.payload).ok()? else {
            return None;
        };
        let properties =
            Properties::new(ContentHeader::parse(take_frame()?.payload).ok()?.properties);
        let body = std::iter::from_fn(take_frame).filter(|frame| frame.kind == FrameKind::Body);
        Some(Self { method, properties, body: body.map(|frame| frame.payload).collect() })
    }

    /// Encodes the publish again, for a broker whose `frame_max` is smaller than the previous
    /// broker's.
    pub(super) fn reframe(
        &self,
        channel: u16,
        frame_max: usize,
        output: &mut Outgoing,
    ) -> Result<()> {
        Outgoing::check_properties(self.properties.as_bytes(), frame_max)?;
        output.publish(channel, &self.method)?;
        let body = self.body.concat();
        output.content(channel, self.properties.as_bytes(), Body::Borrowed(&body), frame_max);
        Ok(())
    }

    pub(super) fn has_bcc(&self) -> bool {
        self.properties.headers().get("BCC").is_some()
    }

    pub(super) fn has_route_and_body_of(&self, returned: &Envelope) -> bool {
        let mut remaining = &returned.body()[..];
        self.method.mandatory
            && self.method.exchange == returned.exchange().as_bytes()
            && self.method.routing_key == returned.routing_key().as_bytes()
            && self.body.iter().all(|chunk| remaining.split_off(..chunk.len()) == Some(chunk))
            && remaining.is_empty()
    }

    /// Whether `returned` has the same properties, apart from those that the broker changes on
    /// receipt.
    pub(super) fn has_properties_of(&self, returned: &Envelope) -> bool {
        let (sent_properties, returned_properties) = (self.properties, returned.properties());
        let is_equal = |property| match (property, sent_properties.get(property)) {
            (Property::Headers, _) => {
                contains_headers(sent_properties.headers(), returned_properties.headers())
                    && contains_headers(returned_properties.headers(), sent_properties.headers())
            }
            (Property::Timestamp, None) => true,
            (Property::ReplyTo, Some(name)) if name == REPLY_TO.as_bytes() => true,
            (_, value) => value == returned_properties.get(property),
        };
        sent_properties == returned_properties || Property::ALL.into_iter().all(is_equal)
    }
}

/// Whether `table` contains every header of `other`, apart from `REWRITTEN_HEADERS`.
fn contains_headers(table: Table<'_>, other: Table<'_>) -> bool {
    other.iter().all(|(name, value)| {
        REWRITTEN_HEADERS.iter().any(|rewritten| name == *rewritten)
            || table.get(name) == Some(value)
    })
}
