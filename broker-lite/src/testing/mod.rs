//! The public handles for tests: fault injection, recording of publishes, and waiting for a state.
//!
//! Invariant: the fault state and the recorded messages belong to `engine`, which does not import
//! this module.

mod faults;
mod recording;
mod wait;

pub use self::{
    faults::Faults,
    recording::Recording,
    wait::{TimedOut, Wait},
};
