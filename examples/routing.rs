//! Publishes to a direct exchange, where subscribers select messages by exact routing key.
//!
//!     cargo run --example routing [send [SEVERITY [MESSAGE]] | receive SEVERITY...]

use futures::StreamExt;
use leveret::{Channel, Consumer, Exchange, Queue, QueueSpec};
use tutorial::{Mode, Result, join_arguments_or};

#[derive(Exchange)]
#[amqp(name = "direct_logs", kind = direct, transient)]
struct Logs;

#[derive(Queue)]
#[amqp(server_named, bind(exchange = Logs, key = "error"))]
struct Errors;

#[derive(Queue)]
#[amqp(server_named, bind(exchange = Logs, key = "info"), bind(exchange = Logs, key = "error"))]
struct InfoAndErrors;

async fn send_message(channel: &Channel, severity: &str, message: &str) -> Result {
    channel.publish(Logs, severity, message).allow_unroutable().await?;
    println!(" [x] Sent {severity}:{message}");
    Ok(())
}

async fn print_logs(name: &str, logs: Consumer, count: usize) -> Result {
    let mut logs = logs.take(count);
    while let Some(log) = logs.next().await {
        let log = log?;
        println!(" [{name}] {}:{}", log.routing_key(), log.text());
        log.ack()?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    tutorial::run(async |connection, mode| {
        let channel = connection.channel().await?;
        channel.declare(Logs).await?;
        match mode {
            Mode::Send(arguments) => match arguments.split_first() {
                Some((severity, arguments)) => {
                    send_message(&channel, severity, &join_arguments_or(arguments, "Hello World!"))
                        .await
                }
                None => send_message(&channel, "info", "Hello World!").await,
            },
            Mode::Receive(keys) if keys.is_empty() => {
                Err("name the severities to receive: info, warning or error".into())
            }
            Mode::Receive(keys) => {
                // Bindings that are known only at run time are built with `QueueSpec`.
                let queue =
                    keys.iter().fold(QueueSpec::server_named(), |queue, key| queue.bind(Logs, key));
                let logs = channel.consume(queue).await?;
                eprintln!(" [*] Waiting for logs");
                print_logs("x", logs, usize::MAX).await
            }
            Mode::Both => {
                let (disk, screen) =
                    (channel.consume(Errors).await?, channel.consume(InfoAndErrors).await?);
                send_message(&channel, "info", "All is well").await?;
                send_message(&channel, "error", "The disk is full").await?;
                print_logs("disk", disk, 1).await?;
                print_logs("screen", screen, 2).await
            }
        }
    })
}
