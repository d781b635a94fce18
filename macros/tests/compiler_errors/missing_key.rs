//! A topic exchange requires a key in each message and binding.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(leveret::Message)]
#[amqp(exchange = Orders, text)]
struct Created(String);

#[derive(leveret::Queue)]
#[amqp(name = "billing", bind(exchange = Orders))]
struct Billing;

fn main() {}
