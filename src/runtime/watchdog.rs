//! How much work one launch may have. Windows resets a GPU that spends two seconds in one, and on any system the desktop
//! stutters meanwhile.
//!
//! The work of attention and of the matrix products grows faster than their operands, so their grids are launched in parts.
//! Each block does what it would in a single launch, and so the parts change no bit.

use std::sync::atomic::Ordering;

use crate::catalog::Kernel;
use crate::device::Gpu;

const LONGEST_SECONDS: f64 = 0.5;
/// What one of the runtime's compute units does in a second, on the tile path and on the matrix unit. These are
/// estimates: 0.4 of the peak, at 2.2 GHz, of the slowest family that has the path. A card's rate is this times its
/// number of units, so the smallest card of a target gets the least work in a launch.
const TILE_FLOPS: f64 = 0.22e12;
const MMA_FLOPS: f64 = 0.9e12;

/// How many blocks of up to `block_flops` each one launch may have.
pub fn most_blocks(gpu: &Gpu, kernel: &Kernel, block_flops: f64) -> usize {
    let units = gpu.properties.compute_units.max(1);
    let rate = if kernel.name.contains("_mma_") { MMA_FLOPS } else { TILE_FLOPS };
    let flops = (LONGEST_SECONDS * rate * units as f64).min(gpu.launch_flops_limit.load(Ordering::Relaxed) as f64);
    // With fewer blocks than units, a launch would be no shorter.
    let blocks = ((flops / block_flops.max(1.0)) as usize).max(units);
    // Whole rounds of the grid leave no compute unit idle at the end of a launch. A unit holds up to four blocks at a time.
    let round = [4 * units, 2 * units].into_iter().find(|&round| round <= blocks).unwrap_or(units);
    blocks / round * round
}
