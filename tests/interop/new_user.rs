//! Publishes and consumes from a crate outside the workspace that renames `leveret` to `mq`.

#[derive(mq::Message)]
#[amqp(queue = Hello, text)]
struct Greeting(String);

#[derive(mq::Queue)]
#[amqp(name = "hello", quorum, message = Greeting)]
struct Hello;

#[tokio::main]
async fn main() -> Result<(), mq::BoxError> {
    let broker = leveret_broker::Broker::start().await?;
    let connection = mq::Connection::connect(broker.url()).await?;
    let channel = connection.channel().await?;
    channel.declare(Hello).await?;
    channel.send(&Greeting("Hello World!".into())).await?;

    let greeting = channel.consume(Hello).await?.next().await.ok_or("the consumer ended")??;
    assert_eq!(greeting.0, "Hello World!");
    println!("{}", greeting.0);
    greeting.ack()?;
    Ok(connection.close().await?)
}
