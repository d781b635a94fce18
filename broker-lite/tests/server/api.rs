//! Tests where the HTTP API extends or differs from RabbitMQ's: guards, limits and extra endpoints.

use leveret_broker::{
    Binding, Broker, Definitions, Destination, Publication, QueueDefinition,
    types::{AMQPValue, DecimalValue},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{build_request, declare_exclusive_queue, has_password, start_broker};

#[tokio::test]
async fn only_allowed_host_headers_are_accepted() {
    let builder = Broker::builder().http_host("MQ.example.com").http_host("https://b.example:1/");
    let (_broker, addr) = start_broker(builder).await;
    let allowed_hosts = [
        "localhost",
        "127.0.0.1:1",
        "[::1]:1",
        "10.0.0.7",
        "broker:1",
        "mq.example.com:1",
        "a.localhost",
        "b.example",
    ];
    let refused_hosts =
        ["example.com", "localhost.example.com", "127.0.0.1.example.com", "com.", "é"];
    for (hosts, status) in [(&allowed_hosts[..], 200), (&refused_hosts, 403)] {
        for host in hosts {
            for path in ["GET /", "GET /api/whoami", "GET /metrics"] {
                assert_eq!(
                    build_request(path).header("host", host).send(addr).await.status,
                    status,
                    "{host}"
                );
            }
        }
    }
}

#[tokio::test]
async fn requests_from_other_sites_are_refused_even_with_a_login() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    for (name, value, status) in [
        ("origin", "http://example.com", 403),
        ("origin", "http://localhost:3000", 403),
        ("origin", "null", 403),
        ("sec-fetch-site", "cross-site", 403),
        ("sec-fetch-site", "same-site", 403),
        ("origin", "http://localhost:15672", 201),
        ("sec-fetch-site", "same-origin", 204),
    ] {
        let response = build_request("PUT /api/queues/%2F/q").header(name, value).send(addr).await;
        assert_eq!(
            (response.status, broker.queue("q").is_some()),
            (status, status != 403),
            "{value}"
        );
    }
    let page = build_request("GET /").header("sec-fetch-site", "cross-site").send(addr).await;
    assert!(page.status == 200 && page.head.contains("frame-ancestors 'none'"));
}

#[tokio::test]
async fn guest_is_refused_through_a_proxy_unless_remote_guest_is_set() {
    for (remote_guest, status) in [(false, 401), (true, 200)] {
        let (_broker, addr) =
            start_broker(Broker::builder().remote_guest(remote_guest).user("ann", "pw")).await;
        let forwarded = || build_request("GET /api/whoami").header("x-forwarded-for", "192.0.2.1");
        assert_eq!(forwarded().send(addr).await.status, status);
        assert_eq!(forwarded().login("ann", "pw").send(addr).await.status, 200);
    }
}

#[tokio::test]
async fn extension_endpoints_enforce_permissions() {
    let (broker, addr) = start_broker(Broker::builder().vhost("other")).await;
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    let user = json!({ "password": "pw", "tags": "management" });
    build_request("PUT /api/users/ann").json(user).send(addr).await;
    let no_permissions = json!({ "configure": "", "write": "", "read": "" });
    build_request("PUT /api/permissions/%2F/ann").json(no_permissions).send(addr).await;
    for request_line in [
        "GET /api/queues/%2F/q/peek",
        "POST /api/exchanges/other/amq.topic/route",
        "GET /api/queues/other",
        "GET /metrics/per-object",
    ] {
        let build_operator_request = || {
            build_request(request_line)
                .header("x-leveret-operator", "true")
                .json(json!({ "routing_key": "" }))
        };
        assert_eq!(
            build_operator_request().login("ann", "pw").send(addr).await.status,
            401,
            "{request_line}"
        );
        assert_eq!(
            build_operator_request().without_header("authorization").send(addr).await.status,
            401,
            "{request_line}"
        );
        assert_eq!(build_operator_request().send(addr).await.status, 200, "{request_line}");
    }
}

