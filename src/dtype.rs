//! The types of a tensor's elements.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// bfloat16: f32's range with 8 bits of precision.
    BF16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Indices, such as token ids.
    U32,
    /// Raw bytes, such as quantised blocks.
    U8,
}

impl DType {
    pub(crate) const FLOATS: [Self; 3] = [Self::BF16, Self::F16, Self::F32];

    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::U32 => 4,
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::U32 => "u32",
            Self::U8 => "u8",
        }
    }

    pub(crate) fn is_float(self) -> bool {
        Self::FLOATS.contains(&self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A Rust type that a tensor can hold: [`bf16`], [`f16`](struct@f16), `f32`, `u32` or `u8`.
pub trait Element: sealed::Plain {
    /// The matching tensor type.
    const DTYPE: DType;
}

mod sealed {
    /// Has no padding, and every pattern of bits is a value.
    pub trait Plain: Copy + Default + Send + Sync + 'static {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Plain for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(bf16 => BF16, f16 => F16, f32 => F32, u32 => U32, u8 => U8);

pub(crate) fn as_bytes<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: an `Element` has no padding, so all of the slice's bytes are initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

pub(crate) fn as_bytes_mut<T: Element>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: as above, and whatever bytes are written make valid elements.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}
