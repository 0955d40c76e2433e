//! The quantised types, and how each is held on a device. `hip/quant.h` describes the planes.

use std::fmt;

use super::lattice::Lattice;
use super::tables::{IQ3_S_GRID, IQ3_XXS_GRID, IQ4_BOOK, MXFP4_BOOK};
use crate::params::quant::*;

/// How many neighbours in a row are unpacked together.
pub(crate) const GROUP: usize = GROUP_SIZE as usize;

/// One of ggml's formats for blocks of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
#[repr(u32)]
#[non_exhaustive]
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
    IQ2_XXS = QUANT_IQ2_XXS,
    IQ2_XS = QUANT_IQ2_XS,
    IQ2_S = QUANT_IQ2_S,
    IQ1_S = QUANT_IQ1_S,
    IQ1_M = QUANT_IQ1_M,
}

use QuantType::*;

impl QuantType {
    pub(crate) const ALL: [Self; 20] = [
        Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, MXFP4, IQ2_XXS,
        IQ2_XS, IQ2_S, IQ1_S, IQ1_M,
    ];

    /// Every type.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter()
    }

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
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.format().block_bytes
    }

    /// The type's layout, with one row for each type. `with_type` in `hip/quant.h` has the kernels' rows.
    #[inline(always)]
    #[rustfmt::skip]
    pub(crate) const fn format(self) -> Format {
        use {Codes::*, Lattice::*, Scales::*};
        match self {
            Q4_0    => Format { block_bytes:  18, low_bits: 4, high_bits: 0, zero:  8, bias:   8, scales: Half, codes: Plain },
            Q4_1    => Format { block_bytes:  20, low_bits: 4, high_bits: 0, zero:  0, bias:   0, scales: HalfAndMinimum, codes: Plain },
            Q5_0    => Format { block_bytes:  22, low_bits: 4, high_bits: 1, zero: 16, bias:  16, scales: Half, codes: Plain },
            Q5_1    => Format { block_bytes:  24, low_bits: 4, high_bits: 1, zero:  0, bias:   0, scales: HalfAndMinimum, codes: Plain },
            Q8_0    => Format { block_bytes:  34, low_bits: 8, high_bits: 0, zero:  0, bias: 128, scales: Half, codes: Plain },
            Q2_K    => Format { block_bytes:  84, low_bits: 2, high_bits: 0, zero:  0, bias:   0, scales: Nibbles, codes: Plain },
            Q3_K    => Format { block_bytes: 110, low_bits: 2, high_bits: 1, zero:  4, bias:   4, scales: TwoBytes, codes: Plain },
            Q4_K    => Format { block_bytes: 144, low_bits: 4, high_bits: 0, zero:  0, bias:   0, scales: ByteAndMinimum, codes: Plain },
            Q5_K    => Format { block_bytes: 176, low_bits: 4, high_bits: 1, zero:  0, bias:   0, scales: ByteAndMinimum, codes: Plain },
            Q6_K    => Format { block_bytes: 210, low_bits: 4, high_bits: 2, zero: 32, bias:  32, scales: TwoBytes, codes: Plain },
            IQ3_XXS => Format { block_bytes:  98, low_bits: 2, high_bits: 1, zero:  0, bias: 128, scales: Nibble, codes: Grid(&IQ3_XXS_GRID) },
            IQ3_S   => Format { block_bytes: 110, low_bits: 2, high_bits: 1, zero:  0, bias: 128, scales: GridByte, codes: Grid(&IQ3_S_GRID) },
            IQ4_NL  => Format { block_bytes:  18, low_bits: 4, high_bits: 0, zero:  0, bias: 128, scales: Half, codes: Book(&IQ4_BOOK) },
            IQ4_XS  => Format { block_bytes: 136, low_bits: 4, high_bits: 0, zero:  0, bias: 128, scales: Byte, codes: Book(&IQ4_BOOK) },
            MXFP4   => Format { block_bytes:  17, low_bits: 4, high_bits: 0, zero:  0, bias:  12, scales: Exponent, codes: Book(&MXFP4_BOOK) },
            IQ2_XXS => Format { block_bytes:  66, low_bits: 1, high_bits: 0, zero:  0, bias: 128, scales: Eighths(Iq2Xxs), codes: Points(Iq2Xxs) },
            IQ2_XS  => Format { block_bytes:  74, low_bits: 2, high_bits: 0, zero:  0, bias: 128, scales: Eighths(Iq2Xs), codes: Points(Iq2Xs) },
            IQ2_S   => Format { block_bytes:  82, low_bits: 1, high_bits: 1, zero:  0, bias: 128, scales: Eighths(Iq2S), codes: Points(Iq2S) },
            IQ1_S   => Format { block_bytes:  50, low_bits: 1, high_bits: 0, zero:  9, bias:   9, scales: Eighths(Iq1S), codes: Points(Iq1S) },
            IQ1_M   => Format { block_bytes:  56, low_bits: 1, high_bits: 0, zero:  9, bias:   9, scales: Eighths(Iq1M), codes: Points(Iq1M) },
        }
    }

    /// What a block takes in each plane: low bits, high bits, scales, and the block's factors.
    pub(super) const fn plane_bytes(self) -> [usize; 4] {
        let (format, groups) = (self.format(), self.block_elements() / GROUP);
        let ([low, high], scales) = (format.code_bytes(), format.scales);
        [low * groups, high * groups, scales.bits() * groups / 8, 2 * scales.block_factors()]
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
    /// The size of a block in a file.
    pub block_bytes: usize,
    /// How many bits a weight has in the low plane, and in the high one.
    pub low_bits: usize,
    pub high_bits: usize,
    pub zero: i8,
    /// Adding this to `code - zero` makes it unsigned, for the CPU's instructions that multiply unsigned bytes by signed.
    pub bias: u8,
    pub scales: Scales,
    pub codes: Codes,
}

