//! A queue requires `name` or `server_named`.

#[derive(leveret::Queue)]
#[amqp(quorum)]
struct Billing;

fn main() {}
