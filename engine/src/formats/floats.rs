//! Floats as files store them: little-endian, and not always aligned.

use half::{bf16, f16};
use lanefuse::DType;

/// The types that stored weights may have, each with its name in safetensors and in PyTorch.
const STORED: [(DType, safetensors::Dtype, &str); 3] = [
    (DType::F32, safetensors::Dtype::F32, "float32"),
    (DType::F16, safetensors::Dtype::F16, "float16"),
    (DType::BF16, safetensors::Dtype::BF16, "bfloat16"),
];

/// Converts between `f32` and the bytes of a type of floats. Any other type panics.
pub trait Floats {
    /// The values that `bytes` hold.
    fn decode(self, bytes: &[u8]) -> Vec<f32>;

    /// The bytes of `values`, rounded to nearest.
    fn encode(self, values: &[f32]) -> Vec<u8>;
}

impl Floats for DType {
    fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&b| f16::from_le_bytes(b).to_f32()).collect(),
            Self::BF16 => bytes.as_chunks().0.iter().map(|&b| bf16::from_le_bytes(b).to_f32()).collect(),
            _ => unreachable!("{self} is not a type of floats"),
        }
    }

    fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => values.iter().flat_map(|v| v.to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()).collect(),
            Self::BF16 => values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect(),
            _ => unreachable!("{self} is not a type of floats"),
        }
    }
}

/// The names of a type of floats in safetensors and in PyTorch.
pub(crate) fn stored_names(dtype: DType) -> (safetensors::Dtype, &'static str) {
    let (_, safetensors, torch) = STORED.into_iter().find(|row| row.0 == dtype).expect("weights are floats");
    (safetensors, torch)
}

pub(super) fn from_safetensors(dtype: safetensors::Dtype) -> Option<DType> {
    STORED.into_iter().find(|row| row.1 == dtype).map(|row| row.0)
}
