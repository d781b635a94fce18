//! Tests the client's allocation count and memory use, with a counting global allocator.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    time::Duration,
};

use leveret::{Channel, Connection, QueueSpec};
use leveret_broker::Broker;
use leveret_tests::*;

thread_local! {
    /// Allocation count and live bytes of this thread. A broker on another thread is not counted.
    static HEAP_USAGE: Cell<(usize, isize)> = const { Cell::new((0, 0)) };
    /// Count of allocations of at least 128 KiB, which are large enough to cause page faults.
    static LARGE_ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
}

struct CountingAllocator;

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_USAGE.with(|usage| {
            usage.update(|(count, bytes)| (count + 1, bytes + layout.size() as isize))
        });
        LARGE_ALLOCATION_COUNT
            .set(LARGE_ALLOCATION_COUNT.get() + usize::from(layout.size() >= 128 << 10));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_USAGE
            .with(|usage| usage.update(|(count, bytes)| (count, bytes - layout.size() as isize)));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

async fn start_broker_and_connect() -> (Broker, Connection, Channel) {
    let broker = Broker::builder().start_blocking().unwrap();
    let connection = Connection::connect(broker.url()).await.unwrap();
    let channel = connection.channel().await.unwrap();
    (broker, connection, channel)
}

#[tokio::test]
async fn dropped_confirms_use_bounded_memory_and_close_reports_their_failures() {
    let (_broker, connection, channel) = start_broker_and_connect().await;
    channel.declare(QueueSpec::new("q").max_length(1)).await.unwrap();
    let baseline = HEAP_USAGE.get().1;
    for index in 0..150_000 {
        channel
            .publish("", if index % 50 == 0 { "nonexistent" } else { "q" }, "m")
            .pipelined()
            .await
            .unwrap();
        assert!(HEAP_USAGE.get().1 - baseline < 4 << 20, "after {index} publishes");
    }
    assert!(connection.close().await.unwrap_err().to_string().starts_with("3000 publishes"));
}

#[tokio::test]
async fn steady_state_publishes_and_deliveries_do_not_allocate_per_message() {
    let (_broker, _connection, channel) = start_broker_and_connect().await;
    channel.declare(QueueSpec::new("q")).await.unwrap();
    let baseline = HEAP_USAGE.get().0;
    for _ in 0..20_000 {
        channel
            .publish("", "q", "m")
            .content_type("text/plain")
            .message_id("id")
            .pipelined()
            .await
            .unwrap();
    }
    channel.flush().await.unwrap();
    let mut consumer = channel.consume("q").await.unwrap();
    // One delivery stays unacked throughout, which must not make the ack tracking state grow.
    let _unacked_delivery = receive_next(&mut consumer).await;
    for _ in 1..20_000 {
        consumer.next().await.unwrap().unwrap().ack().unwrap();
    }
    let allocations = HEAP_USAGE.get().0 - baseline;
    assert!(allocations < 2000, "{allocations} allocations for 40,000 operations");
}

#[tokio::test]
async fn large_borrowed_bodies_reuse_buffers_that_idle_channels_release() {
    let (_broker, connection, _channel) = start_broker_and_connect().await;
    let (body, mut channels) = (vec![7; 2 << 20], Vec::new());
    let (live_bytes, initial_large_count) = (HEAP_USAGE.get().1, LARGE_ALLOCATION_COUNT.get());
    for index in 0..40 {
        let open = connection.channel();
        let channel = if index % 2 == 0 { open } else { open.unconfirmed() }.await.unwrap();
        for size in [body.len(), 300_000, 1, 1, 1, 1, 1, 1] {
            channel.publish("", "", &body[..size]).allow_unroutable().await.unwrap();
            channel.check_exchange("amq.direct").await.unwrap();
        }
        channel.publish("", "k".repeat(256), &body).await.unwrap_err();
        channels.push(channel);
    }
    assert!(
        LARGE_ALLOCATION_COUNT.get() - initial_large_count < 60,
        "{} for 80 large bodies",
        LARGE_ALLOCATION_COUNT.get() - initial_large_count
    );
    let is_memory_released = async || {
        tokio::task::yield_now().await;
        HEAP_USAGE.get().1 - live_bytes < 40 * (8 << 10)
    };
    wait_until(is_memory_released, true).await;
}

