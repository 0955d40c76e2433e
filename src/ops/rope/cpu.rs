//! RoPE on the CPU. A row is one head of one token.

use super::normed::{Backward, Forward, NormedRope};
use crate::Tensor;
use crate::ops::column_sum;
use crate::ops::rms_norm::cpu::{factors, normalise, pull_back};
use crate::runtime::Host;

struct Prepared {
    /// Each token's row of the table.
    angles: Vec<Vec<f32>>,
    norms: Option<[Vec<f32>; 2]>,
    heads: usize,
    query_heads: usize,
}

impl Prepared {
    fn new(rope: NormedRope, heads: &Tensor, host: &Host) -> Self {
        let (table, positions) = (host.rows(rope.table), host.elements::<u32>(rope.positions));
        let angles = |&position: &u32| match table.count.checked_sub(1) {
            Some(last) => table.get(last.min(position as usize)),
            None => Vec::new(),
        };
        Self {
            angles: positions.iter().map(angles).collect(),
            norms: rope.norms.map(|(query, key)| [query, key].map(|weight| factors(host, weight, rope.norm_offset))),
            heads: heads.shape()[1],
            query_heads: rope.query_heads,
        }
    }

    fn norm(&self, row: usize) -> Option<&[f32]> {
        Some(&self.norms.as_ref()?[usize::from(row % self.heads >= self.query_heads)])
    }

    /// `direction` is 1, or -1 for the inverse rotation.
    fn turn(&self, row: usize, values: &mut [f32], direction: f32) {
        let angles = &self.angles[row / self.heads];
        let ((cosines, sines), (low, high)) =
            (angles.split_at(angles.len() / 2), values.split_at_mut(angles.len() / 2));
        for ((low, high), (cosine, sine)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
            let sine = sine * direction;
            (*low, *high) = (*low * cosine - *high * sine, *high * cosine + *low * sine);
        }
    }
}

pub(super) fn forward(op: &Forward, host: &Host) {
    let (prepared, x) = (Prepared::new(op.rope, op.out, host), host.rows(op.x));
    host.write_rows(op.out, |row, values| {
        x.read(row, values);
        if let Some(weight) = prepared.norm(row) {
            normalise(values, weight, op.rope.eps);
        }
        prepared.turn(row, values, 1.0);
    });
}

pub(super) fn backward(op: &Backward, host: &Host) {
    let prepared = Prepared::new(op.rope, op.gradient, host);
    let (x, gradient) = (op.x.map(|x| host.rows(x)), host.rows(op.out_gradient));
    if let Some((x, (of_query_norm, of_key_norm))) = x.zip(op.norm_gradients) {
        let Prepared { heads, query_heads, .. } = prepared;
        for (sums, first, count) in [(of_query_norm, 0, query_heads), (of_key_norm, query_heads, heads - query_heads)] {
            column_sum::add_on_cpu(host, prepared.angles.len() * count, sums, |index, terms| {
                let row = index / count * heads + first + index % count;
                let mut turned_back = gradient.get(row);
                prepared.turn(row, &mut turned_back, -1.0);
                x.read(row, terms);
                normalise(terms, &turned_back, op.rope.eps);
            });
        }
    }
    host.write_rows(op.gradient, |row, values| {
        gradient.read(row, values);
        prepared.turn(row, values, -1.0);
        if let Some((x, weight)) = x.zip(prepared.norm(row)) {
            pull_back(values, &x.get(row), weight, op.rope.eps);
        }
    });
}
