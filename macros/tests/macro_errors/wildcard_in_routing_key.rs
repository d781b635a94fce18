//! A routing key cannot contain wildcards.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(leveret::Message)]
#[amqp(exchange = Orders, routing_key = "order.*", text)]
struct Created(String);

fn main() {}
