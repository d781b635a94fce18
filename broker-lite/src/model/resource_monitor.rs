//! Memory and disk alarms, which block publishers.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU8, AtomicU64, Ordering::SeqCst},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

/// The total memory assumed if the operating system does not report it. RabbitMQ assumes the same.
const FALLBACK_TOTAL_MEMORY: u64 = 1 << 30;

/// 40% of the memory of the machine or its container. The remainder is for memory that
/// `ResourceMonitor` does not count: buffers, topology and allocator overhead.
static DEFAULT_MEMORY_LIMIT: LazyLock<u64> = LazyLock::new(|| {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let total = match system.total_memory() {
        // `cgroup_limits` panics if the total memory is 0.
        0 => FALLBACK_TOTAL_MEMORY,
        machine_memory => {
            system.cgroup_limits().map_or(machine_memory, |limits| limits.total_memory)
        }
    };
    total / 5 * 2
});

/// The reason that publishers are blocked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Alarm {
    /// The memory used by messages exceeds the memory limit.
    Memory = 1,
    /// The data directory's disk is nearly full, or a write to it failed.
    Disk = 2,
}

/// Tracks the memory used by messages, and the active alarms.
#[derive(Debug)]
pub(crate) struct ResourceMonitor {
    used_bytes: AtomicU64,
    memory_limit: u64,
    /// Measured alarms in the low four bits, and alarms forced by a test in the high four bits.
    alarm_bits: AtomicU8,
    change_sender: watch::Sender<()>,
    /// One permit for each MiB that partially received large bodies may use.
    body_permits: Arc<Semaphore>,
}

/// Returns a quarter of `memory_limit` in MiB, and at least 1.
fn count_body_permits(memory_limit: u64) -> u16 {
    ((memory_limit / 4) >> 20).max(1).try_into().unwrap_or(u16::MAX)
}

impl ResourceMonitor {
    pub(crate) fn new(memory_limit: Option<u64>) -> Self {
        // The default is read at startup, because under load there may be no free file descriptor
        // to read it with.
        let memory_limit = memory_limit.unwrap_or_else(|| *DEFAULT_MEMORY_LIMIT);
        Self {
            used_bytes: 0.into(),
            memory_limit,
            alarm_bits: 0.into(),
            change_sender: watch::Sender::new(()),
            body_permits: Arc::new(Semaphore::new(count_body_permits(memory_limit).into())),
        }
    }

    /// Returns the number of bytes that messages occupy in memory.
    pub(crate) fn memory_used(&self) -> u64 {
        self.used_bytes.load(SeqCst)
    }

    pub(crate) fn memory_limit(&self) -> u64 {
        self.memory_limit
    }

    /// Reserves memory for receiving a body, in order of arrival. A body of any size fits if it is
    /// the only one.
    pub(crate) fn reserve_body_memory(
        &self,
        body_size: u64,
    ) -> impl Future<Output = Option<OwnedSemaphorePermit>> + use<> {
        let total_count = count_body_permits(self.memory_limit);
        let permit_count = body_size.div_ceil(1 << 20).min(total_count.into()) as u32;
        let body_permits = self.body_permits.clone();
        async move { body_permits.acquire_many_owned(permit_count).await.ok() }
    }

    /// Records that the memory usage of one owner of messages, such as a queue, changed from
    /// `old_size` to `new_size` bytes.
    pub(crate) fn update_memory_usage(&self, old_size: usize, new_size: usize) {
        if old_size == new_size {
            return;
        }
        self.used_bytes.fetch_add((new_size as u64).wrapping_sub(old_size as u64), SeqCst);
        // Check again after each alarm change, because another thread may have updated the usage
        // concurrently.
        loop {
            let is_raised = self.alarm_bits.load(SeqCst) & Alarm::Memory as u8 != 0;
            let used = self.memory_used();
            // Hysteresis: the alarm clears only at 10% below the limit, which prevents flapping.
            let adjusted_usage = if is_raised { used + used / 9 } else { used };
            let is_over_limit = adjusted_usage > self.memory_limit;
            if is_over_limit == is_raised {
                return;
            }
            self.set_measured_alarm(Alarm::Memory, is_over_limit);
        }
    }

    pub(crate) fn set_measured_alarm(&self, alarm: Alarm, is_raised: bool) {
        if self.set_alarm_bit(alarm as u8, is_raised) {
            tracing::warn!(?alarm, "alarm {}", if is_raised { "raised" } else { "cleared" });
        }
    }

    pub(crate) fn set_forced_alarm(&self, alarm: Alarm, is_raised: bool) {
        self.set_alarm_bit((alarm as u8) << 4, is_raised);
    }

    /// Sets or clears `bit` in `alarm_bits`. Returns whether its value changed.
    fn set_alarm_bit(&self, bit: u8, is_raised: bool) -> bool {
        let old_bits = if is_raised {
            self.alarm_bits.fetch_or(bit, SeqCst)
        } else {
            self.alarm_bits.fetch_and(!bit, SeqCst)
        };
        let has_changed = (old_bits & bit != 0) != is_raised;
        if has_changed {
            self.change_sender.send_replace(());
        }
        has_changed
    }

    #[inline]
    pub(crate) fn has_alarm(&self) -> bool {
        self.alarm_bits.load(SeqCst) != 0
    }

    pub(crate) fn alarms(&self) -> Vec<Alarm> {
        let alarm_bits = self.alarm_bits.load(SeqCst);
        let is_active = |alarm: &Alarm| (alarm_bits | alarm_bits >> 4) & *alarm as u8 != 0;
        [Alarm::Memory, Alarm::Disk].into_iter().filter(is_active).collect()
    }

    pub(crate) async fn wait_until_alarms_clear(&self) {
        // The sender outlives this borrow, so the wait cannot fail.
        let _ = self.change_sender.subscribe().wait_for(|()| !self.has_alarm()).await;
    }
}
