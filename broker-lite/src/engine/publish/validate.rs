//! The checks on a publish before it is routed, and RabbitMQ's changes to its properties.

use foldhash::HashSet;
use leveret_wire::{Properties, PropertiesBuf, Property, Table, Text, Value};

use crate::{
    engine::{
        access::{PermissionKind, Principal},
        routing::InlineName,
        vhost::{REPLY_TO, Topology, Vhost},
    },
    model::{
        arguments::{self, MAX_EXPIRY},
        clock::{Millis, NEVER},
        error::Refusal,
        message::{Envelope, ExtraRoutingKey, PartialMessage},
        properties::{set_headers, set_property},
    },
};

/// A publish whose content header has arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IncomingPublish<'a> {
    pub(crate) exchange: &'a [u8],
    pub(crate) routing_key: &'a [u8],
    pub(crate) properties: &'a [u8],
    pub(crate) body_size: u64,
    /// The name of the queue of the channel's direct reply-to consumer, if there is one.
    pub(crate) reply_queue: Option<&'a str>,
}

/// The exchange names that have matched one principal's write pattern, which saves a regex match
/// for each message. The cache must be cleared when the principal's permissions change.
#[derive(Debug, Default)]
pub(crate) struct WritePermissionCache(HashSet<InlineName>);

impl WritePermissionCache {
    const CAPACITY: usize = 256;

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    fn check_permission(
        &mut self,
        vhost: &Vhost,
        principal: &Principal,
        exchange: &[u8],
    ) -> Result<(), Refusal> {
        if principal.has_unrestricted_permission(PermissionKind::Write) || self.0.contains(exchange)
        {
            return Ok(());
        }
        principal.check_permission(
            PermissionKind::Write,
            vhost.exchange_resource(&String::from_utf8_lossy(exchange)),
        )?;
        if self.0.len() == Self::CAPACITY {
            self.clear();
        }
        self.0.insert(exchange.into());
        Ok(())
    }
}

impl IncomingPublish<'_> {
    /// Checks the body size, the write permission and the properties, in RabbitMQ's order. Returns
    /// the message, to which the caller appends `body_size` bytes.
    #[inline]
    pub(crate) fn validate(
        &self,
        vhost: &Vhost,
        topology: &Topology,
        principal: &Principal,
        permission_cache: &mut WritePermissionCache,
    ) -> Result<PartialMessage, Refusal> {
        let body_size = self.check_body_size(vhost)?;
        permission_cache.check_permission(vhost, principal, self.exchange)?;
        // The exchange is looked up once the body is complete, but its error takes precedence.
        self.build_message(vhost, principal, body_size).map_err(|refusal| {
            vhost.find_target_exchange(topology, self.exchange).err().unwrap_or(refusal)
        })
    }

    /// Like [`validate`](Self::validate) without the permission check, for a message that is only
    /// traced and never enqueued.
    pub(crate) fn validate_for_trace(
        &self,
        vhost: &Vhost,
        principal: &Principal,
    ) -> Result<PartialMessage, Refusal> {
        self.build_message(vhost, principal, self.check_body_size(vhost)?)
    }

    #[inline]
    fn check_body_size(&self, vhost: &Vhost) -> Result<usize, Refusal> {
        let (size, max_size) = (self.body_size, vhost.context.config.max_message_size);
        usize::try_from(size).ok().filter(|size| *size <= max_size).ok_or_else(|| {
            Refusal::precondition(format!(
                "message size {size} is larger than configured max size {max_size}"
            ))
        })
    }

    #[inline]
    fn build_message(
        &self,
        vhost: &Vhost,
        principal: &Principal,
        body_size: usize,
    ) -> Result<PartialMessage, Refusal> {
        let published_properties = Properties::new(self.properties);
        published_properties.validate().map_err(|error| {
            Refusal::frame_error(format!("invalid properties in the content header: {error}"))
        })?;
        let mut modified_properties = None;
        if published_properties.reply_to().is_some_and(|address| address == REPLY_TO) {
            let queue = self
                .reply_queue
                .ok_or_else(|| Refusal::precondition("fast reply consumer does not exist"))?;
            set_property(
                modified_properties.insert(published_properties.into()),
                Property::ReplyTo,
                queue.as_bytes(),
            );
        }
        let ttl = published_properties.expiration().map_or(Ok(NEVER), parse_expiration)?;
        if let Some([b'+' | b'-' | b'0', _, ..]) = published_properties.get(Property::Expiration) {
            let properties = modified_properties.get_or_insert_with(|| published_properties.into());
            set_property(properties, Property::Expiration, ttl.to_string().as_bytes());
        }

        let mut extra_routing_keys = Vec::new();
        let headers = published_properties.headers();
        if !are_headers_normalized(headers) {
            let max_item_count = vhost.context.config.rules.behavior().max_routing_header_items;
            extra_routing_keys = collect_extra_routing_keys(headers, max_item_count)?;
            let retained_headers = headers.iter().filter(|(name, _)| *name != "BCC");
            set_headers(
                modified_properties.get_or_insert_with(|| published_properties.into()),
                retained_headers,
            );
        }
        if let Some(user_id) = published_properties.user_id() {
            principal.check_user_id(user_id)?;
        }

        let envelope = Envelope {
            exchange: self.exchange,
            routing_key: self.routing_key,
            extra_routing_keys: &extra_routing_keys,
            properties: modified_properties
                .as_ref()
                .map_or(published_properties, PropertiesBuf::view),
            ttl,
            is_dead_lettered: false,
            delivery_count: 0,
        };
        Ok(envelope.start_message(body_size))
    }
}

