//! The quantised types, and how each is held on a device. `hip/quant.h` describes the planes.

use std::fmt;

use super::tables::{IQ3_S_GRID, IQ3_XXS_GRID, IQ4_BOOK, MXFP4_BOOK};
use crate::params::quant::*;

/// How many neighbours in a row are unpacked together.
pub(crate) const GROUP: usize = 32;

/// One of ggml's formats for blocks of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
#[repr(u32)]
pub enum QuantType {
    Q4_0 = QUANT_Q4_0,
    Q4_1 = QUANT_Q4_1,
    Q5_0 = QUANT_Q5_0,
    Q5_1 = QUANT_Q5_1,
    Q8_0 = QUANT_Q8_0,
    Q2_K = QUANT_Q2_K,
    Q3_K = QUANT_Q3_K,
    Q4_K = QUANT_Q4_K,
    Q5_K = QUANT_Q5_K,
    Q6_K = QUANT_Q6_K,
    IQ4_NL = QUANT_IQ4_NL,
    IQ4_XS = QUANT_IQ4_XS,
    IQ3_S = QUANT_IQ3_S,
    IQ3_XXS = QUANT_IQ3_XXS,
    MXFP4 = QUANT_MXFP4,
}

use QuantType::*;

impl QuantType {
    /// Every type.
    pub const ALL: [Self; 15] =
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, MXFP4];

    /// The type with this number in a GGUF file, if it is one of these.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|quant| quant.ggml_id() == id)
    }

    /// Its number in a GGUF file.
    pub const fn ggml_id(self) -> u32 {
        self as u32
    }

    /// The weights in a block. A row is a whole number of blocks.
    pub const fn block_elements(self) -> usize {
        if self.format().scales.block_factors() > 0 { 8 * GROUP } else { GROUP }
    }

    /// The size of a block in a file.
    pub const fn block_bytes(self) -> usize {
        match self {
            MXFP4 => 17,
            Q4_0 | IQ4_NL => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q8_0 => 34,
            Q2_K => 84,
            IQ3_XXS => 98,
            Q3_K | IQ3_S => 110,
            IQ4_XS => 136,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
        }
    }

    pub(crate) const fn format(self) -> Format {
        use {Codes::*, Scales::*};
        let (codes, low_bits, high_bits, zero, scales) = match self {
            Q4_0 => (Plain, 4, 0, 8, Half),
            Q4_1 => (Plain, 4, 0, 0, HalfAndMinimum),
            Q5_0 => (Plain, 4, 1, 16, Half),
            Q5_1 => (Plain, 4, 1, 0, HalfAndMinimum),
            Q8_0 => (Plain, 8, 0, 0, Half),
            Q2_K => (Plain, 2, 0, 0, Nibbles),
            Q3_K => (Plain, 2, 1, 4, TwoBytes),
            Q4_K => (Plain, 4, 0, 0, ByteAndMinimum),
            Q5_K => (Plain, 4, 1, 0, ByteAndMinimum),
            Q6_K => (Plain, 4, 2, 32, TwoBytes),
            IQ3_XXS => (Grid(&IQ3_XXS_GRID), 2, 1, 0, Nibble),
            IQ3_S => (Grid(&IQ3_S_GRID), 2, 1, 0, GridByte),
            IQ4_NL => (Book(&IQ4_BOOK), 4, 0, 0, Half),
            IQ4_XS => (Book(&IQ4_BOOK), 4, 0, 0, Byte),
            MXFP4 => (Book(&MXFP4_BOOK), 4, 0, 0, Exponent),
        };
        Format { codes, low_bits, high_bits, zero, scales }
    }

    /// What a block takes in each plane: low bits, high bits, scales, and the block's factors.
    pub(super) const fn plane_bytes(self) -> [usize; 4] {
        let (Format { low_bits, high_bits, scales, .. }, weights) = (self.format(), self.block_elements());
        [
            low_bits * weights / 8,
            high_bits * weights / 8,
            scales.bits() * (weights / GROUP) / 8,
            2 * scales.block_factors(),
        ]
    }
}

impl fmt::Display for QuantType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}"))
    }
}

/// A weight is `scale * (code - zero) + minimum`.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub codes: Codes,
    pub low_bits: usize,
    pub high_bits: usize,
    pub zero: i8,
    pub scales: Scales,
}

/// How a weight's bits become its code, a signed byte.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// The high bits above the low ones.
    Plain,
    /// The low bits pick it.
    Book(&'static [i8; 16]),
    /// Each byte of the low plane picks four magnitudes, and the high bits are signs.
    Grid(&'static [[i8; 4]]),
}

impl Codes {
    pub fn table(self) -> &'static [i8] {
        match self {
            Self::Plain => &[],
            Self::Book(book) => book,
            Self::Grid(grid) => grid.as_flattened(),
        }
    }
}

/// What a group has in the plane of scales. Integers are multiplied by their block's f16 factors: one for scales and, if
/// there are minimums, one for their negatives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scales {
    /// An f16.
    Half,
    /// Two f16.
    HalfAndMinimum,
    /// The scale is 2 to the power of this byte less 128.
    Exponent,
    /// A signed byte.
    Byte,
    /// Two bytes.
    ByteAndMinimum,
    /// A signed byte for each half of the group.
    TwoBytes,
    /// A scale and a minimum for each half of the group.
    Nibbles,
    /// A byte, and then the ninth bit of each of the group's points in the grid.
    GridByte,
    /// `n` stands for `n / 2 + 1 / 4`.
    Nibble,
}

impl Scales {
    pub const fn bits(self) -> usize {
        match self {
            Self::Nibble => 4,
            Self::Exponent | Self::Byte => 8,
            Self::Half | Self::ByteAndMinimum | Self::TwoBytes | Self::Nibbles | Self::GridByte => 16,
            Self::HalfAndMinimum => 32,
        }
    }

    pub const fn block_factors(self) -> usize {
        match self {
            Self::Half | Self::HalfAndMinimum | Self::Exponent => 0,
            Self::Byte | Self::TwoBytes | Self::GridByte | Self::Nibble => 1,
            Self::ByteAndMinimum | Self::Nibbles => 2,
        }
    }

    /// How many scales a group has.
    pub const fn per_group(self) -> usize {
        if matches!(self, Self::TwoBytes | Self::Nibbles) { 2 } else { 1 }
    }
}
