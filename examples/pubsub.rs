//! Publishes to a fanout exchange, so that every subscriber receives every message.
//!
//!     cargo run --example pubsub [send [MESSAGE] | receive]

use futures::StreamExt;
use leveret::{Channel, Consumer, Exchange, Queue};
use tutorial::{Mode, Result, join_arguments_or};

#[derive(Exchange)]
#[amqp(name = "logs", kind = fanout, transient)]
struct Logs;

/// Each consumer gets its own exclusive queue, which is deleted when its connection closes.
#[derive(Queue)]
#[amqp(server_named, bind(exchange = Logs))]
struct Subscription;

async fn send_message(channel: &Channel, message: &str) -> Result {
    // `allow_unroutable` makes the publish succeed when no queue is bound.
    channel.publish(Logs, "", message).allow_unroutable().await?;
    println!(" [x] Sent '{message}'");
    Ok(())
}

async fn print_logs(name: &str, logs: Consumer, count: usize) -> Result {
    let mut logs = logs.take(count);
    while let Some(log) = logs.next().await {
        let log = log?;
        println!(" [{name}] {}", log.text());
        log.ack()?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    tutorial::run(async |connection, mode| {
        let channel = connection.channel().await?;
        channel.declare(Logs).await?;
        match mode {
            Mode::Send(arguments) => {
                send_message(&channel, &join_arguments_or(&arguments, "info: Hello World!")).await
            }
            Mode::Receive(_) => {
                let logs = channel.consume(Subscription).await?;
                eprintln!(" [*] Waiting for logs");
                print_logs("x", logs, usize::MAX).await
            }
            Mode::Both => {
                let screen = channel.consume(Subscription).await?;
                let disk = channel.consume(Subscription).await?;
                send_message(&channel, "info: Hello World!").await?;
                print_logs("screen", screen, 1).await?;
                print_logs("disk", disk, 1).await
            }
        }
    })
}
