//! The levels that a type's weights can take.

use lanefuse::internal::IQ4_BOOK;

use super::lanes::Lanes;

/// Floats of this size are whole numbers, so adding it rounds. The sum's low bits then hold the number that was added.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub(super) trait Grid: Copy {
    /// The level that is nearest to each lane.
    fn nearest<const COUNT: usize>(self, ratios: Lanes<COUNT>) -> Lanes<COUNT>;

    /// The place of that level among the grid's, from 0 for the lowest.
    fn place<const COUNT: usize>(self, ratios: Lanes<COUNT>) -> Lanes<COUNT>;
}

/// The whole numbers from the first to the second.
#[derive(Clone, Copy)]
pub(super) struct Even(pub(super) f32, pub(super) f32);

impl Grid for Even {
    #[inline(always)]
    fn nearest<const COUNT: usize>(self, ratios: Lanes<COUNT>) -> Lanes<COUNT> {
        (ratios + ROUNDER - ROUNDER).max(Lanes::all(self.0)).min(Lanes::all(self.1))
    }

    #[inline(always)]
    fn place<const COUNT: usize>(self, ratios: Lanes<COUNT>) -> Lanes<COUNT> {
        self.nearest(ratios) - self.0
    }
}

/// The sixteen levels of IQ4_NL, which lie closer together near zero.
#[derive(Clone, Copy)]
pub(super) struct NonLinear;

impl NonLinear {
    /// `start`, plus `gain(lower, upper)` for each two neighbouring levels whose middle a lane is above.
    #[inline(always)]
    fn climb<const COUNT: usize>(ratios: Lanes<COUNT>, start: f32, gain: impl Fn(f32, f32) -> f32) -> Lanes<COUNT> {
        let mut sum = Lanes::all(start);
        for &[lower, upper] in IQ4_BOOK.array_windows() {
            let (lower, upper) = (f32::from(lower), f32::from(upper));
            sum = sum + Lanes::all((lower + upper) / 2.0).if_less(ratios, Lanes::all(gain(lower, upper)), Lanes::ZERO);
        }
        sum
    }
}

impl Grid for NonLinear {
    #[inline(always)]
    fn nearest<const COUNT: usize>(self, ratios: Lanes<COUNT>) -> Lanes<COUNT> {
        Self::climb(ratios, IQ4_BOOK[0].into(), |lower, upper| upper - lower)
    }

    #[inline(always)]
    fn place<const COUNT: usize>(self, ratios: Lanes<COUNT>) -> Lanes<COUNT> {
        Self::climb(ratios, 0.0, |_, _| 1.0)
    }
}

/// A whole number from -128 to 255 as a byte, in two's complement. Unlike a cast, this becomes vector instructions.
#[inline(always)]
pub(super) fn byte(whole: f32) -> u8 {
    (whole + ROUNDER).to_bits() as u8
}
