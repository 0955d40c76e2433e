//! The types in which a cache stores its elements.

use std::fmt;
use std::str::FromStr;

use crate::checker::Checker;
use crate::params::kv_cache::{STORED_BF16, STORED_F16, STORED_F32, STORED_Q4_0, STORED_Q8_0};
use crate::{DType, Error, Result};

/// How a [`KvCache`](crate::KvCache) stores its keys, or its values. The quantisation is llama.cpp's, and so are the names
/// that it prints and parses, such as `q8_0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8 bits an element, and an f16 scale for every 32.
    Q8_0,
    /// 4 bits an element, and an f16 scale for every 32.
    Q4_0,
}

impl CacheType {
    /// The type that holds keys and values of a float type without rounding. For any other type it is `F32`.
    pub fn of(dtype: DType) -> Self {
        Self::ALL.into_iter().find(|format| format.float() == Some(dtype)).unwrap_or(Self::F32)
    }

    pub(crate) const ALL: [Self; 5] = [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0];

    fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    /// `None` for the quantised types.
    pub(crate) fn float(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            Self::Q8_0 | Self::Q4_0 => None,
        }
    }

    /// The bits of an element, without its share of a scale.
    pub(super) fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    pub(super) fn code(self) -> i32 {
        (match self {
            Self::F32 => STORED_F32,
            Self::F16 => STORED_F16,
            Self::BF16 => STORED_BF16,
            Self::Q8_0 => STORED_Q8_0,
            Self::Q4_0 => STORED_Q4_0,
        }) as i32
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Checker("kv_cache").invalid(format!("`{text}` is not a supported cache type; use one of {known}"))
        })
    }
}
