//! Sends a message from one producer through one queue to one consumer.
//!
//!     cargo run --example hello [send [MESSAGE] | receive]

use futures::StreamExt;
use leveret::{Channel, Queue};
use tutorial::{Mode, Result, join_arguments_or};

// `default_delivery_limit` lets the other languages' tutorials declare the same queue.
#[derive(Queue)]
#[amqp(name = "hello", quorum, default_delivery_limit)]
struct Hello;

async fn send_message(channel: &Channel, message: &str) -> Result {
    // `Ok` means that the broker routed the message to a queue and confirmed it.
    channel.publish("", "hello", message).await?;
    println!(" [x] Sent '{message}'");
    Ok(())
}

async fn receive_messages(channel: &Channel, count: usize) -> Result {
    let mut messages = channel.consume(Hello).await?.take(count);
    while let Some(message) = messages.next().await {
        let message = message?;
        println!(" [x] Received '{}'", message.text());
        message.ack()?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    tutorial::run(async |connection, mode| {
        let channel = connection.channel().await?;
        channel.declare(Hello).await?;
        match mode {
            Mode::Send(arguments) => {
                send_message(&channel, &join_arguments_or(&arguments, "Hello World!")).await
            }
            Mode::Receive(_) => receive_messages(&channel, usize::MAX).await,
            Mode::Both => {
                send_message(&channel, "Hello World!").await?;
                receive_messages(&channel, 1).await
            }
        }
    })
}
