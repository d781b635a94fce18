//! Tests that need their own process, because they install a global allocator or telemetry recorders.

mod memory;
mod telemetry;
