//! A name cannot begin with `amq.`.

#[derive(leveret::Queue)]
#[amqp(name = "amq.billing")]
struct Billing;

fn main() {}
