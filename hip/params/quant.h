#pragma once
#include "activation.h"
#include "matmul.h"

// Numbered as in GGUF files.
enum QuantId {
  QUANT_Q4_0 = 2,
  QUANT_Q4_1 = 3,
  QUANT_Q5_0 = 6,
  QUANT_Q5_1 = 7,
  QUANT_Q8_0 = 8,
  QUANT_Q2_K = 10,
  QUANT_Q3_K = 11,
  QUANT_Q4_K = 12,
  QUANT_Q5_K = 13,
  QUANT_Q6_K = 14,
  QUANT_IQ2_XXS = 16,
  QUANT_IQ2_XS = 17,
  QUANT_IQ3_XXS = 18,
  QUANT_IQ1_S = 19,
  QUANT_IQ4_NL = 20,
  QUANT_IQ3_S = 21,
  QUANT_IQ2_S = 22,
  QUANT_IQ4_XS = 23,
  QUANT_IQ1_M = 29,
  QUANT_MXFP4 = 39
};

// The most that fits in a block: the length of a row of input, the length of a row that is also normed, and the number
// of experts to rank.
enum DecodingLimit { MAX_ROW_IN_LDS = 25600, MAX_NORMED_ROW = 8192, MAX_RANKED_EXPERTS = 1024 };

// The weights in a group (see quant.h), and the tallest tile on the MMA path that gathers its own rows of input.
enum QuantSizes { GROUP_SIZE = 32, MAX_GATHERING_ROWS = 64 };

enum FloatId { FLOAT_BF16, FLOAT_F16, FLOAT_F32 };

// The aligned words of a plane that hold group i start `(i >> shift) * stride` bytes from `start`.
struct PlaneWords {
  const unsigned char *start;
  unsigned shift, stride;
};

// The planes of a quantised matrix: see quant.h.
struct QuantWeights {
  const unsigned *low, *high;
  const void *scales, *block_scales;
  // The type's code book or grid.
  const unsigned *table;
  // The same planes, for GroupWords. One that the type lacks has a stride of 0. Codes of 8 bits take the first two.
  struct PlaneWords words[4];
  unsigned quant_id, rows, groups_per_row;
};

// Dense rows of any float type, `stride` elements apart.
struct FloatRows {
  void *start;
  long long stride;
  unsigned float_id;
};

// A matvec's input in 8 bits.
struct QuantInput {
  // [rows][2 halves][groups][16], so that neighbouring lanes load neighbouring bytes.
  unsigned *codes;
  // [rows][groups][2]: an f32 scale, and the sum of each half's codes in 16 bits.
  unsigned *summaries;
};

struct DequantiseParams {
  struct QuantWeights weights;
  struct FloatRows out;
  // Without indices, the rows from `first_row` on.
  const unsigned *indices;
  unsigned first_row, count;
};

struct QuantiseInputParams {
  struct FloatRows input;
  struct QuantInput out;
  unsigned groups_per_row;
};

// All of a matvec but its input, which has `rows` rows.
struct QuantProduct {
  struct QuantWeights weights;
  struct FloatRows out, bias, addend;
  unsigned rows;
};

struct QuantMatvecParams {
  struct QuantProduct product;
  struct QuantInput input;
};

// An RMSNorm, whose weight has the type of its input.
struct FusedNorm {
  const void *weight;
  float offset, eps;
};

// norm(x). Unless `stream` is null, x is first replaced with (post_norm(x) + residual) * stream_scale, which is also
// written there.
struct NormedRow {
  const void *x, *residual;
  void *stream;
  struct FusedNorm norm, post_norm;
  float stream_scale;
};

struct QuantRowParams {
  struct QuantProduct product;
  // The norm's weight may be null. The bias and the addend have the input's type.
  struct NormedRow input;
  unsigned float_id;
  // If this is not 0, the weights have this many rows of gates, followed by as many rows of ups.
  unsigned gates;
  struct Curve curve;
  // The number of blocks that share the weights' rows, and the most pairs of rows that one team takes, which is at most
  // 16.
  unsigned blocks, rounds;
};

// out[m][n] = epilogue(sum over k of input[m][k] * weights[n][k]), or with weights[k][n] when transposed.
struct QuantMatmulParams {
  struct QuantWeights weights;
  // The integer kernels read `rounded`, and take only the type from `input`. That has rows of `input_columns`, with the
  // zeros that pad them to 16 bytes.
  struct FloatRows input;
  struct QuantInput rounded;
  int input_columns;
  int m, n, k;
  // For experts, which lie one below the other in the weights: where each one's rows start, and the last one's end.
  const unsigned *offsets;
  int experts;
  // If this is not null, the input has `input_rows` rows, and this says which of them each row of the output reads. On
  // the MMA path, only tiles of up to MAX_GATHERING_ROWS rows have the registers for that.
  const unsigned *row_tokens;
  unsigned input_rows;
  // Split s writes its sums as batch s.
  int depth_per_split;
  // The number along x of this launch's first block. A long grid is launched in parts.
  unsigned first_block;
  struct Epilogue epilogue;
};

struct RepackParams {
  // As in a file.
  const unsigned char *blocks;
  // Their first `groups` groups are written.
  struct QuantWeights planes;
  unsigned groups, block_bytes;
};
