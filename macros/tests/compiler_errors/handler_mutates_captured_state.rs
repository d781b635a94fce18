//! A handler closure cannot mutate its captured state.

fn run_worker(connection: leveret::Connection) {
    let mut received_messages = Vec::new();
    let _ = connection.worker("q").run(async move |message: leveret::Received| received_messages.push(message));
}

fn main() {}
