//! Picks a product's layout, variant and split along k.

use super::output::{Output, Splits};
use super::{Grouping, Matmul, MatmulOp, Sizes, VARIANTS};
use crate::dispatch::Key;
use crate::params::matmul::{
    BAND_TILES, FindShiftsParams, GROUP_DEPTH, GROUP_NONE, GROUP_ROWS, LineShifts, MatmulParams, ScaledMatmulParams,
};
use crate::runtime::{Op, Plan};
use crate::{DType, Result, Tensor};

/// A matvec reads all of `b` again for every few rows.
const MAX_VECTOR_ROWS: usize = 32;
/// Rows that lie a multiple of this many bytes apart all fall on the same channel of memory.
const COLLIDING_STRIDE: usize = 2048;

pub fn plan(product: &MatmulOp, sizes: Sizes, plan: &mut Plan) -> Result<()> {
    let (Matmul { a, b, offsets, scale, bias, addend, .. }, Sizes { batches, m, n, k, grouping }) =
        (product.args, sizes);
    // Groups must run along the rows in memory. An operand that lies otherwise, or in no layout, is copied into one.
    let layout = match grouping {
        Grouping::Depth => "tn",
        Grouping::None if !a.has_dense_rows() && b.has_dense_rows() => "tn",
        _ if b.has_dense_rows() && !b.t()?.has_rows_aligned_to(16) => "nn",
        _ => "nt",
    };
    let mut stored = |tensor: &Tensor, transposed: bool| {
        plan.with_wide_rows(&if transposed { tensor.t()? } else { tensor.clone() })?.with_rank(3)
    };
    let (a, b) = (stored(a, layout == "tn")?, stored(b, layout == "nt")?);

    let dtype = a.dtype();
    let is_vector = |variant: &str| variant.contains("vector");
    let vector_fits = m <= MAX_VECTOR_ROWS && grouping == Grouping::None;
    let variants = VARIANTS.iter().copied().filter(|variant| vector_fits || !is_vector(variant));
    let rows_a_product = if grouping == Grouping::Rows { m.div_ceil(batches.max(1)) } else { m };
    let key = Key { op: MatmulOp::NAME, dtype, layout, head: 0, lengths: [rows_a_product, n, k] };
    let kernel_name = |variant: &str| format!("matmul_{variant}_{dtype}_{layout}");
    let variant = plan.choose(&key, variants, kernel_name)?;
    let kernel = plan.kernel(&kernel_name(variant))?;

    // Each group gets the same blocks, in whole bands: see `place_tile` in `hip/matmul/loop.h`.
    let most_rows = if grouping == Grouping::Rows { m.min(product.args.longest_group) } else { m };
    let down = most_rows.div_ceil(kernel.tile[0]).next_multiple_of(BAND_TILES as usize).min(m.div_ceil(kernel.tile[0]));
    let tiles = down * n.div_ceil(kernel.tile[1]);

    let may_split = grouping == Grouping::None && !is_vector(variant);
    let wanted = wanted_splits(tiles * batches, kernel.tile[0], k, plan.compute_units());
    let splits = Splits::new(k, if may_split { wanted } else { 1 });

    // Only where k runs along the rows do all blocks read the same few channels at once.
    let (a_by_rows, b_by_rows) = (layout != "tn", layout == "nt");
    let collides = |tensor: &Tensor| (tensor.strides()[1] * dtype.size()).is_multiple_of(COLLIDING_STRIDE);
    let params = |epilogue, first_block| MatmulParams {
        a: a.pointer(),
        b: b.pointer(),
        offsets: Tensor::pointer_or_null(offsets),
        a_batch_stride: a.step(0),
        b_batch_stride: b.step(0),
        a_rows: a.shape()[1] as i32,
        a_columns: a.shape()[2] as i32,
        a_stride: a.step(1) as i32,
        b_rows: b.shape()[1] as i32,
        b_columns: b.shape()[2] as i32,
        b_stride: b.step(1) as i32,
        m: m as i32,
        n: n as i32,
        k: k as i32,
        grouping: match grouping {
            Grouping::None => GROUP_NONE,
            Grouping::Rows => GROUP_ROWS,
            Grouping::Depth => GROUP_DEPTH,
        } as i32,
        splits: splits.count as i32,
        depth_per_split: splits.depth as i32,
        staggered: ((a_by_rows && collides(&a)) || (b_by_rows && collides(&b))).into(),
        first_block,
        epilogue,
    };
    Output { out: product.out, scale, bias, addend }.plan(plan, dtype, splits, |plan, epilogue| {
        let tile = kernel.tile[0].max(kernel.tile[1]);
        let shifts = match variant {
            "tile_scaled" => Some([find_shifts(plan, &a, a_by_rows, tile)?, find_shifts(plan, &b, b_by_rows, tile)?]),
            _ => None,
        };
        plan.moves([&a, &b, product.out].into_iter().chain(addend));
        plan.multiplies(&[if grouping == Grouping::None { batches } else { 1 }, m, n, k]);
        // Groups share out k or the rows. A launch has all of them, so each counts with its average share.
        let (rows, depth) = match grouping {
            Grouping::None => (kernel.tile[0], splits.depth),
            Grouping::Rows => (kernel.tile[0].min(m.div_ceil(batches.max(1))), splits.depth),
            Grouping::Depth => (kernel.tile[0], splits.depth.div_ceil(batches.max(1))),
        };
        let (blocks, work) = ([tiles, batches, splits.count], [rows, kernel.tile[1], depth]);
        match shifts {
            Some([a_shifts, b_shifts]) => plan.launch_in_parts(kernel, blocks, &work, |first_block| {
                ScaledMatmulParams { product: params(epilogue, first_block), a_shifts, b_shifts }
            }),
            // The matvec is bound by memory, and has one launch.
            None if is_vector(variant) => plan.launch(kernel, blocks, params(epilogue, 0)),
            None => plan.launch_in_parts(kernel, blocks, &work, |first_block| params(epilogue, first_block)),
        }
    })
}

