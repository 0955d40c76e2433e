#pragma once

// One row's settings. A fraction counts in units of 2^-32.
struct SampleRow {
  // Less than the vocabulary; 0 is off.
  unsigned top_k;
  // The largest value turns top-p off.
  unsigned top_p_fraction;
  unsigned draw_fraction;
  float log_min_p;
  // 0 is greedy.
  float inverse_temperature;
};

// No two name the same row and token.
struct SamplePenalty {
  unsigned row, token;
  float repeat, subtract;
};

// The settings of up to this many rows are passed as kernel arguments, and need no upload.
enum SampleLimit { MAX_INLINE_ROWS = 32 };

struct SampleParams {
  struct SampleRow inline_rows[MAX_INLINE_ROWS];
  float *logits;
  // Null if the rows are inline.
  const struct SampleRow *rows;
  const struct SamplePenalty *penalties;
  // [rows][chunks][threads]: the highest key of each segment.
  unsigned long long *maxima;
  unsigned *tokens;
  long long row_stride;
  unsigned vocabulary, chunks, penalty_count;
};
