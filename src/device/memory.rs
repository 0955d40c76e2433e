//! How much memory the machine and its GPUs have.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::driver::Properties;

/// The machine's memory in bytes, or as much of it as this process's cgroup allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    /// All of it, without swap.
    pub total: usize,
    /// What can still be taken without swapping.
    pub available: usize,
}

/// `None` where the system does not tell.
pub fn host_memory() -> Option<HostMemory> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let mut system = System::new_with_specifics(ram).ok()?;
    let machine = HostMemory { total: system.total_memory() as usize, available: system.available_memory() as usize };
    let cgroup = sysinfo::get_current_pid().ok().filter(|_| cfg!(target_os = "linux")).and_then(|pid| {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    let memory = cgroup.map_or(machine, |cgroup| machine.within(cgroup.total_memory as usize, cgroup.rss as usize));
    (memory.total > 0).then_some(memory)
}

impl HostMemory {
    /// `resident` leaves out cached files, which count against a cgroup's limit but are evicted when memory is needed.
    fn within(self, limit: usize, resident: usize) -> Self {
        Self { total: self.total.min(limit), available: self.available.min(limit.saturating_sub(resident)) }
    }
}

/// The part of `free` that can really be allocated. The runtime counts the host memory that an integrated GPU may
/// borrow as free, even while programs hold it. If the GPU has more memory than the host, it is not borrowed: the BIOS
/// has set it aside.
pub(super) fn counted_once(free: usize, gpu: &Properties, host: impl FnOnce() -> Option<HostMemory>) -> usize {
    let lender = gpu.integrated.then(host).flatten().filter(|host| gpu.memory <= host.total);
    lender.map_or(free, |host| free.min(host.available))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(total: usize, available: usize) -> HostMemory {
        HostMemory { total, available }
    }

    #[test]
    fn this_machine_has_memory() {
        let HostMemory { total, available } = host_memory().unwrap();
        assert!(0 < available && available <= total && total >= 256 << 20, "{available} of {total}");
    }

    #[test]
    fn a_cgroup_only_ever_lowers_the_figures() {
        assert_eq!(host(64, 50).within(8, 3), host(8, 5));
        assert_eq!(host(64, 2).within(8, 3), host(8, 2));
        assert_eq!(host(64, 50).within(8, 9), host(8, 0));
        assert_eq!(host(64, 50).within(usize::MAX, 3), host(64, 50));
    }

    #[test]
    fn unified_memory_is_counted_once() {
        let free = |memory, integrated, host| {
            let (name, target) = Default::default();
            let gpu = Properties { ordinal: 0, name, target, memory, compute_units: 1, integrated };
            counted_once(memory, &gpu, || Some(host))
        };
        assert_eq!(free(110, true, host(124, 70)), 70);
        assert_eq!(free(62, true, host(124, 120)), 62);
        assert_eq!(free(96, true, host(31, 20)), 96);
        assert_eq!(free(24, false, host(32, 4)), 24);
    }
}
