//! Each draw must be the token whose stretch of the reference's cumulative distribution holds the uniform number.

use rayon::prelude::*;

use super::reference::{distribution, running_sums};
use crate::ops::sample::{Draw, Sample, Sampling};
use crate::random::Random;
use crate::verify::{Case, Check, Suite};
use crate::{DType, Result};

/// How far from its token's stretch the uniform number may lie.
const TOLERANCE: f64 = 2e-5;

pub fn cases(suite: Suite) -> Vec<Case> {
    // Logits that were rounded to bf16 have many ties.
    let problems = match suite {
        Suite::Small => vec![(4, 700, DType::BF16)],
        Suite::Large => vec![(48, 151_936, DType::F32), (32, 262_144, DType::BF16), (16, 300_001, DType::F32)],
        Suite::Random(seed) => {
            let mut random = Random::new(seed);
            let problem = |longest| (12, random.range(1..longest), random.pick(&[DType::F32, DType::BF16]));
            [300, 20_000].map(problem).into()
        }
    };
    let case = |(rows, vocabulary, rounding)| {
        let name = format!("sample {rows} rows of {vocabulary} rounded to {rounding}");
        Case::new(name, move |check| draw(check, rows, vocabulary, rounding))
    };
    problems.into_iter().map(case).collect()
}

/// The first rows take each way through the kernel; the rest are random.
fn random_draw(random: &mut Random, row: usize, vocabulary: usize) -> Draw {
    let uniform = random.range(0..1 << 24) as f32 / (1 << 24) as f32;
    let recent = (0..vocabulary.min(500)).map(|_| random.range(0..vocabulary + 2) as u32).collect();
    let plain = Sampling::default();
    let settings = match row {
        0 => plain,
        1 => Sampling { temperature: 0.0, repeat_penalty: 1.3, ..plain },
        2 => Sampling { top_k: 0, min_p: 0.0, temperature: 1.5, ..plain },
        3 => Sampling { top_k: 300, top_p: 1.0, frequency_penalty: 0.3, presence_penalty: -0.7, ..plain },
        _ => Sampling {
            repeat_penalty: random.pick(&[1.0, 1.1, 0.7]),
            frequency_penalty: random.pick(&[0.0, 0.3]),
            presence_penalty: random.pick(&[0.0, -1.7]),
            top_k: random.pick(&[0, 0, 1, 20, 200, 256, 257, 5000]),
            top_p: random.pick(&[1.0, 0.99, 0.6, 0.0]),
            min_p: random.pick(&[0.0, 0.0, 0.001, 0.2]),
            temperature: random.pick(&[0.3, 1.0, 4.0]),
        },
    };
    Draw { settings, uniform, recent }
}

fn draw(check: &mut Check, rows: usize, vocabulary: usize, rounding: DType) -> Result<()> {
    let (_, values) = check.normal(rounding, &[rows, vocabulary], 3.0)?;
    let logits = check.relaid(&check.tensor(DType::F32, &[rows, vocabulary], &values)?, 1)?;
    let draws: Vec<_> = (0..rows).map(|row| random_draw(&mut check.random, row, vocabulary)).collect();
    let tokens = check.poisoned(DType::U32, &[rows])?;
    Sample::new(&logits, &draws).run(&tokens)?;

    let found = tokens.to_vec::<u32>()?;
    let expected_of = |((logits, draw), &found): ((&[f64], &Draw), &u32)| {
        let (distribution, uniform) = (distribution(logits, draw), f64::from(draw.uniform));
        let place = |at: f64| running_sums(&distribution).position(|sum| sum > at).unwrap_or(distribution.len() - 1);
        let allowed = &distribution[place(uniform - TOLERANCE)..=place(uniform + TOLERANCE)];
        f64::from(allowed.iter().find(|&&(token, _)| token == found).unwrap_or(&allowed[0]).0)
    };
    let expected: Vec<_> = values.par_chunks(vocabulary).zip(&draws).zip(&found).map(expected_of).collect();
    let found = check.tensor(DType::F32, &[rows], &found.into_iter().map(f64::from).collect::<Vec<_>>())?;
    check.close("the tokens", &found, &expected, 0.0)
}
