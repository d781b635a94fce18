//! TLS settings: trusted roots and the client certificate.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls_platform_verifier::BuilderVerifierExt;
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, ClientConfig, RootCertStore,
        crypto::{CryptoProvider, aws_lc_rs},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};

use crate::error::{BoxError, Error, ErrorKind, Result};

/// TLS settings. By default, the broker's certificate is verified against the platform's root
/// certificates.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tls {
    ca_files: Vec<PathBuf>,
    certificate_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    server_name: Option<String>,
    custom_config: Option<Arc<ClientConfig>>,
}

impl Tls {
    /// Creates the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the certificates in the PEM file at `path` instead of the platform's root
    /// certificates.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_files.push(path.into());
        self
    }

    /// Presents the client certificate chain in the PEM file `certificate`, with the private key in
    /// the PEM file `key`. Both paths may name the same file.
    pub fn identity_files(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        (self.certificate_file, self.key_file) = (Some(certificate.into()), Some(key.into()));
        self
    }

    /// Sets the name that the broker's certificate must match. The default is the host name.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// Uses the rustls configuration `config`. The files from [`ca_file`](Self::ca_file) and
    /// [`identity_files`](Self::identity_files) are then ignored.
    pub fn rustls_config(mut self, config: Arc<ClientConfig>) -> Self {
        self.custom_config = Some(config);
        self
    }

    pub(super) fn with_url_option(self, name: &str, value: &str) -> Self {
        match name {
            "cacertfile" => self.ca_file(value),
            "certfile" => Self { certificate_file: Some(value.into()), ..self },
            "keyfile" => Self { key_file: Some(value.into()), ..self },
            _ => self.server_name(value),
        }
    }

    /// Reads the certificate and key files, and creates the TLS client.
    pub(super) fn create_client(self) -> Result<TlsClient> {
        let config = match &self.custom_config {
            Some(config) => config.clone(),
            None => Arc::new(self.build_client_config()?),
        };
        let server_name = self.server_name.map(ServerName::try_from).transpose();
        let server_name =
            server_name.map_err(|error| create_config_error("invalid TLS server name", error))?;
        Ok(TlsClient { connector: config.into(), server_name })
    }

    fn build_client_config(&self) -> Result<ClientConfig> {
        let to_setup_error = |error: rustls::Error| create_config_error("cannot set up TLS", error);
        let provider = CryptoProvider::get_default()
            .cloned()
            .unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(to_setup_error)?;
        let builder = if self.ca_files.is_empty() {
            builder.with_platform_verifier().map_err(to_setup_error)?
        } else {
            let mut roots = RootCertStore::empty();
            for path in &self.ca_files {
                read_certificates(path)?
                    .into_iter()
                    .try_for_each(|root| roots.add(root))
                    .map_err(to_setup_error)?;
            }
            builder.with_root_certificates(roots)
        };
        match (&self.certificate_file, &self.key_file) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (None, Some(_)) => Err(Error::invalid("`keyfile` is given without `certfile`")),
            (Some(chain), key) => {
                let key =
                    read_pem(key.as_ref().unwrap_or(chain), "an unencrypted private key", |pem| {
                        PrivateKeyDer::from_pem_slice(pem).ok()
                    })?;
                builder
                    .with_client_auth_cert(read_certificates(chain)?, key)
                    .map_err(to_setup_error)
            }
        }
    }
}

fn create_config_error(context: &str, cause: impl Into<BoxError>) -> Error {
    Error::from_cause(ErrorKind::Invalid, context, cause)
}

/// Reads the PEM file at `path` with `parse`. The parser's errors are discarded, because they quote
/// the file, which may contain a private key.
fn read_pem<T>(
    path: &Path,
    description: &str,
    parse: impl FnOnce(&[u8]) -> Option<T>,
) -> Result<T> {
    let context = format!("cannot read {description} from {}", path.display());
    let bytes = std::fs::read(path).map_err(|cause| create_config_error(&context, cause))?;
    // Windows editors start a file with a byte-order mark, and concatenating files moves the mark
    // into the middle.
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
    let lines: Vec<&str> = text.lines().map(str::trim).collect();
    parse(lines.join("\n").as_bytes()).ok_or_else(|| {
        create_config_error(
            &context,
            "no matching PEM section was found (expected UTF-8 with line breaks)",
        )
    })
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    read_pem(path, "certificates", |pem| {
        let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        chain.ok().filter(|chain| !chain.is_empty())
    })
}

#[derive(Clone)]
pub(crate) struct TlsClient {
    pub(crate) connector: TlsConnector,
    pub(crate) server_name: Option<ServerName<'static>>,
}
