//! Handlers that publish, get and peek messages, and preview the routing of a message.

use axum::body::Body;
use base64::{Engine, prelude::BASE64_STANDARD};
use leveret_wire::{Properties, PropertiesBuf, Property};
use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::connections::check_owner;
use crate::{
    admin::{Disposal, Publication, Published},
    management::{
        http::{
            ApiError, ApiResult, MAX_BODY_BYTES, RequestContext, Role, read_body, read_json,
            respond_with_json,
        },
        json::{
            Fields, decode, from_bytes, from_table, invalid_field_error, missing_field_error, parse,
        },
        representation,
    },
    model::{arguments, error::Refusal, message_info::MessageInfo},
};

/// Maximum number of messages in one response.
const MAX_MESSAGE_COUNT: u64 = 10_000;

fn read_properties(fields: Fields<'_>) -> Result<PropertiesBuf, Refusal> {
    let mut properties = PropertiesBuf::default();
    for property in
        Property::ALL.into_iter().filter(|property| fields.get(property.name()).is_some())
    {
        let name = property.name();
        let parse_number = || fields.get_u64(name).map(Option::unwrap_or_default);
        let value = match property {
            Property::Headers => arguments::encode_table(&fields.get_table(name)?)?,
            Property::DeliveryMode | Property::Priority => {
                vec![
                    parse_number()?
                        .try_into()
                        .map_err(|_| invalid_field_error(name, "from 0 to 255"))?,
                ]
            }
            Property::Timestamp => parse_number()?.to_be_bytes().into(),
            _ => fields.require_string(name)?.into(),
        };
        properties.set(property, &value).map_err(|e| Refusal::precondition(e.to_string()))?;
    }
    Ok(properties)
}

fn describe_properties(properties: Properties<'_>) -> Value {
    let present = Property::ALL.into_iter().filter_map(|property| {
        let bytes = properties.get(property)?;
        let value = match property {
            Property::Headers => from_table(&properties.headers().to_field_table()),
            Property::DeliveryMode | Property::Priority => json!(bytes.first()),
            Property::Timestamp => json!(properties.timestamp()),
            _ => from_bytes(bytes),
        };
        Some((property.name().into(), value))
    });
    present.collect::<Map<_, _>>().into()
}

/// The body of a publish request. A `Value` tree can use many times the memory of its JSON text and
/// this body can be large, so only `properties` is parsed into a tree.
#[derive(Deserialize)]
struct PublishRequest<'a> {
    routing_key: String,
    #[serde(borrow)]
    properties: Option<&'a RawValue>,
    payload: Option<String>,
    payload_encoding: Option<String>,
}

impl<'a> PublishRequest<'a> {
    fn parse(body: &'a str) -> ApiResult<Self> {
        serde_json::from_str(body).map_err(|error| ApiError::bad_request(error.to_string()))
    }

    fn to_empty_publication(&self, exchange: &str) -> Result<Publication, Refusal> {
        let properties = self.properties.map_or("null", RawValue::get);
        if properties.len() > MAX_BODY_BYTES {
            return Err(invalid_field_error(
                "properties",
                &format!("at most {MAX_BODY_BYTES} bytes"),
            ));
        }
        let mut publication = Publication::new(exchange, &self.routing_key, "");
        publication.properties =
            read_properties(Fields::from_value(&parse(properties.as_bytes())?)?)?;
        Ok(publication)
    }
}

pub(super) async fn publish_message(context: RequestContext, body: Body) -> ApiResult {
    let vhost = context.resolve_vhost()?;
    // Base64 encoding and JSON escapes increase the size of a payload.
    let limit = 2 * context.admin().node.context.config.max_message_size + MAX_BODY_BYTES;
    let body = read_body(body, limit).await?;
    let body = decode(&body)?;
    let request = PublishRequest::parse(&body)?;
    let mut publication = request.to_empty_publication(context.exchange_param("exchange"))?;
    let payload = request.payload.ok_or_else(|| missing_field_error("payload"))?;
    publication.body = match request.payload_encoding.as_deref() {
        Some("string") => payload.into(),
        Some("base64") => BASE64_STANDARD
            .decode(payload)
            .map_err(|_| invalid_field_error("payload", "base64"))?
            .into(),
        _ => return Err(invalid_field_error("payload_encoding", "\"string\" or \"base64\"").into()),
    };
    match vhost.publish(&publication).await {
        Ok(Published::Nacked) => Err(ApiError::bad_request("a full queue rejected the message")),
        Ok(outcome) => respond_with_json(json!({ "routed": outcome == Published::Routed })),
        // This is the only endpoint at which RabbitMQ reports a missing permission with 400.
        Err(refusal) if refusal.code() == 403 => {
            Err(ApiError::bad_request(format!("403 {refusal}")))
        }
        Err(refusal) => Err(refusal.into()),
    }
}

