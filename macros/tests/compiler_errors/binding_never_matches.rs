//! A binding key must be able to match the routing key of the queue's message type.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(serde::Serialize, serde::Deserialize, leveret::Message)]
#[amqp(exchange = Orders, routing_key = "order.{region}.created")]
struct Created {
    region: String,
}

#[derive(leveret::Queue)]
#[amqp(name = "billing", message = Created, bind(exchange = Orders, key = "order.created"))]
struct Billing;

fn main() {}
