//! What benchmarks and tuning need: problems to time, a way to time them, and the search for the fastest variants.

mod decoding;
mod search;
mod timing;
mod tuner;
mod workload;

pub use decoding::{DecodeShape, QuantShape};
pub use search::Finding;
pub use timing::{Job, Timing, Work, has_true_clock};
pub use tuner::Tuner;
pub use workload::{AttentionShape, MatmulShape, Workload};

use crate::Device;

/// Makes the ops that have variants use this one, or with `None` gives the choice back. The CPU has no variants.
pub fn pin_variant(device: &Device, variant: Option<&str>) {
    if let Some(gpu) = device.gpu() {
        gpu.dispatcher.lock().unwrap().overrides.variant = variant.map(String::from);
    }
}

/// Makes every op use the variants that the tables prefer for large problems, whatever their size.
pub fn pin_like_large(device: &Device, like_large: bool) {
    if let Some(gpu) = device.gpu() {
        gpu.dispatcher.lock().unwrap().overrides.like_large = like_large;
    }
}
