// Normal random numbers by Box and Muller's method: deviation * sqrt(-2 ln u) * sin(angle), with 16 bits of one hash
// for each of u and the angle. A thread writes one chunk. No LDS.
#include "random.h"
#include "rowwise.h"

DEVICE float standard_normal(u32 bits) {
  float u = (float(bits >> 16) + 0.5f) / 65536;
  // Angles from -pi/2 to pi/2 give the same distribution of sines as a whole turn, and in that range a short series is
  // accurate to f32.
  float angle = (float(bits & 0xffff) - 32767.5f) * (3.14159265f / 65536), sine = 1;
  UNROLL
  for (int n = 10; n > 0; n -= 2) sine = 1 - sine * angle * angle * (1.0f / (n * (n + 1)));
  return fast_sqrt(-2 * fast_log(u)) * sine * angle;
}

template <class T> struct FillNormal : ChunkKernel {
  using Params = FillNormalParams;

  static DEVICE void run(const Params &p, Shared &) {
    u64 first = (u64(block_x()) * threads + thread_index()) * chunk;
    if (first >= p.count) return;
    Floats values;
    UNROLL
    for (int i = 0; i < chunk; i++) values[i] = p.deviation * standard_normal(random_bits(p.seed, first + i));
    T *out = static_cast<T *>(p.out) + first;
    if (first + chunk <= p.count && u64(out) % 16 == 0) return store_floats<chunk>(out, values);
    UNROLL
    for (int i = 0; i < chunk; i++)
      if (first + i < p.count) out[i] = T(values[i]);
  }
};

KERNEL_FOR_FLOATS(fill_normal, FillNormal)
