//! The convolution on the CPU, a token's channels at a time.

use rayon::prelude::*;

use super::{Backward, Convolution, Forward};
use crate::ops::column_sum;
use crate::params::recurrent::Run;
use crate::runtime::Host;
use crate::runtime::host::{Rows, vectorised};
use crate::runtime::maths::sigmoid;
use crate::{Result, Tensor};

struct Filter<'a> {
    runs: &'a [Run],
    x: Rows<'a>,
    history: Option<Rows<'a>>,
    /// Each channel's weight for the token itself, for the one before, and so on.
    taps: Vec<Vec<f32>>,
}

impl<'a> Filter<'a> {
    fn new(problem: Convolution<'a>, history: Option<&'a Tensor>, host: &'a Host) -> Result<Self> {
        let (weight, width) = (host.floats(&problem.weight.reshape(&[problem.weight.len()])?), problem.width());
        let taps = (0..width).rev().map(|tap| weight.chunks(width).map(|taps| taps[tap]).collect()).collect();
        let history = history.map(|history| host.rows(history));
        Ok(Self { runs: &problem.spans.whole.runs, x: host.rows(problem.x), history, taps })
    }

    fn run_of(&self, token: usize) -> &Run {
        &self.runs[self.runs.partition_point(|run| run.range().end <= token)]
    }

    /// The input that lies `back` places before a token of this run.
    fn input(&self, run: &Run, token: usize, back: usize) -> Vec<f32> {
        match (back.saturating_sub(token - run.range().start), self.history.zip(run.resumed_row())) {
            (0, _) => self.x.get(token - back),
            (before_run, Some((history, row))) => history.get((row + 1) * (self.taps.len() - 1) - before_run),
            _ => vec![0.0; self.x.width],
        }
    }

    #[inline(always)]
    fn sums(&self, token: usize, sums: &mut [f32]) {
        sums.fill(0.0);
        for (back, taps) in self.taps.iter().enumerate() {
            add_products(sums, taps, &self.input(self.run_of(token), token, back));
        }
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
}

pub(super) fn forward(op: &Forward, host: &Host) -> Result<()> {
    let filter = Filter::new(op.problem, op.history, host)?;
    host.write_rows(op.out, |token, sums| {
        vectorised(
            #[inline(always)]
            || {
                filter.sums(token, sums);
                sums.iter_mut().for_each(|sum| *sum *= sigmoid(*sum));
            },
        );
    });
    let Some(history) = op.history.filter(|history| !history.is_empty()) else { return Ok(()) };
    for run in filter.runs {
        let Some(row) = run.row() else { continue };
        let next = run.range().start + run.kept as usize;
        let inputs: Vec<_> = (1..op.problem.width()).rev().flat_map(|back| filter.input(run, next, back)).collect();
        host.set_floats(&history.select(0, row)?, &inputs);
    }
    Ok(())
}

pub(super) fn backward(op: &Backward, host: &Host) -> Result<()> {
    let (filter, channels) = (Filter::new(op.problem, None, host)?, op.problem.channels());
    let mut of_sums = host.floats(op.out_gradient);
    of_sums.par_chunks_mut(channels.max(1)).enumerate().for_each(|(token, gradients)| {
        vectorised(
            #[inline(always)]
            || {
                let mut sums = vec![0.0; channels];
                filter.sums(token, &mut sums);
                for (gradient, sum) in gradients.iter_mut().zip(sums) {
                    let gate = sigmoid(sum);
                    *gradient *= gate + gate * (1.0 - gate) * sum;
                }
            },
        );
    });
    let of_sums = |token: usize| &of_sums[token * channels..][..channels];
    host.write_rows(op.x_gradient, |token, gradients| {
        gradients.fill(0.0);
        for (later, taps) in (token..filter.run_of(token).range().end).zip(&filter.taps) {
            add_products(gradients, taps, of_sums(later));
        }
    });
    let (Some(gradient), width) = (op.flat_weight_gradient()?, op.problem.width()) else { return Ok(()) };
    column_sum::add_on_cpu(host, filter.x.count, &gradient, |token, terms| {
        for back in 0..width {
            let inputs = filter.input(filter.run_of(token), token, back);
            for ((terms, input), of_sum) in terms.chunks_mut(width).zip(inputs).zip(of_sums(token)) {
                terms[width - 1 - back] = input * of_sum;
            }
        }
    });
    Ok(())
}
