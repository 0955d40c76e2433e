// RMSNorm's arithmetic. Kernels that share it give a row the same bits.
#pragma once
#include "rowwise.h"

constexpr int norm_threads = 128;

// 1 / sqrt(mean(x^2) + eps). The whole block calls this; threads past `norm_threads` add only zeros.
template <class T, int threads>
DEVICE float inverse_rms(const T *row, int width, float eps, BlockReduction<threads> &reduce) {
  Floats squares = 0;
  int first = thread_index() < norm_threads ? thread_index() * chunk : width;
  UNROLL_BY(4)
  for (int column = first; column < width; column += norm_threads * chunk) {
    Floats x = load_floats<chunk>(row + column);
    squares += x * x;
  }
  return fast_rsqrt(reduce(sum_of(squares), Sum{}) * fast_rcp(width) + eps);
}

// Rounds a value as storing it as `T` in a separate kernel would. Without settle(), the compiler fuses the conversion
// into the last product.
template <class T, class Value> DEVICE Value as_stored(Value value) {
  settle(value);
  if constexpr (same<Value, float>)
    return T(value);
  else
    return convert<float>(convert<T>(value));
}

DEVICE Floats normalised(Floats x, float inverse_rms, Floats weight, float offset) {
  return x * inverse_rms * (weight + offset);
}
