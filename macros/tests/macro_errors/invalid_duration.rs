//! A duration must be a number with a unit.

#[derive(leveret::Queue)]
#[amqp(name = "billing", message_ttl = "30", retry("1s", "invalid"))]
struct Billing;

fn main() {}
