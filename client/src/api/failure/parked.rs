//! Moves parked messages back to their work queue.

use super::publisher::RetryPublisher;
use crate::{
    api::connection::Connection,
    error::Result,
    model::{AsQueue, create_parked_queue_spec, restore_dead_letter_route, restore_route},
};

impl Connection {
    /// Moves the messages that are parked for `queue` back into `queue`, and returns their count.
    /// The attempt count of each message is reset. Returns an error with code 404 if `queue` does
    /// not exist.
    pub async fn retry_parked(&self, queue: impl AsQueue) -> Result<u32> {
        let queue = queue.queue_name(&self.prefix);
        let parked_queue = create_parked_queue_spec(&queue).name;
        let channel = self.channel().await?;
        channel.check_queue(&queue).await?;
        // `parked_count` is read once, so that a message which is parked again is not moved
        // repeatedly.
        let parked_count = match channel.check_queue(&parked_queue).await {
            Err(error) if error.code() == Some(404) => return Ok(0),
            result => result?.message_count(),
        };
        let publisher =
            RetryPublisher::new(self.clone(), queue.clone()).with_channel(channel.clone());
        let (mut moved_count, mut unrelated_deliveries) = (0, Vec::new());
        for _ in 0..parked_count {
            let Some(delivery) = channel.get(&parked_queue).await? else { break };
            let envelope = match restore_route(&delivery, &queue) {
                Some((envelope, _)) => envelope,
                // Server-named queues share their parked queue.
                None if queue.starts_with("amq.") => {
                    unrelated_deliveries.push(delivery);
                    continue;
                }
                None => restore_dead_letter_route(&delivery),
            };
            publisher.requeue_message(&envelope).await?;
            delivery.ack()?;
            moved_count += 1;
        }
        channel.close().await?;
        Ok(moved_count)
    }
}
