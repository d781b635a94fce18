//! `Broker` and its builder, which assemble the other modules.
//!
//! Invariant: this is the top layer, so no other module of this crate imports it, except in tests.

pub(crate) mod broker;
pub(crate) mod builder;
#[cfg(feature = "http")]
mod management;
#[cfg(feature = "tls")]
pub(crate) mod tls_config;
