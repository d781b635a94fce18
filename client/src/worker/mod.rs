//! Workers, which call a handler for each message, with retries, parking and graceful shutdown.
//!
//! Invariant: a delivery is acked only after its handler has succeeded, or the broker has confirmed
//! its retry copy, parked copy or error reply.

mod builder;
mod config;
mod dispatcher;
mod failure;
mod handler;
mod handler_task;
mod job_queue;
mod modes;
mod received;
mod signal;
mod subscription;
mod supervisor;

pub use self::{
    builder::Worker,
    failure::{Failure, Permanent, ok},
    handler::{Handler, HandlerOutput, IntoHandler},
    received::Received,
    signal::shutdown_signal,
};
