//! Decoding on the CPU. A task takes one group of heads and one split of its keys, and dequantises a page at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::DecodeAttention;
use crate::Tensor;
use crate::ops::kv_cache::PAGE_TOKENS;
use crate::ops::kv_cache::cpu::{Reader, runs};
use crate::runtime::Host;
use crate::runtime::host::{dot, vectorised};
use crate::runtime::maths::{exp, tanh};

/// Fixed, so that the result does not depend on the number of threads.
const SPLIT_TOKENS: usize = 256;

/// One head's attention over one split, before it is divided by `total`.
struct Partial {
    largest: f32,
    total: f32,
    sums: Vec<f32>,
}

pub fn attend(host: &Host, args: &DecodeAttention, out: &Tensor) {
    let (cache, group, queries) = (args.cache, args.group(), host.floats(args.queries));
    let (tables, lengths) = (host.rows(args.page_tables), host.elements::<u32>(args.lengths));
    let starts = args.query_starts.map_or_else(|| (0..=tables.count as u32).collect(), |of| host.elements::<u32>(of));

    let of_group = |(index, queries): (usize, &[f32])| -> Vec<Vec<Partial>> {
        let (query, cache_head) = (index / cache.heads, index % cache.heads);
        let sequence = starts[1..].partition_point(|&end| end as usize <= query).min(tables.count - 1);
        let table = tables.start::<u32>(sequence);
        // SAFETY: the row is dense and lies within the tensor, which the op only reads.
        let pages = unsafe { std::slice::from_raw_parts(table, tables.width) };
        let later_queries = (starts[sequence + 1] as usize).min(out.shape()[0]).saturating_sub(query + 1);
        let length = (lengths[sequence] as usize).min(args.length_limit()).saturating_sub(later_queries).max(1);
        let splits: Vec<_> = runs(length.saturating_sub(args.span())..length, SPLIT_TOKENS).collect();
        let of_split = |tokens| {
            vectorised(
                #[inline(always)]
                || split(args, Reader::new(host, cache, pages), queries, cache_head, tokens),
            )
        };
        splits.into_par_iter().map(of_split).collect()
    };
    let groups: Vec<_> = queries.par_chunks(group * cache.head).enumerate().map(of_group).collect();

    let sinks = args.sinks.map(|sinks| host.floats(sinks));
    host.write_rows(out, |row, out| {
        let partials = groups[row / group].iter().map(|split| &split[row % group]);
        let largest = partials.clone().map(|partial| partial.largest).fold(f32::NEG_INFINITY, f32::max);
        let weight = |partial: &Partial| (partial.largest - largest).exp();
        let of_sink = sinks.as_ref().map_or(0.0, |sinks| (sinks[row % sinks.len()] - largest).exp());
        let total = partials.clone().map(|partial| weight(partial) * partial.total).sum::<f32>() + of_sink;
        out.fill(0.0);
        partials.for_each(|partial| add_weighted(out, &[weight(partial)], &partial.sums));
        out.iter_mut().for_each(|sum| *sum /= total);
    });
}

#[inline(always)]
fn split(
    args: &DecodeAttention,
    mut reader: Reader,
    queries: &[f32],
    cache_head: usize,
    tokens: Range<usize>,
) -> Vec<Partial> {
    let (cache, head) = (args.cache, args.cache.head);
    let mut weights = vec![0.0; args.group() * tokens.len()];
    for run in runs(tokens.clone(), PAGE_TOKENS) {
        let keys = reader.read(&cache.keys, cache_head, run.clone());
        for (query, scores) in queries.chunks(head).zip(weights.chunks_mut(tokens.len())) {
            for (key, score) in keys.chunks(head).zip(&mut scores[run.start - tokens.start..]) {
                *score = dot(query, key) * args.scale;
            }
        }
    }
    if let Some(cap) = args.soft_cap {
        weights.iter_mut().for_each(|score| *score = cap * tanh(*score / cap));
    }

    let softmax = |scores: &mut [f32]| {
        let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        scores.iter_mut().for_each(|score| *score = exp(*score - largest));
        Partial { largest, total: scores.iter().sum(), sums: vec![0.0; head] }
    };
    let mut partials: Vec<_> = weights.chunks_mut(tokens.len()).map(softmax).collect();

    for run in runs(tokens.clone(), PAGE_TOKENS) {
        let values = reader.read(&cache.values, cache_head, run.clone());
        for (partial, weights) in partials.iter_mut().zip(weights.chunks(tokens.len())) {
            add_weighted(&mut partial.sums, &weights[run.start - tokens.start..], values);
        }
    }
    partials
}

/// Adds each of the heads in `values`, times its weight. A head is a multiple of 16 long.
#[inline(always)]
fn add_weighted(sums: &mut [f32], weights: &[f32], values: &[f32]) {
    let pieces = sums.len() / 16;
    for (piece, sums) in sums.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        // A copy stays in registers.
        let mut own = *sums;
        for (value, weight) in values.as_chunks::<16>().0.chunks_exact(pieces).zip(weights) {
            let value = value[piece];
            for lane in 0..16 {
                own[lane] += weight * value[lane];
            }
        }
        *sums = own;
    }
}
