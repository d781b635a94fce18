//! Handlers for bindings. Lists include the implicit bindings of the default exchange.

use axum::{
    body::Body,
    http::{StatusCode, header::LOCATION},
    response::IntoResponse,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    admin::VhostAdmin,
    management::{
        http::{ApiError, ApiResult, RequestContext, read_json, respond_no_content},
        json::{Fields, merge_objects},
        representation,
    },
    model::{
        arguments,
        definition::{Binding, Destination},
    },
};

const PERCENT_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, PERCENT_ENCODE_SET).to_string()
}

/// Returns the identifier of `binding` among the bindings with the same source and destination: the
/// routing key, followed by a digest of the arguments if there are any.
fn build_properties_key(binding: &Binding) -> String {
    let key = percent_encode(&binding.routing_key).replace("%20", "+");
    match arguments::encode_table(&binding.arguments).unwrap_or_default().as_slice() {
        [] if key.is_empty() => "~".into(),
        [] => key,
        table => format!("{key}~{}", BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(table)[..9])),
    }
}

fn describe_binding(vhost: &str, binding: &Binding) -> Value {
    merge_objects(
        representation::serialize_binding(vhost, binding),
        json!({ "properties_key": build_properties_key(binding) }),
    )
}

fn collect_bindings(vhost: &VhostAdmin) -> impl Iterator<Item = Binding> + use<> {
    let queues = vhost.list_queue_names().into_iter();
    let implicit = queues.map(|name| Binding::new("", Destination::Queue(name.clone()), name));
    implicit.chain(vhost.bindings())
}

fn list_matching_bindings(
    context: &RequestContext,
    predicate: impl Fn(&Binding) -> bool,
) -> ApiResult {
    context.respond_with_list(context.list_accessible_vhosts()?.iter().flat_map(|vhost| {
        collect_bindings(vhost)
            .filter(&predicate)
            .map(|binding| describe_binding(vhost.vhost_name(), &binding))
    }))
}

pub(super) fn list_bindings(context: RequestContext) -> ApiResult {
    list_matching_bindings(&context, |_| true)
}

pub(super) fn list_by_source(context: RequestContext) -> ApiResult {
    list_matching_bindings(&context, |binding| binding.source == context.exchange_param("exchange"))
}

pub(super) fn list_by_destination_exchange(context: RequestContext) -> ApiResult {
    let exchange = Destination::Exchange(context.exchange_param("exchange").into());
    list_matching_bindings(&context, |binding| binding.destination == exchange)
}

pub(super) fn list_by_destination_queue(context: RequestContext) -> ApiResult {
    let queue = Destination::Queue(context.path_param("queue").into());
    list_matching_bindings(&context, |binding| binding.destination == queue)
}

fn parse_endpoints(context: &RequestContext) -> ApiResult<(&str, Destination)> {
    let destination = match context.path_param("kind") {
        "q" => Destination::Queue(context.path_param("destination").into()),
        "e" => Destination::Exchange(context.exchange_param("destination").into()),
        _ => return Err(ApiError::not_found()),
    };
    Ok((context.exchange_param("exchange"), destination))
}

pub(super) fn list_by_endpoints(context: RequestContext) -> ApiResult {
    let (source, destination) = parse_endpoints(&context)?;
    list_matching_bindings(&context, |binding| {
        binding.source == source && binding.destination == destination
    })
}

pub(super) async fn create_binding(context: RequestContext, body: Body) -> ApiResult {
    let (vhost, (source, destination)) = (context.resolve_vhost()?, parse_endpoints(&context)?);
    let binding = representation::read_binding(
        source,
        destination,
        Fields::from_value(&read_json(body).await?)?,
    )?;
    vhost.bind(&binding)?;
    let key = percent_encode(&build_properties_key(&binding)).replace("%7E", "~");
    let location = format!("{}/{key}", percent_encode(binding.destination.name()));
    Ok((StatusCode::CREATED, [(LOCATION, location)]).into_response())
}

/// Finds the binding that the path identifies. The `key` parameter is a properties key or, for a
/// binding without arguments, the plain routing key, which some clients send.
fn find_binding(context: &RequestContext) -> ApiResult<Binding> {
    let ((source, destination), key) = (parse_endpoints(context)?, context.path_param("key"));
    let candidates = collect_bindings(&context.resolve_vhost()?)
        .filter(|binding| binding.source == source && binding.destination == destination);
    let candidates: Vec<_> = candidates.collect();
    let by_routing_key =
        |binding: &&Binding| binding.routing_key == key && binding.arguments.inner().is_empty();
    let found = candidates.iter().find(|binding| build_properties_key(binding) == key);
    found
        .or_else(|| candidates.iter().find(by_routing_key))
        .cloned()
        .ok_or_else(ApiError::not_found)
}

pub(super) fn get_binding(context: RequestContext) -> ApiResult {
    context.respond_with_item(Some(describe_binding(
        context.path_param("vhost"),
        &find_binding(&context)?,
    )))
}

pub(super) fn delete_binding(context: RequestContext) -> ApiResult {
    context.resolve_vhost()?.unbind(&find_binding(&context)?)?;
    respond_no_content()
}
