//! Values that several commands' flags take.

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use lanefuse::{DType, Device};
use lanefuse_engine::train::{MAX_LENGTHS, Precision};

/// A number from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// The number of tokens that rows are cut to.
pub fn max_length() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(*MAX_LENGTHS.start() as u64..=*MAX_LENGTHS.end() as u64)
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    /// Without a choice, bf16 on a GPU and f32 on the CPU.
    pub fn or_default(choice: Option<Self>, device: &Device) -> DType {
        choice.map_or(Precision::default_on(device).into(), DType::from)
    }
}

impl From<Float> for DType {
    fn from(float: Float) -> Self {
        match float {
            Float::Bf16 => Self::BF16,
            Float::F16 => Self::F16,
            Float::F32 => Self::F32,
        }
    }
}
