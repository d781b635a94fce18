//! Handlers for users and permissions. All except `get_current_user` require the administrator
//! role.

use std::collections::HashSet;

use axum::{body::Body, http::HeaderMap};
use serde_json::{Value, json};

use crate::{
    admin::Admin,
    management::{
        http::{
            ApiError, ApiResult, RequestContext, Role, check_preconditions, read_json,
            respond_created_or_updated, respond_no_content, respond_with_json,
        },
        json::{Fields, invalid_field_error},
        limit_representation::LimitChange,
        representation::{self, NewUser, Password},
    },
    model::{
        limit::LimitKind,
        password::{Hashing, HashingPermit},
    },
};

pub(super) fn get_current_user(context: RequestContext) -> ApiResult {
    respond_with_json(
        json!({ "name": context.user.name, "tags": context.user.tags, "is_internal_user": true }),
    )
}

pub(super) fn list_users(context: RequestContext) -> ApiResult {
    context.respond_with_list(
        context
            .require_role(Role::Administrator)?
            .users()
            .iter()
            .map(|user| representation::serialize_user(context.admin(), user)),
    )
}

pub(super) fn list_users_without_permissions(context: RequestContext) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let granted: HashSet<_> = admin.permissions().into_iter().map(|grant| grant.user).collect();
    context.respond_with_list(
        admin
            .users()
            .iter()
            .filter(|user| !granted.contains(&user.name))
            .map(|user| representation::serialize_user(context.admin(), user)),
    )
}

pub(super) fn get_user(context: RequestContext) -> ApiResult {
    context.respond_with_etag(find_user(&context)?)
}

/// Returns the user in the path parameter `user` as JSON, or `None` if the user does not exist.
fn find_user(context: &RequestContext) -> ApiResult<Option<Value>> {
    Ok(context
        .require_role(Role::Administrator)?
        .user(context.path_param("user"))
        .as_ref()
        .map(|user| representation::serialize_user(context.admin(), user)))
}

/// Refuses to store `new_users` and delete `deleted_names` if no administrator could log in to the
/// API afterwards. The caller holds `ServerState::access_lock` until it has made the change.
pub(super) fn check_administrator_remains(
    admin: &Admin,
    new_users: &[NewUser],
    deleted_names: &[&str],
) -> ApiResult<()> {
    let has_administrator_tag = |tags: &[String]| tags.iter().any(|tag| tag == "administrator");
    let mut names: HashSet<_> = (admin.users().into_iter())
        .filter(|user| user.password.is_some() && has_administrator_tag(&user.tags))
        .map(|user| user.name)
        .collect();
    for user in new_users {
        let has_password = !matches!(user.password, Password::None);
        if has_password && has_administrator_tag(&user.tags) {
            names.insert(user.name.clone());
        } else {
            names.remove(&user.name);
        }
    }
    for name in deleted_names {
        names.remove(*name);
    }
    // HTTP Basic authentication cannot carry a user name that contains a colon.
    if names.iter().any(|name| !name.contains(':')) {
        return Ok(());
    }
    Err(ApiError::bad_request(
        "the change would remove the last administrator who can log in; \
         first give another user a password and the administrator tag",
    ))
}

/// As in RabbitMQ, a body with neither `password` nor `password_hash` clears the user's password.
pub(super) async fn put_user(context: RequestContext, headers: HeaderMap, body: Body) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let body = read_json(body).await?;
    let fields = Fields::from_value(&body)?;
    fields.get("tags").ok_or(ApiError::bad_request("tags_not_present"))?;
    let user = NewUser::read(context.path_param("user"), fields, Hashing::Sha256)?;
    let limits =
        LimitChange::read_all(LimitKind::USER_KINDS, &user.name, fields.get_object("limits")?)?;
    let (hasher, unhashed_user) = (admin.clone(), user.clone());
    let hashed_user = HashingPermit::acquire()
        .await
        .run_blocking(move || unhashed_user.to_hashed_user(&hasher))
        .await?;
    let _guard = context.server_state.access_lock.lock().await;
    check_preconditions(&headers, find_user(&context)?)?;
    check_administrator_remains(admin, &[user], &[])?;
    let _transaction = admin.node.context.begin_transaction();
    let is_new = admin.put_user(hashed_user)?;
    limits.iter().try_for_each(|limit| limit.apply_to(admin))?;
    respond_created_or_updated(is_new)
}

pub(super) async fn delete_user(context: RequestContext) -> ApiResult {
    let (admin, name) = (context.require_role(Role::Administrator)?, context.path_param("user"));
    let _guard = context.server_state.access_lock.lock().await;
    check_administrator_remains(admin, &[], &[name])?;
    admin.delete_user(name).map_err(|_| ApiError::not_found())?;
    respond_no_content()
}

pub(super) async fn delete_users(context: RequestContext, body: Body) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let body = read_json(body).await?;
    let names: Option<Vec<_>> =
        Fields::from_value(&body)?.get_array("users")?.iter().map(Value::as_str).collect();
    let names = names.ok_or_else(|| invalid_field_error("users", "a list of strings"))?;
    let _guard = context.server_state.access_lock.lock().await;
    check_administrator_remains(admin, &[], &names)?;
    for name in names {
        // A user that does not exist is not an error.
        let _ = admin.delete_user(name);
    }
    respond_no_content()
}

/// Returns a predicate that compares a user name and a vhost name with the path parameters `user`
/// and `vhost`, if those are present. Fails with 404 if that user or vhost does not exist.
pub(super) fn build_path_filter(
    context: &RequestContext,
) -> ApiResult<impl Fn(&str, &str) -> bool> {
    let admin = context.require_role(Role::Administrator)?;
    let (user, vhost) = (context.optional_path_param("user"), context.optional_path_param("vhost"));
    if user.is_some_and(|name| admin.user(name).is_none())
        || vhost.is_some_and(|name| admin.vhost(name).is_err())
    {
        return Err(ApiError::not_found());
    }
    Ok(move |user_name: &str, vhost_name: &str| {
        user.is_none_or(|name| name == user_name) && vhost.is_none_or(|name| name == vhost_name)
    })
}

/// Returns the permissions that match the path parameters.
fn find_grants(context: &RequestContext) -> ApiResult<Vec<Value>> {
    let matches_path = build_path_filter(context)?;
    let mut grants = context.admin().permissions();
    grants.retain(|grant| matches_path(&grant.user, &grant.vhost));
    Ok(grants.iter().map(representation::serialize_grant).collect())
}

pub(super) fn list_grants(context: RequestContext) -> ApiResult {
    context.respond_with_list(find_grants(&context)?)
}

pub(super) fn get_grant(context: RequestContext) -> ApiResult {
    context.respond_with_etag(find_grants(&context)?.pop())
}

pub(super) async fn put_grant(
    context: RequestContext,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let permissions =
        representation::read_permissions(Fields::from_value(&read_json(body).await?)?)?;
    let _guard = context.server_state.access_lock.lock().await;
    check_preconditions(&headers, find_grants(&context).unwrap_or_default().pop())?;
    let is_new =
        admin.set_permissions(context.path_param("user"), context.path_param("vhost"), permissions);
    respond_created_or_updated(is_new.map_err(|refusal| ApiError::bad_request(refusal.reason()))?)
}

pub(super) async fn delete_grant(context: RequestContext) -> ApiResult {
    let admin = context.require_role(Role::Administrator)?;
    let _guard = context.server_state.access_lock.lock().await;
    if !admin.clear_permissions(context.path_param("user"), context.path_param("vhost")) {
        return Err(ApiError::not_found());
    }
    respond_no_content()
}
