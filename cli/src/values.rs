//! Values that several commands' flags take.

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use lanefuse::DType;

/// A number from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Float {
    Bf16,
    F16,
    F32,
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
