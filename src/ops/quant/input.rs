//! A matvec's input on the CPU, rounded to 8 bits, and the sharing of its products among threads.

use std::array::from_fn;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::factors::has_minimums;
use super::types::{GROUP, QuantType};
use crate::runtime::host::vectorised;

/// How many weights a task takes: enough to be worth setting up, yet few enough to stay in the cache if they have to be
/// repacked.
const TASK_WEIGHTS: RangeInclusive<usize> = 1 << 15..=1 << 19;

/// 32 values of a matvec's input, in 8 bits.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct InputGroup {
    pub codes: [i8; GROUP],
    /// For each four codes, the negative of what the weights' bias adds to their products.
    pub corrections: [i32; GROUP / 4],
}

impl InputGroup {
    #[inline(always)]
    fn correct_for(&mut self, bias: u8) {
        for (correction, four) in self.corrections.iter_mut().zip(self.codes.as_chunks::<4>().0) {
            // Taken as the bytes of a word, four codes stay in one lane of a vector.
            let word = i32::from_le_bytes(four.map(i8::cast_unsigned));
            *correction =
                -i32::from(bias) * ((word << 24 >> 24) + (word << 16 >> 24) + (word << 8 >> 24) + (word >> 24));
        }
    }
}

/// Whole rows of a matvec's input, rounded for weights of one type.
pub struct Input {
    pub quant: QuantType,
    pub groups_per_row: usize,
    groups: Vec<InputGroup>,
    scales: Vec<f32>,
    totals: Vec<f32>,
}

/// One row of an [`Input`].
#[derive(Clone, Copy)]
pub struct InputRow<'a> {
    pub groups: &'a [InputGroup],
    /// One for each group.
    pub scales: &'a [f32],
    /// What each of a weight row's minimums is multiplied by, if it has any.
    pub totals: &'a [f32],
}

impl Input {
    pub fn new(quant: QuantType, groups_per_row: usize, values: &[f32]) -> Self {
        let (values, kind) = (values.as_chunks().0, quant.format().scales);
        let mut groups = vec![InputGroup::default(); values.len()];
        let (mut scales, mut totals) = (vec![0.0; values.len()], Vec::new());
        // Fused into one, these loops are vectorised badly.
        vectorised(
            #[inline(always)]
            || {
                for ((group, scale), values) in groups.iter_mut().zip(&mut scales).zip(values) {
                    *scale = round(values, &mut group.codes);
                }
                if quant.format().bias > 0 {
                    groups.iter_mut().for_each(|group| group.correct_for(quant.format().bias));
                }
                if has_minimums(kind) {
                    totals.reserve(groups.len() * kind.per_group());
                    for (group, scale) in groups.iter().zip(&scales) {
                        let sum = |codes: &[i8]| codes.iter().map(|&code| i16::from(code)).sum::<i16>();
                        let (first, second) = (sum(&group.codes[..GROUP / 2]), sum(&group.codes[GROUP / 2..]));
                        match kind.per_group() {
                            1 => totals.push(scale * f32::from(first + second)),
                            _ => totals.extend([scale * f32::from(first), scale * f32::from(second)]),
                        }
                    }
                }
            },
        );
        Self { quant, groups_per_row, groups, scales, totals }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> InputRow<'_> {
        let (groups, kind) = (self.groups_per_row, self.quant.format().scales);
        let totals = if has_minimums(kind) { groups * kind.per_group() } else { 0 };
        InputRow {
            groups: &self.groups[row * groups..][..groups],
            scales: &self.scales[row * groups..][..groups],
            totals: &self.totals[row * totals..][..totals],
        }
    }

    pub fn rows(&self) -> usize {
        self.groups.len() / self.groups_per_row
    }

    /// Returns the sums `[weight row][input row]`. `task(first, rows, sums)` computes those of `rows` weight rows from
    /// `first` on.
    ///
    /// This is guided self-scheduling: each task is a share of the rows that are left. The first tasks read long runs of
    /// memory, and the last are short, so that threads which start late or run slowly still finish together.
    pub fn in_tasks(&self, weight_rows: usize, task: impl Fn(usize, usize, &mut [f32]) + Sync) -> Vec<f32> {
        let columns = self.groups_per_row * GROUP;
        let [fewest_rows, most_rows] =
            [TASK_WEIGHTS.start(), TASK_WEIGHTS.end()].map(|weights| weights.div_ceil(columns));
        let threads = rayon::current_num_threads().min(weight_rows / fewest_rows).max(1);
        let shares = threads + threads / 2;
        let mut sums = vec![0.0; weight_rows * self.rows()];
        let (mut tasks, mut sums_left, mut first) = (Vec::with_capacity(4 * shares), sums.as_mut_slice(), 0);
        while first < weight_rows {
            let left = weight_rows - first;
            let rows = (left / shares).clamp(fewest_rows, most_rows).next_multiple_of(4).min(left);
            let (own, rest) = sums_left.split_at_mut(rows * self.rows());
            // One thread takes each task, so nobody ever waits for this lock.
            tasks.push((first, rows, Mutex::new(own)));
            (sums_left, first) = (rest, first + rows);
        }
        let taken = AtomicUsize::new(0);
        (0..threads).into_par_iter().for_each(|_| {
            while let Some((first, rows, sums)) = tasks.get(taken.fetch_add(1, Ordering::Relaxed)) {
                task(*first, *rows, &mut sums.lock().unwrap());
            }
        });
        sums
    }
}

/// Rounds a group of values to codes from -127 to 127, and returns their scale.
#[inline(always)]
fn round(values: &[f32; GROUP], codes: &mut [i8; GROUP]) -> f32 {
    // Compared as integers, a NaN is the largest, and so reaches the output through the scale.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let inverse = if largest > 2f32.powi(-100) { 127.0 / largest } else { 0.0 };
    // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that integer in the low bits.
    *codes = from_fn(|at| (values[at] * inverse + 12_582_912.0).to_bits() as i8);
    largest / 127.0
}
