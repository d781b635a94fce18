//! Queue options that RabbitMQ rejects in combination are errors.

#[derive(leveret::Queue)]
#[amqp(name = "billing", quorum, exclusive)]
struct Billing;

#[derive(leveret::Queue)]
#[amqp(name = "a", stream, message_ttl = "1s")]
struct A;

#[derive(leveret::Queue)]
#[amqp(name = "b", delivery_limit = 3)]
struct B;

fn main() {}
