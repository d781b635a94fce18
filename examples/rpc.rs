//! Calls a function remotely through the broker (RPC).
//!
//!     cargo run --example rpc [send [N] | receive]

use leveret::{Connection, Message, Queue, Received};
use serde::{Deserialize, Serialize};
use tutorial::{Mode, Result, join_arguments_or};

#[derive(Serialize, Deserialize, Message)]
#[amqp(queue = Requests, reply = u64)]
struct Fibonacci(u32);

// `default_delivery_limit` lets the other languages' tutorials declare the same queue.
#[derive(Queue)]
#[amqp(name = "rpc_queue", quorum, default_delivery_limit, message = Fibonacci)]
struct Requests;

async fn compute_fibonacci(request: Received<Fibonacci>) -> Result<u64> {
    let step = |(a, b): (u64, u64), _| Some((b, a.checked_add(b)?));
    let (_, result) = (0..request.0).try_fold((1, 0), step).ok_or("too large for 64 bits")?;
    Ok(result)
}

async fn call_fibonacci(connection: &Connection, n: u32) -> Result {
    let result = connection.rpc().await?.call(&Fibonacci(n)).await?;
    println!(" [.] fib({n}) = {result}");
    Ok(())
}

fn main() -> std::process::ExitCode {
    tutorial::run(async |connection, mode| {
        connection.declare(Requests).await?;
        let server = connection.worker(Requests).serve(compute_fibonacci);
        match mode {
            Mode::Send(arguments) => {
                call_fibonacci(&connection, join_arguments_or(&arguments, "30").parse()?).await
            }
            Mode::Receive(_) => Ok(server.await?),
            Mode::Both => tokio::select! {
                result = call_fibonacci(&connection, 30) => result,
                result = server => Ok(result?),
            },
        }
    })
}
