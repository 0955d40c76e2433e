//! What a cache gives back for what it was given.

use crate::DType;
use crate::ops::kv_cache::{BLOCK, CacheType};
use crate::verify::round_to;

/// ggml defines the quants by f32 arithmetic, so each of its steps is rounded here too.
pub fn stored(format: CacheType, values: &[f64]) -> Vec<f64> {
    if let Some(dtype) = format.float() {
        return values.iter().map(|&value| round_to(dtype, value)).collect();
    }
    let single = |value| round_to(DType::F32, value);
    let of_block = |block: &[f64]| -> Vec<f64> {
        let largest = block.iter().map(|value| value.abs()).fold(0.0, f64::max);
        let extreme = block.iter().find(|value| value.abs() == largest).unwrap_or(&0.0);
        let scale = single(if format == CacheType::Q8_0 { largest / 127.0 } else { extreme / -8.0 });
        let inverse = if scale == 0.0 { 0.0 } else { single(1.0 / scale) };
        let quant = |scaled: f64| match format {
            CacheType::Q8_0 => scaled.round(),
            _ => single(scaled + 8.5).floor().min(15.0) - 8.0,
        };
        block.iter().map(|value| quant(single(value * inverse)) * round_to(DType::F16, scale)).collect()
    };
    values.chunks(BLOCK).flat_map(of_block).collect()
}
