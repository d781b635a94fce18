//! A delivery of an `auto_ack` consumer has no `ack` method.

async fn ack_auto_acked_delivery(channel: &leveret::Channel) {
    let mut consumer = channel.consume("q").auto_ack().await.unwrap();
    consumer.next().await.unwrap().unwrap().ack();
}

fn main() {}
