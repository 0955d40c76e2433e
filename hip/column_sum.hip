// sums[column] += the sum over rows of x, or of x * factors * row_scales[row]: the gradients of biases and norms.
//
// A block takes a stripe of 256 rows by 64 columns. It reads 32 rows at a time, and adds their sums through 8 KiB of
// LDS. If there are several stripes, their f32 sums are the next launch's input.
#include "rowwise.h"

template <class T> struct ColumnSum : Kernel {
  using Params = ColumnSumParams;
  static constexpr int threads = 256, stripe = 256, columns = 64, across = columns / chunk, down = threads / across;
  static constexpr int tile[2] = {stripe, columns};
  struct Shared {
    alignas(16) float sums[down][columns];
  };

  template <class Term> static DEVICE Floats sum_stripe(const Params &p, Term term) {
    int begin = block_x() * stripe, end = min(p.rows, begin + stripe);
    Floats sum = 0;
    UNROLL_BY(4)
    for (int row = begin + thread_index() / across; row < end; row += down) sum += term(row);
    return sum;
  }

  static DEVICE Floats sum_chunk(const Params &p, int column) {
    if (p.factors.start)
      return sum_stripe(p, [&](int row) INLINE {
        return load_chunk<T>(p.x, row, column) * p.row_scales[row] * load_chunk<T>(p.factors, row, column);
      });
    if (p.x_is_f32) return sum_stripe(p, [&](int row) INLINE { return load_chunk<float>(p.x, row, column); });
    return sum_stripe(p, [&](int row) INLINE { return load_chunk<T>(p.x, row, column); });
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    int first = block_y() * columns, offset = thread_index() % across * chunk;
    if (first + offset < p.width)
      store<chunk>(&shared.sums[thread_index() / across][offset], sum_chunk(p, first + offset));
    barrier();

    int column = first + thread_index();
    if (thread_index() >= columns || column >= p.width) return;
    float sum = 0;
    UNROLL_BY(8)
    for (int row = 0; row < down; row++) sum += shared.sums[row][thread_index()];
    T *sums = static_cast<T *>(p.sums);
    if (p.stripe_sums)
      p.stripe_sums[i64(block_x()) * p.width + column] = sum;
    else
      sums[column] = T(float(sums[column]) + sum);
  }
};

KERNEL_FOR_FLOATS(column_sum, ColumnSum)
