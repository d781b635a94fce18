//! The RPC client, which publishes requests and waits for their replies.

use std::{
    any::type_name,
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::BoxFuture;
use tokio::time::timeout;

use super::request::Request;
use crate::{
    api::{Channel, Connection, Consumer, PendingReply, Publish, start_consumer},
    config::clamp_duration,
    envelope::Envelope,
    error::{Error, ErrorKind, Outcome, Result},
    model::{Codec, ERROR_HEADER, MessageIdGenerator, REPLY_TO},
    proto::{CONTROL_CHANNEL, ConsumeOptions, MethodRequest},
};

/// The maximum number of times that one request is sent when its reply is lost with the channel.
const MAX_SEND_ATTEMPTS: usize = 4;

/// An RPC client that supports any number of concurrent calls; see
/// [`Connection::rpc`](crate::Connection::rpc).
///
/// If the channel or connection closes before a reply arrives, the request is resent, so it may be
/// handled more than once. [`no_resend`](crate::ConnectionBuilder::no_resend) disables resending.
#[derive(Clone)]
pub struct Rpc {
    channel: Channel,
    _subscription: Arc<Consumer<Envelope>>,
    known_exchanges: Arc<Mutex<BTreeSet<Vec<u8>>>>,
    message_ids: MessageIdGenerator,
}

impl Connection {
    /// Creates an RPC client with its own channel.
    pub async fn rpc(&self) -> Result<Rpc> {
        Rpc::new(self.channel().await?).await
    }
}

impl Rpc {
    pub(crate) async fn new(channel: Channel) -> Result<Self> {
        let consume_options = ConsumeOptions {
            queue: REPLY_TO.into(),
            no_ack: true,
            is_reply_consumer: true,
            ..ConsumeOptions::default()
        };
        let subscription = start_consumer(&channel, consume_options).await?;
        Ok(Self {
            channel,
            _subscription: Arc::new(subscription),
            known_exchanges: Arc::default(),
            message_ids: MessageIdGenerator::default(),
        })
    }

    /// Sends `request` and waits for its reply.
    ///
    /// The call fails immediately with [`ErrorKind::Returned`] if the request is not routed to any
    /// queue. It fails with [`ErrorKind::Remote`] if the remote handler fails.
    pub fn call<'a, R: Request>(&'a self, request: &'a R) -> Call<'a, R> {
        Call {
            rpc: self,
            request,
            call_timeout: self.channel.shared().config.protocol.call_timeout,
        }
    }

    /// Sends `request`, which expires after `call_timeout`, and resends it if its reply is lost.
    async fn send_with_retries<R: Request>(
        &self,
        request: &R,
        call_timeout: Duration,
    ) -> Result<Envelope> {
        let mut pending_reply = PendingReply::new(&self.channel);
        let correlation_id = pending_reply.get_correlation_id();
        let max_attempts =
            if self.channel.shared().config.protocol.resend { MAX_SEND_ATTEMPTS } else { 1 };
        for attempt_index in 0..max_attempts {
            let mut publish =
                self.channel.send(request).reply_to(REPLY_TO).transient().expiration(call_timeout);
            if publish.properties.view().message_id().is_none() {
                publish = publish.message_id(self.message_ids.clone().format_id(correlation_id));
            }
            match self.send_once(publish, &mut pending_reply).await {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) => {}
                Err(error) if attempt_index == 0 => return Err(error),
                Err(error) => return Err(error.with_outcome(Outcome::Unknown)),
            }
        }
        Err(Error::new(ErrorKind::Disconnected, "the channel closed before the reply arrived")
            .with_outcome(Outcome::Unknown))
    }

    /// Sends `publish` once. Returns `None` if the channel closed before the reply arrived.
    async fn send_once(
        &self,
        publish: Publish<'_>,
        pending_reply: &mut PendingReply<'_>,
    ) -> Result<Option<Envelope>> {
        let (exchange, _) = publish.get_route();
        if !exchange.is_empty() && !self.lock_known_exchanges().contains(exchange) {
            Box::pin(self.check_exchange(exchange.to_vec())).await?;
        }
        let reply = pending_reply.send_request(publish).await;
        if reply.as_ref().is_err_and(|error| error.code() == Some(404)) {
            self.lock_known_exchanges().clear();
        }
        reply
    }

    /// Checks that the exchange `name` exists. Publishing to a missing exchange would close the
    /// channel, which would lose the reply of every pending call.
    async fn check_exchange(&self, name: Vec<u8>) -> Result<()> {
        let check_request =
            MethodRequest::CheckExchange(String::from_utf8_lossy(&name).into_owned());
        match self.channel.shared().call(CONTROL_CHANNEL, check_request).await {
            // Code 403 is ignored, because a user with write permission for the exchange may lack
            // the permission for a passive declare.
            Err(error) if error.code() != Some(403) => {
                return Err(error.with_outcome(Outcome::NotSent));
            }
            _ => self.lock_known_exchanges().insert(name),
        };
        Ok(())
    }

    fn lock_known_exchanges(&self) -> MutexGuard<'_, BTreeSet<Vec<u8>>> {
        self.known_exchanges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Rpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pending_count = self.channel.count_pending_replies();
        f.debug_struct("Rpc").field("waiting", &pending_count).finish_non_exhaustive()
    }
}

/// The builder that [`Rpc::call`] returns. Await it to send the request and receive the reply.
#[derive(Debug)]
#[must_use = "the request is not sent until this builder is awaited"]
pub struct Call<'a, R> {
    rpc: &'a Rpc,
    request: &'a R,
    call_timeout: Duration,
}

impl<R> Call<'_, R> {
    /// Sets the timeout of this call, overriding the connection's [call
    /// timeout](crate::ConnectionBuilder::call_timeout). The request message expires after the same
    /// duration.
    pub fn timeout(self, call_timeout: Duration) -> Self {
        Self { call_timeout: clamp_duration(call_timeout), ..self }
    }
}

impl<'a, R: Request> IntoFuture for Call<'a, R> {
    type Output = Result<R::Reply>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { rpc, request, call_timeout } = self;
        Box::pin(async move {
            let to_timeout_error = |_| {
                let operation =
                    format!("the call of `{}`, which a worker must `serve`,", type_name::<R>());
                let error = rpc.channel.shared().create_timeout_error(&operation, call_timeout);
                error.with_outcome(Outcome::Unknown)
            };
            let reply = timeout(call_timeout, rpc.send_with_retries(request, call_timeout))
                .await
                .map_err(to_timeout_error)??;
            if let Some(error) = reply.header(ERROR_HEADER) {
                let error = String::from_utf8_lossy(error.as_bytes().unwrap_or_default());
                return Err(Error::new(
                    ErrorKind::Remote,
                    format_args!("the remote handler failed: {error}"),
                ));
            }
            R::ReplyCodec::decode(reply.body())
                .map_err(|cause| reply.to_undecodable_error::<R::Reply>(cause))
        })
    }
}
