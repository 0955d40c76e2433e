//! Routers with fewer and more experts than a wave has lanes, and many equal logits.

use std::iter::zip;

use rayon::prelude::*;

use super::reference;
use crate::ops::router::{Assignment, Router};
use crate::random::Random;
use crate::verify::{Case, Check, Suite, added, tolerance};
use crate::{DType, Result};

#[derive(Clone, Copy, Debug)]
struct Problem {
    tokens: usize,
    width: usize,
    router: Router,
    /// Whether the experts have scales, and whether they have biases.
    outputs: [bool; 2],
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let problem = |tokens, width, chosen, experts, normalise, shared| Problem {
        tokens,
        width,
        router: Router { experts, chosen, normalise, shared },
        outputs: [false; 2],
    };
    let draw = |random: &mut Random| {
        let (tokens, width, experts) = (random.range(1..30), 8 * random.range(1..80), random.range(2..100));
        let plain = problem(tokens, width, random.range(2..experts.min(9) + 1), experts, random.flip(), random.flip());
        Problem { outputs: [random.flip(), random.flip()], ..plain }
    };
    let small = [
        problem(2, 520, 3, 67, false, true),
        problem(35, 8, 2, 3, true, false),
        Problem { outputs: [true; 2], ..problem(4, 16, 2, 5, true, true) },
        Problem { outputs: [true, false], ..problem(3, 8, 2, 3, false, false) },
    ];
    let large = [
        problem(1024, 2048, 8, 256, true, true),
        problem(1, 2048, 8, 256, true, true),
        problem(300, 1024, 32, 128, false, false),
        Problem { outputs: [false, true], ..problem(300, 2880, 4, 32, true, false) },
        Problem { outputs: [true, false], ..problem(300, 2816, 8, 128, true, false) },
    ];
    suite.float_cases("route", &small, &large, draw, run)
}

/// Each pair's row.
fn check_order(check: &mut Check, assignment: &Assignment, choices: &[usize]) -> Result<Vec<usize>> {
    let mut pairs: Vec<_> = (0..choices.len()).collect();
    pairs.sort_by_key(|&pair| (choices[pair], pair));
    let mut rows = vec![0; pairs.len()];
    pairs.iter().enumerate().for_each(|(row, &pair)| rows[pair] = row);
    let before = |expert| choices.iter().filter(|&&other| other < expert).count();
    for (what, tensor, expected) in [
        ("choices", &assignment.pair_experts, choices.to_vec()),
        ("pairs' rows", &assignment.pair_rows, rows.clone()),
        ("rows' tokens", &assignment.row_tokens, pairs.iter().map(|pair| pair / assignment.chosen).collect()),
        ("rows' experts", &assignment.row_experts, pairs.iter().map(|&pair| choices[pair]).collect()),
        ("offsets", &assignment.offsets, (0..=assignment.experts).map(before).collect()),
    ] {
        let found = tensor.to_vec::<u32>()?.into_iter().map(|index| index as usize);
        check.that(&format!("the {what} are right"), found.eq(expected));
    }
    Ok(rows)
}

