//! RMSNorm on the CPU. The functions of one row also serve the norms of heads.

use super::{Backward, Forward, RmsNorm, RmsNormLayer};
use crate::Tensor;
use crate::ops::column_sum;
use crate::runtime::Host;
use crate::runtime::host::dot;

pub(super) fn forward(op: &Forward, host: &Host) {
    let RmsNorm { layer: RmsNormLayer { weight, offset, eps }, x } = op.norm;
    let (x, weight, addend) = (host.rows(x), factors(host, weight, offset), op.addend.map(|addend| host.rows(addend)));
    host.write_rows(op.out, |row, values| {
        x.read(row, values);
        normalise(values, &weight, eps);
        if let Some(addend) = addend {
            values.iter_mut().zip(addend.get(row)).for_each(|(value, addend)| *value = (*value + addend) * op.scale);
        }
    });
}

pub(super) fn backward(op: &Backward, host: &Host) {
    let RmsNorm { layer: RmsNormLayer { weight, offset, eps }, x } = op.norm;
    let (x, weight, out_gradient) = (host.rows(x), factors(host, weight, offset), host.rows(op.out_gradient));
    if let Some(sums) = op.weight_gradient {
        column_sum::add_on_cpu(host, x.count, sums, |row, terms| {
            x.read(row, terms);
            normalise(terms, &out_gradient.get(row), eps);
        });
    }
    let addend = op.addend.map(|addend| host.rows(addend));
    host.write_rows(op.x_gradient, |row, gradient| {
        out_gradient.read(row, gradient);
        pull_back(gradient, &x.get(row), &weight, eps);
        if let Some(addend) = addend {
            gradient.iter_mut().zip(addend.get(row)).for_each(|(gradient, addend)| *gradient += addend);
        }
    });
}

/// What a norm multiplies by.
pub fn factors(host: &Host, weight: &Tensor, offset: f32) -> Vec<f32> {
    host.floats(weight).into_iter().map(|weight| offset + weight).collect()
}

fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + eps).sqrt().recip()
}

/// The norm of a row. With the output's gradient in the weight's place, it is the row's part of the weight's gradient.
pub fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = inverse_rms(x, eps);
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
}

/// Turns the gradient of a row's output into that of its input.
pub fn pull_back(gradient: &mut [f32], x: &[f32], weight: &[f32], eps: f32) {
    gradient.iter_mut().zip(weight).for_each(|(gradient, weight)| *gradient *= weight);
    let scale = inverse_rms(x, eps);
    let along_x = dot(gradient, x) / x.len() as f32 * scale * scale;
    gradient.iter_mut().zip(x).for_each(|(gradient, x)| *gradient = (*gradient - x * along_x) * scale);
}
