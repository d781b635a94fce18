//! The AMQP handshake, from the protocol header to `connection.open-ok`.

use std::{ops::RangeInclusive, sync::Arc};

use bytes::Buf;
use leveret_wire::{
    FRAME_OVERHEAD, Frame, FrameKind, Method, Outgoing, PROTOCOL_HEADER, Table, Value,
    protocol::{AMQPClass, connection::*},
    types::{AMQPValue, FieldTable},
};

use super::{CloseReason, connection_io::ConnectionIo};
use crate::{
    amqp::method,
    engine::{
        access::Principal,
        connection_handle::ConnectionState,
        limits::LimitPermit,
        node::Node,
        vhost::{Vhost, vhost_not_found_error},
    },
    model::{arguments, error::Refusal, limit::LimitKind},
};

/// The minimum `frame_max` that RabbitMQ accepts, which is also the frame size limit before tuning.
pub(crate) const MIN_FRAME_SIZE: u32 = 8192;
const CONNECTION_TUNE_OK: (u16, u16) = (10, 31);
const CONNECTION_OPEN: (u16, u16) = (10, 40);

const CAPABILITIES: [&str; 9] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
];

/// The parameters that the handshake negotiated.
#[derive(Debug)]
pub(super) struct NegotiatedParameters {
    pub(super) vhost: Arc<Vhost>,
    pub(super) principal: Principal,
    /// The permits for the connection limits of the vhost and of the user.
    pub(super) limit_permits: [LimitPermit; 2],
    pub(super) tuning: TuneOk,
    pub(super) supports_cancel_notify: bool,
    pub(super) supports_blocked_notify: bool,
}

pub(super) struct Handshake<'a> {
    pub(super) node: &'a Node,
    pub(super) connection_io: &'a mut ConnectionIo,
    pub(super) output: &'a mut Outgoing,
    /// The common name in the client's certificate.
    pub(super) certificate_name: Option<String>,
}

