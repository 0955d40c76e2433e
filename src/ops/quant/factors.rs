//! The scales and minimums of the planes' groups, as f32.

use half::f16;

use super::lattice::number;
use super::types::Scales;
use crate::runtime::host::widen;

/// One or two values for each group, as `Scales::per_group` says. A type without minimums leaves those empty.
pub struct Factors {
    pub scales: Vec<f32>,
    pub minimums: Vec<f32>,
}

impl Factors {
    /// Zeros for `groups` groups.
    #[inline(always)]
    pub fn new(kind: Scales, groups: usize) -> Self {
        let count = groups * kind.per_group();
        Self { scales: vec![0.0; count], minimums: vec![0.0; if has_minimums(kind) { count } else { 0 }] }
    }

    /// Sets the values from index `first` on. `bytes` and `block_factors` are what some whole blocks have in those two planes.
    #[inline(always)]
    pub fn unpack(&mut self, kind: Scales, first: usize, bytes: &[u8], block_factors: &[u8]) {
        let (scales, minimums) = (&mut self.scales[first..], self.minimums.get_mut(first..).unwrap_or_default());
        let pairs = bytes.as_chunks::<2>().0;
        let half = |bytes: [u8; 2]| f16::from_le_bytes(bytes).to_f32();
        let of_blocks = || block_factors.as_chunks().0.iter().map(|&factor| half(factor));
        let of_both = || block_factors.as_chunks().0.as_chunks().0.iter();
        let of_scales = || of_both().map(|&[factor, _]| half(factor));
        let of_minimums = || of_both().map(|&[_, factor]| -half(factor));
        let signed = |byte: u8| f32::from(byte.cast_signed());
        match kind {
            Scales::Half => widen(as_f16s(bytes), &mut scales[..pairs.len()]),
            Scales::HalfAndMinimum => {
                // Widening is fast only in bulk, so the pairs are parted afterwards.
                let outputs = scales.chunks_mut(64).zip(minimums.chunks_mut(64));
                for (f16s, (scales, minimums)) in as_f16s(bytes).chunks(128).zip(outputs) {
                    let mut both = [[0.0; 2]; 64];
                    widen(f16s, &mut both.as_flattened_mut()[..f16s.len()]);
                    for ((scale, minimum), both) in scales.iter_mut().zip(minimums).zip(&both[..f16s.len() / 2]) {
                        [*scale, *minimum] = *both;
                    }
                }
            }
            Scales::Exponent => scales.iter_mut().zip(bytes).for_each(|(scale, &byte)| *scale = power_of_two(byte)),
            Scales::Byte => by_block::<8, _>(bytes, of_blocks(), signed, scales),
            Scales::TwoBytes => by_block::<16, _>(bytes, of_blocks(), signed, scales),
            Scales::GridByte => by_block::<8, _>(pairs, of_blocks(), |[scale, _]| scale.into(), scales),
            Scales::ByteAndMinimum => {
                by_block::<8, _>(pairs, of_scales(), |pair| (u16::from_le_bytes(pair) & 255).into(), scales);
                by_block::<8, _>(pairs, of_minimums(), |pair| (u16::from_le_bytes(pair) >> 8).into(), minimums);
            }
            Scales::Nibbles => {
                by_block::<16, _>(bytes, of_scales(), |byte| (byte & 15).into(), scales);
                by_block::<16, _>(bytes, of_minimums(), |byte| (byte >> 4).into(), minimums);
            }
            Scales::Nibble => {
                let blocks = scales.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks().0).zip(of_blocks());
                for ((scales, &nibbles), factor) in blocks {
                    for (at, scale) in scales.iter_mut().enumerate() {
                        *scale = factor * (0.25 + 0.5 * (u32::from_le_bytes(nibbles) >> (4 * at) & 15) as f32);
                    }
                }
            }
            Scales::Eighths(lattice) => {
                let (size, parts) = (lattice.scale_bytes(), kind.per_group());
                let blocks = scales.chunks_exact_mut(8 * parts).zip(bytes.chunks_exact(8 * size)).zip(of_blocks());
                for ((scales, entries), factor) in blocks {
                    for (at, scale) in scales.iter_mut().enumerate() {
                        let entry = number(&entries[at / parts * size..][..size]);
                        *scale = factor * lattice.scale(entry as u32, at % parts);
                    }
                }
            }
        }
    }
}

/// Whether the groups have minimums as well as scales.
#[inline(always)]
pub const fn has_minimums(kind: Scales) -> bool {
    matches!(kind, Scales::HalfAndMinimum | Scales::ByteAndMinimum | Scales::Nibbles)
}

/// What a byte of [`Scales::Exponent`] stands for.
#[inline(always)]
pub fn power_of_two(byte: u8) -> f32 {
    f32::from_bits(if byte < 2 { 0x20_0000 << byte } else { u32::from(byte - 1) << 23 })
}

#[inline(always)]
fn as_f16s(bytes: &[u8]) -> &[f16] {
    // SAFETY: any two bytes are an f16.
    let ([], f16s, []) = (unsafe { bytes.align_to::<f16>() }) else { unreachable!("planes are aligned") };
    f16s
}

/// Sets `out` to the value of each entry, times the factor of its block of `COUNT`.
#[inline(always)]
fn by_block<const COUNT: usize, T: Copy>(
    entries: &[T],
    factors: impl Iterator<Item = f32>,
    value: impl Fn(T) -> f32,
    out: &mut [f32],
) {
    for ((out, &entries), factor) in
        out.as_chunks_mut::<COUNT>().0.iter_mut().zip(entries.as_chunks::<COUNT>().0).zip(factors)
    {
        for (out, entry) in out.iter_mut().zip(entries) {
            *out = factor * value(entry);
        }
    }
}
