//! A message cannot be published to an internal exchange.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic, internal)]
struct Orders;

#[derive(serde::Serialize, serde::Deserialize, leveret::Message)]
#[amqp(exchange = Orders, routing_key = "order.{region}.created")]
struct Created {
    region: String,
}

fn main() {}
