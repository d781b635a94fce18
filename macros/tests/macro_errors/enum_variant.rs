//! Each variant of an enum of messages must hold one message.

#[derive(leveret::Message)]
enum Event {
    Ping,
}

fn main() {}
