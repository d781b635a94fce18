//! An option cannot be specified twice.

#[derive(leveret::Queue)]
#[amqp(name = "billing", quorum, name = "invoices")]
struct Billing;

fn main() {}
