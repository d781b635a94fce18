//! Protects against cross-site requests and DNS rebinding, and sets the security headers.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, Uri, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::ApiError;
use crate::{management::ServerState, model::error::Refusal};

const SECURITY_HEADERS: [(&str, &str); 6] = [
    // Only the page's own scripts run, and they cannot convert a string to markup.
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub(super) async fn check_host_and_origin(
    State(server_state): State<Arc<ServerState>>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    // A link on another site may open the page, which changes nothing without user input.
    let opens_page = request.method().is_safe() && request.uri().path() == "/";
    let forbidden =
        |reason| ApiError::new(StatusCode::FORBIDDEN, "forbidden", reason).into_response();
    let mut response = match get_header(headers, "host") {
        Some(host) if !is_allowed_host(host, &server_state.allowed_hosts) => {
            forbidden(format!("the host '{host}' is not allowed; allow it with --http-host"))
        }
        _ if !opens_page && is_cross_site_request(headers) => {
            forbidden("requests from other sites are refused".into())
        }
        _ => next.run(request).await,
    };
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Extracts the domain name from `input`, which may include a scheme or a port.
pub(crate) fn parse_domain_name(input: &str) -> Result<String, Refusal> {
    match input.parse::<Uri>().ok().as_ref().and_then(Uri::host) {
        Some(name) if !name.contains('*') => Ok(name.trim_end_matches('.').into()),
        _ => Err(Refusal::precondition("http_host takes one domain name, such as mq.example.com")),
    }
}

/// Returns whether the `Host` header `host` is safe from DNS rebinding. The owner of a domain can
/// resolve it to this machine, after which a browser treats the broker as that domain's origin.
/// This is impossible with an IP address or a name that cannot be registered.
fn is_allowed_host(host: &str, allowed_hosts: &[String]) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().to_ascii_lowercase();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || !name.contains('.')
        || name.ends_with(".localhost")
        || allowed_hosts
            .iter()
            .any(|allowed_host| allowed_host.eq_ignore_ascii_case(name.trim_end_matches('.')))
}

/// Browsers send `Sec-Fetch-ServerState` to HTTPS and loopback URLs, and `Origin` with every request that
/// may change state. Other clients send neither header.
fn is_cross_site_request(headers: &HeaderMap) -> bool {
    match (get_header(headers, "sec-fetch-site"), get_header(headers, "origin")) {
        (Some(fetch_site), _) => !matches!(fetch_site, "same-origin" | "none"),
        (None, Some(origin)) => origin
            .split_once("://")
            .is_none_or(|(_, host)| Some(host) != get_header(headers, "host")),
        (None, None) => false,
    }
}
