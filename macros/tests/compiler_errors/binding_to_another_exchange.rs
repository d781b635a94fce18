//! A binding's exchange must receive the queue's message type, unless the binding is `relayed`.

#[derive(leveret::Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(leveret::Exchange)]
#[amqp(name = "users", kind = topic)]
struct Users;

#[derive(serde::Serialize, serde::Deserialize, leveret::Message)]
#[amqp(exchange = Orders, routing_key = "order.{region}.created")]
struct Created {
    region: String,
}

#[derive(leveret::Queue)]
#[amqp(name = "billing", message = Created, bind(exchange = Users, key = "#"))]
struct Billing;

#[derive(leveret::Queue)]
#[amqp(name = "dead", message = Created, bind(exchange = Users, key = "#", relayed))]
struct Dead;

fn main() {}
