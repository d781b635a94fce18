//! Tests the pagination of large lists, and the memory of responses that clients do not read.

use leveret_broker::{Broker, Publication, QueueDefinition};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
};

use crate::support::{build_request, start_broker};

#[tokio::test]
async fn a_page_has_the_same_items_as_its_range_of_the_whole_list() {
    let (broker, addr) = start_broker(Broker::builder().vhost("other")).await;
    for index in 0..30 {
        let vhost = broker.admin().vhost(["/", "other"][index % 2]).unwrap();
        vhost.declare_queue(QueueDefinition::new(format!("queue-{}", index % 23))).unwrap();
    }
    for order in ["", "sort=name", "sort_reverse=true", "sort=name&sort_reverse=true", "sort=vhost"]
    {
        let line = format!("GET /api/queues?columns=name,vhost&{order}");
        let whole_list = build_request(&line).send(addr).await.json();
        let mut expected = whole_list.as_array().unwrap().clone();
        expected.retain(|queue| queue["name"].as_str().unwrap().contains("-1"));
        let line = format!("{line}&name=-1&page=2&page_size=4");
        let page = build_request(&line).send(addr).await.json();
        assert_eq!(page["items"].as_array().unwrap(), &expected[4..8], "{order}");
        assert_eq!((&page["total_count"], &page["filtered_count"]), (&30.into(), &12.into()));
    }
}

#[tokio::test]
async fn unread_responses_use_at_most_half_of_the_memory_limit() {
    const PEEK: &str = "GET /api/queues/%2f/jobs/peek";
    let (broker, addr) = start_broker(Broker::builder().memory_limit(16 << 20)).await;
    broker.declare_queue(QueueDefinition::new("jobs")).unwrap();
    broker.publish(&Publication::new("", "jobs", vec![b'x'; 12 << 20])).await.unwrap();

    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    let mut slow_client = socket.connect(addr).await.unwrap();
    let headers = "host: localhost\r\nconnection: close\r\nauthorization: Basic Z3Vlc3Q6Z3Vlc3Q=";
    slow_client
        .write_all(format!("{PEEK} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    slow_client.read_u8().await.unwrap();
    assert_eq!(build_request(PEEK).send(addr).await.status, 503);
    assert_eq!(build_request(&format!("{PEEK}?truncate=10")).send(addr).await.status, 200);

    slow_client.read_to_end(&mut Vec::new()).await.unwrap();
    assert_eq!(build_request(PEEK).send(addr).await.status, 200);
}
