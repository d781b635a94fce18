//! Tests TLS connections, client certificates and PEM parsing.

use std::{fs, time::Duration};

use leveret::{Connection, ErrorKind, Tls};
use leveret_broker::Broker;
use leveret_tests::*;

use crate::connect_and_declare_queue;

async fn start_tls_broker(pki: &Pki) -> (Broker, String) {
    let tls = leveret_broker::Tls::new(pki.get_path("server.pem"), pki.get_path("server.key"))
        .client_ca(pki.get_path("ca.pem"));
    let builder =
        create_broker_builder().user("alice", "unused").amqps("127.0.0.1:0".parse().unwrap(), tls);
    let broker = builder.start().await.unwrap();
    let url = format!("amqps://localhost:{}", broker.amqps_addr().unwrap().port());
    (broker, url)
}

#[tokio::test]
async fn client_certificate_authenticates_on_connect_and_on_recovery() {
    let pki = Pki::new("alice");
    let (broker, url) = start_tls_broker(&pki).await;
    let (_connection, channel) = connect_and_declare_queue(
        Connection::builder(&url).tls(pki.create_client_tls()).external_auth(),
    )
    .await;
    broker.faults().cut_connections();
    channel.publish("", "q", vec![7; 1 << 20]).user_id("alice").await.unwrap();
    assert_eq!(channel.get("q").await.unwrap().unwrap().body().len(), 1 << 20);
}

#[tokio::test]
async fn certificate_rejected_by_either_peer_fails_without_retry() {
    let (pki, untrusted_pki) = (Pki::new("alice"), Pki::new("alice"));
    let (_broker, url) = start_tls_broker(&pki).await;
    for (url, tls, expected_text) in [
        (url.clone(), Tls::new(), "certificate"),
        (url.clone(), untrusted_pki.create_client_tls(), "certificate"),
        (url.replace("localhost", "127.0.0.1"), pki.create_client_tls(), "not valid for name"),
        (url.clone(), Tls::new().ca_file(pki.get_path("ca.pem")), "CertificateRequired"),
    ] {
        let error =
            await_with_timeout(Connection::builder(url).tls(tls).wait_for_broker(Duration::MAX))
                .await
                .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Tls && error.to_string().contains(expected_text),
            "{error:?}"
        );
    }
    let ip_address_builder = Connection::builder(url.replace("localhost", "127.0.0.1"));
    ip_address_builder.tls(pki.create_client_tls().server_name("localhost")).await.unwrap();
}

#[tokio::test]
async fn pem_files_with_a_bom_crlf_or_several_sections_are_accepted() {
    let (pki, other_pki) = (Pki::new("alice"), Pki::new("bob"));
    let (_broker, url) = start_tls_broker(&pki).await;
    let concatenate_with_bom_and_crlf = |files: &[std::path::PathBuf]| -> String {
        files
            .iter()
            .map(|file| {
                format!("\u{feff}{}", fs::read_to_string(file).unwrap().replace('\n', "\r\n"))
            })
            .collect()
    };
    let (ca_bundle, key_and_certificate) = (pki.get_path("bundle.pem"), pki.get_path("both.pem"));
    fs::write(
        &ca_bundle,
        format!(
            "Our CAs:\n{}",
            concatenate_with_bom_and_crlf(&[other_pki.get_path("ca.pem"), pki.get_path("ca.pem")])
        ),
    )
    .unwrap();
    fs::write(
        &key_and_certificate,
        concatenate_with_bom_and_crlf(
            &["client.key", "client.pem", "ca.pem"].map(|file| pki.get_path(file)),
        ),
    )
    .unwrap();
    Connection::connect(format!(
        "{url}?cacertfile={}&certfile={}",
        ca_bundle.display(),
        key_and_certificate.display()
    ))
    .await
    .unwrap();

    for (tls, expected_text) in [
        (Tls::new().ca_file(pki.get_path("absent.pem")), "absent.pem"),
        (Tls::new().ca_file(pki.get_path("client.key")), "no matching PEM section"),
        (
            pki.create_client_tls()
                .identity_files(pki.get_path("client.pem"), pki.get_path("ca.pem")),
            "private key",
        ),
        (
            pki.create_client_tls()
                .identity_files(pki.get_path("client.pem"), other_pki.get_path("client.key")),
            "KeyMismatch",
        ),
    ] {
        let error = Connection::builder(&url).tls(tls).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains(expected_text),
            "{error:?}"
        );
    }
    let plaintext_builder =
        Connection::builder(url.replace("amqps", "amqp")).tls(pki.create_client_tls());
    assert!(plaintext_builder.await.unwrap_err().to_string().contains("amqps://"));
}

#[tokio::test]
async fn client_and_broker_accept_pkcs1_and_sec1_keys() {
    // A PKCS#8 key is a PKCS#1 or SEC1 key after a header of `header_length` bytes.
    for (algorithm, label, header_length) in [
        (&rcgen::PKCS_RSA_SHA256, "RSA PRIVATE KEY", 26),
        (&rcgen::PKCS_ECDSA_P256_SHA256, "EC PRIVATE KEY", 29),
    ] {
        let pki = Pki::with_key_algorithm("alice", algorithm);
        for file in ["client.key", "server.key"].map(|file| pki.get_path(file)) {
            let pkcs8 = pem::parse(fs::read(&file).unwrap()).unwrap();
            fs::write(file, pem::Pem::new(label, &pkcs8.contents()[header_length..]).to_string())
                .unwrap();
        }
        let (_broker, url) = start_tls_broker(&pki).await;
        let (_connection, channel) = connect_and_declare_queue(
            Connection::builder(url).tls(pki.create_client_tls()).external_auth(),
        )
        .await;
        channel.publish("", "q", "m").user_id("alice").await.unwrap();
    }
}

#[tokio::test]
async fn error_for_a_key_without_line_breaks_does_not_contain_the_key() {
    let pki = Pki::new("alice");
    let key = fs::read_to_string(pki.get_path("client.key")).unwrap();
    fs::write(pki.get_path("client.key"), key.replace('\n', " ")).unwrap();
    let error = Connection::builder("amqps://localhost:1")
        .tls(pki.create_client_tls())
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.ends_with(
            "client.key: no matching PEM section was found (expected UTF-8 with line breaks)"
        ),
        "{error}"
    );
}
