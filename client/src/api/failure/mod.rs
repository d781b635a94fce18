//! Retries, parks or rejects failed messages, for every kind of consumer.
//!
//! Invariant: a failed delivery is acked only after the broker has confirmed its copy.

pub(super) mod handler;
mod parked;
pub(super) mod parking;
pub(super) mod policy;
pub(super) mod publisher;
