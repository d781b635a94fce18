//! Shared test helpers: broker startup, a raw HTTP client, and running the `leveret-broker` binary.

use std::{net::SocketAddr, process::Stdio};

use base64::{Engine, prelude::BASE64_STANDARD};
use leveret_broker::{Broker, Builder};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    process::Command,
};

/// The response of RabbitMQ 4.2.5 to `GET /api/definitions`.
pub(crate) const RABBITMQ_EXPORT: &str = include_str!("rabbitmq-4.2.json");

pub(crate) async fn start_broker(builder: Builder) -> (Broker, SocketAddr) {
    let broker = builder.http(([127, 0, 0, 1], 0).into()).start().await.unwrap();
    let addr = broker.http_addr().unwrap();
    (broker, addr)
}

pub(crate) fn has_password(broker: &Broker, user: &str, password: &str) -> bool {
    broker.admin().user(user).unwrap().password.unwrap().verify(password)
}

pub(crate) async fn declare_exclusive_queue(url: &str, name: &str) -> lapin::Connection {
    let connection = lapin::Connection::connect(url, Default::default()).await.unwrap();
    let options = lapin::options::QueueDeclareOptions { exclusive: true, ..Default::default() };
    let channel = connection.create_channel().await.unwrap();
    channel.queue_declare(name.into(), options, Default::default()).await.unwrap();
    connection
}

/// A raw HTTP request, which may be malformed. It authenticates as `guest` by default.
pub(crate) struct Request {
    line: String,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Response {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

pub(crate) fn build_request(line: &str) -> Request {
    Request { line: line.into(), headers: Vec::new(), body: Vec::new() }
        .header("host", "localhost:15672")
        .header("connection", "close")
        .login("guest", "guest")
}

impl Request {
    pub(crate) fn without_header(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| *other != name);
        self
    }

    pub(crate) fn header(self, name: &'static str, value: impl ToString) -> Self {
        let mut request = self.without_header(name);
        request.headers.push((name, value.to_string()));
        request
    }

    pub(crate) fn login(self, name: &str, password: &str) -> Self {
        let encoded = BASE64_STANDARD.encode(format!("{name}:{password}"));
        self.header("authorization", format!("Basic {encoded}"))
    }

    pub(crate) fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        let length = self.body.len();
        self.header("content-length", length)
    }

    pub(crate) fn json(self, body: Value) -> Self {
        self.body(body.to_string())
    }

    pub(crate) async fn send(self, addr: SocketAddr) -> Response {
        self.send_over(TcpStream::connect(addr).await.unwrap()).await
    }

    pub(crate) async fn send_over(
        self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Response {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{} HTTP/1.1\r\n{headers}\r\n", self.line);
        stream.write_all(&[head.as_bytes(), &self.body].concat()).await.unwrap();
        let mut response = Vec::new();
        let _ = stream.read_to_end(&mut response).await;
        let response = String::from_utf8(response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
        Response { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }
}

pub(crate) fn build_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret-broker"));
    for name in ["LEVERET_USER", "LEVERET_PASSWORD", "LEVERET_HTTP"] {
        command.env_remove(name);
    }
    command.args(arguments).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `command`, asserts that it fails with one line on stderr, and returns that line.
pub(crate) async fn run_expecting_error(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    let error_line = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && error_line.lines().count() == 1,
        "{command:?}: {error_line}"
    );
    error_line
}
