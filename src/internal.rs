//! What lanefuse's own engine and command need beyond the public API. Any release may change any of it, and
//! the hidden methods of public types that take its types.

pub use crate::catalog::{BUILDS, Build, Image, Kernel, Module};
pub use crate::device::{Cost, HostMemory, KernelProfile, host_memory};
pub use crate::dispatch::{Decision, TableRow};
pub use crate::ops::cross_entropy::head_chunk;
pub use crate::ops::kv_cache::Rotation;
pub use crate::ops::lora::{LoraBank, LoraRows};
pub use crate::ops::quant::experts::{Blocks, ExpertInput, ExpertLayer, ExpertOptions, GatedWeights, MappedExperts};
pub use crate::ops::quant::product::MAX_MATVEC_ROWS;
pub use crate::ops::quant::{IQ4_BOOK, NormedInput, PostNorm};
pub use crate::ops::router::{Assignment, Router, Routing};
pub use crate::ops::spans::{Span, Spans};
pub use crate::random::Random;
pub use crate::runtime::host::vectorised;
pub use crate::runtime::{Download, Downloader, UploadRing};
#[cfg(feature = "verify")]
pub use crate::tools::*;
#[cfg(feature = "verify")]
pub use crate::verify::{Case, Outcome, Suite};
use crate::{Device, KvCache, Result, Tensor};

/// The ops that only the engine's models need.
///
/// Activations are `[rows, width]` views of one float type, with dense rows and any stride between them. Except for
/// logits, a width is a multiple of 8 and each row starts on a multiple of 16 bytes. The gradients of weights have the
/// activations' type, and are added to.
pub mod ops {
    pub use crate::ops::column_sum::column_sum;
    pub use crate::ops::convolution::Convolution;
    pub use crate::ops::cross_entropy::cross_entropy;
    pub use crate::ops::delta_rule::{DeltaGradients, DeltaHeads, DeltaNetStep, DeltaRule};
    pub use crate::ops::dropout::dropout;
    pub use crate::ops::fill_normal::fill_normal;
    pub use crate::ops::rms_norm::RmsNormLayer;
    pub use crate::ops::rope::NormedRope;
    pub use crate::ops::scale::scale;
    pub use crate::ops::soft_cap::soft_cap;
}

/// Exchanges among the processes of a run.
pub mod collectives {
    pub use crate::driver::collectives::{Collective, Launch, Nccl};
    pub use crate::runtime::{Communicator, Traffic};
}

/// The steps of opening an AMD GPU, for a diagnosis to take one at a time.
pub mod hip {
    pub use crate::driver::Properties;
    pub use crate::driver::hip::{
        Library, OLDEST_RUNTIME, Survey, VISIBILITY_VARIABLES, Version, is_integrated, libraries, oldest_runtime_for,
        visibility_variables,
    };

    #[cfg(simulator)]
    pub use crate::driver::sim::symbol as simulated_function;

    /// Whether the kernels can be built for this target.
    pub fn is_supported(gfx: &str) -> bool {
        crate::targets::family_of(gfx).is_some()
    }
}

/// The memory of some neighbouring pages, as contiguous views. Copying these views to those of other pages copies the
/// tokens.
pub fn page_memory(cache: &KvCache, first: usize, count: usize) -> Result<Vec<Tensor>> {
    cache.page_memory(first, count)
}

/// A device that makes the same choices and allocations as `device`, but has no memory and runs nothing. Its peak
/// memory is what the same calls would take for real.
pub fn dry_twin(device: &Device) -> Device {
    device.dry_twin()
}

/// Whether `device` is a dry twin, for which no values need to be computed.
pub fn is_dry(device: &Device) -> bool {
    device.is_dry()
}

/// Runs `pass`, which calls many ops of `device`. For the CPU it runs on one of the threads that share those ops, so that
/// they stay awake from one op to the next.
pub fn run_pass<R: Send>(device: &Device, pass: impl FnOnce() -> R + Send) -> R {
    device.run_pass(pass)
}

/// Runs `work`, and gives the kernels that it launched on a GPU, the longest-running first.
pub fn profile<R>(device: &Device, work: impl FnOnce() -> R) -> Result<(R, Vec<KernelProfile>)> {
    device.profile(work)
}

/// Cuts attention and the matrix products into launches of about `flops` operations, even if the watchdog would allow
/// more.
pub fn limit_launches(device: &Device, flops: u64) {
    if let Some(gpu) = device.gpu() {
        gpu.launch_flops_limit.store(flops, std::sync::atomic::Ordering::Relaxed);
    }
}

/// Reserves an arena of `bytes`, from which later tensors are allocated as long as they fit. A device that cannot give
/// that much in one piece warns, and goes on allocating as before. A device that does not cache does the same, without
/// the warning.
pub fn set_aside(device: &Device, bytes: usize) -> Result<()> {
    device.set_aside(bytes)
}

/// The size of the smallest arena that would have served the same calls.
pub fn arena_reach(device: &Device) -> usize {
    device.arena_reach()
}

/// What the GPU has free, beyond what `device` already holds; `None` for the CPU.
pub fn free_memory(device: &Device) -> Result<Option<usize>> {
    device.free_memory()
}

/// All of the GPU's memory, as its runtime reports it; `None` for the CPU.
pub fn total_memory(device: &Device) -> Option<usize> {
    device.gpu().map(|gpu| gpu.properties.memory)
}

/// Whether the device works in the machine's own memory, as the CPU and an integrated GPU do.
pub fn shares_host_memory(device: &Device) -> bool {
    device.gpu().is_none_or(|gpu| gpu.properties.integrated)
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
