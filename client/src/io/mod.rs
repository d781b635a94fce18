//! The driver task, TCP and TLS, and the mutex around the protocol state.
//!
//! This layer passes bytes and the current time to the state, and applies the state's effects.
//! Tasks are woken and log lines are written only after the mutex has been released.

mod clock;
mod connect;
mod driver;
mod io_loop;
mod notifications;
mod owners;
mod shared;
#[cfg(feature = "tls")]
mod tls;
mod transport;

pub(crate) use self::{
    clock::read_monotonic_clock,
    driver::start_driver,
    owners::{ChannelOwner, ConnectionOwner},
    shared::SharedConnection,
};
