//! A damaged data directory is opened or refused, without a panic.
#![no_main]

use std::{fs, path::Path};

use leveret_broker::Broker;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../broker-lite/tests/format-1");
const FILES: [&str; 4] =
    ["messages/0000000001.log", "messages/0000000001.ack", "definitions.redb", "format"];
const FILE_HEADER: usize = 24;
const SEGMENT_NUMBER: u32 = 1;

/// Gives each record the checksum of its changed bytes, so that what lies behind is reached.
fn reseal(segment: &mut [u8]) -> Option<()> {
    let mut rest = segment.get_mut(FILE_HEADER..)?;
    loop {
        let len = u32::from_le_bytes(*rest.get(4..)?.first_chunk()?).max(8);
        let (checksum, record) = rest.split_off_mut(..len as usize)?.split_at_mut(4);
        checksum.copy_from_slice(&(crc32fast::hash(record) ^ SEGMENT_NUMBER).to_le_bytes());
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Option<u16>, Vec<(bool, u16, u8)>)| {
    let (sealed, cut, changes) = input;
    let mut files = FILES.map(|file| fs::read(Path::new(FIXTURE).join(file)).unwrap());
    for (in_acks, at, byte) in changes {
        let file = &mut files[usize::from(in_acks)];
        let at = usize::from(at) % file.len();
        file[at] = byte;
    }
    files[0].truncate(cut.map_or(usize::MAX, usize::from));
    if sealed {
        reseal(&mut files[0]);
    }
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("messages")).unwrap();
    for (name, bytes) in FILES.iter().zip(files) {
        fs::write(directory.path().join(name), bytes).unwrap();
    }
    support::run(async {
        let builder = Broker::builder().without_tcp().min_free_disk(0).data_dir(directory.path());
        let Ok(broker) = builder.start().await else { return };
        for queue in broker.queues() {
            std::hint::black_box(broker.peek(queue.definition.name.as_str(), 100).ok());
            let _ = broker.purge(&queue.definition.name);
        }
        let _ = broker.stop().await;
    });
});
