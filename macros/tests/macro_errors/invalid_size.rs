//! A size must be parsable, and `max_priority` must be in range.

#[derive(leveret::Queue)]
#[amqp(name = "billing", max_bytes = "invalid", max_priority = 300)]
struct Billing;

fn main() {}
