//! Tests when the broker closes the socket of a connection that has ended. The expected delays were
//! measured on RabbitMQ 4.2.5.

use leveret_broker::Broker;
use tokio::time::Instant;

use crate::client::{GUEST, Login, ReceivedMethod, TestClient, method, start_broker_and_client};

/// Returns the number of seconds until the broker closes the socket of `client`.
async fn measure_close_delay(client: &mut TestClient) -> u64 {
    let start = Instant::now();
    assert_eq!(client.receive().await, ReceivedMethod::Disconnected);
    start.elapsed().as_secs()
}

async fn close_connection(client: &mut TestClient) {
    let reply = client.send(0, method!(connection::Close)).receive().await;
    assert_eq!(reply, ReceivedMethod::Other(method!(connection::CloseOk)));
}

#[tokio::test(start_paused = true)]
async fn socket_stays_open_after_close_ok_for_the_heartbeat_timeout_or_30_seconds() {
    let broker = Broker::builder().without_tcp().start().await.unwrap();
    for (heartbeat, expected_delay, expected_heartbeats) in [(0, 30, 0), (4, 4, 1), (120, 30, 0)] {
        let transport = TestClient::open_transport(&broker).await;
        let mut client = transport.log_in(Login { heartbeat, ..GUEST }).await.unwrap();
        close_connection(&mut client).await;
        close_connection(&mut client).await;
        assert!(broker.admin().connections().is_empty());
        assert_eq!(measure_close_delay(&mut client).await, expected_delay);
        assert_eq!(client.heartbeats, expected_heartbeats);
    }
}

#[tokio::test(start_paused = true)]
async fn close_ok_from_the_client_closes_the_socket_immediately() {
    let (_broker, mut client) = start_broker_and_client().await;
    assert_eq!(client.send(0, method!(basic::Qos)).receive().await.code(), Some(504));
    assert_eq!(measure_close_delay(&mut client).await, 0);
}

#[tokio::test(start_paused = true)]
async fn unparsable_input_and_a_failed_handshake_close_the_socket_after_3_seconds() {
    let (broker, mut client) = start_broker_and_client().await;
    client.output.put(&[1, 0, 1, 0, 0, 0, 0, 0]);
    assert_eq!(client.receive().await.code(), Some(501));
    assert_eq!(measure_close_delay(&mut client).await, 3);

    let (transport, start) = (TestClient::open_transport(&broker).await, Instant::now());
    let result = transport.log_in(Login { mechanism: "UNKNOWN", ..GUEST }).await;
    assert_eq!((result.err(), start.elapsed().as_secs()), (Some(ReceivedMethod::Disconnected), 3));
}

#[tokio::test(start_paused = true)]
async fn shutdown_closes_the_socket_of_a_closed_connection() {
    let (broker, mut client) = start_broker_and_client().await;
    close_connection(&mut client).await;
    broker.faults().shut_down().await;
    assert_eq!(measure_close_delay(&mut client).await, 0);
}
