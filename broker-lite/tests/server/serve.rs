//! Tests `leveret-broker serve`.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Child,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs},
};

use crate::support::{RABBITMQ_EXPORT, build_command, build_request, run_expecting_error};

/// Runs `leveret-broker serve` in `directory`, and returns the addresses that it prints for
/// `schemes`.
async fn spawn_server<const N: usize>(
    directory: &Path,
    flags: &str,
    schemes: [&str; N],
) -> (Child, [SocketAddr; N]) {
    let mut child =
        build_command(&["serve"]).args(flags.split(' ')).current_dir(directory).spawn().unwrap();
    let (mut lines, mut addrs) = (BufReader::new(child.stdout.take().unwrap()).lines(), Vec::new());
    for scheme in schemes {
        let line = lines.next_line().await.unwrap().expect("a listener");
        addrs.push(
            line.strip_prefix(&format!("listening on {scheme}://")).unwrap().parse().unwrap(),
        );
    }
    (child, addrs.try_into().unwrap())
}

#[tokio::test]
async fn the_defaults_are_loopback_and_a_data_directory() {
    let help =
        String::from_utf8(build_command(&["serve", "-h"]).output().await.unwrap().stdout).unwrap();
    assert!(
        help.contains("[default: 127.0.0.1:5672]") && help.contains("[default: 127.0.0.1:15672]")
    );
    for (flags, is_persistent) in
        [("--amqp 0 --http 0", true), ("--amqp 0 --http localhost:0 --in-memory", false)]
    {
        let directory = tempfile::tempdir().unwrap();
        let (_child, addrs) = spawn_server(directory.path(), flags, ["amqp", "http"]).await;
        assert!(addrs.iter().all(|addr| addr.ip().is_loopback()));
        assert_eq!(directory.path().join("leveret-data").exists(), is_persistent);
    }
}

#[tokio::test]
async fn changes_acknowledged_over_http_survive_a_kill() {
    let (directory, flags) = (tempfile::tempdir().unwrap(), "--amqp 0 --http 0");
    let (mut child, [_, http]) = spawn_server(directory.path(), flags, ["amqp", "http"]).await;
    build_request("PUT /api/queues/%2F/q").json(json!({ "durable": true })).send(http).await;
    let properties = json!({ "delivery_mode": 2 });
    let message = json!({ "routing_key": "q", "payload": "a", "payload_encoding": "string", "properties": properties });
    build_request("POST /api/exchanges/%2F/amq.default/publish").json(message).send(http).await;
    build_request("PUT /api/vhosts/last").send(http).await;
    child.kill().await.unwrap();

    let (_child, [_, http]) = spawn_server(directory.path(), flags, ["amqp", "http"]).await;
    assert_eq!(build_request("GET /api/queues/%2F/q").send(http).await.json()["messages"], 1);
    assert_eq!(build_request("GET /api/queues/last").send(http).await.status, 200);
}

#[cfg(unix)]
#[tokio::test]
async fn loads_definitions_and_stops_cleanly_on_sigterm() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("file.json"), RABBITMQ_EXPORT).unwrap();
    let flags = "--amqp 0 --http 0 --definitions file.json --memory-limit 64MiB";
    // At the second start, all of the definitions already exist.
    for _ in 0..2 {
        let (child, [amqp, http]) = spawn_server(directory.path(), flags, ["amqp", "http"]).await;
        let nodes =
            build_request("GET /api/nodes").login("ann", "pässword").send(http).await.json();
        assert_eq!(nodes[0]["mem_limit"], 64 << 20);
        let url = format!("amqp://guest:guest@{amqp}/shop");
        let _connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
        let _idle = TcpStream::connect(http).await.unwrap();

        let signal = format!("kill -TERM {}", child.id().unwrap());
        assert!(std::process::Command::new("sh").args(["-c", &signal]).status().unwrap().success());
        let output = child.wait_with_output().await.unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && log.matches("not imported: ").count() == 2, "{log}");
    }
}