/// Accepts the request body of `publish_message`, without a payload. The response discloses no more
/// than the list of bindings does.
pub(super) async fn preview_route(context: RequestContext, body: Body) -> ApiResult {
    let (vhost, body) = (context.resolve_vhost()?, read_body(body, MAX_BODY_BYTES).await?);
    let route = vhost.route_of(
        &PublishRequest::parse(&decode(&body)?)?
            .to_empty_publication(context.exchange_param("exchange"))?,
    )?;
    let bindings = route
        .bindings
        .iter()
        .map(|binding| representation::serialize_binding(vhost.vhost_name(), binding));
    respond_with_json(json!({
        "queues": route.queues,
        "bindings": bindings.collect::<Value>(),
        "dead_ends": route.dead_ends,
    }))
}

fn describe_message(message: &MessageInfo, truncate: Option<u64>, always_base64: bool) -> Value {
    let length = truncate
        .map_or(message.body.len(), |max_bytes| max_bytes.min(message.body.len() as u64) as usize);
    let (payload, encoding) = match str::from_utf8(&message.body) {
        Ok(text) if !always_base64 => (text[..text.floor_char_boundary(length)].into(), "string"),
        _ => (BASE64_STANDARD.encode(&message.body[..length]), "base64"),
    };
    json!({
        "exchange": message.exchange,
        "routing_key": message.routing_key,
        "redelivered": message.redelivered,
        "properties": describe_properties(message.properties()),
        "payload_bytes": message.body.len(),
        "payload": payload,
        "payload_encoding": encoding,
    })
}

pub(super) async fn get_messages(context: RequestContext, body: Body) -> ApiResult {
    let (vhost, body) = (context.resolve_vhost()?, read_json(body).await?);
    let fields = Fields::from_value(&body)?;
    let count = fields
        .get_u64("count")?
        .ok_or_else(|| missing_field_error("count"))?
        .min(MAX_MESSAGE_COUNT);
    let disposal = match fields.require_string("ackmode")? {
        "ack_requeue_true" | "reject_requeue_true" => Disposal::Requeue,
        "ack_requeue_false" => Disposal::Ack,
        "reject_requeue_false" => Disposal::Reject,
        _ => {
            return Err(invalid_field_error(
                "ackmode",
                "ack_ or reject_, then requeue_true or requeue_false",
            )
            .into());
        }
    };
    let always_base64 = match fields.require_string("encoding")? {
        "auto" => false,
        "base64" => true,
        _ => return Err(invalid_field_error("encoding", "\"auto\" or \"base64\"").into()),
    };
    let truncate = fields.get_u64("truncate")?;
    let messages =
        vhost.get_with_remaining_counts(context.path_param("queue"), count as usize, disposal)?;
    let described = messages.into_iter().map(|(message, remaining_count)| {
        let mut described = describe_message(&message, truncate, always_base64);
        described["message_count"] = remaining_count.into();
        described
    });
    respond_with_json(described.collect())
}

/// Unlike `get_messages`, this neither marks messages as redelivered nor counts towards a delivery
/// limit.
pub(super) fn peek_messages(context: RequestContext) -> ApiResult {
    let parse_number = |name| {
        context
            .query_param(name)
            .map(str::parse::<u64>)
            .transpose()
            .map_err(|_| invalid_field_error(name, "a non-negative integer"))
    };
    let (count, truncate) =
        (parse_number("count")?.unwrap_or(1).min(MAX_MESSAGE_COUNT), parse_number("truncate")?);
    let (vhost, name) = (context.resolve_vhost()?, context.path_param("queue"));
    // Users commonly have read permission on `amq.gen-*`, and expect exclusive queues to be
    // private.
    if let Some(owner) = vhost.queue(name).and_then(|queue| queue.owner) {
        let connection =
            context.admin().connections().into_iter().find(|connection| connection.id == owner);
        check_owner(
            &context,
            &connection.ok_or_else(ApiError::not_found)?.user,
            Role::Administrator,
        )?;
    }
    let messages = vhost.peek_for_response(name, count as usize)?;
    respond_with_json(
        messages.iter().map(|message| describe_message(message, truncate, false)).collect(),
    )
}
