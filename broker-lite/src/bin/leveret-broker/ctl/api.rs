//! An HTTP client for a broker's management API.

use std::net::SocketAddr;

use axum::body::{Body, to_bytes};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Args;
use hyper::{
    HeaderMap, Method, Request, Response, StatusCode,
    client::conn::http1,
    header::{ETAG, HeaderValue, IF_MATCH, IF_NONE_MATCH},
};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::{CliResult, address};

#[derive(Args)]
pub(super) struct Api {
    /// The address of the broker's management API, as given to `serve --http`.
    #[arg(long, global = true, env = "LEVERET_HTTP", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:15672", value_parser = parse_address_or_url)]
    http: SocketAddr,
    /// The administrator to log in as.
    #[arg(long, global = true, env = "LEVERET_USER", value_name = "NAME", default_value = "guest")]
    user: String,
    /// The administrator's password. Other processes can read flags, so prefer the environment
    /// variable.
    #[arg(long, global = true, env = "LEVERET_PASSWORD", hide_env_values = true)]
    #[arg(default_value = "guest", allow_hyphen_values = true)]
    password: String,
}

/// Parses an address, or the URL that `serve` prints.
fn parse_address_or_url(text: &str) -> Result<SocketAddr, String> {
    address::parse(text.trim_start_matches("http://").trim_end_matches('/'))
}

impl Api {
    /// Sends an authenticated request for `path`. Returns `None` if the item does not exist (status
    /// 404).
    async fn try_request(
        &self,
        method: Method,
        path: &[&str],
        headers: HeaderMap,
        body: Body,
    ) -> CliResult<Option<Response<Value>>> {
        let Self { http, user, password } = self;
        if path.contains(&"") {
            return Err("a name argument is empty".into());
        }
        let path =
            path.iter().map(|part| utf8_percent_encode(part, ESCAPED_CHARACTERS).to_string());
        let mut request = Request::builder()
            .method(method)
            .uri(format!("/api/{}", path.collect::<Vec<_>>().join("/")))
            .header("host", http.to_string())
            .header(
                "authorization",
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))),
            )
            .header("content-type", "application/json")
            .header("x-leveret-operator", "true")
            .body(body)?;
        request.headers_mut().extend(headers);
        let response = self.send_http_request(request).await.map_err(|error| {
            format!("cannot reach a management API at {http} (see --http): {error}")
        })?;
        let status = response.status();
        match (status, response.body()["reason"].as_str()) {
            _ if status.is_success() => Ok(Some(response)),
            (StatusCode::NOT_FOUND, Some("Not Found")) => Ok(None),
            (StatusCode::UNAUTHORIZED, Some(reason)) => {
                Err(format!("'{user}' was refused (see --user and --password): {reason}").into())
            }
            (_, Some(reason)) => Err(reason.into()),
            (_, None) => Err(format!("{http} responded with HTTP status {status}").into()),
        }
    }

    async fn send_http_request(&self, request: Request<Body>) -> CliResult<Response<Value>> {
        let stream = TcpStream::connect(self.http).await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = to_bytes(Body::new(body), usize::MAX).await?;
        let body = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? };
        Ok(Response::from_parts(head, body))
    }

    /// Sends a request, and returns the response body. Status 404 becomes an error that names
    /// `description`.
    pub(super) async fn request_json(
        &self,
        method: Method,
        path: &[&str],
        body: Body,
        description: &str,
    ) -> CliResult<Value> {
        let response = self.try_request(method, path, HeaderMap::new(), body).await?;
        response.map(Response::into_body).ok_or_else(|| format!("there is no {description}").into())
    }

    pub(super) async fn get(&self, path: &[&str], description: &str) -> CliResult<Value> {
        self.request_json(Method::GET, path, Body::empty(), description).await
    }

    /// Creates the item at `path`. Returns false, and changes nothing, if it exists.
    pub(super) async fn create_item(&self, path: &[&str], body: &Value) -> CliResult<bool> {
        if self.try_request(Method::GET, path, HeaderMap::new(), Body::empty()).await?.is_some() {
            return Ok(false);
        }
        let headers = HeaderMap::from_iter([(IF_NONE_MATCH, HeaderValue::from_static("*"))]);
        self.put_with_headers(path, headers, body).await.map(|()| true)
    }

    /// Replaces the item at `path` with the result of `build_body`, which receives the current
    /// item. Fails if another client changes or deletes the item in between. `description` names
    /// the item in errors.
    pub(super) async fn update_item(
        &self,
        path: &[&str],
        description: &str,
        build_body: impl FnOnce(Value) -> Value,
    ) -> CliResult {
        let response = self.try_request(Method::GET, path, HeaderMap::new(), Body::empty()).await?;
        let (head, item) =
            response.ok_or_else(|| format!("there is no {description}"))?.into_parts();
        let headers = head.headers.get(ETAG).map(|etag| (IF_MATCH, etag.clone()));
        self.put_with_headers(path, headers.into_iter().collect(), &build_body(item)).await
    }

    pub(super) async fn put(&self, path: &[&str], body: &Value) -> CliResult {
        self.put_with_headers(path, HeaderMap::new(), body).await
    }

    async fn put_with_headers(&self, path: &[&str], headers: HeaderMap, body: &Value) -> CliResult {
        let response =
            self.try_request(Method::PUT, path, headers, body.to_string().into()).await?;
        response.map(drop).ok_or_else(|| "there is no such API endpoint".into())
    }

    pub(super) async fn delete(&self, path: &[&str], description: &str) -> CliResult {
        self.request_json(Method::DELETE, path, Body::empty(), description).await.map(drop)
    }
}

const ESCAPED_CHARACTERS: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
