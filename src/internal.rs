//! What lanefuse's own engine and command need beyond the public API. Any release may change any of it.

pub use crate::catalog::{BUILDS, Build, Kernel, Module};
pub use crate::ops::decode_attention::DecodeAttention;
pub use crate::ops::kv_cache::{CacheType, KvCache, PAGE_TOKENS};
pub use crate::random::Random;
pub use crate::verify::{Case, Outcome, Suite};
use crate::{Device, Result};

/// A device that makes the same choices and allocations as `device`, but has no memory and runs nothing. Its peak
/// memory is what the same calls would take for real.
pub fn dry_twin(device: &Device) -> Device {
    device.dry_twin()
}

/// What the GPU has free, beyond what `device` already holds; `None` for the CPU.
pub fn free_memory(device: &Device) -> Result<Option<usize>> {
    device.free_memory()
}

/// Makes each tensor an allocation of its own, so that a memory checker sees where it ends.
pub fn stop_caching(device: &Device) {
    device.stop_caching();
}

/// The device's kernels that it has not launched yet.
pub fn unlaunched_kernels(device: &Device) -> Vec<&'static str> {
    let launched = device.launched_kernels();
    let all = device.gpu().into_iter().flat_map(|gpu| gpu.build.kernels());
    all.map(|(_, kernel)| kernel.name).filter(|name| !launched.contains(name)).collect()
}
