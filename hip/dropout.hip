// out (+)= x * keep / (1 - p). A thread takes one chunk, and one hash decides two neighbours, with 16 bits each. No
// LDS.
#include "random.h"
#include "rowwise.h"

template <class T> struct Dropout : ChunkKernel {
  using Params = DropoutParams;

  static DEVICE void run(const Params &p, Shared &) {
    auto [row, column, inside] = place_in(p.chunks);
    if (!inside) return;
    Floats values = load_chunk<T>(p.x, row, column) * p.scale;
    u64 counter = (p.first_row + row) << 24 | column / 2;
    UNROLL
    for (int pair = 0; pair < chunk / 2; pair++) {
      u32 bits = random_bits(p.seed, counter | pair);
      if ((bits & 0xffff) < p.threshold) values[2 * pair] = 0;
      if (bits >> 16 < p.threshold) values[2 * pair + 1] = 0;
    }
    if (p.accumulate) values += load_chunk<T>(p.out, row, column);
    store_chunk<T>(p.out, row, column, values);
  }
};

KERNEL_FOR_FLOATS(dropout, Dropout)
