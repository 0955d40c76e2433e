// WMMA on RDNA 4. The hardware gives each half of the wave two runs of four k. A sum does not care about the order of
// k, so both operands load one run of eight instead, which is also how the result's columns lie.
//
// On AMD a lane owns one column of D, so `left` goes in as B and `right` as A: a lane then owns one row of the sums.
#pragma once

template <class T> struct MatrixUnit {
  using Input = T;
  using Stored = T;
  using Sums = Vec<float, 8>;
  using Left = Vec<u32, 4>;
  using Right = Left;
  static constexpr int depth = 16, lane_rows = 1, lane_columns = 8, run = 8, load_bytes = 16, operand_registers = 4;
  static constexpr bool loads_transposed = false, chains = true;

  static DEVICE int row(int) { return lane_index() % 16; }
  static DEVICE int column(int j) { return lane_index() / 16 * 8 + j; }

  template <class At> static DEVICE Left load_left(At at) { return load_words<4>(at(row(0), column(0))); }
  template <class At> static DEVICE Right load_right(At at) { return load_left(at); }

  static DEVICE void multiply(Sums &sums, Left left, Right right) {
    if constexpr (same<T, f16>)
      sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bits_as<Vec<f16, 8>>(right), bits_as<Vec<f16, 8>>(left),
                                                              sums);
    else
      sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bits_as<Vec<short, 8>>(right),
                                                               bits_as<Vec<short, 8>>(left), sums);
  }

  template <class Combine> static DEVICE float reduce_row(float value, Combine combine) {
    return reduce_lanes<16, 32>(value, combine);
  }

  static DEVICE Left to_left(Sums s) {
    return {pack_pair<T>(s[0], s[1]), pack_pair<T>(s[2], s[3]), pack_pair<T>(s[4], s[5]), pack_pair<T>(s[6], s[7])};
  }
};
