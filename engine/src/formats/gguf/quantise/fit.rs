//! Finds the steps and offsets that lose least of a block's weights.
//!
//! A group of weights is stored as `step * level - offset`. Each search rounds the weights with some trial steps, solves
//! for the line that suits each trial's levels best, and keeps the one with the least weighted squared error. Several
//! groups are searched at once, one in each lane.

use super::grid::{Even, Grid, byte};
use super::lanes::Lanes;

/// The weights that are fitted at once: a block of a K type, or eight blocks of another.
pub(super) const BATCH: usize = 256;

/// How many levels beyond an end of the grid a trial puts that end of a group's values. Every pair of these is tried.
const OVERHANGS: [f32; 4] = [-0.8, -0.4, 0.0, 0.4];

/// For each group, what its levels stand for: `step * level - offset`.
#[derive(Clone, Copy)]
pub(super) struct Line<const COUNT: usize> {
    pub(super) step: Lanes<COUNT>,
    pub(super) offset: Lanes<COUNT>,
}

impl<const COUNT: usize> Line<COUNT> {
    #[inline(always)]
    pub(super) fn through_zero(step: Lanes<COUNT>) -> Self {
        Self { step, offset: Lanes::ZERO }
    }
}

/// For each group, the line with the least error so far.
pub(super) struct Best<const COUNT: usize> {
    error: Lanes<COUNT>,
    pub(super) line: Line<COUNT>,
}

impl<const COUNT: usize> Best<COUNT> {
    #[inline(always)]
    pub(super) fn new(fallback: Line<COUNT>) -> Self {
        Self { error: Lanes::all(f32::INFINITY), line: fallback }
    }

    /// An error of NaN never wins.
    #[inline(always)]
    pub(super) fn offer(&mut self, error: Lanes<COUNT>, line: Line<COUNT>) {
        self.line.step = error.if_less(self.error, line.step, self.line.step);
        self.line.offset = error.if_less(self.error, line.offset, self.line.offset);
        self.error = error.min(self.error);
    }
}

/// A batch as `COUNT` groups of `SIZE` weights.
pub(super) struct Groups<const SIZE: usize, const COUNT: usize> {
    values: [Lanes<COUNT>; SIZE],
    /// How much each value's error counts: large weights matter more to a model than small ones.
    importance: [Lanes<COUNT>; SIZE],
    lowest: Lanes<COUNT>,
    highest: Lanes<COUNT>,
}

impl<const SIZE: usize, const COUNT: usize> Groups<SIZE, COUNT> {
    #[inline(always)]
    pub(super) fn new(batch: &[f32; BATCH]) -> Self {
        const { assert!(SIZE * COUNT == BATCH) };
        let mut values = [Lanes::ZERO; SIZE];
        for (index, value) in values.iter_mut().enumerate() {
            for group in 0..COUNT {
                value.0[group] = batch[group * SIZE + index];
            }
        }
        let (mut squares, mut lowest, mut highest) = (Lanes::ZERO, values[0], values[0]);
        for &value in &values {
            (squares, lowest, highest) = (squares + value * value, lowest.min(value), highest.max(value));
        }
        let (rms, mut importance) = ((squares / SIZE as f32).map(f32::sqrt), values);
        for value in &mut importance {
            *value = rms + value.map(f32::abs);
        }
        Self { values, importance, lowest, highest }
    }

    /// Each group's value of the largest magnitude.
    #[inline(always)]
    pub(super) fn extreme(&self) -> Lanes<COUNT> {
        (self.lowest + self.highest).if_less(Lanes::ZERO, self.lowest, self.highest)
    }

