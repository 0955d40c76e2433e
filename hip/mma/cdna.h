// MFMA on CDNA 2 and later. Each quarter of the wave holds four k of an operand, and four columns of the sums.
//
// On AMD a lane owns one column of D, so `left` goes in as B and `right` as A: a lane then owns one row of the sums.
#pragma once

template <class T> struct MatrixUnit {
  using Input = T;
  using Stored = T;
  using Sums = Vec<float, 4>;
  using Left = Vec<u32, 2>;
  using Right = Left;
  static constexpr int depth = 16, lane_rows = 1, lane_columns = 4, run = 4, load_bytes = 8, operand_registers = 2;
  static constexpr bool loads_transposed = false, chains = true;

  static DEVICE int row(int) { return lane_index() % 16; }
  static DEVICE int column(int j) { return lane_index() / 16 * 4 + j; }

  template <class At> static DEVICE Left load_left(At at) { return load_words<2>(at(row(0), column(0))); }
  template <class At> static DEVICE Right load_right(At at) { return load_left(at); }

  static DEVICE void multiply(Sums &sums, Left left, Right right) {
    if constexpr (same<T, f16>)
      sums =
          __builtin_amdgcn_mfma_f32_16x16x16f16(bits_as<Vec<f16, 4>>(right), bits_as<Vec<f16, 4>>(left), sums, 0, 0, 0);
    else
      sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<Vec<short, 4>>(right), bits_as<Vec<short, 4>>(left),
                                                       sums, 0, 0, 0);
  }

  template <class Combine> static DEVICE float reduce_row(float value, Combine combine) {
    return reduce_lanes<16, 64>(value, combine);
  }

  static DEVICE Left to_left(Sums s) { return {pack_pair<T>(s[0], s[1]), pack_pair<T>(s[2], s[3])}; }
};