impl Format {
    /// What a group takes in the low plane, and in the high one. There IQ1_M has half a bit for each weight.
    #[inline(always)]
    pub const fn code_bytes(self) -> [usize; 2] {
        [4 * self.low_bits, if matches!(self.codes, Codes::Points(Lattice::Iq1M)) { 2 } else { 4 * self.high_bits }]
    }
}

/// How a weight's bits become its code, a signed byte.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// The code is the high bits followed by the low bits.
    Plain,
    /// The low bits are an index into this code book.
    Book(&'static [i8; 16]),
    /// Each byte of the low plane picks four magnitudes, and the high bits are signs.
    Grid(&'static [[i8; 4]]),
    /// A group picks four points of eight codes.
    Points(Lattice),
}

impl Codes {
    pub fn table(self) -> &'static [i8] {
        match self {
            Self::Plain => &[],
            Self::Book(book) => book,
            Self::Grid(grid) => grid.as_flattened(),
            Self::Points(lattice) => lattice.grid().as_flattened(),
        }
    }

    /// Whether the codes are looked up in memory.
    pub const fn has_grid(self) -> bool {
        matches!(self, Self::Grid(_) | Self::Points(_))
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
    /// One or two steps, among other bits of the group's points. A step of `n` stands for `n / 4 + 1 / 8`.
    Eighths(Lattice),
}

impl Scales {
    pub const fn bits(self) -> usize {
        match self {
            Self::Nibble => 4,
            Self::Exponent | Self::Byte => 8,
            Self::Half | Self::ByteAndMinimum | Self::TwoBytes | Self::Nibbles | Self::GridByte => 16,
            Self::HalfAndMinimum => 32,
            Self::Eighths(lattice) => 8 * lattice.scale_bytes(),
        }
    }

    pub const fn block_factors(self) -> usize {
        match self {
            Self::Half | Self::HalfAndMinimum | Self::Exponent => 0,
            Self::Byte | Self::TwoBytes | Self::GridByte | Self::Nibble | Self::Eighths(_) => 1,
            Self::ByteAndMinimum | Self::Nibbles => 2,
        }
    }

    /// How many scales a group has.
    pub const fn per_group(self) -> usize {
        match self {
            Self::TwoBytes | Self::Nibbles => 2,
            Self::Eighths(lattice) if lattice.halves_differ() => 2,
            _ => 1,
        }
    }
}
