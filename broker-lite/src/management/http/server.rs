//! Accepts and serves HTTP connections. The listener's task owns the connection tasks, so they are
//! aborted when the broker stops.

use std::{net::SocketAddr, pin::pin, time::Duration};

use axum::{
    Router,
    http::{StatusCode, Uri, header::CONNECTION},
};
use hyper::{
    Request,
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{self, AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};

use super::ApiError;
use crate::net::listener;

/// Further connections receive 503, which reserves file descriptors for AMQP.
const MAX_CONNECTIONS: usize = 512;
/// Maximum number of connections being rejected with 503 at once. Others wait in the listen
/// backlog.
const MAX_REJECTED_CONNECTIONS: usize = 64;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Timeout for receiving a request's headers, and for an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// After this duration a connection is shut down gracefully, and after twice this duration it is
/// closed, so that a client that stops reading cannot count towards `MAX_CONNECTIONS` indefinitely.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(300);
/// Time allowed for a client to read an error response before its connection is closed.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) enum HttpTransport {
    Plain,
    #[cfg(feature = "tls")]
    Tls(tokio_rustls::TlsAcceptor),
}

/// The client's address, as an extension of each request.
#[derive(Clone, Copy)]
pub(super) struct PeerAddr(pub(super) SocketAddr);

pub(in crate::management) async fn accept_connections(
    listener: TcpListener,
    transport: HttpTransport,
    router: Router,
) {
    let overload_router = Router::new().fallback(async || {
        let reason = format!("{MAX_CONNECTIONS} connections are open already");
        let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "service_unavailable", reason);
        ([(CONNECTION, "close")], error)
    });
    let (mut active_tasks, mut rejection_tasks) = (JoinSet::new(), JoinSet::new());
    loop {
        let has_capacity = active_tasks.len() < MAX_CONNECTIONS;
        tokio::select! {
            biased;
            Some(_) = active_tasks.join_next() => {}
            Some(_) = rejection_tasks.join_next() => {}
            (stream, peer) = listener::accept_stream(&listener), if has_capacity || rejection_tasks.len() < MAX_REJECTED_CONNECTIONS => {
                let router = if has_capacity { &router } else { &overload_router };
                let connection_future = serve_transport(stream, PeerAddr(peer), transport.clone(), router.clone());
                if has_capacity {
                    active_tasks.spawn(connection_future);
                } else {
                    rejection_tasks.spawn(timeout(LINGER_TIMEOUT, connection_future));
                }
            }
        }
    }
}

async fn serve_transport(
    stream: TcpStream,
    peer: PeerAddr,
    transport: HttpTransport,
    router: Router,
) {
    match transport {
        HttpTransport::Plain => serve_http(stream, peer, router).await,
        #[cfg(feature = "tls")]
        HttpTransport::Tls(acceptor) => {
            if let Ok(Ok(stream)) = timeout(HEADER_TIMEOUT, acceptor.accept(stream)).await {
                serve_http(stream, peer, router).await;
            }
        }
    }
}

async fn serve_http(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: PeerAddr,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        if let Some(uri) = strip_trailing_slash(request.uri()) {
            *request.uri_mut() = uri;
        }
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_header_size(MAX_HEADER_BYTES);
    {
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut stream), service));
        // A connection error is caused by the client, and hyper has already responded to it if
        // possible.
        if timeout(MAX_CONNECTION_AGE, &mut connection).await.is_err() {
            connection.as_mut().graceful_shutdown();
            let _ = timeout(MAX_CONNECTION_AGE, connection).await;
        }
    }
    // Most clients send the whole request before they read. Closing the socket with part of an
    // oversized request unread would reset the connection, and the client would not receive the
    // error.
    let drain_future = async {
        stream.shutdown().await?;
        io::copy(&mut stream, &mut io::sink()).await
    };
    let _ = timeout(LINGER_TIMEOUT, drain_future).await;
}

/// RabbitMQ treats `/api/queues/` as `/api/queues`, and some clients rely on that.
fn strip_trailing_slash(uri: &Uri) -> Option<Uri> {
    let path = uri.path().strip_suffix('/').filter(|path| !path.is_empty())?;
    format!("{path}?{}", uri.query().unwrap_or_default()).parse().ok()
}
