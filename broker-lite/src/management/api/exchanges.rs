//! Handlers that list, get, declare and delete exchanges.

use axum::body::Body;
use serde_json::Value;

use crate::{
    admin::VhostAdmin,
    management::{
        http::{
            ApiError, ApiResult, RequestContext, read_json, respond_created_or_updated,
            respond_no_content,
        },
        json::Fields,
        representation,
    },
    model::definition::ExchangeDefinition,
};

fn describe_exchange(vhost: &VhostAdmin, exchange: &ExchangeDefinition) -> Value {
    let mut item = representation::serialize_exchange(vhost.vhost_name(), exchange);
    if let Some(name) = vhost.exchange_policies(&exchange.name).and_then(|applied| applied.policy) {
        item["policy"] = name.into();
    }
    item
}

pub(super) fn list_exchanges(context: RequestContext) -> ApiResult {
    let vhosts = context.list_accessible_vhosts()?;
    let exchanges = vhosts.iter().flat_map(|vhost| {
        vhost
            .exchanges()
            .into_iter()
            .map(move |exchange| (exchange.name.clone(), (vhost, exchange)))
    });
    context.respond_with_named_items(exchanges.collect(), |_, (vhost, exchange)| {
        Some(describe_exchange(vhost, exchange))
    })
}

pub(super) fn get_exchange(context: RequestContext) -> ApiResult {
    let vhost = context.resolve_vhost()?;
    let exchange = vhost.exchange(context.exchange_param("exchange"));
    context.respond_with_item(exchange.map(|exchange| describe_exchange(&vhost, &exchange)))
}

pub(super) async fn put_exchange(context: RequestContext, body: Body) -> ApiResult {
    let (vhost, body) = (context.resolve_vhost()?, read_json(body).await?);
    let exchange = representation::read_exchange(
        context.exchange_param("exchange"),
        Fields::from_value(&body)?,
        false,
    )?;
    respond_created_or_updated(vhost.declare_exchange(exchange)?)
}

pub(super) fn delete_exchange(context: RequestContext) -> ApiResult {
    let VhostAdmin { vhost, principal, .. } = context.resolve_vhost()?;
    if !vhost.delete_exchange(
        &principal,
        context.exchange_param("exchange"),
        context.parse_query_flag("if-unused")?,
    )? {
        return Err(ApiError::not_found());
    }
    respond_no_content()
}
