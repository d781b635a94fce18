//! A template must refer to existing fields and have matched braces.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(serde::Serialize, serde::Deserialize, leveret::Message)]
#[amqp(exchange = Orders, routing_key = "order.{regoin}.created")]
struct Created {
    region: String,
}

#[derive(leveret::Queue)]
#[amqp(name = "billing.{tenant")]
struct Billing;

fn main() {}
