//! Products on the CPU: the `gemm-f32` crate in f32, and a streaming dot product for a few rows.

use gemm_common::Parallelism;
use rayon::prelude::*;

use super::{Grouping, Matmul, MatmulOp, Sizes};
use crate::runtime::Host;
use crate::runtime::host::{dot, vectorised};
use crate::runtime::host_matrix::{self, HostMatrix};
use crate::{DType, Result, Tensor};

/// With up to this many rows, the time goes into reading `b`, and packing it for `gemm` would read it twice.
const MAX_VECTOR_ROWS: usize = 4;

pub fn run(product: &MatmulOp, sizes: Sizes, host: &Host) -> Result<()> {
    let Matmul { a, b, addend, offsets, .. } = product.args;
    let offsets = offsets.map(|offsets| host.elements::<u32>(offsets)).unwrap_or_default();
    for batch in 0..sizes.batches {
        let group = |length: usize| {
            let [start, end] = [batch, batch + 1].map(|index| (offsets[index] as usize).min(length));
            (start, end.saturating_sub(start))
        };
        let (rows, depth) = match sizes.grouping {
            Grouping::None => ((0, sizes.m), (0, sizes.k)),
            Grouping::Rows => (group(sizes.m), (0, sizes.k)),
            Grouping::Depth => ((0, sizes.m), group(sizes.k)),
        };
        let part = |tensor: &Tensor, (start, length)| {
            if tensor.shape().len() == 3 { tensor.select(0, batch)? } else { tensor.clone() }.narrow(0, start, length)
        };
        let (a, b) = (part(a, rows)?.narrow(1, depth.0, depth.1)?, part(b, depth)?);
        let addend = addend.map(|addend| part(addend, rows)).transpose()?;
        multiply(&Matmul { a: &a, b: &b, addend: addend.as_ref(), ..product.args }, &part(product.out, rows)?, host)?;
    }
    Ok(())
}

fn multiply(args: &Matmul, out: &Tensor, host: &Host) -> Result<()> {
    let [m, n, k] = [out.shape()[0], out.shape()[1], args.a.shape()[1]];
    if out.is_empty() {
        return Ok(());
    }
    let weights = args.b.t()?;
    let streams = m <= MAX_VECTOR_ROWS && weights.has_dense_rows();
    let in_place = args.bias.is_none() && args.addend.is_none_or(|addend| addend.is_same_view(out));
    if in_place && out.dtype() == DType::F32 && !streams && k > 0 {
        // SAFETY: `out` is m x n f32 with dense rows, and overlaps neither operand.
        return unsafe { gemm(args, out.pointer(), out.strides()[0], args.addend.is_some(), host) };
    }
    let mut sums = vec![0f32; m * n];
    // How far apart rows and columns lie in `sums`.
    let (row_step, column_step) = if streams { (1, m) } else { (n, 1) };
    if k > 0 && streams {
        let (a, weights) = (host.floats(args.a), host.rows(&weights));
        let columns = sums.par_chunks_mut(m).enumerate().with_min_len(weights.per_task());
        columns.for_each_init(
            || vec![0.0; k],
            |buffer, (column, sums)| {
                // SAFETY: the op only reads `b`.
                let weight = unsafe { weights.view(column) }.unwrap_or_else(|| {
                    weights.read(column, buffer);
                    buffer
                });
                vectorised(
                    #[inline(always)]
                    || sums.iter_mut().zip(a.chunks(k)).for_each(|(sum, a)| *sum = args.scale * dot(a, weight)),
                );
            },
        );
    } else if k > 0 {
        // SAFETY: `sums` is m x n and new.
        unsafe { gemm(args, sums.as_mut_ptr(), n, false, host)? };
    }
    let bias = args.bias.map_or_else(|| vec![0.0; n], |bias| host.floats(bias));
    let addend = args.addend.map(|addend| host.rows(addend));
    host.write_rows(out, |row, values| {
        match addend {
            Some(addend) => addend.read(row, values),
            None => values.fill(0.0),
        }
        let sums = sums[row * row_step..].iter().step_by(column_step);
        values.iter_mut().zip(sums.zip(&bias)).for_each(|(value, (sum, bias))| *value += sum + bias);
    });
    Ok(())
}

/// An operand as f32: the tensor's own memory, or a copy in `widened` that lies the same way round.
fn as_floats<'a>(tensor: &'a Tensor, widened: &'a mut Vec<f32>, host: &'a Host) -> Result<HostMatrix<'a>> {
    if tensor.dtype() == DType::F32 {
        return Ok(HostMatrix::of(tensor, host));
    }
    let by_rows = tensor.has_dense_rows();
    let stored = if by_rows { tensor.clone() } else { tensor.t()? };
    *widened = host.floats(&stored);
    let matrix = HostMatrix::new(widened, stored.shape()[1]);
    Ok(if by_rows { matrix } else { matrix.t() })
}

/// `out = scale * a @ b`, or `+=`.
///
/// # Safety
///
/// `out` must be the product's size, with dense rows `stride` apart, and nothing else may use it meanwhile.
unsafe fn gemm(args: &Matmul, out: *mut f32, stride: usize, accumulate: bool, host: &Host) -> Result<()> {
    let (mut wide_a, mut wide_b) = (Vec::new(), Vec::new());
    let (a, b) = (as_floats(args.a, &mut wide_a, host)?, as_floats(args.b, &mut wide_b, host)?);
    let product = host_matrix::HostMatmul { a, b, scale: args.scale, threads: Parallelism::Rayon(0) };
    // SAFETY: passed on to the caller.
    unsafe { product.write(out, stride, accumulate) };
    Ok(())
}
