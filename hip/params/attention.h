#pragma once

// [batch][token][head][size], with strides in elements.
struct HeadsView {
  void *data;
  long long batch_stride, head_stride;
  int token_stride;
};

// Each head of `to` has space for one more element, its exponent.
struct ScaleHeadsParams {
  struct HeadsView from, to;
  int tokens, heads, head_size;
};

struct AttentionParams {
  struct HeadsView queries, keys, values, out;
  // Only the backward kernels use these.
  struct HeadsView out_gradient, query_gradient, key_gradient, value_gradient;
  // Both [batch][head][query]. The first is log2 of the softmax's denominator, and may be null in the forward kernel.
  // The second is out . out_gradient, which the query gradient's kernel writes for the keys'.
  float *log_sums, *deltas;
  // For packed sequences, where each one's queries and keys start, as pairs; one more pair gives the end. Otherwise
  // null, and each batch is a sequence.
  const int *starts;
  int query_count, key_count;
  int query_heads, group_size, head_size;
  // How many blocks cover one head of the longest sequence.
  int row_blocks;
  // The number of this launch's first block. A long grid is launched in parts.
  unsigned first_block;
  // A query sees this many keys before its own position, and this many after. The last query stands at the last key.
  int reach_back, reach_forward;
  // `soft_cap` is zero for none.
  float scale, soft_cap;
  // Only the forward kernel uses these two. A sink is one more score in each softmax of a head; null for none. The log
  // sums are multiplied by `log_sum_unit` as they are stored: 1 for base 2, and ln 2 for natural ones.
  const float *sinks;
  float log_sum_unit;
};

// The caller's offsets of the queries, or of the keys, and the limits that they must keep.
struct SequenceOffsets {
  const unsigned *offsets;
  unsigned tokens, longest;
};

// A result of a pass, as `words` 32-bit words for each head of each token. Strides count words.
struct ResultRows {
  unsigned *data;
  long long token_stride, head_stride;
  unsigned heads, words, is_of_keys;
};

struct AttentionOffsetsParams {
  struct SequenceOffsets queries, keys;
  struct ResultRows results[4];
  // Becomes `AttentionParams::starts`.
  int *starts;
  // `blocks` is the grid's size along x.
  unsigned sequences, blocks;
};

struct LogSumsParams {
  const float *natural;
  float *base_2;
  long long count;
};

struct SinkGradientParams {
  const float *sinks, *log_sums, *deltas;
  float *gradient;
  long long batches;
  int heads, queries;
};