    /// The best steps without an offset. Each trial puts a group's extreme value at one of `reaches`.
    #[inline(always)]
    pub(super) fn fit_step(&self, grid: impl Grid, reaches: impl IntoIterator<Item = f32>) -> Lanes<COUNT> {
        let (inverse_extreme, mut best) = (self.extreme().inverse(), Best::new(Line::through_zero(Lanes::ZERO)));
        for reach in reaches {
            let (scale, mut level_value, mut level_level) = (inverse_extreme * reach, Lanes::ZERO, Lanes::ZERO);
            for (&value, &importance) in self.values.iter().zip(&self.importance) {
                let level = grid.nearest(value * scale);
                level_value = level_value + importance * level * value;
                level_level = level_level + importance * level * level;
            }
            let (level_value, level_level) = (level_value.kept_whole(), level_level.kept_whole());
            // The error leaves out the values' own squares, which are the same in every trial.
            let step = level_value * level_level.inverse();
            best.offer(Lanes::ZERO - step * level_value, Line::through_zero(step));
        }
        best.line.step
    }

    /// The best lines for levels from 0 to `top`, where level 0 stands for no more than `ceiling`.
    #[inline(always)]
    pub(super) fn fit_line(&self, top: f32, ceiling: f32) -> Line<COUNT> {
        // Values are measured from `base`, which keeps the sums small, and so their differences accurate.
        let base = self.lowest.min(Lanes::all(ceiling));
        let (span, headroom) = (self.highest - base, Lanes::all(ceiling) - base);
        let (mut total, mut value_sum) = (Lanes::ZERO, Lanes::ZERO);
        for (&value, &importance) in self.values.iter().zip(&self.importance) {
            (total, value_sum) = (total + importance, value_sum + importance * (value - base));
        }
        let mut best = Best::new(Line { step: span / top, offset: Lanes::ZERO - base });
        for trial in 0..OVERHANGS.len().pow(2) {
            let (below, above) = (OVERHANGS[trial / OVERHANGS.len()], OVERHANGS[trial % OVERHANGS.len()]);
            let scale = span.inverse() * (top + below + above);
            let (mut level_sum, mut level_level, mut level_value) = (Lanes::ZERO, Lanes::ZERO, Lanes::ZERO);
            for (&value, &importance) in self.values.iter().zip(&self.importance) {
                let level = Even(0.0, top).nearest((value - base) * scale - below);
                level_sum = level_sum + importance * level;
                level_level = level_level + importance * level * level;
                level_value = level_value + importance * level * (value - base);
            }
            let (level_sum, level_level, level_value) =
                (level_sum.kept_whole(), level_level.kept_whole(), level_value.kept_whole());
            let determinant = total * level_level - level_sum * level_sum;
            // What level 0 stands for, from `base`.
            let start = ((level_level * value_sum - level_sum * level_value) / determinant).min(headroom);
            let step = (level_value - start * level_sum) / level_level;
            // As in `fit_step`, without the values' own squares.
            let error = start * (start * total - value_sum * 2.0) - step * step * level_level;
            // Levels that are all alike fix no line.
            let error = (total * level_level * 1e-4).if_less(determinant, error, Lanes::all(f32::INFINITY));
            best.offer(error, Line { step, offset: Lanes::ZERO - base - start });
        }
        best.line
    }

    /// The weighted squared error that is left when each value takes its nearest level.
    #[inline(always)]
    pub(super) fn error(&self, grid: impl Grid, Line { step, offset }: Line<COUNT>) -> Lanes<COUNT> {
        let (scale, mut sum) = (step.inverse(), Lanes::ZERO);
        for (&value, &importance) in self.values.iter().zip(&self.importance) {
            let miss = step * grid.nearest((value + offset) * scale) - (value + offset);
            sum = sum + importance * miss * miss;
        }
        sum.kept_whole()
    }

    /// The place in `grid` of each value's nearest level, in the batch's order.
    #[inline(always)]
    pub(super) fn codes(&self, grid: impl Grid, Line { step, offset }: Line<COUNT>) -> [u8; BATCH] {
        let (scale, mut codes) = (step.inverse(), [0; BATCH]);
        for (index, &value) in self.values.iter().enumerate() {
            let places = grid.place((value + offset) * scale);
            for group in 0..COUNT {
                codes[group * SIZE + index] = byte(places.0[group]);
            }
        }
        codes
    }
}
