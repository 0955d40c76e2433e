#pragma once

// Consecutive blocks go down a band of this many tiles before they go across.
enum TileOrder { BAND_TILES = 8 };

// How `offsets` divides a product among groups.
enum Grouping { GROUP_NONE, GROUP_ROWS, GROUP_DEPTH };

// out = scale * sums + bias + addend. Strides are in elements; `addend` has the type of `out`.
struct Epilogue {
  void *out;
  const void *bias, *addend;
  long long out_batch_stride, addend_batch_stride;
  int out_stride, addend_stride;
  float scale;
  int out_is_f32;
  // Whether every run of eight columns is whole and starts on a multiple of 16 bytes.
  int aligned;
};

struct MatmulParams {
  const void *a, *b;
  // batches + 1 boundaries of rows or of k, when grouping.
  const unsigned *offsets;
  long long a_batch_stride, b_batch_stride;
  // The operands' extents, which include the zeros that pad a row to 16 bytes.
  int a_rows, a_columns, a_stride, b_rows, b_columns, b_stride;
  int m, n, k;
  int grouping;
  // With more than one, split s of batch b writes its sums as batch b * splits + s.
  int splits, depth_per_split;
  // Whether blocks start at different k, since an operand's rows lie a multiple of 2,048 bytes apart.
  int staggered;
  // The number along x of this launch's first block. A long grid is launched in parts.
  unsigned first_block;
  struct Epilogue epilogue;
};

// [batches][lines, rounded up to whole tiles of the product]. Subtracting a line's shift from the bits of each of its
// magnitudes moves bf16 into the range of f16: see matmul_scaled.hip.
struct LineShifts {
  unsigned short *start;
  long long batch_stride;
};

struct FindShiftsParams {
  const void *operand;
  long long batch_stride;
  int rows, columns, stride;
  struct LineShifts shifts;
};

struct ScaledMatmulParams {
  struct MatmulParams product;
  struct LineShifts a_shifts, b_shifts;
};

struct SplitSumParams {
  // [batches][splits][m][n]
  const float *partial_sums;
  int m, n, splits;
  struct Epilogue epilogue;
};
