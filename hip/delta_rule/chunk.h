// The delta rule for a chunk of 32 tokens at once, each a row of Q, K and V. With D[i][j] the decay from token j to
// token i >= j, `from_start` the decay from the chunk's start to each token, and `to_end` from each to its end:
//
//   T = inverse(I + beta (D * K K' below the diagonal)),  P = D * Q K'
//   U = T beta (V - from_start K S)
//   out = from_start Q S + P U
//   S = from_start[31] S + K' to_end U
//
// A decay is always the exponential of a sum of g over the tokens in between. It is never a quotient or a difference of
// running sums, which would lose their precision under strong decays. Products are FMAs in f32 from LDS, on every
// target.
#pragma once
#include "problem.h"

constexpr int chunk_tokens = CHUNK_TOKENS;

// The padding lets neighbouring lanes read neighbouring rows from different banks.
template <int rows, int columns> using Padded = float[rows][columns + 4];

// A chunk's normalised queries and keys.
struct UnitHeads {
  alignas(16) Padded<chunk_tokens, MAX_DELTA_HEAD> queries, keys;

  template <int threads> DEVICE void read(const DeltaProblem &p, TokenChunk chunk, int key_head) {
    constexpr int step = threads / LaneVector::lanes, passes = chunk_tokens / step;
    int first_row = thread_index() / LaneVector::lanes;
    LaneVector query[passes], key[passes];
    with_type(p.type, [&]<class T>(T) INLINE {
      UNROLL
      for (int pass = 0; pass < passes; pass++) {
        int row = first_row + pass * step, length = row < chunk.tokens ? p.key_dim : 0;
        const T *token = element<T>(p.qkv, chunk.first + min(row, chunk.tokens - 1), 0);
        query[pass] = LaneVector::read(token + query_column(p, key_head), length);
        key[pass] = LaneVector::read(token + key_column(p, key_head), length);
      }
    });
    UNROLL
    for (int pass = 0; pass < passes; pass++) {
      query[pass].scale(query[pass].inverse_length() * query_scale(p));
      key[pass].scale(key[pass].inverse_length());
      query[pass].write(queries[first_row + pass * step], MAX_DELTA_HEAD);
      key[pass].write(keys[first_row + pass * step], MAX_DELTA_HEAD);
    }
  }
};

// The sum of a row's elements from `begin` up to but excluding `end`. Reading all of them avoids a branch for each.
DEVICE float sum_between(const float *row, int begin, int end) {
  float sum = 0;
  UNROLL_BY(2)
  for (int first = 0; first < chunk_tokens; first += 4) {
    Quad terms = load<4>(row + first);
    UNROLL
    for (int i = 0; i < 4; i++) sum += u32(first + i - begin) < u32(max(end - begin, 0)) ? terms[i] : 0;
  }
  return sum;
}

// The decay over the tokens after `from`, up to and including `to`.
DEVICE float decay_between(const float *log_decays, int from, int to) {
  return fast_exp(sum_between(log_decays, from + 1, to + 1));
}

// A thread's part of a product: four neighbouring columns of a few rows. `b` is a matrix in LDS.
template <int rows> struct Patch {
  Quad at[rows] = {};

  // Adds A B, where `row_of_a` gives the start of each of the patch's rows.
  template <class RowOfA, int stride>
  DEVICE void add_product(RowOfA row_of_a, const float (*b)[stride], int column, int depth) {
    UNROLL_BY(2)
    for (int k = 0; k < depth; k += 4) {
      Quad a[rows];
      UNROLL
      for (int row = 0; row < rows; row++) a[row] = load<4>(row_of_a(row) + k);
      UNROLL
      for (int i = 0; i < 4; i++) {
        Quad of_b = load<4>(&b[k + i][column]);
        UNROLL
        for (int row = 0; row < rows; row++) at[row] += a[row][i] * of_b;
      }
    }
  }

  // The same for neighbouring rows of A.
  template <int a_stride, int stride>
  DEVICE void add_product(const float (*a)[a_stride], int first_row, const float (*b)[stride], int column, int depth) {
    add_product([&](int row) INLINE { return a[first_row + row]; }, b, column, depth);
  }

  // Adds A'B, where both have a row for each token.
  template <int a_stride, int stride>
  DEVICE void add_transposed(const float (*a)[a_stride], int first_row, const float (*b)[stride], int column) {
    UNROLL_BY(4)
    for (int token = 0; token < chunk_tokens; token++) {
      Vec<float, rows> of_a = load<rows>(&a[token][first_row]);
      Quad of_b = load<4>(&b[token][column]);
      UNROLL
      for (int row = 0; row < rows; row++) at[row] += of_a[row] * of_b;
    }
  }

  template <int stride> DEVICE void write(float (*to)[stride], int first_row, int column) const {
    UNROLL
    for (int row = 0; row < rows; row++) store<4>(&to[first_row + row][column], at[row]);
  }
};

// One thread's four of the 32 x 32 pairs of tokens, in a block of 256.
struct Pairs {
  static constexpr int threads = 256, count = 4, half = chunk_tokens / 2;
  Quad at = 0;

  static DEVICE int row(int pair) { return thread_index() / half + pair / 2 * half; }
  static DEVICE int column(int pair) { return thread_index() % half + pair % 2 * half; }

  // Adds A B'.
  template <int stride> DEVICE void add_dots(const float (*a)[stride], const float (*b)[stride], int depth) {
    UNROLL_BY(2)
    for (int k = 0; k < depth; k += 4) {
      UNROLL
      for (int pair = 0; pair < count; pair++) {
        Quad of_a = load<4>(&a[row(pair)][k]), of_b = load<4>(&b[column(pair)][k]);
        UNROLL
        for (int i = 0; i < 4; i++) at[pair] += of_a[i] * of_b[i];
      }
    }
  }

  template <int stride> DEVICE void write(float (*to)[stride]) const {
    UNROLL
    for (int pair = 0; pair < count; pair++) to[row(pair)][column(pair)] = at[pair];
  }
};
