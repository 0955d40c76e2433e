// Adds a split matmul's partial sums in the order of k, and applies the epilogue. A thread takes one element.
#include "epilogue.h"

template <class T> struct SplitSum : Kernel {
  using Params = SplitSumParams;
  static constexpr int threads = 256;

  static DEVICE void run(const Params &p, Shared &) {
    u32 count = p.m * p.n, at = block_x() * threads + thread_index();
    if (at >= count) return;
    const float *partial = p.partial_sums + i64(block_y()) * p.splits * count + at;
    float sum = 0;
    UNROLL_BY(4)
    for (int split = 0; split < p.splits; split++) sum += partial[i64(split) * count];
    Output<T>(p.epilogue, block_y(), at / p.n).template write<1>(0, at % p.n, sum);
  }
};

KERNEL_FOR_FLOATS(split_sum, SplitSum)