impl Handshake<'_> {
    pub(super) async fn run(mut self) -> Result<NegotiatedParameters, CloseReason> {
        self.read_protocol_header().await?;
        self.send_method(AMQPMethod::Start(self.build_start_method()));
        let Ok(AMQPMethod::StartOk(start_ok)) = self.receive_method().await? else {
            return Err(handshake_order_error());
        };
        let has_capability =
            |capability| match arguments::get_argument(&start_ok.client_properties, "capabilities")
            {
                Some(AMQPValue::FieldTable(table)) => {
                    arguments::get_argument(table, capability) == Some(&AMQPValue::Boolean(true))
                }
                _ => false,
            };
        let user = self
            .authenticate_client(&start_ok, has_capability("authentication_failure_close"))
            .await?;

        let config = &self.node.context.config;
        let (channel_max, frame_max) = (config.channel_max, config.frame_max);
        self.send_method(AMQPMethod::Tune(Tune {
            channel_max,
            frame_max,
            heartbeat: config.heartbeat,
        }));
        let Ok(AMQPMethod::TuneOk(tuning)) = self.receive_method().await? else {
            return Err(handshake_order_error());
        };
        check_tuning_value("frame_max", tuning.frame_max, MIN_FRAME_SIZE..=frame_max)
            .and(check_tuning_value(
                "channel_max",
                tuning.channel_max.into(),
                1..=channel_max.into(),
            ))
            .map_err(|cause| {
                if self.node.context.config.rules.behavior().reports_tuning_errors {
                    CloseReason::Refused(Refusal::not_allowed(cause), CONNECTION_TUNE_OK)
                } else {
                    CloseReason::HandshakeFailed(cause)
                }
            })?;

        // RabbitMQ reports errors with `connection.close` only from this step onward.
        let open = match self.receive_method().await? {
            Ok(AMQPMethod::Open(open)) => open,
            Err(refusal) => return Err(CloseReason::Refused(refusal, (0, 0))),
            Ok(other) => {
                let other = AMQPClass::Connection(other);
                return Err(CloseReason::Refused(
                    premature_method_error(),
                    (10, other.get_amqp_method_id()),
                ));
            }
        };
        let (name, handle) = (open.virtual_host.as_str(), &self.connection_io.handle);
        // Recorded before the access checks, so that a concurrent deletion of the user or vhost
        // finds and closes this connection.
        {
            let mut details = handle.details.lock();
            (details.user, details.vhost) = (user.clone(), name.into());
            details.mechanism = start_ok.mechanism.to_string();
            details.client_properties = start_ok.client_properties.clone();
            (details.heartbeat, details.frame_max) = (tuning.heartbeat, tuning.frame_max);
            details.channel_max = tuning.channel_max;
        }

        let not_allowed_error =
            |reason: &str| CloseReason::Refused(Refusal::not_allowed(reason), CONNECTION_OPEN);
        let vhost = self
            .node
            .find_vhost(name)
            .ok_or_else(|| not_allowed_error(vhost_not_found_error(name).reason()))?;
        let limits = &self.node.context.limits;
        let vhost_permit = limits.acquire_permit(LimitKind::VhostConnections, name).map_err(|limit| {
            not_allowed_error(&format!(
                "access to vhost '{name}' refused for user '{user}': connection limit ({limit}) \
                 is reached"
            ))
        })?;
        let user_permit = limits.acquire_permit(LimitKind::UserConnections, &user).map_err(|limit| {
            not_allowed_error(&format!(
                "connection refused for user '{user}': user connection limit ({limit}) is reached"
            ))
        })?;
        let principal = self.node.users.get_principal(&user, name, Some(handle.id));
        if !principal.has_vhost_access() {
            return Err(not_allowed_error(&format!(
                "access to vhost '{name}' refused for user '{user}'"
            )));
        }
        handle.details.lock().state = ConnectionState::Running;
        self.send_method(AMQPMethod::OpenOk(OpenOk {}));
        let (supports_cancel_notify, supports_blocked_notify) =
            (has_capability("consumer_cancel_notify"), has_capability("connection.blocked"));
        Ok(NegotiatedParameters {
            vhost,
            principal,
            limit_permits: [vhost_permit, user_permit],
            tuning,
            supports_cancel_notify,
            supports_blocked_notify,
        })
    }

    async fn read_protocol_header(&mut self) -> Result<(), CloseReason> {
        while self.connection_io.input.len() < PROTOCOL_HEADER.len() {
            self.connection_io.transfer_bytes(self.output, true).await?;
        }
        // AMQP 0-9 clients send the second header, which RabbitMQ also accepts.
        let header = self.connection_io.input.split_to(PROTOCOL_HEADER.len());
        if header != PROTOCOL_HEADER[..] && header != b"AMQP\x01\x01\x00\x09"[..] {
            self.output.put(PROTOCOL_HEADER);
            return Err(CloseReason::Aborted("the protocol header is not AMQP 0-9-1".into()));
        }
        Ok(())
    }

    fn build_start_method(&self) -> Start {
        let mut capabilities = FieldTable::default();
        let added_capabilities = self.node.context.config.rules.behavior().added_capabilities;
        for &name in CAPABILITIES.iter().chain(added_capabilities) {
            capabilities.insert(name.into(), AMQPValue::Boolean(true));
        }
        let mut server_properties = FieldTable::default();
        server_properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
        for (name, text) in [
            ("cluster_name", "leveret"),
            ("copyright", "The Leveret authors"),
            ("information", concat!("Licensed under ", env!("CARGO_PKG_LICENSE"))),
            ("platform", "Rust"),
            ("product", "Leveret"),
            ("version", env!("CARGO_PKG_VERSION")),
        ] {
            server_properties.insert(name.into(), AMQPValue::LongString(text.into()));
        }
        let mechanisms = match self.certificate_name {
            Some(_) => "PLAIN AMQPLAIN ANONYMOUS EXTERNAL",
            None => "PLAIN AMQPLAIN ANONYMOUS",
        };
        let (mechanisms, locales) = (mechanisms.into(), "en_US".into());
        Start { version_major: 0, version_minor: 9, server_properties, mechanisms, locales }
    }

    /// Authenticates the client, and returns the user name. A failure is reported with
    /// `connection.close` only if `supports_failure_close` is true.
    async fn authenticate_client(
        &mut self,
        start_ok: &StartOk,
        supports_failure_close: bool,
    ) -> Result<String, CloseReason> {
        let (mechanism, response) = (start_ok.mechanism.as_str(), start_ok.response.as_bytes());
        let credentials = match (mechanism, &self.certificate_name) {
            ("PLAIN", _) => match response.splitn(3, |byte| *byte == 0).collect::<Vec<_>>()[..] {
                // RabbitMQ does not accept an authorization identity.
                [[], user, password] => Some((user, Some(password))),
                _ => None,
            },
            ("AMQPLAIN", _) => {
                let get_field = |name| Table::new(response).get(name).and_then(Value::as_bytes);
                get_field("LOGIN").zip(get_field("PASSWORD").map(Some))
            }
            ("ANONYMOUS", _) => Some((&b"guest"[..], Some(&b"guest"[..]))),
            ("EXTERNAL", Some(name)) => Some((name.as_bytes(), None)),
            _ => None,
        };
        let (name, password) = credentials.ok_or_else(|| {
            CloseReason::HandshakeFailed(format!(
                "unsupported mechanism {mechanism:?}, or a malformed response for it"
            ))
        })?;
        let addrs = self.connection_io.handle.details.lock().addrs;
        let is_loopback = addrs.is_none_or(|(peer, _)| peer.ip().to_canonical().is_loopback());
        if let Ok(name) = str::from_utf8(name)
            && self.node.users.authenticate_user(name, password, is_loopback).await.is_some()
        {
            return Ok(name.into());
        }
        let cause = format!("login refused for user {:?}", String::from_utf8_lossy(name));
        if !supports_failure_close {
            return Err(CloseReason::HandshakeFailed(cause));
        }
        tracing::warn!("{cause}");
        let reason = format!(
            "Login was refused using authentication mechanism {mechanism}. For details see the \
             broker logfile."
        );
        Err(CloseReason::LoginRefused(Refusal::access_refused(reason)))
    }

    fn send_method(&mut self, method: AMQPMethod) {
        method::send_method(self.output, 0, AMQPClass::Connection(method));
    }

    /// Reads the next method. The inner error is for a well-formed frame that is not a method of
    /// the `connection` class.
    async fn receive_method(&mut self) -> Result<Result<AMQPMethod, Refusal>, CloseReason> {
        let to_close_reason =
            |error: leveret_wire::DecodeError| CloseReason::HandshakeFailed(error.to_string());
        loop {
            let frame =
                Frame::parse(&self.connection_io.input, MIN_FRAME_SIZE as usize + FRAME_OVERHEAD);
            let Some(frame) = frame.map_err(to_close_reason)? else {
                self.connection_io.transfer_bytes(self.output, true).await?;
                continue;
            };
            let method = match (frame.kind, frame.channel) {
                (FrameKind::Heartbeat, 0) => None,
                (FrameKind::Method, 0) => {
                    match Method::parse(frame.payload).map_err(to_close_reason)? {
                        Method::Other(class) => Some(*class),
                        _ => return Ok(Err(premature_method_error())),
                    }
                }
                _ => return Ok(Err(Refusal::unexpected_frame("the connection is not open"))),
            };
            self.connection_io.input.advance(frame.size());
            match method {
                None => {}
                Some(AMQPClass::Connection(method)) => return Ok(Ok(method)),
                Some(_) => return Ok(Err(premature_method_error())),
            }
        }
    }
}

/// Checks that the client's `value` for the tuning parameter `name` is in `allowed_range`. The
/// error is the cause in RabbitMQ's wording.
fn check_tuning_value(
    name: &str,
    value: u32,
    allowed_range: RangeInclusive<u32>,
) -> Result<(), String> {
    let (comparison, limit) = match value {
        _ if allowed_range.contains(&value) => return Ok(()),
        1.. if value < *allowed_range.start() => ("lower than the minimum", allowed_range.start()),
        _ => ("higher than the maximum", allowed_range.end()),
    };
    let detail = if (name, value) == ("channel_max", 0) { " (no limit)" } else { "" };
    Err(format!("negotiated {name} = {value}{detail} is {comparison} allowed value ({limit})"))
}

fn handshake_order_error() -> CloseReason {
    CloseReason::HandshakeFailed("the client sent an unexpected frame during the handshake".into())
}

fn premature_method_error() -> Refusal {
    Refusal::channel_error("unexpected method in connection state opening")
}
