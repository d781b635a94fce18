//! An unknown option is an error with a suggestion, and the type still implements `Queue`.

#[derive(leveret::Queue)]
#[amqp(name = "billing", qourum)]
struct Billing;

#[derive(leveret::Queue)]
#[amqp(name = "a", ttl = "1s")]
struct A;

#[derive(leveret::Queue)]
#[amqp(name = "b", durable)]
struct B;

fn consume_queue_despite_attribute_error(channel: &leveret::Channel) {
    let _ = channel.consume(Billing);
}

fn main() {}
