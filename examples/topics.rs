//! Publishes to a topic exchange, where subscribers select messages by routing key pattern: `*`
//! matches one word, and `#` matches zero or more.
//!
//!     cargo run --example topics [send [KEY [MESSAGE]] | receive PATTERN...]

use futures::StreamExt;
use leveret::{Channel, Consumer, Exchange, Queue, QueueSpec};
use tutorial::{Mode, Result, join_arguments_or};

#[derive(Exchange)]
#[amqp(name = "topic_logs", kind = topic, transient)]
struct Logs;

#[derive(Queue)]
#[amqp(server_named, bind(exchange = Logs, key = "*.orange.*"))]
struct Orange;

#[derive(Queue)]
#[amqp(server_named, bind(exchange = Logs, key = "*.*.rabbit"), bind(exchange = Logs, key = "lazy.#"))]
struct RabbitsAndLazy;

async fn send_message(channel: &Channel, key: &str, message: &str) -> Result {
    channel.publish(Logs, key, message).allow_unroutable().await?;
    println!(" [x] Sent {key}:{message}");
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
                Some((key, arguments)) => {
                    send_message(&channel, key, &join_arguments_or(arguments, "Hello World!")).await
                }
                None => send_message(&channel, "anonymous.info", "Hello World!").await,
            },
            Mode::Receive(keys) if keys.is_empty() => {
                Err("name the patterns to receive, such as 'kern.*' or '#'".into())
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
                let (q1, q2) =
                    (channel.consume(Orange).await?, channel.consume(RabbitsAndLazy).await?);
                for key in [
                    "quick.orange.rabbit",
                    "lazy.orange.elephant",
                    "quick.orange.fox",
                    "lazy.pink.rabbit",
                    "lazy.orange.male.rabbit",
                    "quick.brown.fox",
                ] {
                    send_message(&channel, key, "seen").await?;
                }
                print_logs("Q1", q1, 3).await?;
                print_logs("Q2", q2, 4).await
            }
        }
    })
}
