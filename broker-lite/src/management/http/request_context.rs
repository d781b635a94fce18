//! Authenticates a request, and provides its parameters and the vhosts that its user may access.

use std::{collections::HashMap, sync::Arc};

use axum::{
    extract::{FromRequestParts, Path},
    http::{HeaderMap, header::AUTHORIZATION, request::Parts},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::sync::oneshot;

use super::{ApiError, ApiResult, server::PeerAddr};
use crate::{
    admin::{Admin, VhostAdmin},
    management::ServerState,
    model::user::User,
};

/// With this header an administrator has the access of `rabbitmqctl`: to every vhost, even without
/// permissions in it. An administrator could grant themselves the same access.
const OPERATOR_HEADER: &str = "x-leveret-operator";

/// The access level that a user's tags grant. Each role includes the preceding roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::management) enum Role {
    Management,
    Monitoring,
    Administrator,
}

impl Role {
    fn from_user(user: &User) -> Option<Self> {
        let roles = user.tags.iter().filter_map(|tag| match tag.as_str() {
            "management" | "policymaker" => Some(Self::Management),
            "monitoring" => Some(Self::Monitoring),
            "administrator" => Some(Self::Administrator),
            _ => None,
        });
        roles.max()
    }
}

/// The context of a request from an authenticated user who has a management tag.
pub(in crate::management) struct RequestContext {
    pub(in crate::management) server_state: Arc<ServerState>,
    pub(in crate::management) user: Arc<User>,
    pub(in crate::management) role: Role,
    pub(in crate::management) is_operator: bool,
    path: HashMap<String, String>,
    query: HashMap<String, String>,
    /// For a bulk request, a channel that closes when the client disconnects.
    disconnect_detector: Option<oneshot::Sender<()>>,
}

fn parse_basic_credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (name.into(), password.into()))
}

/// Behind a proxy on this host every peer address is loopback, so a request with a forwarding
/// header is treated as remote.
fn is_from_loopback(request: &Parts) -> bool {
    let forwarding_headers = ["forwarded", "x-forwarded-for", "x-real-ip"];
    request
        .extensions
        .get::<PeerAddr>()
        .is_some_and(|peer| peer.0.ip().to_canonical().is_loopback())
        && !forwarding_headers.iter().any(|name| request.headers.contains_key(*name))
}

impl FromRequestParts<Arc<ServerState>> for RequestContext {
    type Rejection = ApiError;

    async fn from_request_parts(
        request: &mut Parts,
        server_state: &Arc<ServerState>,
    ) -> ApiResult<Self> {
        let (name, password) =
            parse_basic_credentials(&request.headers).ok_or(ApiError::login_failed(true))?;
        let (users, is_local) = (&server_state.admin.node.users, is_from_loopback(request));
        let user = users.authenticate_user(&name, Some(password.as_bytes()), is_local).await;
        let user = user.ok_or(ApiError::login_failed(false))?;
        let role = Role::from_user(&user).ok_or(ApiError::not_authorised("Not management user"))?;
        let path = Path::from_request_parts(request, server_state).await;
        let Path(path) = path.map_err(|error| ApiError::bad_request(error.body_text()))?;
        let query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let is_operator =
            role == Role::Administrator && request.headers.contains_key(OPERATOR_HEADER);
        Ok(Self {
            server_state: server_state.clone(),
            user,
            role,
            is_operator,
            path,
            query: query.into_owned().collect(),
            disconnect_detector: None,
        })
    }
}

impl RequestContext {
    pub(in crate::management) fn admin(&self) -> &Admin {
        &self.server_state.admin
    }

    /// Runs `handler` on the [`BulkExecutor`](super::BulkExecutor).
    pub(in crate::management) async fn run_bulk_handler(
        mut self,
        handler: fn(Self) -> ApiResult,
    ) -> ApiResult {
        // The server drops this future, and with it the receiver, when the client disconnects.
        let (sender, _receiver) = oneshot::channel();
        self.disconnect_detector = Some(sender);
        let server_state = self.server_state.clone();
        server_state.bulk_executor.run_handler(Box::new(move || handler(self))).await
    }

