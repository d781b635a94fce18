//! The connection handshake, from the protocol header to `connection.open-ok`.

use std::{collections::BTreeMap, time::Duration};

use bytes::{Buf, BytesMut};
use leveret_wire::{
    Frame, FrameKind, Method, Outgoing, PROTOCOL_HEADER,
    protocol::{
        AMQPClass,
        connection::{self, AMQPMethod},
    },
    types::{FieldTable, LongString, ShortString},
};

use crate::{
    config::{Config, Credentials, Mechanism},
    error::{Error, Result},
    model::Arguments,
};

/// The smallest `frame_max` that AMQP allows.
const PROTOCOL_FRAME_MIN: u32 = 4096;
/// The maximum frame size before negotiation. It is large enough for a long access token.
const HANDSHAKE_FRAME_MAX: usize = 128 * 1024;

const CAPABILITIES: [&str; 7] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
];

/// The limits that the client and the broker negotiated in the handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub(crate) channel_max: u16,
    pub(crate) frame_max: usize,
    pub(crate) heartbeat: Option<Duration>,
}

/// The method that the handshake expects next.
#[derive(Clone, Copy)]
enum ExpectedMethod {
    Start,
    Tune,
    OpenOk(Tuning),
}

/// The client's side of a handshake in progress.
pub(crate) struct Handshake<'a> {
    config: &'a Config,
    credentials: &'a Credentials,
    expected: ExpectedMethod,
}

impl<'a> Handshake<'a> {
    /// Begins a handshake, and appends the protocol header to `output`.
    pub(crate) fn begin(
        config: &'a Config,
        credentials: &'a Credentials,
        output: &mut Outgoing,
    ) -> Self {
        output.put(&PROTOCOL_HEADER[..]);
        Self { config, credentials, expected: ExpectedMethod::Start }
    }

    /// Consumes the handshake's frames from `input`, and appends the responses to `output`, even
    /// when it returns an error. Returns the negotiated limits once the connection is open.
    pub(crate) fn receive(
        &mut self,
        input: &mut BytesMut,
        output: &mut Outgoing,
    ) -> Result<Option<Tuning>> {
        let mut send_method =
            |method| output.method(0, &AMQPClass::Connection(method), HANDSHAKE_FRAME_MAX);
        while let Some(method) = take_method(input)? {
            self.expected = match (self.expected, method) {
                (ExpectedMethod::Start, AMQPMethod::Start(start)) => {
                    send_method(AMQPMethod::StartOk(self.create_start_ok(&start)?))?;
                    ExpectedMethod::Tune
                }
                (ExpectedMethod::Tune, AMQPMethod::Tune(offer)) => {
                    let (tune_ok, tuning) = self.negotiate_limits(&offer)?;
                    let virtual_host = ShortString::try_new(&self.config.vhost)
                        .map_err(|_| Error::invalid("the vhost name is longer than 255 bytes"))?;
                    send_method(AMQPMethod::TuneOk(tune_ok))?;
                    send_method(AMQPMethod::Open(connection::Open { virtual_host }))?;
                    ExpectedMethod::OpenOk(tuning)
                }
                (ExpectedMethod::OpenOk(tuning), AMQPMethod::OpenOk(_)) => return Ok(Some(tuning)),
                (_, AMQPMethod::Close(close)) => {
                    send_method(AMQPMethod::CloseOk(connection::CloseOk {}))?;
                    return Err(Error::refused(
                        "connection",
                        close.reply_code,
                        close.reply_text.as_str(),
                    ));
                }
                _ => return Err(create_unexpected_method_error()),
            };
        }
        Ok(None)
    }

    fn create_start_ok(&self, start: &connection::Start) -> Result<connection::StartOk> {
        let (mechanism, offered) = (self.config.mechanism.name(), start.mechanisms.to_string());
        if !offered.split(' ').any(|offer| offer == mechanism) {
            return Err(Error::invalid(format_args!(
                "the broker offers the SASL mechanisms {offered}, not {mechanism}"
            )));
        }
        let Credentials { username, password, .. } = self.credentials;
        let response = match self.config.mechanism {
            Mechanism::External => LongString::default(),
            Mechanism::Plain if username.contains('\0') || password.contains('\0') => {
                return Err(Error::invalid("the user name or password contains a NUL character"));
            }
            Mechanism::Plain => format!("\0{username}\0{password}").into(),
        };
        Ok(connection::StartOk {
            client_properties: create_client_properties(self.config)?,
            mechanism: mechanism.into(),
            response,
            locale: "en_US".into(),
        })
    }

    fn negotiate_limits(&self, offer: &connection::Tune) -> Result<(connection::TuneOk, Tuning)> {
        let Config { channel_max, frame_max, heartbeat, .. } = *self.config;
        let heartbeat = heartbeat.as_millis().div_ceil(1000).try_into().unwrap_or(u16::MAX);
        let requested = connection::TuneOk { channel_max, frame_max, heartbeat };
        // The broker uses the client's heartbeat period, regardless of the period that it offered.
        let negotiated = connection::TuneOk { heartbeat, ..offer.negotiate(&requested) };
        if negotiated.frame_max < PROTOCOL_FRAME_MIN {
            return Err(Error::protocol(format_args!(
                "frame_max={} is below the minimum of {PROTOCOL_FRAME_MIN}",
                negotiated.frame_max
            )));
        }
        let tuning = Tuning {
            channel_max: negotiated.channel_max,
            frame_max: negotiated.frame_max as usize,
            heartbeat: (heartbeat > 0).then(|| Duration::from_secs(heartbeat.into())),
        };
        Ok((negotiated, tuning))
    }
}

/// Removes the next method from `input`, skipping heartbeats. Returns `None` if `input` holds no
/// complete method frame.
fn take_method(input: &mut BytesMut) -> Result<Option<AMQPMethod>> {
    while let Some(frame) = Frame::parse(input, HANDSHAKE_FRAME_MAX)
        .map_err(|_| create_protocol_mismatch_error(input))?
    {
        let frame_size = frame.size();
        if frame.kind == FrameKind::Heartbeat {
            input.advance(frame_size);
            continue;
        }
        let Method::Other(method) = Method::parse(frame.payload)? else {
            return Err(create_unexpected_method_error());
        };
        let AMQPClass::Connection(method) = *method else {
            return Err(create_unexpected_method_error());
        };
        input.advance(frame_size);
        return Ok(Some(method));
    }
    Ok(None)
}

fn create_client_properties(config: &Config) -> Result<FieldTable> {
    let mut properties = Arguments::default();
    properties.set("product", "Leveret");
    properties.set("version", env!("CARGO_PKG_VERSION"));
    properties.set("platform", "Rust");
    properties.set("capabilities", BTreeMap::from(CAPABILITIES.map(|name| (name, true))));
    if let Some(name) = &config.name {
        properties.set("connection_name", name);
    }
    properties.to_table()
}

fn create_unexpected_method_error() -> Error {
    Error::protocol("unexpected method during the handshake")
}

/// Names the protocol of a `response` that is not an AMQP 0-9-1 frame.
fn create_protocol_mismatch_error(response: &[u8]) -> Error {
    Error::protocol(match response {
        [b'H', b'T', b'T', b'P', ..] => "the response is HTTP; AMQP is usually on port 5672",
        [0x15 | 0x16, 3, ..] => "the response is TLS; use amqps://",
        [b'A', b'M', b'Q', b'P', ..] => "the response is for another version of AMQP",
        _ => "the response is not a frame",
    })
}
