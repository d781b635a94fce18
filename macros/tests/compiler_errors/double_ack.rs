//! A delivery cannot be acknowledged twice.

fn ack_twice(delivery: leveret::Delivery) {
    let _ = delivery.ack();
    let _ = delivery.ack();
}

fn main() {}
