//! Attention on the CPU: one task for each sequence and head, in blocks of queries, with `gemm` for the products.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::{Add, Range};

use gemm_common::Parallelism;
use rayon::prelude::*;

use super::{Backward, Pass, Sizes};
use crate::runtime::Host;
use crate::runtime::host::{Rows, dot, vectorised};
use crate::runtime::host_matrix::{HostMatmul, HostMatrix};
use crate::runtime::maths::{add, exp, reduce, tanh};
use crate::{Result, Tensor};

/// The queries whose scores are held at once.
const BLOCK: usize = 64;

pub fn run(pass: &Pass, sizes: Sizes, host: &Host) -> Result<()> {
    let totals = [sizes.queries, sizes.keys];
    let starts = pass.args.sequences.map(|packed| packed.starts(host, totals)).transpose()?;
    if let Some([first, .., last] | [first @ last]) = starts.as_deref() {
        clear_padding(pass, host, [0, 1].map(|side| first[side]..last[side]))?;
    }
    let sinks = pass.args.sinks.map_or(vec![f32::NEG_INFINITY; sizes.heads], |sinks| host.floats(sinks));
    let task = |index: usize| {
        let (sequence, key_head) = (index / sizes.key_heads, index % sizes.key_heads);
        let (batch, [queries, keys]) = match &starts {
            Some(starts) => (0, [0, 1].map(|side| starts[sequence][side]..starts[sequence + 1][side])),
            None => (sequence, totals.map(|total| 0..total)),
        };
        Task { pass, sizes, host, sinks: &sinks, batch, key_head, queries, keys }.run()
    };
    let sequences = starts.as_ref().map_or(sizes.batches, |starts| starts.len() - 1);
    let of_sinks: Vec<_> = (0..sequences * sizes.key_heads).into_par_iter().map(task).collect::<Result<_>>()?;
    if let Some(gradient) = pass.backward.and_then(|backward| backward.of_sinks) {
        let mut sums = vec![0.0; sizes.heads];
        of_sinks.concat().chunks(sizes.heads).for_each(|of_sequence| add(&mut sums, of_sequence));
        host.set_floats(gradient, &sums);
    }
    Ok(())
}

/// Zeroes the results of the queries and of the keys that lie outside `covered`.
fn clear_padding(pass: &Pass, host: &Host, covered: [Range<usize>; 2]) -> Result<()> {
    let log_sums = pass.log_sums.map(Tensor::t).transpose()?;
    let results = match pass.backward {
        Some(Backward { gradients, .. }) => gradients.into_iter().zip([0, 1, 1]).collect(),
        None => Vec::from_iter([pass.out].into_iter().chain(&log_sums).map(|result| (result, 0))),
    };
    for (result, side) in results {
        for tokens in [0..covered[side].start, covered[side].end..result.shape()[0]] {
            host.write_rows(&result.narrow(0, tokens.start, tokens.len())?, |_, row| row.fill(0.0));
        }
    }
    Ok(())
}

/// The heads that share a key head. No two tasks have the same row of any tensor that is written.
struct Task<'a> {
    pass: &'a Pass<'a>,
    sizes: Sizes,
    host: &'a Host<'a>,
    /// Minus infinity where there are none.
    sinks: &'a [f32],
    batch: usize,
    key_head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// Some queries of one head, and the keys that any of them sees; both counted within the sequence.
struct QueryBlock {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Task<'_> {
    /// Returns this sequence's part of the gradients of its heads' sinks.
    fn run(&self) -> Result<Vec<f32>> {
        let all_keys = 0..self.keys.len();
        let read = |tensor| self.read(tensor, self.key_head, self.keys.start, &all_keys);
        let (keys, values) = (read(self.pass.args.inputs[1])?, read(self.pass.args.inputs[2])?);
        let group = self.sizes.heads / self.sizes.key_heads;
        let heads = (self.key_head * group..(self.key_head + 1) * group).into_par_iter();
        let (gradients, of_sinks): (Vec<_>, Vec<_>) =
            heads.map(|head| self.head(head, [&keys, &values])).collect::<Result<_>>()?;
        // They are added in order, so that the bits do not depend on the number of threads.
        let sums = gradients.into_iter().reduce(|mut sums, terms| {
            sums.iter_mut().zip(terms).for_each(|(sums, terms)| add(sums, &terms));
            sums
        });
        let outputs = self.pass.backward.iter().flat_map(|backward| &backward.gradients[1..]);
        outputs
            .zip(sums.into_iter().flatten())
            .try_for_each(|(to, values)| self.write(to, self.key_head, self.keys.start, &all_keys, &values))?;
        Ok(of_sinks)
    }

