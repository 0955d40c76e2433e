//! The types of one and two bits a weight, in which a group is four points of a lattice, with eight codes each.
//!
//! A point is an index into the type's grid. The IQ2 grids hold magnitudes, and each weight has a sign. The IQ1 grid is
//! ternary, and a whole point is raised or lowered by an eighth of its step. The planes keep a file's bits in a file's
//! order, because giving the signs and the indices planes of their own would take up to a fifth more memory.

use std::array::from_fn;

use super::tables::{IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID};

/// Where a group keeps its bits, from the lowest up. The low plane has the low byte of each index, unless stated.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lattice {
    /// Scales: seven signs for each point, and a step of 4 bits.
    Iq2Xxs,
    /// Low: an index of 9 bits and seven signs for each point. Scales: a step of 4 bits for each half.
    Iq2Xs,
    /// High: the signs. Scales: a step of 4 bits for each half, and 2 more bits of each index.
    Iq2S,
    /// Scales: 3 more bits of each index, a step of 3 bits, and whether all the points are lowered.
    Iq1S,
    /// High: for each point, 3 more bits of its index and whether it is lowered. Scales: a step of 3 bits for each half.
    Iq1M,
}

use Lattice::*;

/// A group's entries in the planes.
#[derive(Clone, Copy)]
pub struct LatticeGroup {
    pub low: u64,
    pub high: u32,
    pub scales: u32,
}

/// A group's points as the grid has them, and a byte for each that changes it. In a ternary type that byte is added to
/// each of the point's codes. In the others, its bits are their signs.
pub struct Points {
    pub codes: [[i8; 8]; 4],
    pub changes: u32,
}

impl Lattice {
    #[inline(always)]
    pub const fn grid(self) -> &'static [[i8; 8]] {
        match self {
            Iq2Xxs => &IQ2_XXS_GRID,
            Iq2Xs => &IQ2_XS_GRID,
            Iq2S => &IQ2_S_GRID,
            Iq1S | Iq1M => &IQ1_GRID,
        }
    }

    #[inline(always)]
    pub const fn is_ternary(self) -> bool {
        matches!(self, Iq1S | Iq1M)
    }

    /// Whether each half of a group has its own scale.
    #[inline(always)]
    pub const fn halves_differ(self) -> bool {
        matches!(self, Iq2Xs | Iq2S | Iq1M)
    }

    /// What a group takes in the plane of scales.
    #[inline(always)]
    pub const fn scale_bytes(self) -> usize {
        match self {
            Iq2Xs | Iq1M => 1,
            Iq2S | Iq1S => 2,
            Iq2Xxs => 4,
        }
    }

    /// What the block's factor is multiplied by, for one half of the group with this entry in the plane of scales.
    #[inline(always)]
    pub fn scale(self, scales: u32, half: usize) -> f32 {
        let step = match self {
            Iq2Xxs => scales >> 28,
            Iq2Xs | Iq2S => scales >> (4 * half) & 15,
            Iq1S => scales >> 12 & 7,
            Iq1M => scales >> (3 * half) & 7,
        };
        0.125 + 0.25 * step as f32
    }

    #[inline(always)]
    pub fn points(self, LatticeGroup { low, high, scales }: LatticeGroup) -> Points {
        let mut codes = [[0; 8]; 4];
        for (point, codes) in codes.iter_mut().enumerate() {
            let byte = (low >> (8 * point) & 255) as u32;
            let index = match self {
                Iq2Xxs => byte,
                Iq2Xs => (low >> (16 * point) & 511) as u32,
                Iq2S => byte | (scales >> (8 + 2 * point) & 3) << 8,
                Iq1S => byte | (scales >> (3 * point) & 7) << 8,
                Iq1M => byte | (high >> (4 * point) & 7) << 8,
            };
            *codes = self.grid()[index as usize];
        }
        let changes = match self {
            Iq2Xxs => even_signs(scales),
            Iq2Xs => with_eighth_signs(u32::from_le_bytes(from_fn(|point| (low >> (16 * point + 9) & 127) as u8))),
            Iq2S => high,
            Iq1S => (!scales >> 15 & 1) * 0x0202_0202,
            Iq1M => u32::from_le_bytes(from_fn(|point| (!high >> (4 * point + 2) & 2) as u8)),
        };
        Points { codes, changes }
    }

    /// A group's codes.
    #[inline(always)]
    pub fn codes(self, group: LatticeGroup) -> [i8; 32] {
        let Points { codes, changes } = self.points(group);
        from_fn(|at| match self.is_ternary() {
            true => codes[at / 8][at % 8] + changes.to_le_bytes()[at / 8].cast_signed(),
            false => codes[at / 8][at % 8] * (1 - 2 * (changes >> at & 1) as i8),
        })
    }
}

/// Expands a word's low 28 bits, which are seven signs for each eight weights, to 32 signs.
#[inline(always)]
pub fn even_signs(word: u32) -> u32 {
    with_eighth_signs(word & 0x7f | word << 1 & 0x7f00 | word << 2 & 0x7f_0000 | word << 3 & 0x7f00_0000)
}

/// Adds the eighth sign to each byte's seven. It is whichever makes the number of negative weights even.
#[inline(always)]
fn with_eighth_signs(sevens: u32) -> u32 {
    let parities = [4, 2, 1].into_iter().fold(sevens, |bits, shift| bits ^ bits << shift);
    sevens | parities & 0x8080_8080
}

/// A little-endian number of 0, 1, 2, 4 or 8 bytes.
#[inline(always)]
pub fn number(bytes: &[u8]) -> u64 {
    match *bytes {
        [] => 0,
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => u64::from_le_bytes(bytes.try_into().expect("an entry of a plane has one of these sizes")),
    }
}
