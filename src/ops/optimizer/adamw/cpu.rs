//! AdamW on the CPU: a chunk for each task, in loops that the compiler vectorises.

use half::bf16;
use rayon::prelude::*;

use super::AdamWState;
use crate::ops::optimizer::OptimizerStep;
use crate::ops::optimizer::rounding::{Float, MomentCodes, Noise};
use crate::ops::optimizer::slices::{part_mut, whole};
use crate::ops::optimizer::table::{BLOCK, CHUNK, Entry};
use crate::params::optimizer::{
    AdamWRates, FIRST_CODES, FIRST_EXPONENTS, FIRST_MOMENT, FIRST_MOMENT_OCTAVES, SECOND_CODES, SECOND_EXPONENTS,
    SECOND_MOMENT, SECOND_MOMENT_OCTAVES,
};
use crate::runtime::Host;
use crate::runtime::host::vectorised;

type FirstCodes = MomentCodes<FIRST_MOMENT_OCTAVES>;
type SecondCodes = MomentCodes<SECOND_MOMENT_OCTAVES>;

/// What the elements of one chunk share.
#[derive(Clone, Copy)]
struct Update {
    rates: AdamWRates,
    clip: f32,
    kept: f32,
    step_size: f32,
    seed: u64,
    first_counter: u64,
}

impl AdamWState {
    pub(in super::super) fn cpu(&self, step: &OptimizerStep, clip: f32, host: &Host) {
        let rates = self.options.rates(step.number);
        let step_size = step.learning_rate * rates.first_correction;
        self.table.entries.par_iter().for_each(|entry| {
            let (kept, first_counter) = (step.kept(&entry.parameter), entry.first_counter);
            let update = Update { rates, clip, kept, step_size, seed: step.seed, first_counter };
            let run = if entry.parameter.is_bf16() { Self::update::<bf16> } else { Self::update::<f32> };
            run(self, host, entry, update);
        });
    }

    fn update<T: Float>(&self, host: &Host, Entry { parameter, .. }: &Entry, update: Update) {
        // SAFETY: no weight overlaps a gradient, or a weight of another task.
        let (weights, gradients) = unsafe {
            (part_mut::<T>(host, &parameter.weight, 0, parameter.weight.len()), whole(host, &parameter.gradient))
        };
        let chunks = weights.par_chunks_mut(CHUNK).zip(gradients.par_chunks(CHUNK)).enumerate();
        chunks.for_each(|(chunk, (weights, gradients))| {
            let update = Update { first_counter: update.first_counter + (chunk * CHUNK) as u64, ..update };
            let (start, count) = (chunk * CHUNK, weights.len());
            if self.options.eight_bit {
                let moments = [[FIRST_CODES, FIRST_EXPONENTS], [SECOND_CODES, SECOND_EXPONENTS]];
                let moments = moments.map(|parts| parts.map(|part| parameter.state_part(part)));
                // SAFETY: a chunk's state starts on a block, and no other chunk has any of its blocks.
                let [first, second] = moments.map(|[codes, exponents]| unsafe {
                    (
                        part_mut(host, codes, start, count),
                        part_mut(host, exponents, start / BLOCK, count.div_ceil(BLOCK)),
                    )
                });
                vectorised(
                    #[inline(always)]
                    || update.eight_bit(weights, gradients, first, second),
                );
            } else {
                let moments = [FIRST_MOMENT, SECOND_MOMENT].map(|part| parameter.state_part(part));
                // SAFETY: no other chunk has this part of the state.
                let [first, second] = moments.map(|moment| unsafe { part_mut(host, moment, start, count) });
                vectorised(
                    #[inline(always)]
                    || update.plain(weights, gradients, first, second),
                );
            }
        });
    }
}

impl Update {
    /// Moves the weight at `at`, and returns its new moments and the noise to round them with.
    #[inline(always)]
    fn element<T: Float>(&self, at: usize, weight: &mut T, gradient: T, first: f32, second: f32) -> (f32, f32, Noise) {
        let AdamWRates { beta1, beta2, epsilon, second_correction, .. } = self.rates;
        let gradient = gradient.widen() * self.clip;
        let first = beta1 * first + (1.0 - beta1) * gradient;
        let second = beta2 * second + (1.0 - beta2) * gradient * gradient;
        let change = self.step_size * first / (second.sqrt() * second_correction + epsilon);
        let noise = Noise::draw(self.seed, self.first_counter.wrapping_add(at as u64));
        *weight = T::round_randomly(self.kept * weight.widen() - change, noise.weight());
        (first, second, noise)
    }

    #[inline(always)]
    fn plain<T: Float>(&self, weights: &mut [T], gradients: &[T], firsts: &mut [T], seconds: &mut [T]) {
        let elements = weights.iter_mut().zip(gradients).zip(firsts.iter_mut().zip(seconds));
        for (at, ((weight, &gradient), (first, second))) in elements.enumerate() {
            let (new_first, new_second, noise) = self.element(at, weight, gradient, first.widen(), second.widen());
            *first = T::round_randomly(new_first, noise.first());
            *second = T::round_randomly(new_second, noise.second());
        }
    }

    #[inline(always)]
    fn eight_bit<T: Float>(
        &self,
        weights: &mut [T],
        gradients: &[T],
        (first_codes, first_exponents): (&mut [u8], &mut [u8]),
        (second_codes, second_exponents): (&mut [u8], &mut [u8]),
    ) {
        let (mut first, mut second, mut noise) = ([0.0; BLOCK], [0.0; BLOCK], [Noise::default(); BLOCK]);
        for (block, weights) in weights.chunks_mut(BLOCK).enumerate() {
            let (start, count) = (block * BLOCK, weights.len());
            let gradients = &gradients[start..][..count];
            let (first_codes, second_codes) = (&mut first_codes[start..][..count], &mut second_codes[start..][..count]);
            let (first_exponent, second_exponent) = (first_exponents[block], second_exponents[block]);
            for at in 0..count {
                let old_first = FirstCodes::decode(first_codes[at], first_exponent);
                let old_second = SecondCodes::decode(second_codes[at], second_exponent);
                (first[at], second[at], noise[at]) =
                    self.element(start + at, &mut weights[at], gradients[at], old_first, old_second);
            }
            // The update divides by the second moment. So one that is tiny compared with an outlier in its block is
            // rounded up to the lowest code, and not down to zero.
            let least = |at: usize| u32::from(second[at] != 0.0 || first[at] != 0.0);
            first_exponents[block] = FirstCodes::encode(&first[..count], |at| noise[at].first(), |_| 0, first_codes);
            second_exponents[block] =
                SecondCodes::encode(&second[..count], |at| noise[at].second(), least, second_codes);
        }
    }
}