    /// Returns the head's part of the keys' and the values' gradients, which is empty in a forward pass, and of its
    /// sink's.
    fn head(&self, head: usize, inputs: [&[f32]; 2]) -> Result<([Vec<f32>; 2], f32)> {
        let mut of_sink = 0.0;
        let mut gradients = inputs.map(|input| vec![0.0; self.pass.backward.map_or(0, |_| input.len())]);
        for first in (0..self.queries.len()).step_by(BLOCK) {
            let queries = first..self.queries.len().min(first + BLOCK);
            let keys = self.visible(first).start..self.visible(queries.end - 1).end;
            let part = keys.start * self.sizes.head_size..keys.end * self.sizes.head_size;
            let (block, inputs) = (QueryBlock { head, queries, keys }, inputs.map(|all| &all[part.clone()]));
            match self.pass.backward {
                None => self.forward(&block, inputs)?,
                Some(pass) => {
                    let sums = gradients.each_mut().map(|all| &mut all[part.clone()]);
                    of_sink += self.backward(&block, inputs, pass, sums)?;
                }
            }
        }
        Ok((gradients, of_sink))
    }

    fn forward(&self, block: &QueryBlock, [keys, values]: [&[f32]; 2]) -> Result<()> {
        let (size, width) = (self.sizes.head_size, block.keys.len());
        let queries = self.read(self.pass.args.inputs[0], block.head, self.queries.start, &block.queries)?;
        let mut weights = self.scores(block, &queries, keys);
        let (sink, unit) = (self.sinks[block.head] * LOG2_E, self.pass.args.log_sum_unit());
        let mut log_sums = vec![sink * unit; block.queries.len()];
        for (row, log_sum) in weights.chunks_mut(width.max(1)).zip(&mut log_sums) {
            *log_sum = vectorised(
                #[inline(always)]
                || softmax(row, sink) * unit,
            );
        }
        let mut out = vec![0.0; queries.len()];
        add_product(&mut out, HostMatrix::new(&weights, width), HostMatrix::new(values, size), 1.0);
        self.write(self.pass.out, block.head, self.queries.start, &block.queries, &out)?;
        if let Some(to) = self.log_sums(block)? {
            // SAFETY: these elements are this task's own.
            unsafe { self.host.rows(&to).write(0, &log_sums) };
        }
        Ok(())
    }

    /// Returns the block's part of the sink's gradient.
    fn backward(
        &self,
        block: &QueryBlock,
        [keys, values]: [&[f32]; 2],
        pass: Backward,
        sums: [&mut [f32]; 2],
    ) -> Result<f32> {
        let (size, width, [of_keys, of_values]) = (self.sizes.head_size, block.keys.len(), sums);
        let read = |tensor| self.read(tensor, block.head, self.queries.start, &block.queries);
        let (queries, out, out_gradient) =
            (read(self.pass.args.inputs[0])?, read(self.pass.out)?, read(pass.out_gradient)?);
        let mut log_sums = self.host.rows(&self.log_sums(block)?.expect("the backward pass has them")).get(0);
        log_sums.iter_mut().for_each(|log_sum| *log_sum = (*log_sum / self.pass.args.log_sum_unit()).max(f32::MIN));
        let (sink, mut of_sink) = (self.sinks[block.head] * LOG2_E, 0.0);

        let mut weights = self.scores(block, &queries, keys);
        let mut d_scores = vec![0.0; weights.len()];
        add_product(&mut d_scores, HostMatrix::new(&out_gradient, size), HostMatrix::new(values, size).t(), 1.0);
        let rows = weights.chunks_mut(width.max(1)).zip(d_scores.chunks_mut(width.max(1)));
        for (row, (weights, d_scores)) in rows.enumerate() {
            let delta = dot(&out[row * size..][..size], &out_gradient[row * size..][..size]);
            of_sink -= (sink - log_sums[row]).min(0.0).exp2() * delta;
            d_scores.iter_mut().for_each(|d_score| *d_score -= delta);
            if let Some(cap) = self.pass.args.soft_cap {
                let slope = |score: f32| 1.0 - (score / (cap * LOG2_E)).powi(2).min(1.0);
                d_scores.iter_mut().zip(&*weights).for_each(|(d_score, &score)| *d_score *= slope(score));
            }
            vectorised(
                #[inline(always)]
                || exponentiate(weights, log_sums[row]),
            );
            d_scores.iter_mut().zip(&*weights).for_each(|(d_score, weight)| *d_score *= weight);
        }
        let (scale, d_scores) = (self.pass.args.scale_for(size), HostMatrix::new(&d_scores, width));
        add_product(of_values, HostMatrix::new(&weights, width).t(), HostMatrix::new(&out_gradient, size), 1.0);
        add_product(of_keys, d_scores.t(), HostMatrix::new(&queries, size), scale);
        let mut of_queries = vec![0.0; queries.len()];
        add_product(&mut of_queries, d_scores, HostMatrix::new(keys, size), scale);
        self.write(pass.gradients[0], block.head, self.queries.start, &block.queries, &of_queries).map(|()| of_sink)
    }