    /// Returns whether the client of a bulk request has disconnected.
    pub(super) fn is_abandoned(&self) -> bool {
        self.disconnect_detector.as_ref().is_some_and(oneshot::Sender::is_closed)
    }

    pub(in crate::management) fn require_role(&self, role: Role) -> ApiResult<&Admin> {
        match role {
            _ if self.role >= role => Ok(self.admin()),
            Role::Administrator => Err(ApiError::not_authorised("Not administrator user")),
            _ => Err(ApiError::not_authorised("Not monitor user")),
        }
    }

    /// Returns the path parameter `name`, or `None` if the route does not define it.
    pub(in crate::management) fn optional_path_param(&self, name: &str) -> Option<&str> {
        self.path.get(name).map(String::as_str)
    }

    pub(in crate::management) fn path_param(&self, name: &str) -> &str {
        self.optional_path_param(name).unwrap_or_default()
    }

    /// Returns the exchange name in the path parameter `name`. In a path, `amq.default` denotes the
    /// default exchange.
    pub(in crate::management) fn exchange_param(&self, name: &str) -> &str {
        self.optional_path_param(name).filter(|name| *name != "amq.default").unwrap_or_default()
    }

    pub(in crate::management) fn query_param(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// Parses the boolean query parameter `name`. An invalid value is an error, so that a
    /// misspelled value of `if-empty` is not treated as false.
    pub(in crate::management) fn parse_query_flag(&self, name: &str) -> ApiResult<bool> {
        let value = self.query_param(name).unwrap_or("false").to_ascii_lowercase();
        value.parse().map_err(|_| ApiError::bad_request(format!("{name} must be true or false")))
    }

    /// Returns a handle to the vhost `name` that enforces the authenticated user's permissions.
    pub(in crate::management) fn authorize_vhost(&self, name: &str) -> ApiResult<VhostAdmin> {
        let vhost = self.admin().vhost(name).map_err(|_| ApiError::not_found())?;
        if self.is_operator {
            return Ok(vhost);
        }
        let to_api_error =
            |_| ApiError::not_authorised("User not authorised to access virtual host");
        vhost.as_user(&self.user.name).map_err(to_api_error)
    }

    /// Returns the vhost in the path parameter `vhost`, with the authenticated user's permissions.
    pub(in crate::management) fn resolve_vhost(&self) -> ApiResult<VhostAdmin> {
        self.authorize_vhost(self.path_param("vhost"))
    }

    /// Returns the vhost in the path or, if the path has none, all vhosts in which the
    /// authenticated user has permissions.
    pub(in crate::management) fn list_accessible_vhosts(&self) -> ApiResult<Vec<VhostAdmin>> {
        if self.optional_path_param("vhost").is_some() {
            return Ok(vec![self.resolve_vhost()?]);
        }
        Ok(self
            .admin()
            .vhosts()
            .iter()
            .filter_map(|vhost| self.authorize_vhost(&vhost.name).ok())
            .collect())
    }

    /// Like `list_accessible_vhosts`, but a user with the monitoring role needs no permissions. Use
    /// the result only to read statistics.
    pub(in crate::management) fn list_monitored_vhosts(&self) -> ApiResult<Vec<VhostAdmin>> {
        let admin = self.admin();
        match self.optional_path_param("vhost") {
            _ if self.role < Role::Monitoring => self.list_accessible_vhosts(),
            Some(name) => Ok(vec![admin.vhost(name).map_err(|_| ApiError::not_found())?]),
            None => Ok(admin.list_vhost_admins()),
        }
    }
}

#[test]
fn only_loopback_peers_are_local() {
    for (peer, is_local) in [
        ("127.0.0.1:1", true),
        ("[::1]:1", true),
        ("[::ffff:127.0.0.1]:1", true),
        ("192.0.2.1:1", false),
        ("[2001:db8::1]:1", false),
    ] {
        let request = axum::http::Request::builder().extension(PeerAddr(peer.parse().unwrap()));
        assert_eq!(is_from_loopback(&request.body(()).unwrap().into_parts().0), is_local, "{peer}");
    }
}
