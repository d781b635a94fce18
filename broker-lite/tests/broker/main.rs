//! Tests the broker through its public API. tests/conformance compares its protocol with
//! RabbitMQ's.

mod access;
mod client;
mod closing;
mod consistent_hash;
mod durability;
mod faults;
mod format;
mod inspection;
mod io_failures;
#[cfg(all(feature = "cli", unix))]
mod kills;
mod lapin;
mod limits;
mod load;
mod policies;
mod publishing;
mod recovery;
mod releases;
mod restart;
mod routing;
mod time;
#[cfg(feature = "tls")]
mod tls;
