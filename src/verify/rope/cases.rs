//! Whole and partial rotations, with and without norms, of heads that lie in a wider buffer.

use super::reference::turn;
use crate::ops::rope::{NormedRope, Rope};
use crate::random::Random;
use crate::verify::rms_norm::reference as norm;
use crate::verify::{Case, Check, Suite, added, tolerance};
use crate::{DType, Result, Tensor};

/// Large enough to show in every type.
const EPS: f32 = 0.25;
const NORM_OFFSET: f32 = 0.5;
const POSITIONS: usize = 37;

#[derive(Clone, Copy, Debug)]
struct Problem {
    tokens: usize,
    /// Of queries and of keys.
    heads: [usize; 2],
    size: usize,
    rotated: usize,
    norms: bool,
}

pub fn cases(suite: Suite) -> Vec<Case> {
    let small = [
        Problem { tokens: 5, heads: [3, 1], size: 32, rotated: 32, norms: false },
        Problem { tokens: 3, heads: [2, 1], size: 80, rotated: 48, norms: true },
        Problem { tokens: 2, heads: [0, 2], size: 32, rotated: 0, norms: true },
    ];
    let large = [
        Problem { tokens: 2048, heads: [16, 8], size: 128, rotated: 128, norms: true },
        Problem { tokens: 4096, heads: [9, 3], size: 64, rotated: 64, norms: false },
        Problem { tokens: 512, heads: [16, 2], size: 256, rotated: 64, norms: true },
        Problem { tokens: 512, heads: [8, 1], size: 512, rotated: 512, norms: true },
    ];
    let draw = |random: &mut Random| {
        let lanes = random.pick(&[1, 2, 3, 4, 6, 8, 16, 17, 32]);
        let (tokens, heads) = (random.range(1..30), [random.range(1..5), random.range(0..3)]);
        Problem { tokens, heads, size: 16 * lanes, rotated: 16 * random.range(1..lanes + 1), norms: random.flip() }
    };
    suite.float_cases("rope", &small, &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, problem: Problem) -> Result<()> {
    let Problem { tokens, heads: [query_heads, key_heads], size, rotated, norms } = problem;
    let heads = query_heads + key_heads;
    let (table, angles) = check.normal(DType::F32, &[POSITIONS, rotated], 0.7)?;
    let positions = check.indices(tokens, POSITIONS);
    let (x, x_values) = check.normal_slice(dtype, &[tokens, heads * size], 2.0)?;
    let (gradient, gradients) = check.normal_slice(dtype, &[tokens, heads, size], 1.0)?;
    let mut pair = || Ok::<_, crate::Error>([check.normal(dtype, &[size], 1.0)?, check.normal(dtype, &[size], 1.0)?]);
    let (weights, mut sums) = (pair()?, pair()?);

    let (mut expected, mut expected_gradient) = (Vec::new(), Vec::new());
    for (row, (x, gradient)) in x_values.chunks(size).zip(gradients.chunks(size)).enumerate() {
        let angles = &angles[(positions[row / heads] as usize).min(POSITIONS - 1) * rotated..][..rotated];
        let (kind, turned_back) = (usize::from(row % heads >= query_heads), turn(gradient, angles, -1.0));
        if norms {
            let factors = added(&weights[kind].1, &vec![NORM_OFFSET.into(); size]);
            let (of_x, of_weight) = norm::backward(x, &factors, EPS.into(), &turned_back);
            expected.extend(turn(&norm::forward(x, &factors, EPS.into()), angles, 1.0));
            expected_gradient.extend(of_x);
            sums[kind].1 = added(&sums[kind].1, &of_weight);
        } else {
            expected.extend(turn(x, angles, 1.0));
            expected_gradient.extend(turned_back);
        }
    }

    let (x, positions) = (x.unflatten(1, size)?, Tensor::from_slice(check.device, &[tokens], &positions)?);
    let norms = norms.then_some((&weights[0].0, &weights[1].0));
    let rope =
        NormedRope { table: &table, positions: &positions, query_heads, norms, norm_offset: NORM_OFFSET, eps: EPS };
    let out = check.poisoned(dtype, x.shape())?;
    rope.forward(&x, &out)?;
    check.close("out", &out, &expected, tolerance(dtype))?;
    if norms.is_none() {
        let rope = Rope::new(&table, &positions);
        let (out, x_gradient) = (check.poisoned(dtype, x.shape())?, check.poisoned(dtype, x.shape())?);
        rope.run(&x, &out)?;
        check.close("out, with all heads alike", &out, &expected, tolerance(dtype))?;
        rope.backward(&gradient, &x_gradient)?;
        check.close("x's gradient, out of place", &x_gradient, &expected_gradient, tolerance(dtype))?;
    }
    rope.backward(&x, &gradient, norms.map(|_| (&sums[0].0, &sums[1].0)))?;
    check.close("x's gradient", &gradient, &expected_gradient, tolerance(dtype))?;
    for (sums, expected) in &sums {
        check.close("a norm's gradient", sums, expected, tolerance(dtype))?;
    }
    rope.forward(&x, &x)?;
    check.close("out, in place", &x, &expected, tolerance(dtype))
}
