//! Distributes tasks among workers, with fair dispatch and manual acks so that no task is lost.
//!
//!     cargo run --example work_queues [send < TASKS | receive]

use std::{io::Write, time::Duration};

use futures::StreamExt;
use leveret::{Channel, Queue};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tutorial::{Mode, Result};

// `default_delivery_limit` lets the other languages' tutorials declare the same queue.
#[derive(Queue)]
#[amqp(name = "task_queue", quorum, default_delivery_limit)]
struct Tasks;

/// Publishes each line without waiting, then waits for all the confirms.
async fn send_tasks(channel: &Channel, input: impl AsyncRead + Unpin) -> Result {
    let mut lines = BufReader::new(input).split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        let task = line.strip_suffix(b"\r").unwrap_or(&line);
        let task = task.strip_prefix("\u{feff}".as_bytes()).unwrap_or(task);
        channel.publish("", "task_queue", task).pipelined().await?;
    }
    Ok(channel.flush().await?)
}

/// With a prefetch count of 1, a busy worker receives no other task. If it exits before the ack,
/// the broker redelivers the task to another worker.
async fn receive_tasks(channel: &Channel) -> Result {
    let mut tasks = channel.consume(Tasks).prefetch(1).await?;
    while let Some(task) = tasks.next().await {
        let task = task?;
        std::io::stdout().write_all(&[task.body(), &b"\n"[..]].concat())?;
        task.ack()?;
    }
    Ok(())
}

/// Runs two workers. Each dot in a task simulates 100 ms of work.
async fn send_and_receive(channel: &Channel) -> Result {
    let mut workers = Vec::new();
    for name in ["A", "B"] {
        workers.push(channel.consume(Tasks).prefetch(1).await?.map(move |task| (name, task)));
    }
    send_tasks(channel, "one......\ntwo.\nthree.\nfour.\nfive.".as_bytes()).await?;
    let work = futures::stream::select_all(workers).take(5).map(async |(name, task)| -> Result {
        let task = task?;
        let dot_count = task.body().iter().filter(|byte| **byte == b'.').count();
        tokio::time::sleep(Duration::from_millis(100 * dot_count as u64)).await;
        println!(" [{name}] Done with '{}'", task.text());
        task.ack()?;
        Ok(())
    });
    work.buffer_unordered(2).collect::<Vec<_>>().await.into_iter().collect()
}

fn main() -> std::process::ExitCode {
    tutorial::run(async |connection, mode| {
        let channel = connection.channel().await?;
        channel.declare(Tasks).await?;
        match mode {
            Mode::Send(_) => send_tasks(&channel, tokio::io::stdin()).await,
            Mode::Receive(_) => receive_tasks(&channel).await,
            Mode::Both => send_and_receive(&channel).await,
        }
    })
}