#[tokio::test]
async fn peeking_and_routing_change_nothing() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    broker.bind(&Binding::new("amq.topic", Destination::Queue("q".into()), "a.*")).unwrap();
    broker.publish(&Publication::new("", "q", "héllo")).await.unwrap();
    let route = build_request("POST /api/exchanges/%2F/amq.topic/route")
        .body("\u{feff}{\"routing_key\": \"a.b\"}");
    assert_eq!(route.send(addr).await.json()["queues"], json!(["q"]));
    let peeked =
        build_request("GET /api/queues/%2F/q/peek?count=9&truncate=2").send(addr).await.json();
    assert_eq!((&peeked[0]["payload"], &peeked[0]["payload_bytes"]), (&json!("h"), &json!(6)));
    assert!(matches!(&broker.messages("q").unwrap()[..], [only] if !only.redelivered));
}

#[tokio::test]
async fn a_page_is_filtered_and_sorted_by_unselected_columns() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    for (name, depth) in [("a1", 2), ("a2", 0), ("a3", 1), ("b", 3)] {
        broker.declare_queue(QueueDefinition::new(name)).unwrap();
        for _ in 0..depth {
            broker.publish(&Publication::new("", name, "")).await.unwrap();
        }
    }
    let request_line =
        "GET /api/queues?page=2&page_size=2&name=A&sort=messages&sort_reverse=true&columns=name";
    let expected = json!({
        "total_count": 4, "filtered_count": 3, "item_count": 1,
        "page": 2, "page_size": 2, "page_count": 2, "items": [{ "name": "a2" }],
    });
    assert_eq!(build_request(request_line).send(addr).await.json(), expected);
}

#[tokio::test]
async fn an_oversized_request_is_refused_before_it_is_read() {
    let (_broker, addr) = start_broker(Broker::builder().max_message_size(1000)).await;
    for (request_line, limit) in [
        ("PUT /api/queues/%2F/q", 1 << 20),
        ("POST /api/exchanges/%2F/amq.topic/publish", (1 << 20) + 2000),
        ("POST /api/definitions", 32 << 20),
    ] {
        let response =
            build_request(request_line).header("content-length", limit + 1).send(addr).await;
        assert_eq!(response.status, 413, "{request_line}");
        assert!(response.body.contains(&limit.to_string()));
    }
    let chunks = format!("100001\r\n{}\r\n0\r\n\r\n", " ".repeat(0x10_0001));
    let chunked =
        build_request("PUT /api/queues/%2F/q").body(chunks).without_header("content-length");
    assert_eq!(chunked.header("transfer-encoding", "chunked").send(addr).await.status, 413);
    for (size, status) in [(63 << 10, 200), (64 << 10, 431)] {
        let response = build_request("GET /").header("cookie", "a".repeat(size)).send(addr).await;
        assert_eq!(response.status, status);
    }
    // The body exceeds the socket buffers, and `send` reads only after it has written the whole
    // body.
    assert_eq!(
        build_request("PUT /api/queues/%2F/q").body(vec![0; 20 << 20]).send(addr).await.status,
        413
    );
}

#[tokio::test]
async fn a_connection_over_the_limit_receives_503() {
    rlimit::increase_nofile_limit(4096).unwrap();
    let (_broker, addr) = start_broker(Broker::builder()).await;
    let mut open_streams = Vec::new();
    for _ in 0..512 {
        open_streams.push(TcpStream::connect(addr).await.unwrap());
    }
    let refused = build_request("GET /").send(addr).await;
    assert!(refused.status == 503 && refused.body.contains("512 connections"), "{}", refused.body);
    assert_eq!(build_request("GET /").send_over(open_streams.pop().unwrap()).await.status, 200);
}

