// Prepares a pass of attention over sequences whose offsets the host has never seen.
//
// Every block checks all offsets. The first then writes them in the form that attention's kernels take, or writes empty
// sequences if any offset is wrong, so that those kernels stay within their tensors whatever the offsets hold. All
// blocks fill the results' rows that no sequence covers: with zeros, or with NaNs if the offsets are wrong. Usually
// there are none. The grid's y picks the result.
#include "arch/arch.h"
#include "params/attention.h"

struct AttentionOffsets : Kernel {
  using Params = AttentionOffsetsParams;
  static constexpr int threads = 256;
  using Shared = BlockReduction<threads>;
  // Every bit set is a NaN in f32, and two in f16 or bf16.
  static constexpr u32 nans = 0xffffffff;

  static DEVICE bool is_wrong(const SequenceOffsets &side, u32 sequence) {
    u32 start = side.offsets[sequence], end = side.offsets[sequence + 1];
    return start > end || end > side.tokens || end - start > side.longest;
  }

  static DEVICE void fill(const ResultRows &rows, u32 blocks, u32 first, u32 end, u32 value) {
    for (u32 token = first + block_x(); token < end; token += blocks)
      for (u32 at = thread_index(); at < rows.heads * rows.words; at += threads)
        rows.data[token * rows.token_stride + at / rows.words * rows.head_stride + at % rows.words] = value;
  }

  static DEVICE void run(const Params &p, Shared &reduce) {
    bool found_wrong = false;
    for (u32 sequence = thread_index(); sequence < p.sequences; sequence += threads)
      found_wrong |= is_wrong(p.queries, sequence) || is_wrong(p.keys, sequence);
    // Without a sequence, the only offset has not been checked.
    bool wrong = reduce(found_wrong, Max{}) != 0, has_rows = !wrong && p.sequences > 0;

    if (block_x() == 0 && block_y() == 0)
      for (u32 at = thread_index(); at <= p.sequences; at += threads) {
        p.starts[2 * at] = has_rows ? p.queries.offsets[at] : 0;
        p.starts[2 * at + 1] = has_rows ? p.keys.offsets[at] : 0;
      }

    const ResultRows &rows = p.results[block_y()];
    const SequenceOffsets &side = rows.is_of_keys ? p.keys : p.queries;
    fill(rows, p.blocks, 0, has_rows ? side.offsets[0] : 0, 0);
    fill(rows, p.blocks, has_rows ? side.offsets[p.sequences] : 0, side.tokens, wrong ? nans : 0);
  }
};

KERNEL(attention_offsets, AttentionOffsets)
