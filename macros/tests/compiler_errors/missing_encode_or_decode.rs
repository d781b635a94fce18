//! Sending requires a destination, and decoding requires `Deserialize`.

#[derive(serde::Serialize, serde::Deserialize, leveret::Message)]
struct WithoutDestination;

#[derive(serde::Serialize, leveret::Message)]
#[amqp(routing_key = "jobs")]
struct SerializeOnly;

fn send_and_decode(channel: leveret::Channel, envelope: leveret::Envelope) {
    let _ = channel.send(&WithoutDestination);
    let _ = envelope.decode::<SerializeOnly>();
}

fn main() {}
