//! A binding to a topic exchange cannot match headers.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(leveret::Queue)]
#[amqp(name = "billing", bind(exchange = Orders, all(region = "eu")))]
struct Billing;

fn main() {}