#[tokio::test]
async fn only_its_user_or_an_administrator_peeks_into_an_exclusive_queue() {
    let (broker, addr) = start_broker(Broker::builder().user("ann", "pw").user("bob", "pw")).await;
    for name in ["ann", "bob"] {
        let user = json!({ "password": "pw", "tags": "monitoring" });
        build_request(&format!("PUT /api/users/{name}")).json(user).send(addr).await;
    }
    let url = broker.url().replace("guest:guest", "ann:pw");
    let _owner = declare_exclusive_queue(&url, "replies").await;
    for (name, password, status) in
        [("ann", "pw", 200), ("bob", "pw", 401), ("guest", "guest", 200)]
    {
        let peek = build_request("GET /api/queues/%2F/replies/peek").login(name, password);
        assert_eq!(peek.send(addr).await.status, status, "{name}");
    }
}

#[tokio::test]
async fn guest_is_refused_from_a_non_loopback_address_unless_remote_guest_is_set() {
    // A connection from a non-loopback address of this machine counts as remote.
    let local_ips = if_addrs::get_if_addrs().unwrap().into_iter().map(|interface| interface.ip());
    let Some(ip) = local_ips.filter(std::net::IpAddr::is_ipv4).find(|ip| !ip.is_loopback()) else {
        return eprintln!("skipped: this machine has only loopback");
    };
    for remote_guest in [false, true] {
        let builder = Broker::builder().amqp((ip, 0).into()).http((ip, 0).into());
        let broker = builder.remote_guest(remote_guest).user("ann", "pw").start().await.unwrap();
        for (name, password, should_succeed) in
            [("guest", "guest", remote_guest), ("ann", "pw", true)]
        {
            let url = broker.url().replace("guest:guest", &format!("{name}:{password}"));
            assert_eq!(
                lapin::Connection::connect(&url, Default::default()).await.is_ok(),
                should_succeed
            );
            let whoami = build_request("GET /api/whoami").login(name, password);
            assert_eq!(
                whoami.send(broker.http_addr().unwrap()).await.status == 200,
                should_succeed
            );
        }
    }
}

#[tokio::test]
async fn invalid_input_is_reported_and_changes_nothing() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.declare_queue(QueueDefinition::new("kept")).unwrap();
    let long_name = "n".repeat(256);
    let build_nested_body =
        |depth| format!(r#"{{"arguments": {{"a": {}{}}}}}"#, "[".repeat(depth), "]".repeat(depth));
    for (request_line, body, expected_error) in [
        ("PUT /api/queues/%2F/q", "{".into(), "line 1"),
        ("PUT /api/queues/%2F/q", "7".into(), "JSON object"),
        ("PUT /api/queues/%2F/q", build_nested_body(100), "nests deeper"),
        ("PUT /api/queues/%2F/q", build_nested_body(100_000), "recursion limit"),
        ("PUT /api/queues/%2F/q", json!({ "arguments": { &long_name: 1 } }).to_string(), "255"),
        (&format!("PUT /api/queues/%2F/{long_name}"), String::new(), "255"),
        ("POST /api/exchanges/%2F//publish", "{}".into(), "routing_key"),
        (
            "POST /api/exchanges/%2F//publish",
            json!({ "routing_key": "", "properties": vec![0; 1 << 19] }).to_string(),
            "at most 1048576 bytes",
        ),
        ("PUT /api/queues/%2F/%FF", String::new(), "UTF-8"),
        ("DELETE /api/queues/%2F/kept?if-empty=yes", String::new(), "if-empty"),
        ("PUT /api/users/ann", r#"{"password": 86420, "tags": ""}"#.into(), "must be a string"),
        ("GET /api/queues?page=1&name=(&use_regex=true", String::new(), "name filter"),
        (
            &format!("GET /api/queues?page=1&name=(a{})&use_regex=true", "%5Cg%3C1%3E?".repeat(4)),
            String::new(),
            "name filter",
        ),
        (
            "PUT /api/permissions/%2F/guest",
            json!({ "configure": "", "write": "", "read": format!("(a{})", r"\g<1>?".repeat(4)) })
                .to_string(),
            "invalid regular expression",
        ),
    ] {
        let response = build_request(request_line).body(body).send(addr).await;
        assert!(
            response.status == 400 && response.body.contains(expected_error),
            "{request_line}: {}",
            response.body
        );
        assert!(!response.body.contains("86420"));
    }
    assert_eq!((broker.queues().len(), broker.admin().users().len()), (1, 1));
    assert_eq!(build_request("PUT /api/parameters/shovel/%2F/p").send(addr).await.status, 501);
}

#[tokio::test]
async fn an_alarm_fails_the_health_check_and_publishing() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.faults().memory_alarm(true);
    let health = build_request("GET /api/health/checks/alarms").send(addr).await;
    assert_eq!((health.status, &health.json()["alarms"][0]["resource"]), (503, &json!("memory")));
    let message = json!({ "routing_key": "", "payload": "", "payload_encoding": "string" });
    let publish = build_request("POST /api/exchanges/%2F/amq.topic/publish").json(message);
    assert_eq!(publish.send(addr).await.status, 503);
    let metrics = build_request("GET /metrics").send(addr).await.body;
    assert!(metrics.contains("\nrabbitmq_alarms_memory_used_watermark 1\n"));
}

