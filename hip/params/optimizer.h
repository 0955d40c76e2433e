#pragma once

enum StateFormat {
  // Each parameter's state is padded to a multiple of this many elements. It is also the block of 8-bit state.
  STATE_BLOCK = 64,
  // An 8-bit moment keeps 3 bits of mantissa, so its other bits span this many powers of two. The first moment spends
  // one bit on its sign.
  FIRST_MOMENT_OCTAVES = 16,
  SECOND_MOMENT_OCTAVES = 32,
};

// How much a block takes: a chunk of a parameter that is seen as one long row, and for Adafactor a strip of columns or
// a band of rows. The host makes its grids from these when an optimiser is created, before it looks up any kernel.
enum OptimizerTiles { CHUNK_LENGTH = 8192, STRIP_COLUMNS = 64, BAND_ROWS = 32 };

// The tensors of a parameter's state, for AdamW, for 8-bit AdamW and for Adafactor.
enum StatePart {
  FIRST_MOMENT = 0,
  SECOND_MOMENT = 1,

  FIRST_CODES = 0,
  FIRST_EXPONENTS = 1,
  SECOND_CODES = 2,
  SECOND_EXPONENTS = 3,

  ROW_MEANS = 0,
  COLUMN_MEANS = 1,
};

// The two kinds of entry are uploaded as bytes, so neither may have padding.
struct ParameterEntry {
  // Offsets in bytes from the table's first entry. With pointers loaded from memory, the compiler would use flat
  // accesses instead of global ones.
  long long weight, gradient;
  // Offsets likewise, in the order of the algorithm's state: see `StatePart`.
  long long state[4];
  long long count;
  // The rounding's counter for the first element.
  long long first_counter;
  float weight_decay;
  unsigned short is_bf16, is_aligned;
};

// How Adafactor sees a parameter. A vector is cut into batches of one row, of which the last may be short.
struct MatrixEntry {
  long long batches;
  // Zero for a vector.
  long long has_row_means;
  int rows, columns;
};

// The parameters of one launch, and the first block of each.
struct Schedule {
  const struct ParameterEntry *entries;
  const unsigned *first_blocks;
  unsigned parameters;
};

struct GradientNormParams {
  struct Schedule schedule;
  // A sum of squares for each block, padded with zeros to `quads` times four.
  float *sums;
  float *norm_and_clip;
  unsigned quads;
  float max_norm;
};

struct StepParams {
  // What to multiply gradients by, or NaN to leave everything as it is. Null counts as 1.
  const float *clip;
  unsigned long long seed;
  float learning_rate;
};

struct AdamWRates {
  float beta1, beta2, epsilon;
  // 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t)
  float first_correction, second_correction;
};

struct AdamWParams {
  struct Schedule schedule;
  struct StepParams step;
  struct AdamWRates rates;
};

struct AdafactorParams {
  struct Schedule schedule;
  struct StepParams step;
  const struct MatrixEntry *matrices;
  // Two sums for each band of rows, and one factor for each parameter.
  float *band_sums, *update_scales;
  // Each band's part of its weights' mean square. Null unless the step is relative to the weights' size.
  float *weight_squares;
  // The new gradient's part of the running means, 1 - beta2.
  float share;
  float epsilon;
  // The largest root mean square of an update, and what multiplies the update after that.
  float clip_threshold, step_size;
  // For a relative step, smaller weights count as this large.
  float least_weight_rms;
};
