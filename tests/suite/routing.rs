//! Tests exchange routing, bindings, and interoperability with lapin.

use leveret::{ExchangeSpec, QueueSpec, Selector};
use leveret_tests::*;

/// Declares a queue for each list of patterns in `queues`, publishes each of `keys` to a topic
/// exchange, and returns the keys that each queue received.
async fn route_through_topic_exchange(
    fixture: &TestFixture,
    keys: &[&str],
    queues: &[&[&str]],
) -> Vec<Vec<String>> {
    let exchange = fixture.register_name("x");
    fixture.channel.declare(ExchangeSpec::topic(&exchange)).await.unwrap();
    let mut names = Vec::new();
    for patterns in queues {
        let spec = patterns
            .iter()
            .fold(QueueSpec::server_named(), |spec, pattern| spec.bind(&exchange, *pattern));
        names.push(fixture.channel.declare(spec).await.unwrap().name());
    }
    for key in keys {
        fixture.channel.publish(&exchange, key, *key).allow_unroutable().await.unwrap();
    }
    futures::future::join_all(names.iter().map(|name| fixture.drain_queue(name))).await
}

#[tokio::test]
async fn topic_routing_matches_the_rabbitmq_tutorial() {
    let fixture = TestFixture::start().await;
    let keys = [
        "quick.orange.rabbit",
        "lazy.orange.elephant",
        "quick.orange.fox",
        "lazy.pink.rabbit",
        "lazy.orange.male.rabbit",
        "quick.brown.fox",
    ];
    let routed_keys = route_through_topic_exchange(
        &fixture,
        &keys,
        &[&["*.orange.*"], &["*.*.rabbit", "lazy.#"]],
    )
    .await;
    assert_eq!(
        routed_keys,
        [vec![keys[0], keys[1], keys[2]], vec![keys[0], keys[1], keys[3], keys[4]]]
    );
    let routed_keys = route_through_topic_exchange(
        &fixture,
        &["usa.news"],
        &[&["usa.#"], &["#.news"], &["#.weather"]],
    )
    .await;
    assert_eq!(routed_keys, [vec!["usa.news"], vec!["usa.news"], vec![]]);
}

#[tokio::test]
async fn queue_and_exchange_bindings_can_be_added_and_removed() {
    let fixture = TestFixture::start().await;
    let (channel, outer, inner, queue) = (
        &fixture.channel,
        fixture.register_name("outer"),
        fixture.register_name("inner"),
        fixture.declare_queue("q").await,
    );
    channel
        .declare([ExchangeSpec::direct(&outer), ExchangeSpec::fanout(&inner).internal()])
        .await
        .unwrap();
    let is_routed = async || channel.publish(&outer, "k", "m").await.is_ok();
    channel.bind(&queue, &inner, "").await.unwrap();
    channel.bind_exchange(&inner, &outer, "k").await.unwrap();
    assert!(is_routed().await);
    assert_eq!(channel.publish(&inner, "", "m").await.unwrap_err().code(), Some(403));
    assert_eq!(channel.delete_exchange(&outer).if_unused().await.unwrap_err().code(), Some(406));
    channel.unbind_exchange(&inner, &outer, "k").await.unwrap();
    assert!(!is_routed().await);
    channel.bind(&queue, &outer, "k").await.unwrap();
    assert!(is_routed().await);
    channel.unbind(&queue, &outer, "k").await.unwrap();
    assert!(!is_routed().await);
    channel.delete_exchange(&outer).await.unwrap();
    assert_eq!(channel.check_exchange(&outer).await.unwrap_err().code(), Some(404));
}

#[tokio::test]
async fn headers_exchange_matches_header_names_that_begin_with_x() {
    let fixture = TestFixture::start().await;
    let exchange = fixture.register_name("x");
    fixture.channel.declare(ExchangeSpec::headers(&exchange)).await.unwrap();
    let match_all = Selector::all_headers().header("size", 1).header("x-tenant", "a");
    let match_all = fixture.declare_queue_with("all", |spec| spec.bind(&exchange, match_all)).await;
    let match_any = Selector::any_header().header("size", 1).header("urgent", true);
    let match_any = fixture.declare_queue_with("any", |spec| spec.bind(&exchange, match_any)).await;
    for tenant in ["a", "b"] {
        fixture
            .channel
            .publish(&exchange, "", tenant)
            .header("size", 1)
            .header("x-tenant", tenant)
            .await
            .unwrap();
    }
    assert_eq!(
        [fixture.drain_queue(&match_all).await, fixture.drain_queue(&match_any).await],
        [vec!["a"], vec!["a", "b"]]
    );
}

#[tokio::test]
async fn lapin_and_leveret_exchange_messages_through_the_broker() {
    use futures::StreamExt;
    use lapin::options::*;
    let fixture = TestFixture::start().await;
    let (request_queue, reply_queue) =
        (fixture.declare_queue("requests").await, fixture.register_name("replies"));
    let connection = lapin::Connection::connect(&fixture.url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel
        .queue_declare(
            reply_queue.as_str().into(),
            QueueDeclareOptions::durable(),
            Default::default(),
        )
        .await
        .unwrap();
    let consume = channel.basic_consume(
        request_queue.as_str().into(),
        "".into(),
        Default::default(),
        Default::default(),
    );
    let mut consumer = consume.await.unwrap();

    fixture.channel.publish("", &request_queue, "ping").message_id("1").await.unwrap();
    let ping = await_with_timeout(consumer.next()).await.unwrap().unwrap();
    let options = BasicPublishOptions::default();
    let echo = channel.basic_publish(
        "".into(),
        reply_queue.as_str().into(),
        options,
        &ping.data,
        ping.properties.clone(),
    );
    assert!(echo.await.unwrap().await.unwrap().is_ack());
    ping.ack(Default::default()).await.unwrap();

    let echo = fixture.channel.get(&reply_queue).await.unwrap().unwrap();
    assert_eq!([echo.text(), echo.properties().message_id().unwrap()], ["ping", "1"]);
}
