// WMMA on RDNA 3 and 3.5. A lane holds all 16 k of an operand, and the wave's two halves must hold the same.
//
// On AMD a lane owns one column of D, so `left` goes in as B and `right` as A: a lane then owns one row of the sums.
#pragma once

template <class T> struct MatrixUnit {
  using Input = T;
  using Stored = T;
  using Sums = Vec<float, 8>;
  using Left = Vec<u32, 8>;
  using Right = Left;
  static constexpr int depth = 16, lane_rows = 1, lane_columns = 8, run = 4, load_bytes = 16, operand_registers = 8;
  static constexpr bool loads_transposed = false, chains = true;

  static DEVICE int row(int) { return lane_index() % 16; }
  static DEVICE int column(int j) { return j / 4 * 8 + lane_index() / 16 * 4 + j % 4; }

  template <class At> static DEVICE Left load_left(At at) { return load_words<8>(at(row(0), 0)); }

  // The hardware deals A's rows to the two halves in turn. Loading them in the order 0, 4, 1, 5, ... gives each lane
  // runs of four columns, and any eight neighbouring lanes still read eight neighbouring rows, on different banks.
  template <class At> static DEVICE Right load_right(At at) {
    int lane = lane_index() % 16;
    return load_words<8>(at(lane / 8 * 8 + lane % 2 * 4 + lane % 8 / 2, 0));
  }

  static DEVICE void multiply(Sums &sums, Left left, Right right) {
    if constexpr (same<T, f16>)
      sums =
          __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bits_as<Vec<f16, 16>>(right), bits_as<Vec<f16, 16>>(left), sums);
    else
      sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bits_as<Vec<short, 16>>(right), bits_as<Vec<short, 16>>(left),
                                                         sums);
  }

  template <class Combine> static DEVICE float reduce_row(float value, Combine combine) {
    return reduce_lanes<16, 32>(value, combine);
  }

  // Each half of the wave holds half of the row. They exchange packed pairs, and both put them in the same order.
  static DEVICE Left to_left(Sums sums) {
    bool upper = lane_index() >= 16;
    Left left;
    UNROLL
    for (int pair = 0; pair < 4; pair++) {
      u32 mine = pack_pair<T>(sums[2 * pair], sums[2 * pair + 1]), other = shuffle_xor<16>(mine);
      left[pair / 2 * 4 + pair % 2] = upper ? other : mine;
      left[pair / 2 * 4 + pair % 2 + 2] = upper ? mine : other;
    }
    return left;
  }
};
