//! Turns a file's blocks into planes. No value changes.
//!
//! This is the definition of how a file lays out its bits, which `hip/repack.hip` and `avx2_blocks.rs` follow.

use std::array::from_fn;

use super::lattice::{Lattice, LatticeGroup, even_signs, number};
use super::types::{Codes, GROUP, QuantType};

/// A group's entry in each plane, padded with zeros.
pub struct Packed {
    pub low: [u32; 8],
    pub high: [u32; 8],
    pub scales: u32,
    pub block_scales: u32,
}

/// What whole blocks put in each plane.
pub fn repack(quant: QuantType, blocks: &[u8]) -> [Vec<u8>; 4] {
    let (format, sizes, count) = (quant.format(), quant.plane_bytes(), blocks.len() / quant.block_bytes());
    let [mut low, mut high, mut scales, mut block_scales] = sizes.map(|size| Vec::with_capacity(size * count));
    for block in blocks.chunks_exact(quant.block_bytes()) {
        let (mut of_groups, mut of_block) = ([0; 2], 0);
        for group in 0..quant.block_elements() / GROUP {
            let packed = read_group(quant, block, group);
            packed.low[..format.low_bits].iter().for_each(|word| low.extend_from_slice(&word.to_le_bytes()));
            packed.high[..format.high_bits].iter().for_each(|word| high.extend_from_slice(&word.to_le_bytes()));
            if format.code_bytes()[1] == 2 {
                high.extend_from_slice(&packed.high[0].to_le_bytes()[..2]);
            }
            let bit = group * format.scales.bits();
            of_groups[bit / 128] |= u128::from(packed.scales) << (bit % 128);
            of_block = packed.block_scales;
        }
        scales.extend_from_slice(&of_groups.map(u128::to_le_bytes).as_flattened()[..sizes[2]]);
        block_scales.extend_from_slice(&of_block.to_le_bytes()[..sizes[3]]);
    }
    [low, high, scales, block_scales]
}

/// Group `i` of a block.
#[inline]
pub fn read_group(quant: QuantType, block: &[u8], i: usize) -> Packed {
    use QuantType::*;
    let byte = |at: usize| u32::from(block[at]);
    let half = |at: usize| byte(at) | byte(at + 1) << 8;
    let word = |at: usize| first_words::<1>(&block[at..])[0];
    let nibbles = |at: usize| first_words::<4>(&block[at..]);
    let none = [0; 8];
    // Six bits each for a scale and a minimum. The last four groups keep their top bits in the first four's bytes.
    let scale_and_minimum = || match i {
        0..4 => byte(4 + i) & 63 | (byte(8 + i) & 63) << 8,
        _ => byte(8 + i) & 15 | (byte(i) >> 6) << 4 | (byte(8 + i) >> 4 | (byte(4 + i) >> 6) << 4) << 8,
    };
    let less_32 = |low: u32, high: u32| (low & 15 | (high & 3) << 4).wrapping_sub(32) & 0xff;

    let (low, high, scales, block_scales) = match quant {
        Q4_0 | IQ4_NL => (nibbles(2), none, half(0), 0),
        Q4_1 => (nibbles(4), none, word(0), 0),
        Q5_0 => (nibbles(6), bit_plane(word(2)), half(0), 0),
        Q5_1 => (nibbles(8), bit_plane(word(4)), word(0), 0),
        Q8_0 => (first_words::<8>(&block[2..]), none, half(0), 0),
        MXFP4 => (nibbles(1), none, byte(0), 0),
        Q2_K => (striped::<2>(&block[16..], i), none, half(2 * i), word(80)),
        Q3_K => {
            let scale = |j: usize| less_32(byte(96 + j % 8) >> (j / 8 * 4), byte(104 + j % 4) >> (j / 4 * 2));
            (striped::<2>(&block[32..], i), striped::<1>(block, i), scale(2 * i) | scale(2 * i + 1) << 8, half(108))
        }
        Q4_K => (striped::<4>(&block[16..], i), none, scale_and_minimum(), word(0)),
        Q5_K => (striped::<4>(&block[48..], i), striped::<1>(&block[16..], i), scale_and_minimum(), word(0)),
        Q6_K => {
            // Of each four groups, the first shares its bytes with the third.
            let low = striped::<4>(block, i / 4 * 4 + [0, 2, 1, 3][i % 4]);
            (low, striped::<2>(&block[128..], i), half(192 + 2 * i), half(208))
        }
        IQ4_XS => (nibbles(8 + 16 * i), none, less_32(word(4) >> (4 * i), half(2) >> (2 * i)), half(0)),
        IQ3_S => {
            let scales = (1 + 2 * (word(106) >> (4 * i) & 15)) | byte(66 + i) << 8;
            (first_words::<2>(&block[2 + 8 * i..]), bit_plane(word(74 + 4 * i)), scales, half(0))
        }
        IQ3_XXS => {
            let rest = word(66 + 4 * i);
            (first_words::<2>(&block[2 + 8 * i..]), bit_plane(even_signs(rest)), rest >> 28, half(0))
        }
        IQ2_XXS | IQ2_XS | IQ2_S | IQ1_S | IQ1_M => {
            let Codes::Points(lattice) = quant.format().codes else { unreachable!("{quant} has a lattice") };
            let LatticeGroup { low, high, scales } = read_lattice_group(lattice, block, i);
            let factor = lattice_factor(lattice, block).into();
            (first_words::<2>(&low.to_le_bytes()), first_words::<1>(&high.to_le_bytes()), scales, factor)
        }
    };
    Packed { low, high, scales, block_scales }
}

