//! Exports a topology as a Mermaid diagram, an AsyncAPI document or RabbitMQ definitions.
//!
//!     cargo run --example export [mermaid | asyncapi | definitions]

use leveret::{Exchange, Message, Queue, Topology};
use serde::{Deserialize, Serialize};

/// What happens to orders.
#[derive(Exchange)]
#[amqp(name = "orders", kind = topic, alternate = Unroutable)]
struct Orders;

#[derive(Exchange)]
#[amqp(name = "unroutable", kind = fanout, internal)]
struct Unroutable;

/// A customer has checked out.
#[derive(Serialize, Deserialize, Message)]
#[amqp(exchange = Orders, routing_key = "order.{region}.created")]
struct OrderCreated {
    id: u64,
    region: String,
}

/// Orders to charge.
#[derive(Queue)]
#[amqp(name = "billing", quorum, message = OrderCreated, retry("1s", "1m"))]
#[amqp(bind(exchange = Orders, key = "order.*.created"))]
struct Billing;

/// Orders that match no other binding.
#[derive(Queue)]
#[amqp(name = "lost+found", max_bytes = "10MiB", bind(exchange = Unroutable))]
struct UnroutableOrders;

#[derive(Queue)]
#[amqp(server_named, bind(exchange = Orders, key = "order.eu.#"))]
struct Dashboard;

#[derive(Topology)]
#[amqp(include(Billing, UnroutableOrders, Dashboard))]
struct Shop;

fn main() -> tutorial::Result {
    let shop = Topology::of(Shop);
    let text = match std::env::args().nth(1).as_deref() {
        None | Some("mermaid") => shop.to_mermaid(),
        Some("asyncapi") => shop.to_asyncapi("Shop", "1.0.0"),
        Some("definitions") => shop.to_definitions("/")?,
        Some(_) => return Err("choose mermaid, asyncapi or definitions".into()),
    };
    print!("{text}");
    Ok(())
}