fn run(check: &mut Check, dtype: DType, Problem { tokens, width, router, outputs }: Problem) -> Result<()> {
    let (chosen, count) = (router.chosen, router.logits());
    let logits: Vec<_> = (0..tokens * count).map(|_| (check.random.normal() * 4.0).round() / 4.0).collect();
    let mut routing = router.route(&check.tensor(DType::F32, &[tokens, count], &logits)?)?;
    let logits: Vec<_> = logits.chunks(count).collect();
    let choices: Vec<_> = logits.iter().map(|logits| reference::choose(router, logits)).collect();
    let weights: Vec<_> =
        zip(&logits, &choices).map(|(logits, chosen)| reference::weights(router, logits, chosen)).collect();
    let pair_rows = check_order(check, routing.assignment(), &choices.concat())?;

    let (scales, mut scale_values) = check.normal(dtype, &[router.experts], 1.0)?;
    let (scale_gradient, mut of_scales) = check.normal(dtype, &[router.experts], 1.0)?;
    let (biases, mut bias_values) = check.normal(dtype, &[router.experts, width], 1.0)?;
    match outputs[0] {
        true => routing = routing.with_scales(&scales, Some(&scale_gradient)),
        false => scale_values.fill(1.0),
    }
    match outputs[1] {
        true => routing = routing.with_biases(&biases),
        false => bias_values.fill(0.0),
    }
    let scales_of = |token: usize| choices[token].iter().map(|&expert| scale_values[expert]).chain([1.0]);
    let scaled = |token: usize| Vec::from_iter(zip(&weights[token], scales_of(token)).map(|(a, b)| a * b));

    // The shared expert's rows lie below the others.
    let (all, values) = check.normal(dtype, &[tokens * (chosen + 1), width], 1.0)?;
    let (rows, shared) = (all.narrow(0, 0, tokens * chosen)?, all.narrow(0, tokens * chosen, tokens)?);
    let (shared, values) =
        (router.shared.then_some(&shared), Vec::from_iter(values.chunks(width).map(<[f64]>::to_vec)));
    let mut biased = values.clone();
    for (&row, expert) in zip(&pair_rows, choices.concat()) {
        biased[row] = added(&values[row], &bias_values[expert * width..][..width]);
    }
    let rows_of = |token: usize| pair_rows[token * chosen..][..chosen].iter().copied().chain([tokens * chosen + token]);
    let sums = |weights: &[Vec<f64>], values: &[Vec<f64>]| {
        let sum =
            |at: usize| zip(&weights[at / width], rows_of(at / width)).map(move |(weight, row)| (weight, row, at));
        Vec::from_iter(
            (0..tokens * width)
                .map(|at| sum(at).map(|(weight, row, at)| weight * values[row][at % width]).sum::<f64>()),
        )
    };
    let (out, addend) = check.normal(dtype, &[tokens, width], 1.0)?;
    routing.combine(&rows, shared, Some(&out), &out)?;
    check.close(
        "out",
        &out,
        &added(&sums(&Vec::from_iter((0..tokens).map(scaled)), &biased), &addend),
        tolerance(dtype),
    )?;
    routing.assignment().sum(&rows, None, &out)?;
    check.close("the plain sum", &out, &sums(&vec![vec![1.0; chosen]; tokens], &values), tolerance(dtype))?;

    let (gradient, gradients) = check.normal(dtype, &[tokens, width], 1.0)?;
    let (gradients, logit_gradient) =
        (Vec::from_iter(gradients.chunks(width)), check.poisoned(dtype, &[tokens, count])?);
    routing.combine_backward(&gradient, &rows, shared, &logit_gradient)?;
    let slope = |token: usize, row: usize| zip(gradients[token], &biased[row]).map(|(a, b)| a * b).sum::<f64>();
    let of_logits = (0..tokens).into_par_iter().flat_map_iter(|token| {
        let slopes = zip(rows_of(token), scales_of(token)).map(|(row, scale)| scale * slope(token, row));
        reference::logit_gradient(router, logits[token], &choices[token], &Vec::from_iter(slopes))
    });
    check.close("the logits' gradient", &logit_gradient, &of_logits.collect::<Vec<_>>(), tolerance(dtype))?;
    let mut of_rows = values;
    for token in 0..tokens {
        for (weight, row) in zip(scaled(token), rows_of(token)) {
            of_rows[row] = gradients[token].iter().map(|value| weight * value).collect();
        }
        for (&expert, (weight, row)) in zip(&choices[token], zip(&weights[token], rows_of(token))) {
            of_scales[expert] += weight * slope(token, row);
        }
    }
    if outputs[0] {
        check.close("the scales' gradient", &scale_gradient, &of_scales, tolerance(dtype))?;
    }
    check.close("the rows' gradient", &all, &of_rows.concat(), tolerance(dtype))
}