#[tokio::test]
async fn rates_are_computed_from_counter_changes() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    let get_rate = async || {
        let queue = build_request("GET /api/queues/%2F/q").send(addr).await.json();
        queue["message_stats"]["publish_details"]["rate"].as_f64().unwrap()
    };
    assert_eq!(get_rate().await, 0.0);
    for _ in 0..100 {
        broker.publish(&Publication::new("", "q", "")).await.unwrap();
    }
    assert!(get_rate().await > 0.0);
    tokio::time::pause();
    tokio::time::sleep(std::time::Duration::from_secs(11)).await;
    tokio::time::resume();
    assert_eq!(get_rate().await, 0.0);
}

#[tokio::test]
async fn stopping_closes_the_port_and_its_connections() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    let mut idle = TcpStream::connect(addr).await.unwrap();
    assert_eq!(build_request("GET /").send(addr).await.status, 200);
    broker.stop().await.unwrap();
    assert_eq!(idle.read(&mut [0]).await.unwrap_or(0), 0);
    assert!(TcpStream::connect(addr).await.is_err());
}

#[tokio::test]
async fn a_client_that_stalls_is_dropped() {
    let (_broker, addr) = start_broker(Broker::builder()).await;
    let mut idle_client = TcpStream::connect(addr).await.unwrap();
    let mut stalled_client = TcpStream::connect(addr).await.unwrap();
    let head = "PUT /api/queues/%2F/q HTTP/1.1\r\nauthorization: Basic Z3Vlc3Q6Z3Vlc3Q=\r\n\
                expect: 100-continue\r\ncontent-length: 2\r\n\r\n";
    stalled_client.write_all(head.as_bytes()).await.unwrap();
    // The `100 Continue` response shows that the broker is waiting for the body.
    stalled_client.read_u8().await.unwrap();
    tokio::time::pause();
    tokio::time::sleep(std::time::Duration::from_secs(61)).await;
    tokio::time::resume();
    let mut response = String::new();
    stalled_client.read_to_string(&mut response).await.unwrap();
    assert!(response.contains(" 408 "), "{response}");
    assert_eq!(idle_client.read(&mut [0]).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn the_last_administrator_cannot_be_removed() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    // None of these administrators can log in to the API.
    for (name, password) in [("certificate", None), ("empty", Some("")), ("a:b", Some("pw"))] {
        let user = json!({ "password": password, "tags": "administrator" });
        assert_eq!(
            build_request(&format!("PUT /api/users/{name}")).json(user).send(addr).await.status,
            201
        );
    }
    let initial_definitions = broker.admin().export_definitions();
    let demoted_guest = json!({ "name": "guest", "password": "guest", "tags": "monitoring" });
    for (request_line, body) in [
        ("DELETE /api/users/guest", json!({})),
        ("POST /api/users/bulk-delete", json!({ "users": ["empty", "guest"] })),
        ("PUT /api/users/guest", demoted_guest.clone()),
        ("PUT /api/users/guest", json!({ "tags": "administrator" })),
        ("PUT /api/users/guest", json!({ "password": "", "tags": "administrator" })),
        ("PUT /api/users/guest", json!({ "password_hash": "", "tags": "administrator" })),
        ("POST /api/definitions", json!({ "users": [demoted_guest], "queues": [{ "name": "q" }] })),
        (
            "POST /api/definitions",
            json!({ "users": [{ "name": "guest", "tags": "administrator" }] }),
        ),
    ] {
        let response = build_request(request_line).json(body).send(addr).await;
        assert!(
            response.status == 400 && response.body.contains("last administrator"),
            "{request_line}: {}",
            response.body
        );
        assert_eq!(broker.admin().export_definitions(), initial_definitions, "{request_line}");
    }
    let successor = json!({ "name": "ann", "password": "pw", "tags": "administrator" });
    let import =
        build_request("POST /api/definitions").json(json!({ "users": [demoted_guest, successor] }));
    assert_eq!(import.send(addr).await.status, 204);
    assert!(!broker.admin().user("guest").unwrap().has_tag("administrator"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_of_two_administrators_remains_after_concurrent_demotions() {
    for _ in 0..20 {
        let (broker, addr) = start_broker(Broker::builder().user("ann", "ann")).await;
        let demote_self = |name: &str| {
            let user = json!({ "password": name, "tags": "" });
            build_request(&format!("PUT /api/users/{name}")).login(name, name).json(user).send(addr)
        };
        let responses = tokio::join!(demote_self("ann"), demote_self("guest"));
        assert!(matches!((responses.0.status, responses.1.status), (204, 400) | (400, 204)));
        let users = broker.admin().users();
        assert_eq!(users.iter().filter(|user| user.has_tag("administrator")).count(), 1);
    }
}

#[tokio::test]
async fn a_conditional_put_neither_overwrites_nor_recreates() {
    let (broker, addr) = start_broker(Broker::builder().user("ann", "first")).await;
    for (path, body) in [
        ("permissions/%2F/ann", json!({ "configure": "", "write": "", "read": "^a" })),
        ("users/ann", json!({ "password": "second", "tags": "" })),
    ] {
        let head = build_request(&format!("GET /api/{path}")).send(addr).await.head;
        let etag =
            head.lines().find_map(|request_line| request_line.strip_prefix("etag: ")).unwrap();
        let put_with_header = async |name, value: &str| {
            let put =
                build_request(&format!("PUT /api/{path}")).header(name, value).json(body.clone());
            put.send(addr).await.status
        };
        assert_eq!(put_with_header("if-none-match", "*").await, 412, "{path}");
        assert_eq!(
            put_with_header("if-match", &format!("\"other\", W/{etag}")).await,
            204,
            "{path}"
        );
        assert_eq!(put_with_header("if-match", etag).await, 412, "{path}");
        assert_eq!(build_request(&format!("DELETE /api/{path}")).send(addr).await.status, 204);
        assert_eq!(put_with_header("if-match", "*").await, 412, "{path}");
        assert_eq!(put_with_header("if-none-match", "*").await, 201, "{path}");
    }
    assert!(has_password(&broker, "ann", "second"));
    let put_vhost = build_request("PUT /api/vhosts/%2F").header("if-none-match", "*");
    assert_eq!(put_vhost.send(addr).await.status, 412);
}

#[tokio::test]
async fn numbers_are_stored_exactly_or_refused() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    let build_requests = |values: &str| {
        let table = format!(r#"{{"n":[{values}]}}"#);
        let properties = format!(r#""properties":{{"headers":{table}}}"#);
        [
            build_request("POST /api/exchanges/%2F//publish").body(format!(
                r#"{{"routing_key":"q","payload":"","payload_encoding":"string",{properties}}}"#
            )),
            build_request("PUT /api/exchanges/%2F/declared")
                .body(format!(r#"{{"arguments":{table}}}"#)),
            build_request("POST /api/definitions")
                .body(format!(r#"{{"exchanges":[{{"name":"imported","arguments":{table}}}]}}"#)),
        ]
    };
    for integer in ["9223372036854775808", "18446744073709551616", "-9223372036854775809"] {
        for request in build_requests(&format!(r#""\\",{integer}"#)) {
            let response = request.send(addr).await;
            assert!(
                response.status == 400 && response.body.contains("64-bit"),
                "{integer}: {}",
                response.body
            );
        }
    }
    let floats: Vec<_> = (1..=1000).map(|n| format!("{:?}", f64::from(n) * 1.19)).collect();
    let values = format!(
        r#"{},{},9007199254740993,1.0,true,"\"18446744073709551616",{}"#,
        i64::MIN,
        i64::MAX,
        floats.join(",")
    );
    for request in build_requests(&values) {
        let response = request.send(addr).await;
        assert!(response.status < 300, "{}", response.body);
    }
    for path in
        ["queues/%2F/q/peek", "exchanges/%2F/declared", "exchanges/%2F/imported", "definitions"]
    {
        assert!(
            build_request(&format!("GET /api/{path}")).send(addr).await.body.contains(&values),
            "{path}"
        );
    }
}

#[tokio::test]
async fn an_export_preserves_the_types_of_arguments() {
    let broker = Broker::start().await.unwrap();
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    let mut binding = Binding::new("amq.headers", Destination::Queue("q".into()), "");
    for (name, value) in [
        ("bytes", AMQPValue::LongString([0xff].as_slice().into())),
        ("decimal", AMQPValue::DecimalValue(DecimalValue { scale: 30, value: 119 })),
        ("float", AMQPValue::Float(0.1)),
        ("integer", AMQPValue::LongInt(7)),
        ("timestamp", AMQPValue::Timestamp(5)),
    ] {
        binding.arguments.insert(name.into(), value);
    }
    broker.bind(&binding).unwrap();
    let exported = broker.admin().export_definitions();
    assert!(exported.contains("1.19e-28"), "{exported}");
    let import_bindings = async |file: &str| {
        let builder = Broker::builder().definitions(Definitions::parse(file).unwrap());
        builder.start().await.unwrap().bindings()
    };
    assert_eq!(import_bindings(&exported).await, [binding]);
    assert_eq!(Definitions::parse(&exported).unwrap().unsupported(), [""; 0]);
    let edited = import_bindings(&exported.replace(r#""integer": 7"#, r#""integer": 8"#)).await;
    assert_eq!(edited[0].arguments.inner()["integer"], AMQPValue::LongLongInt(8));
}

#[tokio::test]
async fn a_publish_to_a_stream_is_checked_as_over_amqp() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    let mut stream = QueueDefinition::new("stream");
    stream.arguments.insert("x-queue-type".into(), AMQPValue::LongString("stream".into()));
    broker.declare_queue(stream).unwrap();
    let publish = |filter_value| {
        let body = json!({
            "routing_key": "stream",
            "payload": "body",
            "payload_encoding": "string",
            "properties": { "headers": { "x-stream-filter-value": filter_value } },
        });
        build_request("POST /api/exchanges/%2f/amq.default/publish").json(body).send(addr)
    };
    assert_eq!(
        publish(json!(7)).await.json()["reason"],
        "x-stream-filter-value must be a UTF-8 string in a message for a stream"
    );
    assert_eq!(publish(json!("7")).await.json()["routed"], true);
    assert_eq!(broker.queue("stream").unwrap().ready, 1);
}
