// mma.sync on NVIDIA: a fragment is two m16n8k16 products side by side. ldmatrix loads four 8 x 8 blocks at once, each
// from the rows that eight lanes point at, and can transpose them on the way.
#pragma once

template <class T> struct MatrixUnit {
  using Input = T;
  using Stored = T;
  using Sums = Vec<float, 8>;
  using Left = Vec<u32, 4>;
  using Right = Left;
  static constexpr int depth = 16, lane_rows = 2, lane_columns = 4, run = 2, load_bytes = 16;
  static constexpr int operand_registers = stands_in_for_rdna == 3 ? 8 : 4;
  static constexpr bool loads_transposed = !stands_in_for_rdna, chains = true;

  static DEVICE int row(int i) { return lane_index() / 4 + 8 * i; }
  static DEVICE int column(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }

  // A's four blocks are ordered with the row varying fastest, and B's with k varying fastest.
  template <bool transposed = false, class At> static DEVICE Left load_left(At at) {
    return load_blocks<transposed>(at, lane_index() / 8 % 2, lane_index() / 16);
  }
  template <bool transposed = false, class At> static DEVICE Right load_right(At at) {
    return load_blocks<transposed>(at, lane_index() / 16, lane_index() / 8 % 2);
  }

  static DEVICE void multiply(Sums &sums, Left left, Right right) {
    UNROLL
    for (int j = 0; j < 4; j += 2) {
      float d0 = sums[j], d1 = sums[j + 1], d2 = sums[j + 4], d3 = sums[j + 5];
#define MMA_SYNC(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "            \
      "{%0,%1,%2,%3};"                                                                                                 \
      : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)                                                                         \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[j]), "r"(right[j + 1]))
      if constexpr (same<T, f16>)
        MMA_SYNC("f16");
      else
        MMA_SYNC("bf16");
#undef MMA_SYNC
      sums[j] = d0, sums[j + 1] = d1, sums[j + 4] = d2, sums[j + 5] = d3;
    }
  }

  template <class Combine> static DEVICE float reduce_row(float value, Combine combine) {
    return reduce_lanes<1, 4>(value, combine);
  }

  static DEVICE Left to_left(Sums s) {
    return {pack_pair<T>(s[0], s[1]), pack_pair<T>(s[4], s[5]), pack_pair<T>(s[2], s[3]), pack_pair<T>(s[6], s[7])};
  }

private:
  template <bool transposed, class At> static DEVICE Left load_blocks(At at, int row_block, int k_block) {
    int major = transposed ? k_block : row_block, minor = transposed ? row_block : k_block;
    u32 address = shared_address(at(8 * major + lane_index() % 8, 8 * minor));
    u32 a, b, c, d;
#define LDMATRIX(modifier)                                                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];"                             \
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                                                                    \
               : "r"(address)                                                                                          \
               : "memory")
    if constexpr (transposed)
      LDMATRIX(".trans");
    else
      LDMATRIX("");
#undef LDMATRIX
    return {a, b, c, d};
  }
};
