// out[m][n] = epilogue(sum over k of a[m][k] * b[n][k]) for a few rows of `a`: a linear layer while decoding.
//
// The time goes into reading `b`, once. A wave takes two of its rows, 16 bytes a lane and four steps in flight, and
// multiplies them with every row of `a`, which stays in the cache. No LDS.
#include "epilogue.h"

template <class T, int rows> struct Matvec : Kernel {
  using Params = MatmulParams;
  static constexpr int waves = 4, threads = waves * wave_size, wave_columns = 2, chunk = 16 / sizeof(T);
  static constexpr int tile[2] = {rows, waves * wave_columns};

  static DEVICE float add_dot(Vec<u32, 4> a, Vec<u32, 4> b, float sum) {
    if constexpr (has_dot2<T>) {
      UNROLL
      for (int word = 0; word < 4; word++) sum = dot2<T>(a[word], b[word], sum);
    } else {
      auto wide_a = convert<float>(bits_as<Vec<T, chunk>>(a)), wide_b = convert<float>(bits_as<Vec<T, chunk>>(b));
      UNROLL
      for (int i = 0; i < chunk; i++) sum += wide_a[i] * wide_b[i];
    }
    return sum;
  }

  static DEVICE void run(const Params &p, Shared &) {
    int batch = block_y(), down = ceil_div(p.m, rows), row = block_x() % down * rows;
    int column = (block_x() / down * waves + wave_index()) * wave_columns;
    const T *a = static_cast<const T *>(p.a) + batch * p.a_batch_stride;
    const T *b = static_cast<const T *>(p.b) + batch * p.b_batch_stride;

    // Past an edge the last row is read again, and its sums are dropped.
    float sums[rows][wave_columns] = {};
    UNROLL_BY(4)
    for (int k = lane_index() * chunk; k < p.k; k += wave_size * chunk) {
      Vec<u32, 4> of_b[wave_columns];
      UNROLL
      for (int j = 0; j < wave_columns; j++)
        of_b[j] = load_words<4>(b + i64(min(column + j, p.n - 1)) * p.b_stride + k);
      UNROLL
      for (int i = 0; i < rows; i++) {
        Vec<u32, 4> of_a = load_words<4>(a + i64(min(row + i, p.m - 1)) * p.a_stride + k);
        UNROLL
        for (int j = 0; j < wave_columns; j++) sums[i][j] = add_dot(of_a, of_b[j], sums[i][j]);
      }
    }

    // Each of the first lanes writes one element.
    int my_row = lane_index() / wave_columns, my_column = lane_index() % wave_columns;
    float mine = 0;
    UNROLL
    for (int i = 0; i < rows; i++) {
      UNROLL
      for (int j = 0; j < wave_columns; j++) {
        float total = reduce_wave(sums[i][j], Sum{});
        mine = i == my_row && j == my_column ? total : mine;
      }
    }
    if (my_row < min(rows, p.m - row) && column + my_column < p.n)
      Output<T>(p.epilogue, batch, row).template write<1>(my_row, column + my_column, mine);
  }
};

#define VARIANTS(T)                                                                                                    \
  KERNEL(matmul_tile_vector1_##T##_nt, Matvec<T, 1>)                                                                   \
  KERNEL(matmul_tile_vector4_##T##_nt, Matvec<T, 4>)

VARIANTS(bf16)
VARIANTS(f16)
VARIANTS(f32)
