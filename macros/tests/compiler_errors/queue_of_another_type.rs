//! A message cannot be sent to a queue of a different message type.

#[derive(leveret::Message)]
#[amqp(queue = Billing, text)]
struct Created(String);

#[derive(leveret::Message)]
#[amqp(queue = Billing, text)]
struct Cancelled(String);

#[derive(leveret::Queue)]
#[amqp(name = "billing", message = Created)]
struct Billing;

fn main() {}
