//! A binding key for a direct exchange cannot contain wildcards.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = direct)]
struct Orders;

#[derive(leveret::Queue)]
#[amqp(name = "billing", bind(exchange = Orders, key = "order.*"))]
struct Billing;

fn main() {}