/// Parses the `expiration` property as a TTL in milliseconds. The error texts are RabbitMQ's.
fn parse_expiration(expiration: Text<'_>) -> Result<Millis, Refusal> {
    let text = expiration.as_bytes();
    let sign_length = usize::from(matches!(text, [b'+' | b'-', ..]));
    let digit_count = text[sign_length..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (number, suffix) = text.split_at(sign_length + digit_count);
    let cause = match str::from_utf8(number).ok().and_then(|text| text.parse::<i128>().ok()) {
        None => "no_integer".into(),
        Some(_) if !suffix.is_empty() => format!("{{leftover_string,\"{}\"}}", Text::from(suffix)),
        Some(milliseconds) if milliseconds < 0 => format!("{{value_negative,{milliseconds}}}"),
        Some(milliseconds) if milliseconds > MAX_EXPIRY.into() => {
            format!("{{value_too_large,{milliseconds}}}")
        }
        Some(milliseconds) => return Ok(milliseconds as Millis),
    };
    Err(Refusal::precondition(format!("invalid expiration '{expiration}': {cause}")))
}

/// Returns whether `headers` are strictly sorted by name, as RabbitMQ would sort them, and contain
/// neither `CC` nor `BCC`.
#[inline]
fn are_headers_normalized(headers: Table<'_>) -> bool {
    let mut previous_name = None;
    headers
        .iter()
        .all(|(name, _)| previous_name.replace(name) < Some(name) && name != "CC" && name != "BCC")
}

/// Returns the routing keys in the `CC` and `BCC` headers. Fails if either is not an array, or has
/// more than `max_item_count` items.
fn collect_extra_routing_keys(
    headers: Table<'_>,
    max_item_count: usize,
) -> Result<Vec<ExtraRoutingKey<'_>>, Refusal> {
    let mut keys = Vec::new();
    for (name, is_bcc) in [("CC", false), ("BCC", true)] {
        match headers.get(name) {
            None => {}
            Some(array @ Value::Array(items)) => {
                let item_count = items.iter().count();
                if item_count > max_item_count {
                    return Err(Refusal::precondition(format!(
                        "header '{name}' has {item_count} entries, the limit is {max_item_count}"
                    )));
                }
                let valid_keys = arguments::iter_strings(array).filter(|key| key.len() <= 255);
                keys.extend(valid_keys.map(|key| ExtraRoutingKey { key, is_bcc }));
            }
            Some(other) => {
                let type_name = arguments::get_type_name(&other.to_amqp_value());
                return Err(Refusal::precondition(format!(
                    "invalid message: {{unacceptable_type_in_header,\"{name}\",{type_name}}}"
                )));
            }
        }
    }
    Ok(keys)
}
