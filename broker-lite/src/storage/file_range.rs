//! Reads a range of a file without delaying the other tasks of the runtime's thread.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use tokio::runtime::{Handle, RuntimeFlavor};

tokio::task_local! {
    /// Set in the broker's own tasks. Other callers may be in a `LocalSet`, in which
    /// `block_in_place` panics.
    static MAY_BLOCK_IN_PLACE: ();
}

/// Wraps the future of a spawned task, so that its thread's other tasks move to another thread
/// while it waits for the disk.
pub(crate) fn allow_blocking_reads<F: Future>(future: F) -> impl Future<Output = F::Output> {
    MAY_BLOCK_IN_PLACE.scope((), future)
}

/// Replaces `output` with `len` bytes from `offset` in `file`, or with fewer if the file ends.
pub(super) fn read_file_range(
    mut file: &File,
    offset: usize,
    len: usize,
    output: &mut Vec<u8>,
) -> io::Result<()> {
    output.clear();
    let needs_disk = read_cached_prefix(file, offset, len, output);
    if output.len() == len {
        return Ok(());
    }
    let mut read_remainder = || {
        file.seek(SeekFrom::Start((offset + output.len()) as u64))?;
        file.take((len - output.len()) as u64).read_to_end(output).map(drop)
    };
    if needs_disk { run_blocking(read_remainder) } else { read_remainder() }
}

/// Reads the start of the range from the page cache into the empty `output`. Returns whether the
/// remainder is known to need the disk.
#[cfg(target_os = "linux")]
fn read_cached_prefix(file: &File, offset: usize, len: usize, output: &mut Vec<u8>) -> bool {
    use rustix::io::{Errno, ReadWriteFlags, preadv2};
    output.resize(len, 0);
    let (mut read_len, mut needs_disk) = (0, false);
    while read_len < len {
        let buffers = &mut [io::IoSliceMut::new(&mut output[read_len..])];
        match preadv2(file, buffers, (offset + read_len) as u64, ReadWriteFlags::NOWAIT) {
            Ok(byte_count @ 1..) => read_len += byte_count,
            result => {
                needs_disk = result == Err(Errno::AGAIN);
                break;
            }
        }
    }
    output.truncate(read_len);
    needs_disk
}

#[cfg(not(target_os = "linux"))]
fn read_cached_prefix(_: &File, _: usize, _: usize, _: &mut Vec<u8>) -> bool {
    false
}

fn run_blocking<T>(operation: impl FnOnce() -> T) -> T {
    let is_multi_thread = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::MultiThread;
    if MAY_BLOCK_IN_PLACE.try_get().is_ok() && Handle::try_current().is_ok_and(is_multi_thread) {
        tokio::task::block_in_place(operation)
    } else {
        operation()
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, time::Duration};

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_during_a_blocking_read() {
        let reading_task = tokio::spawn(allow_blocking_reads(async {
            let (sender, receiver) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            run_blocking(|| receiver.recv_timeout(Duration::from_secs(60)))
        }));
        reading_task.await.unwrap().unwrap();
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_range_is_complete_whether_or_not_it_is_cached() {
        use std::io::Write;
        let contents: Vec<u8> = (0..100_000u32).flat_map(u32::to_le_bytes).collect();
        let (mut file, mut output) = (tempfile::tempfile().unwrap(), vec![1]);
        file.write_all(&contents).unwrap();
        file.sync_all().unwrap();
        for uncached_offset in [1 << 20, 256 << 10, 0] {
            for (offset, len) in [(5, 300_000), (399_000, 5000), (500_000, 10)] {
                let advice = rustix::fs::Advice::DontNeed;
                rustix::fs::fadvise(&file, uncached_offset, None, advice).unwrap();
                read_file_range(&file, offset, len, &mut output).unwrap();
                assert!(output.iter().eq(contents.iter().skip(offset).take(len)), "{offset}");
            }
        }
    }
}
