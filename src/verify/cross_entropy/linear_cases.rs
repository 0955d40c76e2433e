//! The output head fused with the loss.

use super::reference;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, round_to, tolerance};
use crate::{DType, LinearCrossEntropy, Result, Tensor};

/// The rows, the width, the vocabulary and the rows of a chunk; and the soft cap.
type Problem = ([usize; 4], Option<f32>);

pub fn cases(suite: Suite) -> Vec<Case> {
    let draw = |random: &mut Random| {
        let sizes = [1..40, 1..50, 2..200, 1..30].map(|range| random.range(range));
        (sizes, random.flip().then_some(4.0))
    };
    suite.float_cases("linear_cross_entropy", &[([5, 8, 19, 3], Some(4.0))], &[([300, 64, 5003, 128], None)], draw, run)
}

/// The inputs are eighths from -1 to 1, so that every order of summing gives the same logits.
fn eighths(check: &mut Check, dtype: DType, shape: [usize; 2]) -> Result<(Tensor, Vec<f64>)> {
    let values = Vec::from_iter((0..shape[0] * shape[1]).map(|_| check.random.range(0..17) as f64 / 8.0 - 1.0));
    Ok((check.tensor(dtype, &shape, &values)?, values))
}

fn run(check: &mut Check, dtype: DType, ([rows, width, vocabulary, chunk], soft_cap): Problem) -> Result<()> {
    let (hidden, inputs) = eighths(check, dtype, [rows, width])?;
    // With weights of -1, 0 and 1 the logits are eighths too, which every type holds exactly up to 32.
    let weights = Vec::from_iter(eighths(check, dtype, [vocabulary, width])?.1.iter().map(|value| value.round()));
    let weight = check.tensor(dtype, &[vocabulary, width], &weights)?;
    // Large enough to keep the logits' gradients above f16's subnormal numbers.
    let (loss_gradients, scales) = check.normal(DType::F32, &[rows], 96.0)?;
    let (weight_gradient, mut of_weight) = check.normal(DType::F32, &[vocabulary, width], 1.0)?;
    let targets = check.indices(rows, vocabulary);

    let (mut expected, mut of_hidden) = (Vec::new(), vec![0.0; rows * width]);
    for (row, input) in inputs.chunks(width).enumerate() {
        let logit = |weights: &[f64]| round_to(dtype, weights.iter().zip(input).map(|(a, b)| a * b).sum());
        let logits = Vec::from_iter(weights.chunks(width).map(logit));
        let (loss, of_logits) = reference::cross_entropy(&logits, targets[row] as usize, soft_cap.map(f64::from));
        expected.push(loss);
        for (at, weight) in weights.iter().enumerate() {
            let of_logit = of_logits[at / width] * scales[row];
            of_hidden[row * width + at % width] += of_logit * weight;
            of_weight[at] += of_logit * input[at % width];
        }
    }

    let targets = Tensor::from_slice(check.device, &[rows], &targets)?;
    let head = LinearCrossEntropy::new(&hidden, &weight, &targets).soft_cap(soft_cap).chunk_rows(chunk);
    let (losses, hidden_gradient) = (check.poisoned(DType::F32, &[rows])?, check.poisoned(dtype, &[rows, width])?);
    head.forward_and_backward(&losses, &loss_gradients, &hidden_gradient, Some(&weight_gradient))?;
    check.close("the losses", &losses, &expected, tolerance(DType::F32))?;
    // One unit for the rounding of the logits' gradient, and one for that of the result.
    check.close("the hidden states' gradient", &hidden_gradient, &of_hidden, 2.0 * tolerance(dtype))?;
    check.close("the weight's gradient", &weight_gradient, &of_weight, 2.0 * tolerance(dtype))
}
