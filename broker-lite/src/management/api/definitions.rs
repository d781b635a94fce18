//! Handlers that export and import definitions. They require the administrator role.

use axum::extract::Request;
use serde_json::json;

use super::users::check_administrator_remains;
use crate::{
    management::{
        Definitions,
        http::{
            ApiError, ApiResult, RequestContext, Role, read_definitions_file, respond_no_content,
            respond_with_json,
        },
    },
    model::error::Refusal,
};

pub(super) fn export_definitions(context: RequestContext) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    match context.optional_path_param("vhost") {
        Some(vhost) => respond_with_json(admin.export_vhost(vhost)?),
        None => respond_with_json(admin.export_all()),
    }
}

/// Responds with 204 as RabbitMQ does, or with 200 and a list of the skipped items if there are
/// any.
pub(super) async fn import_definitions(context: RequestContext, request: Request) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let vhost = context.optional_path_param("vhost").map(|name| admin.vhost(name)).transpose()?;
    let import_guard = context.server_state.import_lock.clone().lock_owned().await;
    let file = read_definitions_file(request).await?;
    let parse_task = tokio::task::spawn_blocking(move || match vhost {
        Some(vhost) => (Definitions::parse_for_vhost(&file, vhost.vhost_name()), import_guard),
        None => (Definitions::parse(&file), import_guard),
    });
    let (definitions, import_guard) =
        parse_task.await.map_err(|error| Refusal::internal(error.to_string()))?;
    let definitions = definitions?;
    // An import continues if the client disconnects, so a separate task holds `access_lock`.
    let import_task = tokio::spawn(async move {
        let _import_guard = import_guard;
        let _guard = context.server_state.access_lock.lock().await;
        check_administrator_remains(context.admin(), definitions.users(), &[])?;
        Ok::<_, ApiError>(context.admin().import_definitions(definitions).await)
    });
    match import_task.await.map_err(|error| Refusal::internal(error.to_string()))?? {
        Ok(skipped) if skipped.is_empty() => respond_no_content(),
        Ok(skipped) => respond_with_json(json!({ "skipped": skipped })),
        Err(refusal) if refusal.code() < 500 => Err(ApiError::bad_request(refusal.reason())),
        Err(refusal) => Err(refusal.into()),
    }
}
