//! Serves the management page. Its files are embedded and served unmodified, with no build step.

use std::sync::Arc;

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

use super::ServerState;

const JAVASCRIPT_CONTENT_TYPE: &str = "text/javascript; charset=utf-8";

/// The URL path, content type and content of each file.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/app.js", JAVASCRIPT_CONTENT_TYPE, include_str!("app.js")),
    ("/client.js", JAVASCRIPT_CONTENT_TYPE, include_str!("client.js")),
    ("/json.js", JAVASCRIPT_CONTENT_TYPE, include_str!("json.js")),
    ("/dom.js", JAVASCRIPT_CONTENT_TYPE, include_str!("dom.js")),
    ("/table.js", JAVASCRIPT_CONTENT_TYPE, include_str!("table.js")),
    ("/chart.js", JAVASCRIPT_CONTENT_TYPE, include_str!("chart.js")),
    ("/forms.js", JAVASCRIPT_CONTENT_TYPE, include_str!("forms.js")),
    ("/overview.js", JAVASCRIPT_CONTENT_TYPE, include_str!("overview.js")),
    ("/queues.js", JAVASCRIPT_CONTENT_TYPE, include_str!("queues.js")),
    ("/exchanges.js", JAVASCRIPT_CONTENT_TYPE, include_str!("exchanges.js")),
    ("/policies.js", JAVASCRIPT_CONTENT_TYPE, include_str!("policies.js")),
    ("/topology.js", JAVASCRIPT_CONTENT_TYPE, include_str!("topology.js")),
    ("/layout.js", JAVASCRIPT_CONTENT_TYPE, include_str!("layout.js")),
    ("/topic_permissions.js", JAVASCRIPT_CONTENT_TYPE, include_str!("topic_permissions.js")),
    ("/limits.js", JAVASCRIPT_CONTENT_TYPE, include_str!("limits.js")),
    ("/connections.js", JAVASCRIPT_CONTENT_TYPE, include_str!("connections.js")),
    ("/access.js", JAVASCRIPT_CONTENT_TYPE, include_str!("access.js")),
];

pub(super) fn build_routes() -> Router<Arc<ServerState>> {
    FILES.iter().fold(Router::new(), |router, &(path, content_type, content)| {
        router.route(path, get(move || async move { ([(CONTENT_TYPE, content_type)], content) }))
    })
}
