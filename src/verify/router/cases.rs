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
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let problem = |tokens, width, chosen, experts, normalise, shared| Problem {
        tokens,
        width,
        router: Router { experts, chosen, normalise, shared },
    };
    let draw = |random: &mut Random| {
        let (tokens, width, experts) = (random.range(1..30), 8 * random.range(1..80), random.range(2..100));
        problem(tokens, width, random.range(2..experts.min(9) + 1), experts, random.flip(), random.flip())
    };
    let small = [problem(2, 520, 3, 67, false, true), problem(35, 8, 2, 3, true, false)];
    let large = [
        problem(1024, 2048, 8, 256, true, true),
        problem(1, 2048, 8, 256, true, true),
        problem(300, 1024, 32, 128, false, false),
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

fn run(check: &mut Check, dtype: DType, Problem { tokens, width, router }: Problem) -> Result<()> {
    let (chosen, count) = (router.chosen, router.logits());
    let logits: Vec<_> = (0..tokens * count).map(|_| (check.random.normal() * 4.0).round() / 4.0).collect();
    let routing = router.route(&check.tensor(DType::F32, &[tokens, count], &logits)?)?;
    let logits: Vec<_> = logits.chunks(count).collect();
    let choices: Vec<_> = logits.iter().map(|logits| reference::choose(router, logits)).collect();
    let weights: Vec<_> =
        zip(&logits, &choices).map(|(logits, chosen)| reference::weights(router, logits, chosen)).collect();
    let pair_rows = check_order(check, routing.assignment(), &choices.concat())?;

    // The shared expert's rows lie below the others.
    let (all, values) = check.normal(dtype, &[tokens * (chosen + 1), width], 1.0)?;
    let (rows, shared) = (all.narrow(0, 0, tokens * chosen)?, all.narrow(0, tokens * chosen, tokens)?);
    let (shared, values) = (router.shared.then_some(&shared), Vec::from_iter(values.chunks(width)));
    let rows_of = |token: usize| pair_rows[token * chosen..][..chosen].iter().copied().chain([tokens * chosen + token]);
    let sums = |weights: &[Vec<f64>]| {
        let sum =
            |at: usize| zip(&weights[at / width], rows_of(at / width)).map(move |(weight, row)| (weight, row, at));
        Vec::from_iter(
            (0..tokens * width)
                .map(|at| sum(at).map(|(weight, row, at)| weight * values[row][at % width]).sum::<f64>()),
        )
    };
    let (out, addend) = check.normal(dtype, &[tokens, width], 1.0)?;
    routing.combine(&rows, shared, Some(&out), &out)?;
    check.close("out", &out, &added(&sums(&weights), &addend), tolerance(dtype))?;
    routing.assignment().sum(&rows, None, &out)?;
    check.close("the plain sum", &out, &sums(&vec![vec![1.0; chosen]; tokens]), tolerance(dtype))?;

    let (gradient, gradients) = check.normal(dtype, &[tokens, width], 1.0)?;
    let (gradients, logit_gradient) =
        (Vec::from_iter(gradients.chunks(width)), check.poisoned(dtype, &[tokens, count])?);
    routing.combine_backward(&gradient, &rows, shared, &logit_gradient)?;
    let of_logits = (0..tokens).into_par_iter().flat_map_iter(|token| {
        let slope = |row: usize| zip(gradients[token], values[row]).map(|(a, b)| a * b).sum::<f64>();
        reference::logit_gradient(router, logits[token], &choices[token], &Vec::from_iter(rows_of(token).map(slope)))
    });
    check.close("the logits' gradient", &logit_gradient, &of_logits.collect::<Vec<_>>(), tolerance(dtype))?;
    let mut of_rows: Vec<_> = values.iter().map(|row| row.to_vec()).collect();
    for token in 0..tokens {
        for (weight, row) in zip(&weights[token], rows_of(token)) {
            of_rows[row] = gradients[token].iter().map(|value| weight * value).collect();
        }
    }
    check.close("the rows' gradient", &all, &of_rows.concat(), tolerance(dtype))
}
