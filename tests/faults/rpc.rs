//! Tests RPC calls and busy workers when their connection is lost or closed.

use std::time::Duration;

use leveret::{Envelope, ErrorKind, Outcome, Received};
use leveret_tests::*;
use tokio::time::{Instant, sleep};

use crate::{connect_and_declare_queue, create_builder, start_broker};

fn create_request(exchange: &str) -> Envelope {
    Envelope::new("ping").with_route(exchange, "q").unwrap()
}

#[tokio::test(start_paused = true)]
async fn request_that_the_broker_received_is_never_reported_as_not_sent() {
    for case in 0..4 {
        let broker = start_broker().await;
        let configurations = [
            |settings| settings,
            leveret::ConnectionBuilder::fail_fast,
            leveret::ConnectionBuilder::no_recovery,
            leveret::ConnectionBuilder::no_resend,
        ];
        let (connection, _) =
            connect_and_declare_queue(configurations[case](create_builder(&broker))).await;
        let (rpc, request) = (connection.rpc().await.unwrap(), create_request(""));
        let interrupt = async {
            broker.until_ready("q", 1).await.unwrap();
            sleep(Duration::from_secs(1)).await;
            if case == 0 {
                connection.close().await.unwrap()
            } else {
                broker.faults().cut_connections()
            }
        };
        let (reply, ()) = tokio::join!(rpc.call(&request), interrupt);
        assert_eq!(reply.unwrap_err().outcome(), Some(Outcome::Unknown), "case {case}");
        assert_eq!(broker.messages("q").unwrap().len(), 1, "case {case}");
    }
}

#[tokio::test(start_paused = true)]
async fn request_is_resent_after_each_disconnect_and_sent_at_most_four_times() {
    let broker = start_broker().await;
    let (connection, _) = connect_and_declare_queue(create_builder(&broker)).await;
    let (rpc, request) = (connection.rpc().await.unwrap(), create_request(""));
    let disconnects = async {
        for sent_count in 1..=4 {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(broker.messages("q").unwrap().len(), sent_count);
            broker.faults().cut_connections();
        }
    };
    let (reply, ()) = tokio::join!(rpc.call(&request), disconnects);
    assert_eq!(reply.unwrap_err().kind(), ErrorKind::Disconnected);
    let requests = broker.messages("q").unwrap();
    let ids: Vec<_> =
        requests.iter().map(|message| message.properties().message_id().unwrap()).collect();
    assert_eq!(ids, [ids[0]; 4]);
}

#[tokio::test(start_paused = true)]
async fn call_to_a_missing_exchange_does_not_affect_other_calls() {
    let broker = start_broker().await;
    let (connection, _) = connect_and_declare_queue(create_builder(&broker)).await;
    let (rpc, valid_request, invalid_request) =
        (connection.rpc().await.unwrap(), create_request(""), create_request("missing"));
    let invalid_calls = async {
        for _ in 0..5 {
            sleep(Duration::from_secs(1)).await;
            let error = rpc.call(&invalid_request).await.unwrap_err();
            assert_eq!((error.code(), error.outcome()), (Some(404), Some(Outcome::NotSent)));
        }
        assert_eq!(broker.messages("q").unwrap().len(), 1);
    };
    let (reply, ()) = tokio::join!(rpc.call(&valid_request), invalid_calls);
    assert_eq!(reply.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn call_that_timed_out_during_an_outage_is_not_sent_after_recovery() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    let (rpc, recording) = (connection.rpc().await.unwrap(), broker.record());
    broker.faults().silence_connections();
    rpc.call(&create_request("")).timeout(Duration::from_secs(1)).await.unwrap_err();
    wait_for_recovery(&mut connection.events()).await;
    channel.publish("", "q", "later").await.unwrap();
    connection.close().await.unwrap();
    assert_eq!(recording.published().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn close_stops_a_busy_worker_promptly_and_requeues_its_message() {
    let broker = start_broker().await;
    let (connection, channel) = connect_and_declare_queue(create_builder(&broker)).await;
    channel.publish("", "q", "m").await.unwrap();
    let worker = tokio::spawn(connection.worker("q").run(async |_: Received| {
        sleep(Duration::from_millis(500)).await;
        Err("handler failed")
    }));
    broker.until_unacked("q", 1).await.unwrap();
    let start = Instant::now();
    connection.close().await.unwrap();
    worker.await.unwrap().unwrap();
    assert!(start.elapsed() < Duration::from_secs(1));
    broker.until_ready("q", 1).await.unwrap();
}
