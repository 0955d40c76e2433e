//! Convolutions of every width, over spans that are shorter than it and longer than a chunk.

use super::reference;
use crate::ops::convolution::Convolution;
use crate::ops::spans::Spans;
use crate::random::Random;
use crate::verify::{Case, Check, SpanMix, Suite, tolerance};
use crate::{DType, Result};

#[derive(Clone, Copy, Debug)]
struct Problem {
    channels: usize,
    width: usize,
    spans: SpanMix,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let problem = |channels, width, longest, short| Problem { channels, width, spans: SpanMix { longest, short } };
    let draw = |random: &mut Random| {
        let channels = if random.flip() { 8 * random.range(1..8) } else { 520 };
        problem(channels, random.range(1..5), random.range(1..80), random.range(0..6))
    };
    let large =
        [problem(8192, 4, 300, 6), problem(8192, 4, 1024, 0), problem(8192, 4, 1, 64), problem(512, 3, 9000, 2)];
    suite.float_cases("convolution", &[problem(24, 4, 37, 5), problem(8, 2, 3, 3)], &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, Problem { channels, width, spans }: Problem) -> Result<()> {
    let (serving, training) = spans.draw(&mut check.random);
    let shape = [serving.iter().map(|span| span.tokens).sum(), channels];
    let (x, x_values) = check.normal_slice(dtype, &shape, 1.5)?;
    let (weight, weights) = check.normal(dtype, &[channels, width], 0.7)?;
    let (history, mut histories) = check.states(&serving, [width - 1, channels], 1.5)?;

    let out = check.relaid(&check.poisoned(dtype, &shape)?, 8)?;
    Convolution { x: &x, weight: &weight, spans: &Spans::new(check.device, &serving)? }
        .forward(Some(&history), &out)?;
    let (before, mut expected) = ((width - 1) * channels, Vec::new());
    for span in &serving {
        let mut zeros = vec![0.0; before];
        let state = span.state.map_or(&mut zeros[..], |row| &mut histories[row * before..][..before]);
        let inputs = [state, &x_values[expected.len()..][..span.tokens * channels]].concat();
        expected.extend(reference::forward(&inputs, &weights, width));
        state.copy_from_slice(&inputs[span.kept * channels..][..before]);
    }
    check.close("out", &out, &expected, tolerance(dtype))?;
    check.close("the history", &history, &histories, 0.0)?;

    let (out_gradient, of_out) = check.normal_slice(dtype, &shape, 1.0)?;
    let (weight_gradient, mut of_weight) = check.normal(dtype, &[channels, width], 1.0)?;
    let mut of_x = Vec::new();
    for span in &training {
        let own = of_x.len()..of_x.len() + span.tokens * channels;
        let inputs = [&vec![0.0; before], &x_values[own.clone()]].concat();
        of_x.extend(&reference::backward(&inputs, &weights, width, &of_out[own], &mut of_weight)[before..]);
    }
    let convolution = Convolution { x: &x, weight: &weight, spans: &Spans::new(check.device, &training)? };
    let x_gradient = check.poisoned(dtype, &shape)?;
    convolution.backward(&out_gradient, &x_gradient, Some(&weight_gradient))?;
    check.close("x's gradient", &x_gradient, &of_x, tolerance(dtype))?;
    check.close("the weight's gradient", &weight_gradient, &of_weight, tolerance(dtype))
}
