// Which queries and keys a block of decode attention has, and where its results go.
#pragma once
#include "../kv_cache.h"

// What a head's sink adds to the sum of the weights. If that overflows, the output is rightly zero.
DEVICE float sink_weight(const float *sinks, int head, float largest) {
  return sinks ? fast_exp(sinks[head] - largest) : 0;
}

// A row is one head of one query. A block takes up to `rows` rows that belong to one sequence and share one head of the
// cache, and so reads the cache once for all of them. Grid y is that head, and z the split of the keys.
template <int rows, int step> struct DecodeBlock {
  const DecodeAttentionParams &p;
  const u32 *page_table;
  // The token index and the position of the sequence's first query.
  int first_token, first_position;
  int first_row, live_rows;
  // The keys that some row sees, and where the step that holds the first of them starts.
  int begin, end, first_step;

  // The blocks of one sequence are numbered consecutively, so that they share its keys in the GPU's cache.
  DEVICE explicit DecodeBlock(const DecodeAttentionParams &p) : p(p) {
    u32 sequence = u32(block_x()) / p.row_blocks, start = sequence, queries = 1;
    // Without starts, each sequence has one query.
    if (p.query_starts) {
      start = min(p.query_starts[sequence], p.tokens);
      queries = min(clamp(p.query_starts[sequence + 1], start, p.tokens) - start, p.most_queries);
    }
    page_table = p.page_tables + sequence * p.table_stride;
    first_token = start, first_position = clamp(p.lengths[sequence], 1u, p.longest) - queries;
    first_row = (block_x() - sequence * p.row_blocks) * rows, live_rows = min<int>(rows, queries * p.group - first_row);
    if (live_rows <= 0) return;
    int first_seen = max(position(0) + 1 - p.window, 0);
    first_step = first_seen / step * step + block_z() * p.tokens_per_split;
    begin = max(first_step, first_seen), end = min(first_step + p.tokens_per_split, position(rows) + 1);
  }

  // A row past the end repeats the last one, and is never stored.
  DEVICE u32 query(int row) const { return u32(first_row + min(row, live_rows - 1)) / p.group; }
  DEVICE int token(int row) const { return first_token + query(row); }
  DEVICE int head(int row) const {
    return block_y() * p.group + first_row + min(row, live_rows - 1) - query(row) * p.group;
  }
  DEVICE int position(int row) const { return max<int>(first_position + query(row), 0); }

  DEVICE bool sees(int position, int key) const { return u32(position - key) < u32(p.window); }
  // The key itself, or the nearest that some row sees. No other is ever loaded, so stale NaNs do no harm.
  DEVICE int loadable(int key) const { return clamp(key, begin, end - 1); }

  DEVICE float capped(float score) const { return p.soft_cap * fast_tanh(score * fast_rcp(p.soft_cap)); }

  // A split without keys leaves zeros, with a largest score that gives them no weight.
  DEVICE void write_statistics(int row, float largest, float total) const {
    if (p.results.statistics) store<2>(p.results.statistics + 2 * result(row), Vec<float, 2>{largest, total});
  }
  // With a single split, the sums have been divided by the total.
  DEVICE void write_sums(int row, int piece, Piece sums) const {
    if (p.results.sums)
      store<piece_size>(p.results.sums + result(row) * p.cache.head + piece * piece_size, sums);
    else
      store_piece(p.out, token(row), head(row), piece, sums);
  }

private:
  DEVICE i64 result(int row) const {
    return (i64(token(row)) * p.cache.heads * p.group + head(row)) * p.results.splits + block_z();
  }
};
