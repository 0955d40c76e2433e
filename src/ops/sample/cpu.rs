//! Sampling on the CPU, with the kernel's integer weights. Quickselect takes the place of its histograms.

use std::cmp::Ordering;

use rayon::prelude::*;

use super::Draw;
use crate::Tensor;
use crate::params::sample::SampleRow;
use crate::runtime::Host;
use crate::runtime::host::vectorised;

/// The row is dealt out to this many lanes, whose maxima bound the top k from below.
const LANES: usize = 256;

#[derive(Clone, Copy)]
struct Candidate {
    logit: f32,
    token: u32,
}

pub fn sample(host: &Host, logits: &Tensor, draws: &[Draw], tokens: &Tensor) {
    let (logits, tokens) = (host.rows(logits), host.rows(tokens));
    draws.par_iter().enumerate().for_each(|(row, draw)| {
        let mut values = logits.get(row);
        for penalty in draw.penalties(row, logits.width) {
            let logit = &mut values[penalty.token as usize];
            *logit = (if *logit > 0.0 { *logit / penalty.repeat } else { *logit * penalty.repeat }) - penalty.subtract;
        }
        // SAFETY: `tokens` is contiguous with an element for each row, and each row goes to one task.
        unsafe { tokens.start::<u32>(0).add(row).write(choose(&mut values, draw.row(logits.width))) };
    });
}

fn choose(logits: &mut [f32], row: SampleRow) -> u32 {
    let mut maxima = vectorised(
        #[inline(always)]
        || clean_and_find_maxima(logits),
    );
    maxima.sort_unstable_by(|a, b| b.total_cmp(a));
    let (best, greedy) = (maxima[0], row.inverse_temperature == 0.0);
    let top_k = if greedy { 1 } else { row.top_k as usize };
    let bound = top_k.checked_sub(1).and_then(|index| maxima.get(index).copied()).unwrap_or(f32::NEG_INFINITY);
    let mut candidates = at_least(logits, bound);

    if top_k > 0 {
        candidates.select_nth_unstable_by(top_k - 1, likeliest_first);
        candidates.truncate(top_k);
    }
    let likelihood = |inverse_temperature: f32| {
        move |candidate: &Candidate| {
            let below = if candidate.logit == best { 0.0 } else { (candidate.logit - best) * inverse_temperature };
            (below.exp() * 2f32.powi(31) + 0.5) as u64
        }
    };
    let part_of = |total: u64, fraction: u32| ((u128::from(total) * u128::from(fraction)) >> 32) as u64;
    if row.top_p_fraction != u32::MAX {
        let last = cross(&mut candidates, likelihood(1.0), |total| part_of(total, row.top_p_fraction).max(1));
        candidates.truncate(last + 1);
    }
    if row.log_min_p.is_finite() {
        candidates.retain(|candidate| candidate.logit >= best + row.log_min_p);
    }
    let target = |total| part_of(total, row.draw_fraction) + 1;
    let drawn = cross(&mut candidates, likelihood(row.inverse_temperature), target);
    candidates[drawn].token
}

/// Turns NaN into minus infinity and -0 into +0, and returns each lane's maximum.
#[inline(always)]
fn clean_and_find_maxima(logits: &mut [f32]) -> [f32; LANES] {
    let mut maxima = [f32::NEG_INFINITY; LANES];
    for chunk in logits.chunks_mut(LANES) {
        for (maximum, logit) in maxima.iter_mut().zip(chunk) {
            *logit = if logit.is_nan() { f32::NEG_INFINITY } else { *logit + 0.0 };
            *maximum = if *logit > *maximum { *logit } else { *maximum };
        }
    }
    maxima
}

/// The tokens whose logits reach the bound, in order.
fn at_least(logits: &[f32], bound: f32) -> Vec<Candidate> {
    const CHUNK: usize = 64;
    let mut candidates = Vec::new();
    for (chunk, first) in logits.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
        // Most chunks have none. Unlike `any`, this test has no early exit, and so it is vectorised.
        if chunk.iter().fold(false, |found, &logit| found | (logit >= bound)) {
            let numbered = chunk.iter().zip(first..).map(|(&logit, token)| Candidate { logit, token });
            candidates.extend(numbered.filter(|candidate| candidate.logit >= bound));
        }
    }
    candidates
}

fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Finds the index, in order from the likeliest, at which the running sum of weights reaches
/// `target_of(the sum of all)`. It reorders `candidates` so that the candidate is at that index, with all likelier ones
/// before it.
fn cross(candidates: &mut [Candidate], weigh: impl Fn(&Candidate) -> u64, target_of: impl Fn(u64) -> u64) -> usize {
    let mut target = target_of(candidates.iter().map(&weigh).sum());
    let (mut start, mut end) = (0, candidates.len());
    while end - start > 1 {
        let middle = start.midpoint(end);
        let (likelier, ..) = candidates[start..end].select_nth_unstable_by(middle - start, likeliest_first);
        match likelier.iter().map(&weigh).sum() {
            sum if target <= sum => end = middle,
            sum => (start, target) = (middle, target - sum),
        }
    }
    start
}