    /// In units of log2, and minus infinity where masked.
    fn scores(&self, block: &QueryBlock, queries: &[f32], keys: &[f32]) -> Vec<f32> {
        let (size, width) = (self.sizes.head_size, block.keys.len());
        let mut scores = vec![0.0; block.queries.len() * width];
        let scale = self.pass.args.scale_for(size);
        let factor = self.pass.args.soft_cap.map_or(scale * LOG2_E, |cap| scale / cap);
        add_product(&mut scores, HostMatrix::new(queries, size), HostMatrix::new(keys, size).t(), factor);
        if let Some(cap) = self.pass.args.soft_cap {
            scores.iter_mut().for_each(|score| *score = cap * LOG2_E * tanh(*score));
        }
        for (query, row) in block.queries.clone().zip(scores.chunks_mut(width.max(1))) {
            let visible = self.visible(query);
            row[..visible.start - block.keys.start].fill(f32::NEG_INFINITY);
            row[visible.end - block.keys.start..].fill(f32::NEG_INFINITY);
        }
        scores
    }

    fn visible(&self, query: usize) -> Range<usize> {
        let ([back, forward], keys) = (self.pass.args.reach(), self.keys.len());
        let at =
            |offset: usize, less: usize| (query + keys + offset).saturating_sub(self.queries.len() + less).min(keys);
        at(0, back)..at(forward + 1, 0)
    }

    fn log_sums(&self, block: &QueryBlock) -> Result<Option<Tensor>> {
        let of_block = |all: &Tensor| {
            let of_head = all.with_rank(3)?.select(0, self.batch)?.select(0, block.head)?;
            of_head.narrow(0, self.queries.start + block.queries.start, block.queries.len())
        };
        self.pass.log_sums.map(of_block).transpose()
    }

    fn with_rows<R>(
        &self,
        of: &Tensor,
        head: usize,
        start: usize,
        tokens: &Range<usize>,
        work: impl FnOnce(Rows) -> R,
    ) -> Result<R> {
        let matrix =
            of.with_rank(4)?.select(0, self.batch)?.select(1, head)?.narrow(0, start + tokens.start, tokens.len())?;
        Ok(work(self.host.rows(&matrix)))
    }

    fn read(&self, from: &Tensor, head: usize, start: usize, tokens: &Range<usize>) -> Result<Vec<f32>> {
        self.with_rows(from, head, start, tokens, |rows| {
            let mut values = vec![0.0; rows.count * rows.width];
            values.chunks_mut(rows.width).enumerate().for_each(|(row, values)| rows.read(row, values));
            values
        })
    }

    fn write(&self, to: &Tensor, head: usize, start: usize, tokens: &Range<usize>, values: &[f32]) -> Result<()> {
        self.with_rows(to, head, start, tokens, |rows| {
            // SAFETY: these rows are this task's own.
            values.chunks(rows.width).enumerate().for_each(|(row, values)| unsafe { rows.write(row, values) });
        })
    }
}

/// Turns a query's scores into weights, and returns the log of their sum with the sink's. A query that sees no key gets zeros.
#[inline(always)]
fn softmax(scores: &mut [f32], sink: f32) -> f32 {
    let top = reduce(scores, sink.max(f32::MIN), |score| score, |a, b| if a < b { b } else { a });
    exponentiate(scores, top);
    let sum = reduce(scores, 0.0, |weight| weight, f32::add) + (sink - top).exp2();
    let inverse = if sum == 0.0 { 0.0 } else { 1.0 / sum };
    scores.iter_mut().for_each(|weight| *weight *= inverse);
    top + sum.log2()
}

/// Turns scores into `2 ^ (score - reference)`, which is at most 1.
#[inline(always)]
fn exponentiate(scores: &mut [f32], reference: f32) {
    for score in scores {
        let below = (*score - reference) * LN_2;
        *score = if below > 0.0 { 1.0 } else { exp(below) };
    }
}

/// `out += scale * a @ b`, on this thread.
fn add_product(out: &mut [f32], a: HostMatrix, b: HostMatrix, scale: f32) {
    HostMatmul { a, b, scale, threads: Parallelism::None }.add_to(out);
}
