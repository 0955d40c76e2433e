// The tile path: fragments multiplied by packed dot products, or by FMA where the type has none (bf16 on RDNA 2 and
// CDNA). Such a type is widened once, on its way into LDS, and not by every wave that reads it.
//
// Eight lanes lie across a fragment and the rest down it. Each reads 16 bytes of k at a time, and lanes that share a
// row or a column read the same address, which LDS broadcasts.
#pragma once

template <class T> struct VectorUnit {
  static constexpr int lanes_across = 8, lanes_down = wave_size / lanes_across;
  static constexpr int lane_rows = fragment / lanes_down, lane_columns = fragment / lanes_across, run = 1;
  using Input = T;
  using Stored = Choose<has_dot2<T>, T, float>;
  using Sums = Vec<float, lane_rows * lane_columns>;
  template <int lines> struct Operand {
    Vec<u32, 4> line[lines];
  };
  using Left = Operand<lane_rows>;
  using Right = Operand<lane_columns>;
  static constexpr int depth = 16 / sizeof(Stored), load_bytes = 16, operand_registers = 4 * lane_rows;
  static constexpr bool loads_transposed = false, chains = false;

  static DEVICE int row(int i) { return lane_index() / lanes_across + i * lanes_down; }
  static DEVICE int column(int j) { return lane_index() % lanes_across + j * lanes_across; }

  template <class At> static DEVICE Left load_left(At at) {
    Left left;
    UNROLL
    for (int i = 0; i < lane_rows; i++) left.line[i] = load_words<4>(at(row(i), 0));
    return left;
  }
  template <class At> static DEVICE Right load_right(At at) {
    Right right;
    UNROLL
    for (int j = 0; j < lane_columns; j++) right.line[j] = load_words<4>(at(column(j), 0));
    return right;
  }

  static DEVICE void multiply(Sums &sums, const Left &left, const Right &right) {
    UNROLL
    for (int word = 0; word < 4; word++) {
      UNROLL
      for (int element = 0; element < lane_rows * lane_columns; element++) {
        u32 a = left.line[element / lane_columns][word], b = right.line[element % lane_columns][word];
        if constexpr (has_dot2<T>)
          sums[element] = dot2<T>(a, b, sums[element]);
        else
          sums[element] = __builtin_fmaf(bits_as<float>(a), bits_as<float>(b), sums[element]);
      }
    }
  }

  template <class Value, class Combine> static DEVICE Value reduce_row(Value value, Combine combine) {
    return reduce_lanes<1, lanes_across>(value, combine);
  }
};