#[tokio::test]
async fn multi_frame_bodies_reuse_buffers() {
    let (_broker, _connection, channel) = start_broker_and_connect().await;
    channel.declare(QueueSpec::new("q")).await.unwrap();
    for index in 0..40 {
        channel.publish("", "q", vec![index; 1 << 20]).await.unwrap();
    }
    let (initial_large_count, mut consumer) =
        (LARGE_ALLOCATION_COUNT.get(), channel.consume("q").prefetch(2).await.unwrap());
    let unacked_delivery = receive_next(&mut consumer).await;
    for index in 1..40 {
        let delivery = receive_next(&mut consumer).await;
        assert!(
            delivery.body().len() == 1 << 20 && delivery.body().iter().all(|byte| *byte == index)
        );
        delivery.ack().unwrap();
    }
    assert!(unacked_delivery.body().iter().all(|byte| *byte == 0));
    assert!(
        LARGE_ALLOCATION_COUNT.get() - initial_large_count < 20,
        "{} for 40 bodies",
        LARGE_ALLOCATION_COUNT.get() - initial_large_count
    );
}

#[tokio::test]
async fn publishes_awaiting_confirms_retain_little_more_than_the_copied_bytes() {
    let (broker, _connection, channel) = start_broker_and_connect().await;
    broker.faults().hold_confirms(true);
    let (baseline, body) = (HEAP_USAGE.get().1, leveret::Bytes::from(vec![7; 132_000]));
    let publish = |body: leveret::Body<'static>| channel.publish("", "", body).allow_unroutable();
    for _ in 0..40 {
        for bodies in [vec![body.to_vec().into()], vec!["m".into()], vec![body.clone().into(); 3]] {
            for body in bodies {
                publish(body).pipelined().await.unwrap();
            }
            // The reply to this method shows that the preceding publishes have been written.
            channel.check_exchange("amq.direct").await.unwrap();
        }
        channel.publish("", "", &body[..]).allow_unroutable().pipelined().await.unwrap();
    }
    let (live_bytes, copied_bytes) = (HEAP_USAGE.get().1 - baseline, 80 * body.len() as isize);
    assert!(live_bytes < copied_bytes * 5 / 4, "{live_bytes} bytes for {copied_bytes}");
}

#[tokio::test(start_paused = true)]
async fn client_and_broker_release_large_buffers_within_seconds() {
    // The broker runs on this thread, so that its allocations are counted.
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    let builder = Connection::builder(broker.url()).connector(broker.in_memory());
    let connection = builder.heartbeat(Duration::from_secs(600)).await.unwrap();
    let (channel, baseline) = (connection.channel().await.unwrap(), HEAP_USAGE.get().1);
    channel.declare(QueueSpec::new("q")).await.unwrap();
    let mut messages = Vec::new();
    for _ in 0..20 {
        channel.publish("", "q", vec![7; 1 << 20].as_slice()).await.unwrap();
    }
    while let Some(message) = channel.get("q").auto_ack().await.unwrap() {
        messages.push(message);
    }
    drop(messages);
    assert!(HEAP_USAGE.get().1 - baseline > 20 << 20);
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(HEAP_USAGE.get().1 - baseline < 2 << 20, "{} bytes", HEAP_USAGE.get().1 - baseline);
}

#[tokio::test]
async fn idle_connection_uses_under_64_kib() {
    let pki = Pki::new("alice");
    let tls = leveret_broker::Tls::new(pki.get_path("server.pem"), pki.get_path("server.key"));
    let broker =
        Broker::builder().amqps("127.0.0.1:0".parse().unwrap(), tls).start_blocking().unwrap();
    let tls_url = format!("amqps://localhost:{}", broker.amqps_addr().unwrap().port());
    let mut channels = Vec::new();
    for builder in [
        Connection::builder(broker.url()),
        Connection::builder(tls_url).tls(pki.create_client_tls()),
    ] {
        let baseline = HEAP_USAGE.get().1;
        for _ in 0..20 {
            let channel = builder.clone().await.unwrap().channel().await.unwrap();
            channel.publish("", "", "m").allow_unroutable().await.unwrap();
            channels.push(channel);
        }
        let bytes_per_connection = (HEAP_USAGE.get().1 - baseline) / 20;
        assert!(bytes_per_connection < 64 << 10, "{bytes_per_connection} bytes");
    }
}

#[tokio::test]
async fn oversized_headers_are_rejected_without_being_buffered() {
    let (_broker, _connection, channel) = start_broker_and_connect().await;
    let (baseline, value) = (HEAP_USAGE.get().1, "v".repeat(1000));
    let publish = (0..50_000).fold(channel.publish("", "q", "m"), |publish, index| {
        publish.header(index.to_string(), &value)
    });
    assert!(HEAP_USAGE.get().1 - baseline < 1 << 20);
    assert_eq!(publish.await.unwrap_err().kind(), leveret::ErrorKind::Invalid);
}
