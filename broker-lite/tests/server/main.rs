//! Tests the binary and the management API. `tests/management` tests them with third-party tools.
#![cfg(all(feature = "cli", feature = "tls"))]

mod api;
mod ctl;
mod definitions;
mod library;
mod limits;
mod load;
mod policies;
mod serve;
mod support;
mod topic_permissions;
