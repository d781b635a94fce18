//! A worker process that the durability tests kill. It republishes each job to the queue `done`.
//! Ids divisible by 50 always fail, and other ids divisible by 7 fail on their first attempt.

use std::time::Duration;

use leveret::{Connection, Failure, QueueSpec, Received, shutdown_signal};

#[tokio::main]
async fn main() -> leveret::Result<()> {
    let url = std::env::args().nth(1).expect("the first argument must be the broker URL");
    let connection = Connection::builder(url).wait_for_broker(Duration::from_secs(120)).await?;
    let channel = connection.channel().await?;
    let handler = async move |job: Received| {
        let id: u32 = job.text().to_str()?.parse()?;
        if id.is_multiple_of(50) || (id.is_multiple_of(7) && job.attempt() == 1) {
            return Err("injected failure".into());
        }
        Ok::<_, Failure>(channel.publish("", "done", job.body()).await?)
    };
    let jobs = QueueSpec::new("jobs").quorum().retry([Duration::from_millis(100); 2]);
    let worker = connection.worker(jobs).concurrency(8).shutdown_timeout(Duration::from_secs(2));
    worker.shutdown_on(shutdown_signal()).run(handler).await
}
