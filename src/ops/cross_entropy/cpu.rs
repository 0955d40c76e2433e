//! The loss on the CPU, with one exponential for each logit.

use std::ops::Add;

use rayon::prelude::*;

use super::CrossEntropy;
use crate::runtime::Host;
use crate::runtime::host::vectorised;
use crate::runtime::maths::{exp, reduce, tanh};

pub(super) fn run(op: &CrossEntropy, host: &Host) {
    let (logits, targets) = (host.rows(op.logits), host.elements::<u32>(op.targets));
    let (soft_cap, loss_gradients) = (op.soft_cap, op.loss_gradients.map(|gradients| host.floats(gradients)));
    let of_row = |(values, slopes): &mut (Vec<f32>, Vec<f32>), (row, &target): (usize, &u32)| {
        let (mut loss, gradient_scale) = (0.0, loss_gradients.as_ref().map(|gradients| gradients[row]));
        if (target as usize) < logits.width {
            logits.read(row, values);
            loss = vectorised(
                #[inline(always)]
                || loss_of(values, slopes, target as usize, soft_cap, gradient_scale),
            );
        } else {
            values.fill(0.0);
        }
        if gradient_scale.is_some() && !values.is_empty() {
            // SAFETY: each row goes to one task.
            unsafe { logits.write(row, values) };
        }
        loss
    };
    let buffers = || (vec![0.0; logits.width], vec![0.0; soft_cap.map_or(0, |_| logits.width)]);
    let losses: Vec<_> =
        targets.par_iter().enumerate().with_min_len(logits.per_task()).map_init(buffers, of_row).collect();
    host.set_floats(op.losses, &losses);
}

/// With a gradient scale, `values` ends as the gradient. `slopes` is a buffer for the soft cap's derivatives, if there
/// is a cap.
#[inline(always)]
fn loss_of(values: &mut [f32], slopes: &mut [f32], target: usize, cap: Option<f32>, scale: Option<f32>) -> f32 {
    // Zero unless a logit is not finite, which the cap or the exponential could hide.
    let fault = reduce(values, 0.0, |logit| 0.0 * logit, f32::add);
    if let Some(cap) = cap {
        for i in 0..values.len().min(slopes.len()) {
            let tanh = tanh(values[i] / cap);
            (values[i], slopes[i]) = (cap * tanh, 1.0 - tanh * tanh);
        }
    }
    let peak = reduce(values, f32::MIN, |z| z, |a, b| if a < b { b } else { a });
    let below_peak = peak - values[target];
    for value in values.iter_mut() {
        *value = exp(*value - peak);
    }
    // In pieces, because one long f32 sum loses the many small terms.
    let mut total = fault;
    for piece in values.chunks(4096) {
        total += reduce(piece, 0.0, |term| term, f32::add);
    }
    if let Some(scale) = scale {
        values[target] -= total;
        for value in values.iter_mut() {
            *value *= scale / total;
        }
        for (value, slope) in values.iter_mut().zip(slopes) {
            *value *= *slope;
        }
    }
    below_peak + total.ln()
}
