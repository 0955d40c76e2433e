#pragma once

// One row's settings. A fraction counts in units of 2^-32.
struct SampleRow {
  // Less than the vocabulary; 0 is off.
  unsigned top_k;
  // The largest fraction is off.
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

struct SampleParams {
  float *logits;
  const struct SampleRow *rows;
  const struct SamplePenalty *penalties;
  // [rows][chunks][threads]: the highest key of each segment.
  unsigned long long *maxima;
  unsigned *tokens;
  long long row_stride;
  unsigned vocabulary, chunks, penalty_count;
};
