//! The certificates and key of a TLS listener, loaded from PEM files.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, RootCertStore, ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use crate::model::error::{Error, WithPath};

/// The PEM files of a TLS listener. They are read once, when the broker starts.
#[derive(Clone, Debug)]
pub struct Tls {
    chain: PathBuf,
    key: PathBuf,
    client_ca: Option<PathBuf>,
    is_client_certificate_optional: bool,
}

impl Tls {
    /// Sets the paths of the broker's certificate, followed by any intermediates, and of its
    /// private key as PKCS#8, PKCS#1 or SEC1. One file may contain both.
    pub fn new(certificate_chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self {
            chain: certificate_chain.into(),
            key: key.into(),
            client_ca: None,
            is_client_certificate_optional: false,
        }
    }

    /// Requires each client to present a certificate issued by one of the authorities in
    /// `certificates`. With the `EXTERNAL` mechanism, the certificate's common name is the user
    /// name.
    pub fn client_ca(mut self, certificates: impl Into<PathBuf>) -> Self {
        self.client_ca = Some(certificates.into());
        self
    }

    /// Also accepts clients without a certificate, which must then log in with a password.
    pub fn client_certificate_optional(mut self) -> Self {
        self.is_client_certificate_optional = true;
        self
    }

    pub(crate) fn build_acceptor(&self) -> Result<TlsAcceptor, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                for certificate in read_certificates(path)? {
                    roots.add(certificate).map_err(io::Error::other).with_path(path)?;
                }
                let builder =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                let builder = if self.is_client_certificate_optional {
                    builder.allow_unauthenticated()
                } else {
                    builder
                };
                builder.build().map_err(io::Error::other).with_path(path)?
            }
        };
        let chain = read_certificates(&self.chain)?;
        let key = read_pem(&self.key, "private key without a passphrase", |pem| {
            PrivateKeyDer::from_pem_slice(pem).ok()
        })?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config.with_client_cert_verifier(verifier).with_single_cert(chain, key)
            });
        let config = config.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => io::Error::other(format!(
                "the private key does not match the first certificate in {}",
                self.chain.display()
            )),
            other => io::Error::other(other),
        });
        Ok(Arc::new(config.with_path(&self.key)?).into())
    }
}

/// Reads the PEM file at `path`. The parser's errors are discarded, because they quote the file and
/// could therefore leak the private key.
fn read_pem<T>(
    path: &Path,
    description: &str,
    parse: impl FnOnce(&[u8]) -> Option<T>,
) -> Result<T, Error> {
    // Editors on Windows start a file with a byte-order mark, which ends up in the middle of a file
    // when files are concatenated.
    let text = String::from_utf8_lossy(&fs::read(path).with_path(path)?).replace('\u{feff}', "");
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    let format_cause =
        || format!("the file contains no {description} in PEM form (UTF-8, with its line breaks)");
    parse(lines.join("\n").as_bytes())
        .ok_or_else(|| io::Error::other(format_cause()))
        .with_path(path)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    read_pem(path, "certificate", |pem| {
        let parsed = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        parsed.ok().filter(|parsed| !parsed.is_empty())
    })
}
