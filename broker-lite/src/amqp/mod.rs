//! AMQP 0-9-1 connections and channels, which translate frames into engine operations.
//!
//! Invariant: this module opens no files. All persistence goes through `engine` and `storage`.

pub(crate) mod accept;
mod channel;
pub(crate) mod connection;
mod method;
