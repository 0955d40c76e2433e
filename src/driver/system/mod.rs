//! What the operating system knows of the AMD GPUs, and HIP does not.

mod linux;
#[cfg(windows)]
mod windows;

use std::path::Path;

/// How the system names a GPU, as far as the runtime tells.
#[derive(Default)]
pub struct Address {
    /// As in `0000:03:00.0`.
    pub pci: Option<String>,
    /// Windows' id of the adapter.
    #[cfg_attr(not(windows), expect(dead_code))]
    pub luid: Option<u64>,
}

/// The bytes that no program holds, of a GPU whose runtime reports `total`. `None` where the system does not tell.
pub fn free_memory(address: &Address, total: usize) -> Option<usize> {
    #[cfg(windows)]
    if let Some(luid) = address.luid {
        return Some(total.saturating_sub(windows::dedicated_usage(luid)?));
    }
    linux::free_memory(Path::new("/sys"), address.pci.as_deref()?, total)
}

/// The target of each GPU that Linux's compute driver offers to this process.
pub fn targets() -> Vec<String> {
    linux::targets(Path::new("/sys"))
}
