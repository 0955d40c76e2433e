// The decoder's ops that are bound by memory. An optional pointer is null when absent.
#pragma once
#include "activation.h"

// A matrix with dense rows. The stride is in elements.
struct Matrix {
  void *start;
  long long stride;
};

enum ChunkSize { CHUNK_COLUMNS = 8 };

// A matrix cut into chunks of CHUNK_COLUMNS columns, one for each thread.
struct Chunks {
  unsigned count, per_row;
};

struct GatherParams {
  struct Matrix table, out;
  const unsigned *indices;
  struct Chunks chunks;
  unsigned table_rows;
};

// A row of the gradient, and the row of the table that it is added to.
struct Destination {
  unsigned row, index;
};

struct SortIndicesParams {
  const unsigned *indices;
  struct Destination *sorted;
  int count;
};

enum Scatter { SCATTER_SEGMENT = 64 };

struct ScatterParams {
  struct Matrix rows, table;
  // f32, with a row for each whole segment of `sorted`.
  struct Matrix segment_sums;
  const struct Destination *sorted;
  struct Chunks chunks;
  unsigned table_rows;
  int count;
  // Whether this is the first launch, which writes `segment_sums`.
  int sums_segments;
};

struct RmsNormParams {
  struct Matrix x, addend, out;
  const void *weight;
  int width;
  float offset, eps, scale;
};

struct RmsNormBackwardParams {
  struct Matrix x, out_gradient, addend, x_gradient;
  const void *weight;
  // Optional: gets each row's 1 / RMS.
  float *row_scales;
  int width;
  float offset, eps;
};

struct ColumnSumParams {
  // With `factors`, the terms are x * factors * row_scales[row].
  struct Matrix x, factors;
  const float *row_scales;
  // [stripes][width], if there are several; otherwise the result is added to `sums`.
  float *stripe_sums;
  void *sums;
  int rows, width;
  int x_is_f32;
};

// [tokens][heads][head size]
struct Heads {
  void *start;
  long long token_stride, head_stride;
};

struct RopeParams {
  // In the backward pass, `out` gets the gradient of x. With norms it starts as the output's gradient; without them x's
  // values are not needed, and `x` is that gradient.
  struct Heads x, out;
  struct Matrix table;
  const unsigned *positions;
  const void *query_norm, *key_norm;
  // Optional, [blocks][head size]: each block's part of its norm's gradient.
  float *block_sums;
  unsigned tokens, query_heads, key_heads, last_position;
  int head_size, rotated;
  // A head takes 2^head_lanes_log2 lanes. The first `query_blocks` blocks take queries, and the others keys.
  int head_lanes_log2, query_blocks;
  float norm_offset, eps;
};

struct ActivationParams {
  // In the backward pass, `out` is its gradient.
  struct Heads gates, ups, out, gates_gradient, ups_gradient;
  // A row is one head of one token.
  struct Chunks chunks;
  unsigned heads;
  struct Curve curve;
  // Optional: each row's expert, whose biases are first added to the row's gates and ups.
  const unsigned *row_experts;
  struct Matrix gate_biases, up_biases;
};

struct ScaleParams {
  struct Matrix x, addend, out;
  struct Chunks chunks;
  float factor;
};

struct SoftCapParams {
  float *logits;
  unsigned count;
  float cap;
};

struct CrossEntropyParams {
  struct Matrix logits;
  const unsigned *targets;
  float *losses;
  // Optional: what each row's loss counts for. With these, the logits are overwritten with their gradient.
  const float *loss_gradients;
  int vocabulary;
  // Zero for none.
  float soft_cap;
};

struct DropoutParams {
  struct Matrix x, out;
  unsigned long long seed, first_row;
  struct Chunks chunks;
  // An element is kept, and multiplied by `scale`, if its 16 random bits reach this.
  unsigned threshold;
  float scale;
  int accumulate;
};

struct FillNormalParams {
  void *out;
  unsigned long long count, seed;
  float deviation;
};
