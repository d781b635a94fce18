//! The settings of a connection, and the builder and URL parser that produce them.
//!
//! Invariant: no error message or `Debug` output contains a password or a private key.

mod builder;
mod connector;
mod credentials;
mod settings;
#[cfg(feature = "tls")]
mod tls;
mod url;

pub(crate) use self::settings::{
    Config, DEFAULT_FRAME_MAX, Host, Mechanism, ProtocolConfig, clamp_duration,
};
#[cfg(feature = "tls")]
pub use self::tls::Tls;
#[cfg(feature = "tls")]
pub(crate) use self::tls::TlsClient;
pub use self::{
    builder::ConnectionBuilder,
    connector::{Connector, Transport},
    credentials::{Credentials, CredentialsProvider},
};
