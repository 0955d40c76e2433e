//! Picks decode attention's kernel, and splits the keys among its blocks.

use super::{Attend, DecodeAttention, VARIANTS};
use crate::dispatch::Key;
use crate::dispatch::tunables::DECODE_ATTENTION;
use crate::ops::kv_cache::{CacheType, heads_view};
use crate::params::kv_cache::{DecodeAttentionParams, DecodeCombineParams, SplitResults};
use crate::runtime::{Op, Plan};
use crate::{DType, Result, Tensor};

/// The type of cache in the MMA kernel's name, or `None` if the matrix unit cannot give the result that f32 would.
fn mma_source(queries: DType, types: [CacheType; 2]) -> Option<&'static str> {
    use CacheType::*;
    match (queries, types) {
        (DType::BF16, [BF16, BF16]) => Some("bf16"),
        (DType::BF16 | DType::F16, [F16, F16]) => Some("f16"),
        // The cache's values are rounded to f16. That error is invisible only in a bf16 result.
        (DType::BF16, [Q8_0 | Q4_0, Q8_0 | Q4_0]) => Some("quantised"),
        _ => None,
    }
}

pub fn plan(args: &DecodeAttention, out: &Tensor, plan: &mut Plan) -> Result<()> {
    let (cache, dtype, sequences) = (args.cache, args.queries.dtype(), args.lengths.len());
    let (tokens, heads) = (out.shape()[0], out.shape()[1]);
    let rows = args.max_queries * args.group();
    let head = cache.head.next_power_of_two().max(if rows <= 16 { 64 } else { 128 });
    let source = mma_source(dtype, cache.types()).filter(|_| out.dtype() == dtype);
    let kernel_name = |variant: &str| match source.filter(|_| variant == "mma") {
        Some(source) => format!("decode_attention_mma_{source}_{head}_x{}", if rows <= 16 { 16 } else { 8192 / head }),
        None => format!("decode_attention_{variant}_x{}", rows.next_power_of_two().clamp(2, 16)),
    };
    let layout = DECODE_ATTENTION.layouts[usize::from(cache.types().iter().any(|kind| kind.float().is_none()))];
    let lengths = [rows, args.span(), sequences * cache.heads];
    let key = Key { op: Attend::NAME, dtype, layout, head: cache.head.next_power_of_two().max(64), lengths };
    let variant = plan.choose(&key, VARIANTS.iter().copied(), kernel_name)?;
    let (kernel, combine) = (plan.kernel(&kernel_name(variant))?, plan.kernel("decode_attention_combine")?);

    // A block's keys start on a whole step, which under a window may lie before the first that it sees.
    let ([block_rows, step], [_, most_splits]) = (kernel.tile, combine.tile);
    let steps = (args.span() + args.max_queries.max(1) + step - 2).min(args.length_limit()).div_ceil(step);
    // The keys are split until the device is full. On the MMA path a few steps take less time than the second launch.
    let (blocks_per_compute_unit, most_unsplit) = if variant == "mma" { (2, 4) } else { (8, 1) };
    let row_blocks = rows.div_ceil(block_rows);
    let wanted_splits = blocks_per_compute_unit * plan.compute_units() / (sequences * row_blocks * cache.heads).max(1);
    let steps_per_split =
        if steps <= most_unsplit { steps } else { steps.div_ceil(wanted_splits.clamp(1, most_splits)) };
    let splits = steps.div_ceil(steps_per_split);
    let mut scratch = |width| match splits {
        1 => Ok(std::ptr::null_mut()),
        _ => plan.scratch(DType::F32, &[tokens, heads, splits, width]).map(|tensor| tensor.pointer()),
    };
    let results = SplitResults { sums: scratch(cache.head)?, statistics: scratch(2)?, splits: splits as i32 };

    let params = DecodeAttentionParams {
        cache: cache.view(),
        queries: heads_view(args.queries),
        out: heads_view(out),
        results,
        page_tables: args.page_tables.pointer(),
        query_starts: Tensor::pointer_or_null(args.query_starts),
        lengths: args.lengths.pointer(),
        table_stride: args.page_tables.strides()[0] as i64,
        sinks: Tensor::pointer_or_null(args.sinks),
        tokens: tokens as u32,
        most_queries: args.max_queries as u32,
        longest: args.length_limit() as u32,
        row_blocks: row_blocks as i32,
        group: args.group() as i32,
        window: args.span() as i32,
        tokens_per_split: (steps_per_split * step) as i32,
        scale: args.scale,
        soft_cap: args.soft_cap.unwrap_or(0.0),
    };
    plan.moves_bytes(cache.bytes_of_tokens(sequences * args.span()));
    plan.multiplies(&[2, out.len(), args.span()]);
    plan.launch(kernel, [sequences * row_blocks, cache.heads, splits], params)?;
    if splits == 1 {
        return Ok(());
    }
    plan.moves_bytes(out.len() * splits * size_of::<f32>());
    let DecodeAttentionParams { out, sinks, .. } = params;
    let params = DecodeCombineParams { results, out, sinks, heads: heads as i32, head: cache.head as i32 };
    plan.launch(combine, [tokens * heads, 1, 1], params)
}
