//! Helpers shared by the fuzz targets. To run a target from the repository root, with cargo-fuzz:
//!
//!     cargo fuzz run --fuzz-dir tests/fuzz --sanitizer none TARGET -- -max_total_time=300 -len_control=0

use leveret_wire::{Outgoing, protocol::AMQPClass};

/// Fuzzer input: the frame type selector, channel and payload of each frame.
pub type FrameScript = Vec<(u8, u8, Vec<u8>)>;

/// Runs `future` on a current-thread runtime with a paused clock.
pub fn run(future: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(future);
}

/// Encodes `script` as frames with mostly valid headers and end markers, so that the fuzzer
/// explores the payloads.
pub fn encode_frames(script: &FrameScript) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, channel, payload) in script {
        let (kind, payload_prefix) = match kind % 16 {
            class @ 0..8 => (1, vec![0, [10, 20, 40, 50, 60, 60, 85, 90][usize::from(class)], 0]),
            8..11 => (2, vec![0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
            11..14 => (3, Vec::new()),
            14 => (*kind >> 4, Vec::new()),
            _ => {
                bytes.extend(payload);
                continue;
            }
        };
        bytes.extend([kind, 0, channel % 3]);
        bytes.extend(((payload_prefix.len() + payload.len()) as u32).to_be_bytes());
        bytes.extend([&payload_prefix[..], payload, &[0xCE]].concat());
    }
    bytes
}

pub fn encode_method(channel: u16, method: AMQPClass) -> Vec<u8> {
    let mut output = Outgoing::default();
    output.method(channel, &method, 8192).unwrap();
    output.pop().unwrap().into()
}
