//! Tests publishing: confirms, returns, nacks, channel errors, limits and error reporting.

use std::time::Duration;

use futures::future::join_all;
use leveret::{Connection, ErrorKind, ExchangeSpec, Outcome, Overflow, Selector, Status};
use leveret_tests::*;

#[tokio::test]
async fn each_return_is_matched_to_its_publish() {
    let fixture = TestFixture::start().await;
    let (queue, missing_queue) =
        (fixture.declare_queue("q").await, fixture.register_name("nonexistent"));
    let mut confirms = Vec::new();
    for index in 0..1000 {
        let key = if index % 2 == 0 { &queue } else { &missing_queue };
        confirms.push(
            fixture.channel.publish("", key, (index / 4).to_string()).pipelined().await.unwrap(),
        );
    }
    for (index, result) in join_all(confirms).await.into_iter().enumerate() {
        assert_eq!(result.is_ok(), index % 2 == 0, "publish {index}");
        if let Err(error) = result {
            assert_eq!((error.outcome(), error.code()), (Some(Outcome::Returned), Some(312)));
            assert_eq!(error.envelope().unwrap().text(), (index / 4).to_string());
        }
    }
    let message = fixture.channel.get(&queue).await.unwrap().unwrap();
    let flags = &message.properties().as_bytes()[..2];
    assert_eq!(flags, [0x10, 0x80], "only delivery_mode and message_id are set");
}

#[tokio::test]
async fn returns_are_matched_when_publishes_differ_only_in_headers() {
    let fixture = TestFixture::start().await;
    let exchange = fixture.register_name("x");
    fixture.channel.declare(ExchangeSpec::headers(&exchange)).await.unwrap();
    let selector = Selector::all_headers().header("matches", true);
    let queue =
        fixture.declare_queue_with("q", |spec| spec.quorum().bind(&exchange, selector)).await;
    let missing_queue = fixture.register_name("nonexistent");
    let mut confirms = Vec::new();
    for index in 0..60 {
        let publish = match index < 40 {
            true => {
                fixture.channel.publish(&exchange, "", "same").header("matches", index % 2 == 0)
            }
            false => fixture
                .channel
                .publish("", &missing_queue, "same")
                .header("BCC", [[&queue, &missing_queue][index % 2]]),
        };
        confirms.push(publish.pipelined().await.unwrap());
    }
    let routed: Vec<bool> = join_all(confirms).await.iter().map(Result::is_ok).collect();
    assert_eq!(routed, [true, false].repeat(30));
}

#[tokio::test]
async fn unroutable_message_is_discarded_only_with_allow_unroutable() {
    let fixture = TestFixture::start().await;
    let publish = || fixture.channel.publish("", fixture.register_name("nonexistent"), "m");
    assert_eq!(publish().await.unwrap_err().kind(), ErrorKind::Returned);
    publish().allow_unroutable().await.unwrap();
}

#[tokio::test]
async fn publish_to_a_full_queue_is_nacked() {
    let fixture = TestFixture::start().await;
    let queue = fixture
        .declare_queue_with("q", |spec| spec.max_length(1).overflow(Overflow::RejectPublish))
        .await;
    fixture.channel.publish("", &queue, "fits").await.unwrap();
    let error = fixture.channel.publish("", &queue, "overflows").await.unwrap_err();
    assert_eq!(error.outcome(), Some(Outcome::Nacked));
}

#[tokio::test]
async fn refused_publish_does_not_fail_other_publishes() {
    let fixture = TestFixture::start().await;
    let (queue, missing_exchange) =
        (fixture.declare_queue("q").await, fixture.register_name("missing"));
    let mut confirms = Vec::new();
    for index in 0..100 {
        let publish = match index % 25 {
            10 => fixture.channel.publish(&missing_exchange, &queue, "bad"),
            20 => fixture.channel.publish("", &queue, "bad").user_id("other-user"),
            _ => fixture.channel.publish("", &queue, index.to_string()),
        };
        confirms.push(publish.pipelined().await.unwrap());
    }
    for (index, result) in await_with_timeout(join_all(confirms)).await.into_iter().enumerate() {
        let refusal = result.err().map(|error| (error.outcome().unwrap(), error.code().unwrap()));
        let expected = [(10, 404), (20, 406)]
            .iter()
            .find(|(position, _)| index % 25 == *position)
            .map(|(_, code)| *code);
        assert_eq!(refusal, expected.map(|code| (Outcome::Refused, code)), "publish {index}");
    }
    let mut delivered_numbers: Vec<usize> =
        fixture.drain_queue(&queue).await.iter().map(|body| body.parse().unwrap()).collect();
    delivered_numbers.sort();
    delivered_numbers.dedup();
    assert_eq!(delivered_numbers.len(), 92);
}

