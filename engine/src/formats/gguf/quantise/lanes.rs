//! A few floats that are worked on together, which the compiler turns into vector instructions.
//!
//! Every lane gets plain IEEE arithmetic, so the results are the same on every processor.

use std::hint::black_box;
use std::ops::{Add, Div, Mul, Sub};

#[derive(Clone, Copy)]
pub(super) struct Lanes<const COUNT: usize>(pub(super) [f32; COUNT]);

impl<const COUNT: usize> Lanes<COUNT> {
    pub(super) const ZERO: Self = Self([0.0; COUNT]);

    #[inline(always)]
    pub(super) fn all(value: f32) -> Self {
        Self([value; COUNT])
    }

    #[inline(always)]
    pub(super) fn map(self, change: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |value, _| change(value))
    }

    #[inline(always)]
    fn zip(mut self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..COUNT {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }

    /// `then` in the lanes where `self` is less than `other`, and `otherwise` in the rest, which include those with a NaN.
    #[inline(always)]
    pub(super) fn if_less(mut self, other: Self, then: Self, otherwise: Self) -> Self {
        for lane in 0..COUNT {
            self.0[lane] = if self.0[lane] < other.0[lane] { then.0[lane] } else { otherwise.0[lane] };
        }
        self
    }

    #[inline(always)]
    pub(super) fn min(self, other: Self) -> Self {
        self.if_less(other, self, other)
    }

    #[inline(always)]
    pub(super) fn max(self, other: Self) -> Self {
        other.if_less(self, self, other)
    }

    /// The same lanes. Put on a loop's sums, it stops the compiler from splitting them into narrower vectors.
    #[inline(always)]
    pub(super) fn kept_whole(self) -> Self {
        black_box(self)
    }

    /// One over each lane, or zero where the lane is zero.
    #[inline(always)]
    pub(super) fn inverse(self) -> Self {
        Self::ZERO.if_less(self.map(f32::abs), Self::all(1.0) / self, Self::ZERO)
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<const COUNT: usize> $operator for Lanes<COUNT> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }

        impl<const COUNT: usize> $operator<f32> for Lanes<COUNT> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self::all(other))
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
