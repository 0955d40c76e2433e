//! A matvec on the CPU with blocks as they lie in a file.

#[cfg(target_arch = "x86_64")]
use super::avx2_blocks::products as fastest;
use super::cpu::{Input, Loops, Planes};
use super::{GROUP, QuantType, file_row_bytes, repack};

/// Sets `sums[weight row][input row]` from whole rows of blocks.
pub type Products = fn(blocks: &[u8], input: &Input, sums: &mut [f32]);

/// The products with whole rows of `input`, as `[weight row][input row]`.
pub fn matvec(quant: QuantType, blocks: &[u8], columns: usize, input: &[f32]) -> Vec<f32> {
    let (input, row_bytes) = (Input::new(quant, columns / GROUP, input), file_row_bytes(quant, columns));
    let products = fastest(quant);
    input.in_tasks(blocks.len() / row_bytes, |first, rows, sums| {
        let blocks = &blocks[first * row_bytes..][..rows * row_bytes];
        match products {
            Some(products) => products(blocks, &input, sums),
            None => by_way_of_planes(quant, blocks, &input, sums),
        }
    })
}

/// The fallback for any processor, which repacks the blocks first. A task's planes never leave the cache.
pub fn by_way_of_planes(quant: QuantType, blocks: &[u8], input: &Input, sums: &mut [f32]) {
    let (planes, rows) = (repack::repack(quant, blocks), sums.len() / input.rows());
    let planes = Planes::new(quant, rows, input.groups_per_row, planes.each_ref().map(Vec::as_slice));
    planes.multiply(Loops::PORTABLE, input, sums);
}

#[cfg(not(target_arch = "x86_64"))]
fn fastest(_: QuantType) -> Option<Products> {
    None
}
