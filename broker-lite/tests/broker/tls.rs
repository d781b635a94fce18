//! Tests the TLS listener, with certificates generated for each test.

use std::{fs, path::Path, sync::Arc};

use leveret_broker::{Broker, Tls};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer},
};

use crate::client::{GUEST, Login, TestClient, declare_queue};

type CertificateAuthority = CertifiedIssuer<'static, KeyPair>;

fn generate_ca() -> CertificateAuthority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn issue_certificate(name: &str, issuer: &CertificateAuthority) -> (rcgen::Certificate, KeyPair) {
    let (mut params, key) =
        (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
    params.distinguished_name.push(DnType::CommonName, name);
    (params.signed_by(&key, issuer).unwrap(), key)
}

fn write_tls_files(directory: &Path, ca: &CertificateAuthority) -> Tls {
    let (certificate, key) = issue_certificate("localhost", ca);
    for (name, pem) in
        [("ca", ca.pem()), ("certificate", certificate.pem()), ("key", key.serialize_pem())]
    {
        fs::write(directory.join(name), pem).unwrap();
    }
    Tls::new(directory.join("certificate"), directory.join("key"))
}

async fn start_tls_broker(tls: Tls) -> Result<Broker, leveret_broker::Error> {
    Broker::builder().user("app", "unused").amqps(([127, 0, 0, 1], 0).into(), tls).start().await
}

/// `identity` is the common name of the client certificate, and the CA that issues it.
async fn log_in(
    broker: &Broker,
    ca: &CertificateAuthority,
    identity: Option<(&str, &CertificateAuthority)>,
    mechanism: &str,
) -> Option<TestClient> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match identity.map(|(name, issuer)| issue_certificate(name, issuer)) {
        None => config.with_no_client_auth(),
        Some((certificate, key)) => {
            let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
            config.with_client_auth_cert(vec![certificate.into()], key).unwrap()
        }
    };
    let socket = TcpStream::connect(broker.amqps_addr().unwrap()).await.unwrap();
    let stream =
        TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket);
    TestClient::from_stream(stream.await.ok()?).log_in(Login { mechanism, ..GUEST }).await.ok()
}

#[tokio::test]
async fn a_large_message_is_published_and_delivered_over_tls() {
    let (directory, ca) = (tempfile::tempdir().unwrap(), generate_ca());
    let broker = start_tls_broker(write_tls_files(directory.path(), &ca)).await.unwrap();
    declare_queue(&broker, "jobs", []);
    let (mut client, body) =
        (log_in(&broker, &ca, None, "PLAIN").await.unwrap(), "x".repeat(4 << 20));
    client.publish("jobs", &body).consume("jobs", 1).await;
    assert!(client.receive_delivery().await.body == body);
    assert!(broker.admin().connections()[0].tls);
    assert!(log_in(&broker, &ca, Some(("app", &ca)), "EXTERNAL").await.is_none());
}

#[tokio::test]
async fn external_authenticates_as_the_name_in_a_trusted_certificate() {
    let (directory, ca, untrusted_ca) =
        (tempfile::tempdir().unwrap(), generate_ca(), generate_ca());
    let tls = write_tls_files(directory.path(), &ca).client_ca(directory.path().join("ca"));
    for (tls, is_optional) in [(tls.clone(), false), (tls.client_certificate_optional(), true)] {
        let broker = start_tls_broker(tls).await.unwrap();
        let _app = log_in(&broker, &ca, Some(("app", &ca)), "EXTERNAL").await.unwrap();
        assert_eq!(broker.admin().connections()[0].user, "app");
        assert!(log_in(&broker, &ca, Some(("nobody", &ca)), "EXTERNAL").await.is_none());
        assert!(log_in(&broker, &ca, Some(("app", &untrusted_ca)), "EXTERNAL").await.is_none());
        assert!(log_in(&broker, &ca, None, "EXTERNAL").await.is_none());
        assert_eq!(log_in(&broker, &ca, None, "PLAIN").await.is_some(), is_optional);
    }
}

#[tokio::test]
async fn a_tls_error_reports_the_invalid_file() {
    let directory = tempfile::tempdir().unwrap();
    write_tls_files(directory.path(), &generate_ca());
    let resolve_path = |name| directory.path().join(name);
    for (tls, invalid_file) in [
        (Tls::new(resolve_path("none"), resolve_path("key")), "none"),
        (Tls::new(resolve_path("key"), resolve_path("key")), "key"),
        (Tls::new(resolve_path("ca"), resolve_path("key")), "key"),
    ] {
        let error = start_tls_broker(tls).await.unwrap_err().to_string();
        assert!(error.starts_with(resolve_path(invalid_file).to_str().unwrap()), "{error}");
    }
}
