//! Adafactor on the CPU, in the kernels' passes: columns, rows, and the update.

use half::bf16;
use rayon::prelude::*;

use super::{AdafactorState, EPSILON, Matrices};
use crate::ops::optimizer::OptimizerStep;
use crate::ops::optimizer::rounding::{Float, Noise};
use crate::ops::optimizer::slices::{part_mut, whole};
use crate::ops::optimizer::table::{CHUNK, Entry};
use crate::params::optimizer::{COLUMN_MEANS, ROW_MEANS};
use crate::runtime::Host;
use crate::runtime::host::{dot, vectorised};

/// The columns of one task: enough for the processor to prefetch along a row.
const STRIP: usize = 256;

/// How a gradient enters the running means.
#[derive(Clone, Copy)]
struct Averaging {
    clip: f32,
    share: f32,
}

/// What the passes over one batch find. The update is the gradient times its row's and its column's scale.
struct UpdateScales {
    row_scales: Vec<f32>,
    column_scales: Vec<f32>,
    update_squares: f64,
}

impl AdafactorState {
    pub(in super::super) fn cpu(&self, step: &OptimizerStep, clip: f32, host: &Host) {
        let averaging = Averaging { clip, share: self.options.share(step) };
        self.table.entries.par_iter().zip(&self.matrices).for_each(|(entry, &shape)| {
            let run = if entry.parameter.is_bf16() { Self::update::<bf16> } else { Self::update::<f32> };
            run(self, host, step, averaging, entry, shape);
        });
    }

    fn update<T: Float>(
        &self,
        host: &Host,
        step: &OptimizerStep,
        averaging: Averaging,
        entry: &Entry,
        shape: Matrices,
    ) {
        let (Entry { parameter, .. }, Matrices { rows, columns, .. }) = (entry, shape);
        let count = parameter.weight.len();
        // SAFETY: no weight overlaps a gradient, or a weight of another task.
        let (weights, gradients) =
            unsafe { (part_mut::<T>(host, &parameter.weight, 0, count), whole::<T>(host, &parameter.gradient)) };

        let batches = gradients.par_chunks(rows * columns).enumerate().map(|(batch, gradients)| {
            // SAFETY: each batch of each parameter has its own part of the state.
            let (row_means, column_means) = unsafe {
                (
                    (!shape.is_vector).then(|| part_mut(host, parameter.state_part(ROW_MEANS), batch * rows, rows)),
                    part_mut(host, parameter.state_part(COLUMN_MEANS), batch * columns, gradients.len() / rows),
                )
            };
            averaging.factor(gradients, row_means.unwrap_or(&mut [0.0]), column_means)
        });
        let factors: Vec<_> = batches.collect();
        let mean_square = factors.iter().map(|batch| batch.update_squares).sum::<f64>() / count as f64;
        let excess = mean_square.sqrt() as f32 / self.options.clip_threshold;
        let weight_size = self.options.least_weight_rms.map_or(1.0, |least| root_mean_square(weights).max(least));
        let rate = self.options.step_size(step) * weight_size / if excess <= 1.0 { 1.0 } else { excess };
        let (kept, seed) = (step.kept(parameter), step.seed);

        let all_rows = weights.par_chunks_mut(columns).zip(gradients.par_chunks(columns)).enumerate();
        all_rows.with_min_len(CHUNK.div_ceil(columns)).for_each(|(row, (weights, gradients))| {
            let UpdateScales { row_scales, column_scales, .. } = &factors[row / rows];
            let (row_scale, first_counter) =
                (rate * row_scales[row % rows], entry.first_counter + (row * columns) as u64);
            let elements = weights.iter_mut().zip(gradients).zip(column_scales).enumerate();
            vectorised(
                #[inline(always)]
                move || {
                    for (at, ((weight, gradient), column_scale)) in elements {
                        let noise = Noise::draw(seed, first_counter.wrapping_add(at as u64)).weight();
                        let change = gradient.widen() * column_scale * row_scale;
                        *weight = T::round_randomly(kept * weight.widen() - change, noise);
                    }
                },
            );
        });
    }
}

/// The chunks' sums are added in order, so that the bits do not depend on the number of threads.
fn root_mean_square<T: Float>(weights: &[T]) -> f32 {
    let squares = |chunk: &[T]| chunk.iter().map(|weight| f64::from(weight.widen()).powi(2)).sum::<f64>();
    let sums: Vec<_> = weights.par_chunks(CHUNK).map(squares).collect();
    (sums.iter().sum::<f64>() / weights.len() as f64).sqrt() as f32
}

impl Averaging {
    #[inline(always)]
    fn square(self, gradient: impl Float) -> f32 {
        let clipped = gradient.widen() * self.clip;
        clipped * clipped
    }

    fn update_mean(self, mean: &mut f32, squares: f64, count: usize) {
        *mean = (1.0 - self.share) * *mean + self.share * ((squares / count as f64) as f32 + EPSILON);
    }

    /// Updates one batch's means. With a single row, the row's mean cancels out, so a vector may pass any value for it.
    fn factor<T: Float>(self, gradients: &[T], row_means: &mut [f32], column_means: &mut [f32]) -> UpdateScales {
        let (rows, columns) = (row_means.len(), column_means.len());
        column_means.par_chunks_mut(STRIP).enumerate().for_each(|(strip, means)| {
            let mut sums = [0.0; STRIP];
            vectorised(
                #[inline(always)]
                || {
                    for row in gradients.chunks(columns) {
                        let pairs = sums.iter_mut().zip(&row[strip * STRIP..]);
                        pairs.for_each(|(sum, &gradient)| *sum += f64::from(self.square(gradient)));
                    }
                },
            );
            means.iter_mut().zip(sums).for_each(|(mean, squares)| self.update_mean(mean, squares, rows));
        });

        let (ones, inverses) = (vec![1.0; columns], column_means.iter().map(|mean| mean.recip()).collect::<Vec<_>>());
        let of_row = |squares: &mut Vec<f32>, (row, mean): (&[T], &mut f32)| {
            vectorised(
                #[inline(always)]
                || {
                    squares.clear();
                    squares.extend(row.iter().map(|&gradient| self.square(gradient)));
                    self.update_mean(mean, dot(squares, &ones).into(), columns);
                    f64::from(dot(squares, &inverses)) / f64::from(*mean)
                },
            )
        };
        let tasks = gradients.par_chunks(columns).zip(&mut *row_means).with_min_len(CHUNK.div_ceil(columns));
        let scaled_squares: Vec<_> = tasks.map_init(Vec::new, of_row).collect();

        let mean = row_means.iter().copied().map(f64::from).sum::<f64>() / rows as f64;
        UpdateScales {
            row_scales: row_means.iter().map(|&row| (mean / f64::from(row)).sqrt() as f32).collect(),
            column_scales: inverses.iter().map(|inverse| self.clip * inverse.sqrt()).collect(),
            update_squares: mean * scaled_squares.iter().sum::<f64>(),
        }
    }
}
