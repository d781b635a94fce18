//! Tests of the protocol state machine, driven by bytes and time alone.

use std::{
    task::{Poll, Waker},
    time::{Duration, Instant, SystemTime},
};

use bytes::{Buf, BytesMut};
use leveret_wire::{
    Deliver, Frame, FrameKind, Method, Outgoing, PropertiesBuf,
    protocol::{AMQPClass, basic, channel, confirm, connection, queue},
};

use super::{
    acks::Settlement,
    channel::ChannelMode,
    connection::{CONTROL_CHANNEL, ChannelKey, ConnectionState},
    consumers::ConsumeOptions,
    decoder::Decoder,
    effects::Notification,
    handshake::{Handshake, Tuning},
    heartbeat::HeartbeatMonitor,
    publishes::{PublishRequest, errors::PublisherId},
    request::MethodRequest,
    time::Now,
};
use crate::{
    config::{Config, Credentials},
    error::{Error, ErrorKind, Outcome},
    model::{Event, QueueSpec},
};

const FRAME_MAX: usize = 8192;
const TUNING: Tuning = Tuning { channel_max: 16, frame_max: FRAME_MAX, heartbeat: None };

/// A connection state with a simulated clock. The test supplies the broker's frames.
struct Simulation {
    state: ConnectionState,
    decoder: Decoder,
    now: Now,
}

impl Simulation {
    fn new() -> Self {
        let now = Now { instant: Instant::now(), system_time: SystemTime::UNIX_EPOCH };
        let mut state = ConnectionState::new(Config::default().protocol, now);
        state.on_connected(TUNING);
        Self { state, decoder: Decoder::new(), now }
    }

    /// Advances the state, and returns the names of the methods that it sends.
    fn take_sent_methods(&mut self) -> Vec<String> {
        let mut output = Outgoing::default();
        self.state.advance(self.now, Some(&mut output));
        list_methods(output)
    }

    /// Passes the frames that `encode` writes to the state, one byte at a time.
    fn receive(&mut self, encode: impl FnOnce(&mut Outgoing)) {
        let mut frames = Outgoing::default();
        encode(&mut frames);
        while frames.has_remaining() {
            self.decoder.input_buffer().extend_from_slice(&[frames.get_u8()]);
            self.decoder.decode().unwrap();
            self.state.receive(&mut self.decoder, self.now).unwrap();
        }
    }

    /// Checks that only `expected` is sent, and responds on the channel `key`.
    fn respond(&mut self, expected: &str, key: ChannelKey, response: AMQPClass) {
        assert_eq!(self.take_sent_methods(), [expected]);
        self.receive(|frames| frames.method(key as u16 + 1, &response, FRAME_MAX).unwrap());
    }

    fn accept_open(&mut self, key: ChannelKey) {
        self.respond(
            "Open",
            key,
            AMQPClass::Channel(channel::AMQPMethod::OpenOk(Default::default())),
        );
    }

    fn accept_confirm_channel(&mut self, key: ChannelKey) {
        self.accept_open(key);
        let select_ok = confirm::AMQPMethod::SelectOk(Default::default());
        self.respond("Select", key, AMQPClass::Confirm(select_ok));
    }

    fn publish(&mut self, key: ChannelKey, body: &str) -> u64 {
        let properties = PropertiesBuf::persistent();
        let request = PublishRequest {
            method: leveret_wire::Publish {
                exchange: b"",
                routing_key: b"q",
                mandatory: true,
                immediate: false,
            },
            properties: properties.view(),
            body: leveret_wire::Body::Borrowed(body.as_bytes()),
            deadline: None,
            waiter: Some(Waker::noop()),
            publisher: PublisherId::default(),
        };
        self.state.publish(key, &request).unwrap().unwrap()
    }

    fn poll_outcome(&mut self, key: ChannelKey, sequence: u64) -> Poll<Option<Outcome>> {
        self.state.poll_confirm(key, sequence, Waker::noop()).map(|result| result.err()?.outcome())
    }

    fn disconnect(&mut self) {
        self.state.on_transport_failed(&Error::new(ErrorKind::Disconnected, "reset"));
    }
}

