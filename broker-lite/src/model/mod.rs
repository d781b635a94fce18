//! Messages, definitions, arguments, configuration, resource accounting and errors.
//!
//! Invariant: this module imports no other module of this crate.

pub(crate) mod arguments;
pub(crate) mod clock;
pub(crate) mod config;
pub(crate) mod death;
pub(crate) mod definition;
pub(crate) mod error;
pub(crate) mod limit;
pub(crate) mod message;
pub(crate) mod message_info;
pub(crate) mod password;
pub(crate) mod policy;
pub(crate) mod properties;
pub(crate) mod random;
pub(crate) mod resource_monitor;
pub(crate) mod rules;
pub(crate) mod totals;
pub(crate) mod user;