/// In how many parts to take k, so that the grid fills the device.
fn wanted_splits(tiles: usize, tile_rows: usize, k: usize, compute_units: usize) -> usize {
    /// From this k on, the partial sums of two halves cost under a tenth of the product.
    const DEEP: usize = 8192;
    // A round of the grid gives each compute unit 256 rows of tiles.
    let round = compute_units * if tile_rows > 128 { 1 } else { 2 };
    if tiles < compute_units {
        round / tiles.max(1)
    } else if k >= DEEP && round < tiles && 2 * tiles <= 3 * round {
        // The second round would leave most units idle. Split in two, the grid takes three rounds, each half as long.
        2
    } else {
        1
    }
}

/// Plans the search for each row's or column's scale: see `hip/matmul_scaled.hip`.
fn find_shifts(plan: &mut Plan, operand: &Tensor, by_rows: bool, tile: usize) -> Result<LineShifts> {
    let [batches, rows, columns] = [0, 1, 2].map(|axis| operand.shape()[axis]);
    let (name, lines) = if by_rows { ("find_row_shifts", rows) } else { ("find_column_shifts", columns) };
    let (kernel, buffer) = (plan.kernel(name)?, plan.scratch(DType::F16, &[batches, lines.next_multiple_of(tile)])?);
    let shifts = LineShifts { start: buffer.pointer(), batch_stride: buffer.step(0) };
    let params = FindShiftsParams {
        operand: operand.pointer(),
        batch_stride: operand.step(0),
        rows: rows as i32,
        columns: columns as i32,
        stride: operand.step(1) as i32,
        shifts,
    };
    plan.moves([operand]);
    plan.launch(kernel, [lines.div_ceil(kernel.tile[0]), batches, 1], params)?;
    Ok(shifts)
}

#[cfg(test)]
mod tests {
    #[test]
    fn k_is_split_where_the_grid_would_leave_units_idle() {
        let splits = |tiles, k| super::wanted_splits(tiles, 128, k, 20);
        assert_eq!([4, 19, 20, 40, 41, 60, 61].map(|tiles| splits(tiles, 8192)), [10, 2, 1, 1, 2, 2, 1]);
        assert_eq!(splits(41, 4096), 1);
    }
}
