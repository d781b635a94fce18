//! Generates a temporary certificate authority and certificates for the TLS tests.

use std::{fs, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A temporary directory with a private CA's `ca.pem`, and a `.pem` and a `.key` file each for
/// `server` (localhost) and `client`.
pub struct Pki(TempDir);

impl Pki {
    /// The client certificate's common name is `user`.
    pub fn new(user: &str) -> Self {
        Self::with_key_algorithm(user, &rcgen::PKCS_ECDSA_P256_SHA256)
    }

    pub fn with_key_algorithm(user: &str, algorithm: &'static rcgen::SignatureAlgorithm) -> Self {
        let pki = Self(TempDir::new().unwrap());
        let create_params = |name: &str| {
            let mut params = CertificateParams::new([name.to_owned()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let mut ca = create_params("test-ca");
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        fs::write(pki.get_path("ca.pem"), ca.pem()).unwrap();
        for (file_name, name) in [("server", "localhost"), ("client", user)] {
            let key = KeyPair::generate_for(algorithm).unwrap();
            fs::write(
                pki.get_path(&format!("{file_name}.pem")),
                create_params(name).signed_by(&key, &ca).unwrap().pem(),
            )
            .unwrap();
            fs::write(pki.get_path(&format!("{file_name}.key")), key.serialize_pem()).unwrap();
        }
        pki
    }

    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.0.path().join(file_name)
    }

    /// Returns TLS settings that trust the CA and present the client certificate.
    pub fn create_client_tls(&self) -> leveret::Tls {
        leveret::Tls::new()
            .ca_file(self.get_path("ca.pem"))
            .identity_files(self.get_path("client.pem"), self.get_path("client.key"))
    }
}