#[tokio::test]
async fn closed_returns_the_reply_code_and_text_and_the_channel_reopens() {
    let fixture = TestFixture::start().await;
    let missing_exchange = fixture.register_name("missing");
    let error = fixture.channel.publish(&missing_exchange, "", "m").await.unwrap_err();
    let reason = await_with_timeout(fixture.channel.closed()).await;
    assert_eq!((reason.code(), reason.reply_text()), (Some(404), error.reply_text()));
    assert!(reason.reply_text().unwrap().contains(&format!("no exchange '{missing_exchange}'")));
    fixture.channel.publish("", fixture.declare_queue("q").await, "m").await.unwrap();
}

#[tokio::test]
async fn request_that_is_invalid_in_amqp_is_a_local_error() {
    let fixture = TestFixture::start().await;
    let (queue, long_name) = (fixture.declare_queue("q").await, "k".repeat(300));
    let mut events = fixture.connection.events();
    let publish = || fixture.channel.publish("", &queue, "m");
    for (publish, expected_text) in [
        (publish().routing_key(&long_name), "routing key is 300 bytes"),
        (publish().exchange(&long_name), "exchange name is 300 bytes"),
        (publish().message_id(&long_name), "message_id is 300 bytes"),
        (publish().header(&long_name, 1), "header name is 300 bytes"),
        (publish().header("big", "x".repeat(200_000)), "frame_max"),
        (publish().header("nan", f64::NAN), "NaN"),
        (publish().header("huge", u64::MAX), "i64::MAX"),
    ] {
        let error = publish.await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Invalid, Some(Outcome::NotSent)));
        assert!(error.to_string().contains(expected_text), "{error}");
    }
    let quorum = fixture.declare_queue_with("quorum", |spec| spec.quorum()).await;
    let stream = fixture.declare_queue_with("stream", |spec| spec.stream()).await;
    let _tagged = fixture.channel.consume(&quorum).tag("duplicate").await.unwrap();
    for error in [
        fixture.channel.declare(leveret::QueueSpec::new(&long_name)).await.err(),
        fixture.channel.declare(leveret::QueueSpec::new("nul\0")).await.err(),
        fixture
            .channel
            .declare(leveret::QueueSpec::new(&queue).argument("x", "x".repeat(200_000)))
            .await
            .err(),
        fixture.channel.bind(&queue, "amq.topic", &long_name).await.err(),
        fixture.channel.consume(&queue).tag(&long_name).await.err(),
        fixture.channel.consume(&queue).tag("duplicate").await.err(),
        fixture.channel.consume(&stream).no_ack().await.err(),
        fixture.channel.get(&stream).await.err(),
        fixture.channel.get("").await.err(),
        fixture.channel.purge(&stream).await.err(),
        fixture.channel.delete_queue(&quorum).if_empty().await.err(),
        fixture.channel.commit().await.err(),
    ] {
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Invalid));
    }
    assert_eq!(fixture.get_queue_counts(&queue).await, Some((0, 0)));
    fixture.connection.close().await.unwrap();
    events.next().await;
    assert!(
        matches!(events.next().await, Some(leveret::Event::Closed(_))),
        "expected no event between Connected and Closed"
    );
}

#[tokio::test]
async fn method_that_causes_a_connection_error_does_not_fail_later_operations() {
    let fixture = TestFixture::start().await;
    let stream = fixture.declare_queue_with("stream", |spec| spec.stream()).await;
    // This connection did not declare the queue, so it cannot reject the `get` locally.
    let connection = Connection::connect(&fixture.url).await.unwrap();
    let channel = connection.channel().await.unwrap();
    assert_eq!(channel.get(&stream).await.unwrap_err().code(), Some(540));
    channel.publish("", &stream, "m").await.unwrap();
    assert_eq!(connection.status(), Status::Connected);
}

#[tokio::test]
async fn flush_and_close_report_unawaited_publish_failures() {
    let fixture = TestFixture::start().await;
    let publish_unroutable = async || {
        drop(
            fixture
                .channel
                .publish("", fixture.register_name("nonexistent"), "m")
                .pipelined()
                .await
                .unwrap(),
        )
    };
    publish_unroutable().await;
    publish_unroutable().await;
    let error = fixture.channel.flush().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Returned);
    assert!(error.to_string().starts_with("2 publishes"), "{error}");
    fixture.channel.flush().await.unwrap();

    publish_unroutable().await;
    assert_eq!(fixture.channel.close().await.unwrap_err().kind(), ErrorKind::Returned);

    let other_channel = fixture.connection.channel().await.unwrap();
    other_channel.publish("", fixture.register_name("nonexistent"), "m").pipelined().await.unwrap();
    drop(other_channel);
    assert_eq!(fixture.connection.close().await.unwrap_err().kind(), ErrorKind::Returned);
}

#[tokio::test]
async fn unconfirmed_channel_yields_returns_as_a_stream() {
    let fixture = TestFixture::start().await;
    let (queue, channel) = (
        fixture.declare_queue("q").await,
        fixture.connection.channel().unconfirmed().await.unwrap(),
    );
    let mut returns = channel.returns();
    channel.publish("", &queue, "routed").await.unwrap();
    channel.publish("", fixture.register_name("nonexistent"), "unroutable").await.unwrap();
    assert_eq!(await_with_timeout(returns.next()).await.unwrap().text(), "unroutable");
    channel.close().await.unwrap();
    fixture.wait_for_ready_count(&queue, 1).await;
}

