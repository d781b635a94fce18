//! A binding to a headers exchange cannot have a binding key.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = headers)]
struct Orders;

#[derive(leveret::Queue)]
#[amqp(name = "billing", bind(exchange = Orders, key = "order"))]
struct Billing;

fn main() {}