/// Group `i` of a block whose codes are points.
#[inline(always)]
pub fn read_lattice_group(lattice: Lattice, block: &[u8], i: usize) -> LatticeGroup {
    // The group's own among entries of `size` bytes that start at `at`.
    let own = |at: usize, size: usize| number(&block[at + size * i..][..size]);
    let (low, high, scales) = match lattice {
        Lattice::Iq2Xxs => (own(2, 8) & 0xffff_ffff, 0, own(2, 8) >> 32),
        Lattice::Iq2Xs => (own(2, 8), 0, own(66, 1)),
        Lattice::Iq2S => (own(2, 4), own(34, 4), own(74, 1) | own(66, 1) << 8),
        Lattice::Iq1S => (own(2, 4), 0, own(34, 2)),
        Lattice::Iq1M => (own(0, 4), own(32, 2), number(&block[48..56]) >> (i / 2 * 16 + i % 2 * 6) & 63),
    };
    LatticeGroup { low, high: high as u32, scales: scales as u32 }
}

/// The bits of such a block's f16 factor. IQ1_M keeps them in the top nibbles of the four half words that hold its steps.
#[inline(always)]
pub fn lattice_factor(lattice: Lattice, block: &[u8]) -> u16 {
    u16::from_le_bytes(match lattice {
        Lattice::Iq1M => [block[49] >> 4 | block[51] & 0xf0, block[53] >> 4 | block[55] & 0xf0],
        _ => [block[0], block[1]],
    })
}

#[inline(always)]
fn first_words<const COUNT: usize>(bytes: &[u8]) -> [u32; 8] {
    let words = &bytes.as_chunks().0[..COUNT];
    from_fn(|at| words.get(at).map_or(0, |&word| u32::from_le_bytes(word)))
}

/// Group `i`'s plane, where several groups share a run of 32 bytes and each has `BITS` of every byte.
#[inline(always)]
fn striped<const BITS: usize>(runs: &[u8], i: usize) -> [u32; 8] {
    let (run, shift) = (first_words::<8>(&runs[i * BITS / 8 * GROUP..]), i * BITS % 8);
    plane::<BITS>(run.map(|word| word >> shift & (((1 << BITS) - 1) * 0x0101_0101)))
}

/// The plane of a word whose bit `j` is weight `j`'s.
#[inline(always)]
fn bit_plane(bits: u32) -> [u32; 8] {
    plane::<1>(from_fn(|word| ((bits >> (4 * word) & 15) * 0x0020_4081) & 0x0101_0101))
}

/// Packs 32 fields, given as one byte each, into a plane's words.
#[inline(always)]
fn plane<const BITS: usize>(fields: [u32; 8]) -> [u32; 8] {
    let mut plane = [0; 8];
    for (word, fields) in fields.into_iter().enumerate() {
        plane[word % BITS] |= fields << (word / BITS * BITS);
    }
    plane
}
