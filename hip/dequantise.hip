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
      with_type(p.weights.quant_id, [&](auto packed) INLINE {
        packed.fetch(p.weights, source * p.weights.groups_per_row + half / 2);
        group = packed.unpack(CodeTable(p.weights));
        zero = packed.zero;
      });
    auto mine = [&](auto both) INLINE { return half % 2 ? both.hi : both.lo; };
    auto codes = convert<float>(bits_as<Vec<i8, half_size>>(mine(group.codes)));
    auto values = mine(group.scales) * (codes - zero) + mine(group.minimums);
    store_to<half_size>(p.out, row, half * half_size, values);
  }
};

KERNEL(dequantise, Dequantise)