#[tokio::test]
async fn publishers_block_at_the_in_flight_and_buffer_limits_and_preserve_order() {
    let fixture = TestFixture::start().await;
    let queue = fixture.declare_queue("q").await;
    let builder = Connection::builder(&fixture.url)
        .max_in_flight(7)
        .buffer_size(500)
        .heartbeat(Duration::ZERO);
    publish_numbers(&builder.await.unwrap().channel().await.unwrap(), &queue, 0..200).await;
    assert_eq!(
        fixture.drain_queue(&queue).await,
        (0..200).map(|index| index.to_string()).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn name_that_crashes_the_rabbitmq_channel_fails_without_unbounded_retries() {
    let fixture = TestFixture::start().await;
    // RabbitMQ truncates its reply text to 255 characters, which here exceeds the 255 bytes of a
    // short string.
    let name = "я".repeat(120);
    assert_ne!(
        await_with_timeout(fixture.channel.check_queue(&name)).await.unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    assert_ne!(
        await_with_timeout(fixture.channel.publish(&name, "", "m")).await.unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    fixture.channel.publish("", fixture.declare_queue("q").await, "m").await.unwrap();
}

#[tokio::test]
async fn polling_a_confirm_before_dropping_it_does_not_suppress_its_failure() {
    let fixture = TestFixture::start().await;
    let (channel, missing_queue) = (&fixture.channel, fixture.register_name("nonexistent"));
    let mut polled_confirm = channel.publish("", &missing_queue, "1").pipelined().await.unwrap();
    assert!(futures::FutureExt::now_or_never(&mut polled_confirm).is_none());
    let mut awaited_confirm = channel.publish("", &missing_queue, "2").pipelined().await.unwrap();
    assert!((&mut awaited_confirm).await.is_err());
    assert!(awaited_confirm.await.is_err());
    drop(polled_confirm);
    assert!(channel.flush().await.unwrap_err().to_string().starts_with("1 publish"));
}

#[tokio::test]
async fn every_task_whose_publish_failed_gets_the_error_from_its_flush() {
    // The larger count exceeds the number of publishers that are tracked separately.
    for task_count in [1, 300] {
        let fixture = TestFixture::start().await;
        let channel = std::sync::Arc::new(fixture.channel.clone());
        let barrier = std::sync::Arc::new(tokio::sync::Barrier::new(task_count + 1));
        let mut tasks = tokio::task::JoinSet::new();
        for _ in 0..task_count {
            let (channel, barrier, missing_queue) =
                (channel.clone(), barrier.clone(), fixture.register_name("nonexistent"));
            tasks.spawn(async move {
                channel.publish("", missing_queue, "m").pipelined().await.unwrap();
                barrier.wait().await;
                barrier.wait().await;
                [channel.flush().await.is_ok(), channel.flush().await.is_ok()]
            });
        }
        barrier.wait().await;
        channel.flush().await.unwrap_err();
        barrier.wait().await;
        assert_eq!(tasks.join_all().await, vec![[false, true]; task_count]);
    }
}

#[tokio::test]
async fn futures_of_one_task_each_get_the_error_from_their_flush() {
    let fixture = TestFixture::start().await;
    let (publisher, other_channel) = (fixture.channel.clone(), fixture.channel.clone());
    let publish_unroutable =
        || publisher.publish("", fixture.register_name("nonexistent"), "m").pipelined();
    publish_unroutable().await.unwrap();
    let (first, second) = tokio::join!(publisher.flush(), publisher.flush());
    assert!(first.is_err() && second.is_err());

    publish_unroutable().await.unwrap();
    other_channel.flush().await.unwrap_err();
    assert_eq!(publisher.close().await.unwrap_err().kind(), ErrorKind::Returned);
}

#[tokio::test]
async fn confirmed_publish_without_a_message_id_gets_a_unique_one() {
    let fixture = TestFixture::start().await;
    let (queue, other_channel) =
        (fixture.declare_queue("q").await, fixture.connection.channel().await.unwrap());
    let mut ids = Vec::new();
    for channel in [&fixture.channel, &fixture.channel, &other_channel] {
        channel.publish("", &queue, "m").reply_to("before").app_id("after").await.unwrap();
        let message = channel.get(&queue).auto_ack().await.unwrap().unwrap();
        let properties = message.properties();
        assert_eq!(
            [properties.reply_to().unwrap(), properties.app_id().unwrap()],
            ["before", "after"]
        );
        ids.push(properties.message_id().unwrap().to_string());
    }
    let (prefixes, sequences): (Vec<_>, Vec<_>) =
        ids.iter().map(|id| id.split_once('-').unwrap()).unzip();
    assert_eq!(sequences, ["0", "1", "0"]);
    assert!(prefixes[0] == prefixes[1] && prefixes[0] != prefixes[2], "{ids:?}");
}
