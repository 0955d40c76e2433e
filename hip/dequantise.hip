// Rows of a quantised matrix as floats: a range of them, or those that an embedding's indices name.
//
// A thread writes half a group, which is the most that shares a scale in every type. No LDS.
#include "quant.h"

struct Dequantise : Kernel {
  using Params = DequantiseParams;
  static constexpr int threads = 256, half_size = group_size / 2;
  static constexpr int tile[2] = {threads * half_size, 1};

  static DEVICE void run(const Params &p, Shared &) {
    u32 index = u32(block_x()) * threads + thread_index(), halves_per_row = 2 * p.weights.groups_per_row;
    u32 row = index / halves_per_row, half = index % halves_per_row;
    if (row >= p.count) return;
    u32 source = p.indices ? p.indices[row] : p.first_row + row;

    Group group = {};
    float zero = 0;
    if (source < p.weights.rows)
      with_format(p.weights.quant_id, [&]<class F>(F) INLINE {
        group = F::read(p.weights, source * p.weights.groups_per_row + half / 2);
        zero = F::zero;
      });
    auto codes = bits_as<Vec<i8, half_size>>(half % 2 ? group.codes.hi : group.codes.lo);
    auto values = group.scales[half % 2] * (convert<float>(codes) - zero) + group.minimums[half % 2];
    store_to<half_size>(p.out, row, half * half_size, values);
  }
};

KERNEL(dequantise, Dequantise)
