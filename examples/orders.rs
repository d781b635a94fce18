//! An order service with retries, a parked queue and a graceful shutdown. It uses the broker at
//! `AMQP_URL`, or else an embedded broker, which it restarts while the service runs.
//!
//!     cargo run --example orders

use std::time::Duration;

use leveret::{Connection, Exchange, Failure, Message, Queue, Received};
use leveret_broker::Broker;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, oneshot};
use tutorial::Result;

#[derive(Exchange)]
#[amqp(name = "orders", kind = topic)]
struct Orders;

#[derive(Serialize, Deserialize, Message)]
#[amqp(exchange = Orders, routing_key = "order.{region}.created")]
struct OrderCreated {
    #[amqp(message_id)]
    id: u64,
    region: String,
}

#[derive(Queue)]
#[amqp(name = "billing", quorum, message = OrderCreated, retry("200ms", "1s"))]
#[amqp(bind(exchange = Orders, key = "order.*.created"))]
struct Billing;

/// Gains a permit for each order that has been charged or has failed permanently.
static FINISHED_ORDERS: Semaphore = Semaphore::const_new(0);

async fn charge_order(order: Received<OrderCreated>) -> std::result::Result<(), Failure> {
    tokio::time::sleep(Duration::from_millis(50)).await;
    let result = match (order.id, order.attempt()) {
        (2, 1) => Err("the bank timed out".into()),
        (3, _) => Err(Failure::permanent("the card is stolen")),
        _ => Ok(()),
    };
    println!("order {}, attempt {}: {result:?}", order.id, order.attempt());
    if result.as_ref().err().is_none_or(Failure::is_permanent) {
        FINISHED_ORDERS.add_permits(1);
    }
    result
}

/// Runs the billing worker until `stop` resolves. In production, pass `leveret::shutdown_signal()`.
async fn run_billing(connection: &Connection, stop: impl Future + Send + 'static) -> Result {
    // The worker prefetches at most two orders, so that other instances receive the others.
    Ok(connection.worker(Billing).concurrency(2).shutdown_on(stop).run(charge_order).await?)
}

/// Publishes six orders, restarts an `embedded` broker in between, and prints the parked order.
async fn run_shop(
    connection: &Connection,
    embedded: Option<&Broker>,
    stop: oneshot::Sender<()>,
) -> Result {
    let channel = connection.channel().await?;
    for id in 1..=4 {
        channel.send(&OrderCreated { id, region: "eu".into() }).await?;
    }
    FINISHED_ORDERS.acquire_many(4).await?.forget();
    if let Some(broker) = embedded {
        broker.until_empty("billing").await?;
        println!("-- the broker restarts");
        broker.restart().await;
    }
    for id in 5..=6 {
        channel.send(&OrderCreated { id, region: "eu".into() }).await?;
    }
    FINISHED_ORDERS.acquire_many(2).await?.forget();

    let parked =
        channel.consume("billing.parked").await?.next().await.ok_or("nothing is parked")??;
    let reason = parked.header("leveret-error").and_then(|reason| reason.as_str());
    println!("-- parked: {}, because {}", parked.text(), reason.unwrap_or_default());
    parked.ack()?;
    drop(stop);
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let (url, embedded) = tutorial::find_broker(true).await?;
    let connection = Connection::connect(url).await?;
    connection.declare(Billing).await?;

    let (stop, stopped) = oneshot::channel();
    let shop = run_shop(&connection, embedded.as_ref(), stop);
    tokio::try_join!(run_billing(&connection, stopped), shop)?;
    Ok(connection.close().await?)
}