#[tokio::test]
async fn serves_both_protocols_over_tls() {
    let directory = tempfile::tempdir().unwrap();
    let certified = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    // Concatenate two files with Windows byte-order marks, one of them indented.
    let (certificate, key) = (certified.cert.pem(), certified.signing_key.serialize_pem());
    let combined_pem = format!("\u{feff}  {}\u{feff}{key}", certificate.replace('\n', "\r\n  "));
    fs::write(directory.path().join("both.pem"), combined_pem).unwrap();
    let flags = "--in-memory --no-amqp --no-http --amqps 0 --https 0 --tls-cert both.pem --tls-key both.pem --user ann --password pw";
    let (_child, [amqps, https]) = spawn_server(directory.path(), flags, ["amqps", "https"]).await;

    let mut roots = RootCertStore::empty();
    roots.add(certified.cert.der().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let connector = TlsConnector::from(Arc::new(config.with_no_client_auth()));
    let connect_tls = async |addr| {
        let stream = TcpStream::connect(addr).await.unwrap();
        connector.connect("localhost".try_into().unwrap(), stream).await.unwrap()
    };
    let whoami = build_request("GET /api/whoami")
        .login("ann", "pw")
        .send_over(connect_tls(https).await)
        .await;
    assert_eq!(whoami.json()["tags"], json!(["administrator"]));
    let mut stream = connect_tls(amqps).await;
    stream.write_all(b"AMQP\0\0\x09\x01").await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), 1, "a method frame");
}

#[tokio::test]
async fn an_invalid_key_is_reported_without_its_contents() {
    let directory = tempfile::tempdir().unwrap();
    let certified = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(directory.path().join("cert.pem"), certified.cert.pem()).unwrap();
    let flags = "serve --amqp 0 --http 0 --amqps 0 --tls-cert cert.pem --tls-key key.pem";
    for (key, expected) in [
        (
            certified.signing_key.serialize_pem().replace('\n', " "),
            "the file contains no private key without a passphrase in PEM form (UTF-8, with its line breaks)",
        ),
        (
            rcgen::KeyPair::generate().unwrap().serialize_pem(),
            "the private key does not match the first certificate in cert.pem",
        ),
    ] {
        fs::write(directory.path().join("key.pem"), key).unwrap();
        let error_line = run_expecting_error(
            build_command(&[]).args(flags.split(' ')).current_dir(directory.path()),
        )
        .await;
        assert_eq!(error_line, format!("leveret-broker: key.pem: {expected}\n"));
    }
}

#[tokio::test]
async fn keeps_serving_after_stderr_is_closed() {
    let (directory, flags) = (tempfile::tempdir().unwrap(), "--amqp 0 --http 0 --in-memory");
    let (mut child, [_, http]) = spawn_server(directory.path(), flags, ["amqp", "http"]).await;
    drop(child.stderr.take());
    assert_eq!(
        build_request("POST /api/definitions").body(RABBITMQ_EXPORT).send(http).await.status,
        200
    );
}

#[tokio::test]
async fn a_port_in_use_or_an_invalid_flag_causes_a_one_line_error() {
    let (directory, occupied) =
        (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let occupied = occupied.local_addr().unwrap();
    fs::write(directory.path().join("cut.json"), "{\n\"queues\": [").unwrap();
    let in_use = format!("cannot listen on {occupied}");
    for (flags, expected_text) in [
        (&*format!("--amqp {occupied} --http 0"), &*in_use),
        (&format!("--amqp 0 --http {occupied}"), &in_use),
        ("--amqp 0 --http 127.0.0.1", "expected HOST:PORT"),
        ("--amqp 0 --http 0 --datadir x", "--data-dir"),
        ("--amqp 0 --http 0 --in-memory --data-dir x", "cannot be used with"),
        ("--amqp 0 --http 0 --memory-limit lots", "--memory-limit"),
        ("--amqp 0 --http 0 --frame-max 5", "frame_max is below 8192"),
        ("--amqp 0 --http 0 --amqps 0", "--tls-cert"),
        ("--amqp 0 --http 0 --amqps 0 --tls-cert none.pem --tls-key none.pem", "none.pem"),
        ("--amqp 0 --http 0 --user ann", "--password"),
        ("--amqp 0 --http 0 --password pw", "--user"),
        ("--amqp 0 --http 0 --user ann --password=", "password is empty"),
        ("--amqp 0 --http 0 --vhost=", "the vhost name is empty"),
        ("--amqp 0 --http 0 --http-host *.example.com", "one domain name"),
        ("--amqp 0 --http 0 --ack-timeout 0s", "ack_timeout"),
        ("--amqp 0 --http 0 --handshake-timeout 0s", "handshake_timeout"),
        ("--amqp 0 --http 0 --definitions none.json", "none.json: "),
        (
            "--amqp 0 --http 0 --definitions cut.json",
            "cut.json: invalid JSON: EOF while parsing a list at line 2",
        ),
    ] {
        let error_line = run_expecting_error(
            build_command(&["serve"]).args(flags.split(' ')).current_dir(directory.path()),
        )
        .await;
        assert!(error_line.contains(expected_text), "{flags}: {error_line}");
    }
    assert!(!directory.path().join("leveret-data").exists());
}
