//! What the memory plans of training and serving share: how much there is, and the dry twin that counts.

use lanefuse::Device;
use lanefuse::internal::{arena_reach, dry_twin, free_memory, host_memory, set_aside, shares_host_memory};

use crate::Result;
use crate::architecture::ModelConfig;
use crate::model::Portion;

/// The runtime's own allocations, such as the kernels, come out of the free memory too.
const RUNTIME_RESERVE: usize = 128 << 20;
/// Loading and merging convert a tensor in pieces, for which this is enough.
const CONVERSION_BYTES: usize = 64 << 20;
/// An arena that no run fills.
const BOUNDLESS: usize = 1 << 60;

/// The memory that a run may take.
#[derive(Clone, Copy, Debug)]
pub struct Supply {
    /// On the device.
    pub device: usize,
    /// On the host.
    pub host: usize,
    /// Whether those are the same memory.
    pub is_shared: bool,
}

impl Supply {
    /// What is free now, with at most `cap` on the device.
    pub fn of(device: &Device, cap: Option<usize>) -> Result<Self> {
        let host = host_memory().map_or(usize::MAX, |memory| memory.available);
        let free = free_memory(device)?.map_or(host, |free| free.saturating_sub(RUNTIME_RESERVE));
        Ok(Self { device: free.min(cap.unwrap_or(free)), host, is_shared: shares_host_memory(device) })
    }

    /// What is left for the host once the device has taken `bytes`. Shared memory counts once. The device's figure is
    /// the larger if the firmware has set memory aside for it.
    pub fn host_beside(&self, bytes: usize) -> usize {
        if self.is_shared { self.host.min(self.host.max(self.device).saturating_sub(bytes)) } else { self.host }
    }
}

/// A dry twin with an arena, so that it finds how large the real one has to be.
pub(crate) fn counting_twin(device: &Device) -> Result<Device> {
    let twin = dry_twin(device);
    set_aside(&twin, BOUNDLESS)?;
    Ok(twin)
}

/// The same portions, on counting twins.
pub(crate) fn counting_twins(portions: &[Portion]) -> Result<Vec<Portion>> {
    portions.iter().map(|portion| Ok(Portion { device: counting_twin(&portion.device)?, ..*portion })).collect()
}

/// What a twin's passes took beyond the `lasting` bytes. Passes of other lengths leave other gaps between their tensors.
pub(crate) fn activation_bytes(twin: &Device, lasting: usize) -> usize {
    (arena_reach(twin) - lasting) / 8 * 9
}

pub(crate) fn conversion_bytes(config: &ModelConfig) -> usize {
    let sizes = config.tensors().into_iter().map(|(_, shape)| shape.iter().product::<usize>());
    CONVERSION_BYTES.min(2 * size_of::<f32>() * sizes.max().unwrap_or(0))
}
