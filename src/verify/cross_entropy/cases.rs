//! Losses of rows that start at any address, some of them without a target.

use super::reference;
use crate::ops::cross_entropy::cross_entropy;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result, Tensor};

/// Keeps the gradients of a large vocabulary above f16's subnormal numbers.
const SCALE: f32 = 96.0;

type Problem = ([usize; 2], Option<f32>);

pub fn cases(suite: Suite) -> Vec<Case> {
    let small = [([3, 45], Some(5.0)), ([2, 3], None)];
    let large = [([64, 49_152], None), ([33, 50_257], None), ([32, 151_936], None), ([16, 262_144], Some(30.0))];
    let draw = |random: &mut Random| {
        let most = random.pick(&[20, 600, 20_000]);
        ([random.range(1..7), random.range(2..most)], random.flip().then_some(8.0))
    };
    suite.float_cases("cross_entropy", &small, &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, ([rows, vocabulary], soft_cap): Problem) -> Result<()> {
    let (logits, values) = check.normal(dtype, &[rows, vocabulary], 2.0)?;
    let (logits, targets) = (check.relaid(&logits, 3)?, check.indices(rows, vocabulary));
    let of_row = |(logits, &target)| reference::cross_entropy(logits, target as usize, soft_cap.map(f64::from));
    let (expected, gradients): (Vec<_>, Vec<_>) = values.chunks(vocabulary).zip(&targets).map(of_row).unzip();
    let scales = Vec::from_iter((0..rows).map(|row| SCALE * [1.0, -0.75, 1.25][row % 3]));
    let scaled =
        gradients.iter().zip(&scales).flat_map(|(row, &scale)| row.iter().map(move |of| of * f64::from(scale)));
    let (gradients, scales) = (Vec::from_iter(scaled), Tensor::from_slice(check.device, &[rows], &scales)?);

    let targets = Tensor::from_slice(check.device, &[rows], &targets)?;
    for (scale, left_behind, allowed) in [(None, &values, 0.0), (Some(&scales), &gradients, tolerance(dtype))] {
        let losses = check.poisoned(DType::F32, &[rows])?;
        cross_entropy(&logits, &targets, soft_cap, scale, &losses)?;
        check.close("the losses", &losses, &expected, tolerance(DType::F32))?;
        check.close("what is in the logits' place", &logits, left_behind, allowed)?;
    }
    Ok(())
}
