//! TCP listeners and TLS handshakes, for AMQP and HTTP.
//!
//! Invariant: this module only establishes byte streams, and does not parse AMQP or HTTP.

pub(crate) mod listener;
pub(crate) mod stream;
#[cfg(feature = "tls")]
pub(crate) mod tls;
