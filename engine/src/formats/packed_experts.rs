//! Routed experts as gpt-oss's safetensors hold them.
//!
//! The decoder has `[experts, outputs, inputs]` weights and `[experts, outputs]` biases. In the file, the outputs may be in
//! another order, and a weight is either floats of `[experts, inputs, outputs]` or two tensors of bytes in MXFP4.

use std::iter::zip;

use lanefuse::QuantType;
use rayon::prelude::*;

use super::convention::Order;

/// The bytes that hold a block's 32 codes. Its scale takes one more.
const CODE_BYTES: usize = 16;

/// How a file holds one tensor.
#[derive(Clone, Copy)]
pub(crate) struct ExpertPacking {
    /// The order of each expert's outputs.
    pub(crate) outputs: Option<Order>,
}

impl ExpertPacking {
    /// What follows a weight's name in the names of its codes and of its scales.
    pub(super) const MXFP4_ENDINGS: [&str; 2] = ["_blocks", "_scales"];

    /// The file's shape for floats of the decoder's `shape`.
    pub(crate) fn float_shape(shape: &[usize]) -> Vec<usize> {
        shape[..1].iter().chain(shape[1..].iter().rev()).copied().collect()
    }

    /// The shapes of a weight's codes and of its scales in MXFP4.
    pub(super) fn mxfp4_shapes(shape: &[usize]) -> [Vec<usize>; 2] {
        let blocks = vec![shape[0], shape[1], shape[2] / QuantType::MXFP4.block_elements()];
        [[&blocks[..], &[CODE_BYTES]].concat(), blocks]
    }

    /// The file's floats, as the decoder has them in `shape`.
    pub(super) fn read_floats(self, stored: &[u8], shape: &[usize]) -> Vec<u8> {
        transpose(stored, shape[0], &inputs(shape), &self.indices(shape, Order::stored))
    }

    /// The decoder's floats of `shape`, as the file has them.
    pub(crate) fn store_floats(self, bytes: &[u8], shape: &[usize]) -> Vec<u8> {
        transpose(bytes, shape[0], &self.indices(shape, Order::original), &inputs(shape))
    }

    /// The same weights in ggml's blocks. There the scale comes first, and a byte has the codes of weights `i` and `i + 16`,
    /// where the file pairs neighbours.
    pub(super) fn read_mxfp4(self, codes: &[u8], scales: &[u8], shape: &[usize]) -> Vec<u8> {
        let (sources, row_blocks) = (self.indices(shape, Order::stored), scales.len() / (shape[0] * shape[1]));
        let mut all = vec![0; codes.len() + scales.len()];
        let (codes, blocks) = (codes.as_chunks::<CODE_BYTES>().0, all.as_chunks_mut::<{ 1 + CODE_BYTES }>().0);
        blocks.par_chunks_mut(row_blocks).enumerate().for_each(|(row, blocks)| {
            let first = (row - row % shape[1] + sources[row % shape[1]]) * row_blocks;
            for ([scale, bytes @ ..], (codes, &stored_scale)) in zip(blocks, zip(&codes[first..], &scales[first..])) {
                *scale = stored_scale;
                for (pair, (low, high)) in zip(bytes.as_chunks_mut::<2>().0, zip(codes, &codes[CODE_BYTES / 2..])) {
                    *pair = [(low & 0x0f) | (high << 4), (low >> 4) | (high & 0xf0)];
                }
            }
        });
        all
    }

    /// What `map` makes of each output's index.
    fn indices(self, shape: &[usize], map: fn(Order, usize) -> usize) -> Vec<usize> {
        (0..shape[1]).map(|output| self.outputs.map_or(output, |order| map(order, output))).collect()
    }
}

/// A bias counts as having one input.
fn inputs(shape: &[usize]) -> Vec<usize> {
    (0..shape[2..].iter().product::<usize>()).collect()
}

/// `out[matrix][j][i] = bytes[matrix][rows[i]][columns[j]]`, for floats of either size.
fn transpose(bytes: &[u8], matrices: usize, rows: &[usize], columns: &[usize]) -> Vec<u8> {
    fn of_size<const SIZE: usize>(bytes: &[u8], rows: &[usize], columns: &[usize]) -> Vec<u8> {
        let (from, mut out) = (bytes.as_chunks::<SIZE>().0, vec![0; bytes.len()]);
        out.as_chunks_mut::<SIZE>().0.par_chunks_mut(rows.len()).enumerate().for_each(|(index, out)| {
            let column = &from[index / columns.len() * rows.len() * columns.len() + columns[index % columns.len()]..];
            zip(out, rows).for_each(|(element, row)| *element = column[row * columns.len()]);
        });
        out
    }
    match bytes.len() / (matrices * rows.len() * columns.len()) {
        2 => of_size::<2>(bytes, rows, columns),
        _ => of_size::<4>(bytes, rows, columns),
    }
}
