//! Stochastic rounding on the CPU, to bf16 and to 8-bit codes, as `hip/optimizer.h` and `hip/adamw.hip` do it.

use half::bf16;

use crate::Element;
use crate::runtime::counter_random::random_bits;

const NAN: u32 = 0x7fc0_0000;

/// One element's random word, of which its weight and its moments each take 16 bits.
#[derive(Clone, Copy, Default)]
pub struct Noise(u32);

impl Noise {
    #[inline(always)]
    pub fn draw(seed: u64, counter: u64) -> Self {
        Self(random_bits(seed, counter))
    }

    #[inline(always)]
    pub fn weight(self) -> u32 {
        self.0 >> 16
    }

    #[inline(always)]
    pub fn first(self) -> u32 {
        self.0 >> 8 & 0xffff
    }

    #[inline(always)]
    pub fn second(self) -> u32 {
        self.0 & 0xffff
    }
}

/// The type of a weight.
pub trait Float: Element {
    fn widen(self) -> f32;

    fn round_randomly(value: f32, noise: u32) -> Self;
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round_randomly(value: f32, _: u32) -> Self {
        value
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn round_randomly(value: f32, noise: u32) -> Self {
        let bits = if value.is_nan() { NAN } else { value.to_bits().wrapping_add(noise) };
        Self::from_bits((bits >> 16) as u16)
    }
}

/// One moment's 8-bit format. A level is an f32's exponent and the top 3 bits of its mantissa. A code counts levels up
/// from its block's lowest exponent, and code 0 is zero. If `OCTAVES` needs only 7 bits of code, the eighth is the
/// sign.
pub struct MomentCodes<const OCTAVES: u32>;

impl<const OCTAVES: u32> MomentCodes<OCTAVES> {
    const SIGN: u32 = 0xff & !(OCTAVES * 8 - 1);

    #[inline(always)]
    pub fn decode(byte: u8, exponent: u8) -> f32 {
        let (code, sign) = (u32::from(byte) & !Self::SIGN, u32::from(byte) & Self::SIGN);
        let magnitude = if code == 0 { 0 } else { (u32::from(exponent) * 8).wrapping_add(code) << 20 };
        f32::from_bits(magnitude | sign << 24)
    }

    /// Fills a block's bytes and returns its exponent. No code falls below its `least`.
    #[inline(always)]
    pub fn encode(values: &[f32], noise: impl Fn(usize) -> u32, least: impl Fn(usize) -> u32, bytes: &mut [u8]) -> u8 {
        let level = |at: usize| values[at].abs().to_bits().min(NAN).wrapping_add(noise(at) << 4) >> 20;
        let highest = (0..values.len()).map(level).fold(0, u32::max);
        let exponent = (highest / 8).saturating_sub(OCTAVES - 1);
        for (at, (byte, value)) in bytes.iter_mut().zip(values).enumerate() {
            let code = level(at).saturating_sub(exponent * 8).max(least(at));
            *byte = (code | value.to_bits() >> 24 & Self::SIGN) as u8;
        }
        exponent as u8
    }
}
