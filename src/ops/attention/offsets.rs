//! The launch that checks the caller's offsets on the device, ahead of a pass.

use crate::params::attention::{AttentionOffsetsParams, AttentionParams, HeadsView, ResultRows, SequenceOffsets};
use crate::runtime::Plan;
use crate::{DType, Result, Tensor};

/// Returns the `starts` for a pass whose other parameters are final.
pub fn plan(
    plan: &mut Plan,
    offsets: &[Tensor; 2],
    longest: [usize; 2],
    dtype: DType,
    pass: &AttentionParams,
) -> Result<*const i32> {
    let (tokens, heads) = ([pass.query_count, pass.key_count], [pass.query_heads, pass.query_heads / pass.group_size]);
    let [queries, keys] = [0, 1].map(|side| SequenceOffsets {
        offsets: offsets[side].pointer(),
        tokens: tokens[side] as u32,
        longest: longest[side] as u32,
    });
    // Rows start on multiples of 16 bytes, so every stride is whole words.
    let words = |elements: i64| elements * dtype.size() as i64 / 4;
    let rows = |view: HeadsView, side: usize| ResultRows {
        data: view.data.cast(),
        token_stride: words(view.token_stride.into()),
        head_stride: words(view.head_stride),
        heads: heads[side] as u32,
        words: words(pass.head_size.into()) as u32,
        is_of_keys: side as u32,
    };
    let statistics = |data: *mut f32| ResultRows {
        data: data.cast(),
        token_stride: 1,
        head_stride: tokens[0].into(),
        heads: heads[0] as u32,
        words: 1,
        is_of_keys: 0,
    };
    // The first `count` are filled.
    let (results, count) = if pass.deltas.is_null() {
        let (out, log_sums) = (rows(pass.out, 0), statistics(pass.log_sums));
        ([out, log_sums, log_sums, log_sums], if pass.log_sums.is_null() { 1 } else { 2 })
    } else {
        let (of_keys, of_values) = (rows(pass.key_gradient, 1), rows(pass.value_gradient, 1));
        ([rows(pass.query_gradient, 0), of_keys, of_values, statistics(pass.deltas)], 4)
    };
    let (sequences, blocks) = (offsets[0].len() - 1, plan.compute_units());
    let starts = plan.scratch(DType::U32, &[sequences + 1, 2])?.pointer();
    let params =
        AttentionOffsetsParams { queries, keys, results, starts, sequences: sequences as u32, blocks: blocks as u32 };
    plan.launch(plan.kernel("attention_offsets")?, [blocks, count, 1], params).map(|()| starts.cast_const())
}