/// Returns the name of each method in `frames`, with the tag of an ack and the text of each body.
fn list_methods(mut frames: Outgoing) -> Vec<String> {
    let (mut bytes, mut names) = (frames.copy_to_bytes(frames.len()), Vec::new());
    while let Some(frame) = Frame::parse(&bytes, FRAME_MAX).unwrap() {
        names.extend(match frame.kind {
            FrameKind::Method => match Method::parse(frame.payload).unwrap() {
                Method::Ack { tag, multiple } => Some(format!("Ack {tag} multiple={multiple}")),
                Method::Other(method) => format!("{method:?}").split('(').nth(1).map(str::to_owned),
                _ => None,
            },
            FrameKind::Body => Some(String::from_utf8_lossy(frame.payload).into_owned()),
            FrameKind::Heartbeat => Some("Heartbeat".to_owned()),
            FrameKind::Header => None,
        });
        let frame_size = frame.size();
        bytes.advance(frame_size);
    }
    names
}

fn encode_connection_method(method: connection::AMQPMethod) -> BytesMut {
    let mut frames = Outgoing::default();
    frames.method(0, &AMQPClass::Connection(method), FRAME_MAX).unwrap();
    frames.copy_to_bytes(frames.len()).into()
}

#[test]
fn handshake_negotiates_the_lower_limits_and_the_client_heartbeat() {
    use connection::AMQPMethod::{OpenOk, Start, Tune};
    let (config, credentials) = (Config::default(), Credentials::new("user", "secret"));
    let mut handshake = Handshake::begin(&config, &credentials, &mut Outgoing::default());
    let mut exchange_method = |method| {
        let mut output = Outgoing::default();
        let tuning = handshake.receive(&mut encode_connection_method(method), &mut output).unwrap();
        (tuning, list_methods(output))
    };
    let start = connection::Start { mechanisms: "AMQPLAIN PLAIN".into(), ..Default::default() };
    assert_eq!(exchange_method(Start(start)).1, ["StartOk"]);
    let offer = connection::Tune { channel_max: 7, frame_max: 1 << 20, heartbeat: 1 };
    assert_eq!(exchange_method(Tune(offer)).1, ["TuneOk", "Open"]);
    let tuning = exchange_method(OpenOk(Default::default())).0.unwrap();
    assert_eq!((tuning.channel_max, tuning.frame_max), (7, 128 * 1024));
    assert_eq!(tuning.heartbeat, Some(config.heartbeat));
}

#[test]
fn handshake_acknowledges_a_refusal_and_names_another_protocol() {
    let (config, credentials) = (Config::default(), Credentials::new("user", "secret"));
    let mut handshake = Handshake::begin(&config, &credentials, &mut Outgoing::default());
    let close = connection::Close { reply_code: 403, ..Default::default() };
    let (mut input, mut output) =
        (encode_connection_method(connection::AMQPMethod::Close(close)), Outgoing::default());
    assert_eq!(handshake.receive(&mut input, &mut output).unwrap_err().code(), Some(403));
    let error = handshake.receive(&mut "HTTP/1.1 400".into(), &mut output).unwrap_err();
    assert!(error.to_string().contains("HTTP"), "{error}");
    assert_eq!(list_methods(output), ["CloseOk"]);
}

#[test]
fn heartbeat_is_sent_after_half_a_period_and_times_out_after_two_periods() {
    let (start, period) = (Instant::now(), Duration::from_secs(10));
    let (mut monitor, mut output) =
        (HeartbeatMonitor::new(Some(period), start), Outgoing::default());
    assert_eq!(monitor.advance(start, &mut output).unwrap(), Some(start + period / 2));
    assert!(output.is_empty());
    monitor.on_read(start + period);
    monitor.advance(start + 2 * period, &mut output).unwrap();
    let error = monitor.advance(start + 3 * period, &mut output).unwrap_err();
    assert_eq!(
        (error.kind(), list_methods(output)),
        (ErrorKind::Disconnected, vec!["Heartbeat".into()])
    );
}

#[test]
fn only_unconfirmed_publishes_are_resent_and_new_tags_map_to_them() {
    let mut simulation = Simulation::new();
    let (key, _) = simulation.state.add_channel(ChannelMode::Confirmed).unwrap();
    let sequences = ["a", "b", "c"].map(|body| simulation.publish(key, body));
    simulation.accept_confirm_channel(key);
    assert_eq!(simulation.take_sent_methods(), ["a", "b", "c"]);
    simulation.receive(|frames| frames.ack(2, 2, false));

    simulation.disconnect();
    simulation.state.on_connected(TUNING);
    simulation.accept_confirm_channel(key);
    assert_eq!(simulation.take_sent_methods(), ["a", "c"]);
    simulation.receive(|frames| frames.nack(2, 2, false, false));
    let outcomes = sequences.map(|sequence| simulation.poll_outcome(key, sequence));
    assert_eq!(outcomes, [Poll::Pending, Poll::Ready(None), Poll::Ready(Some(Outcome::Nacked))]);
}

#[test]
fn publish_times_out_as_not_sent_during_an_outage() {
    let mut simulation = Simulation::new();
    let (key, _) = simulation.state.add_channel(ChannelMode::Confirmed).unwrap();
    simulation.disconnect();
    let (sequence, start) = (simulation.publish(key, "a"), simulation.now.instant);
    let outcome = loop {
        let deadline = simulation.state.advance(simulation.now, None);
        match simulation.poll_outcome(key, sequence) {
            Poll::Ready(outcome) => break outcome,
            Poll::Pending => simulation.now.instant = deadline.unwrap(),
        }
    };
    assert_eq!((simulation.now.instant - start).as_secs(), 30);
    assert_eq!(outcome, Some(Outcome::NotSent));
}

#[test]
fn acks_are_merged_only_below_the_first_unsettled_delivery() {
    let mut simulation = Simulation::new();
    let (key, _) = simulation.state.add_channel(ChannelMode::Unconfirmed).unwrap();
    let options = ConsumeOptions { queue: "q".into(), ..ConsumeOptions::default() };
    let (consumer, tag) = simulation.state.add_consumer(key, options).unwrap();
    let _response =
        simulation.state.submit(key, MethodRequest::Consume(consumer), simulation.now.instant);
    simulation.accept_open(key);
    simulation.respond(
        "Consume",
        key,
        AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(Default::default())),
    );
    for delivery_tag in 1..=4 {
        simulation.receive(|frames| {
            let method =
                Deliver { consumer_tag: tag.as_bytes(), delivery_tag, ..Deliver::default() };
            frames.deliver(2, &method).unwrap();
            frames.content(2, &[0, 0], leveret_wire::Body::Borrowed(b"body"), FRAME_MAX);
        });
    }
    let mut deliveries = Default::default();
    assert!(
        simulation.state.poll_deliveries(key, consumer, &mut deliveries, Waker::noop()).is_ready()
    );
    for index in [0, 1, 3] {
        assert_eq!(deliveries[index].envelope.text(), "body");
        simulation.state.settle(key, deliveries[index].delivery_id, Settlement::Ack).unwrap();
    }
    assert_eq!(simulation.take_sent_methods(), ["Ack 2 multiple=true", "Ack 4 multiple=false"]);
}

#[test]
fn recovery_redeclares_a_server_named_queue_and_reports_the_rename_first() {
    let mut simulation = Simulation::new();
    let request = MethodRequest::declare_queue(QueueSpec::server_named(), None);
    let _response = simulation.state.submit(CONTROL_CHANNEL, request, simulation.now.instant);
    for name in ["amq.gen-1", "amq.gen-2"] {
        simulation.accept_open(CONTROL_CHANNEL);
        let declare_ok = queue::DeclareOk { queue: name.into(), ..Default::default() };
        simulation.state.take_effects();
        simulation.respond(
            "Declare",
            CONTROL_CHANNEL,
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(declare_ok)),
        );
        if name == "amq.gen-1" {
            simulation.disconnect();
            simulation.state.on_connected(TUNING);
        }
    }
    assert!(simulation.take_sent_methods().is_empty());
    let notifications = simulation.state.take_effects().unwrap().notifications;
    let [Notification::QueueRenamed { key, name }, Notification::Event(Event::Recovered)] =
        &notifications[..]
    else {
        panic!("{notifications:?}");
    };
    assert_eq!((key.as_str(), name.as_deref()), ("amq.gen-1", Some("amq.gen-2")));
}
