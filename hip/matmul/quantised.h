// The code shared by the products with quantised weights: finding a block's part of the problem, and loading its
// weights.
#pragma once
#include "../epilogue.h"
#include "../quant.h"
#include "loop.h"

template <MatmulTiling tiling, bool transposed> struct QuantMatmulKernel : MatmulKernel<tiling> {
  using Base = MatmulKernel<tiling>;
  using Params = QuantMatmulParams;

  struct Part {
    int row, end_row, column, expert = 0;
    int first_k, length;

    DEVICE explicit Part(const Params &p)
        : end_row(p.m), first_k(block_z() * p.depth_per_split), length(min(p.k - first_k, p.depth_per_split)) {
      if (p.offsets)
        place_among_experts(p);
      else
        Base::place_tile(p.first_block + block_x(), p.m, p.n, row, column);
    }

    DEVICE bool empty() const { return row >= end_row; }

    // The row of the input that a row of the tile reads. Rows past the end read the last one, and their sums are never
    // stored.
    DEVICE u32 input_row(const Params &p, int in_tile) const {
      u32 own = min(row + in_tile, end_row - 1);
      return p.row_tokens ? min(p.row_tokens[own], p.input_rows - 1) : own;
    }

    // The index of the group that lies `down` rows and `across` groups from the corner of the weights' tile at `k`.
    // Past an edge it is clamped to the last group. That is harmless: such a column is never stored, and at such a k
    // the input is zero.
    DEVICE u32 group_at(const Params &p, int k, u32 down, u32 across) const {
      u32 rows = transposed ? p.k : p.n, groups = p.weights.groups_per_row;
      u32 first_row = transposed ? first_k + k : column,
          first_group = u32(transposed ? column : first_k + k) / group_size;
      return (expert * rows + min(first_row + down, rows - 1)) * groups + min(first_group + across, groups - 1);
    }

  private:
    // An expert's tiles are numbered from (rows before it) / (rows of a tile) + (experts before it). That gives every
    // expert enough tile numbers and wastes at most one each, and a block can find its expert without a prefix sum.
    DEVICE void place_among_experts(const Params &p) {
      u32 block = p.first_block + block_x(), across = ceil_div(p.n, tiling.columns), number = block / across;
      u32 start = p.offsets[0], earlier = 0;
      auto first_tile = [&](u32 expert) INLINE { return (p.offsets[expert] - start) / tiling.rows + expert; };
      UNROLL_BY(8)
      for (int other = 1 + lane_index(); other < p.experts; other += wave_size) earlier += first_tile(other) <= number;
      expert = uniform(reduce_wave(earlier, Sum{}));
      row = min<u32>(p.offsets[expert] + (number - first_tile(expert)) * tiling.rows, p.m);
      end_row = min<u32>(p.offsets[expert + 1], p.m);
      column = (block - number * across) * tiling.columns;
    }
  };

  // Maps a tile of `rows` by `groups` groups onto the threads, `together` rows at a time. Neighbouring lanes take
  // neighbouring groups, because a load costs a cycle for each cache line that it touches.
  template <int rows, int groups, int together = 1> struct ThreadMap {
    static constexpr int threads = Base::threads, portions = rows / together * groups;
    static constexpr int count = ceil_div(portions, threads) * together;
    static_assert(portions < threads || portions % threads == 0);

    // A thread that takes no part loads what another does, and stores nothing.
    static DEVICE bool takes_part() {
      if constexpr (portions >= threads) return true;
      return portions % wave_size == 0 ? wave_index() < portions / wave_size : thread_index() < portions;
    }
    // The row of this thread's group `i`, where `i` is below `count`.
    static DEVICE u32 row(int i) {
      return (portion() / groups + i / together * (threads / groups)) * together + i % together;
    }
    static DEVICE u32 group() { return portion() % groups; }

  private:
    static DEVICE u32 portion() { return portions < threads ? u32(thread_index()) % portions : thread_index(); }
  };

  // A step's weights on their way through the registers. Only `unpack` branches on the type, so one main loop serves
  // all.
  template <class ThreadMap> struct WeightCopy {
    GroupWords held[ThreadMap::count];

    DEVICE void fetch(const Params &p, const Part &part, int k) {
      UNROLL
      for (int i = 0; i < ThreadMap::count; i++)
        held[i].fetch(p.weights, part.group_at(p, k, ThreadMap::row(i), ThreadMap::group()));
      keep_order();
    }

    // adjust(type, group) does whatever else depends on the type.
    template <class Adjust>
    DEVICE void unpack(const Params &p, const CodeTable &table, Group (&groups)[ThreadMap::count],
                       Adjust adjust) const {
      with_type(afresh(p.weights.quant_id), [&](auto packed) INLINE {
        UNROLL
        for (int i = 0; i < ThreadMap::count; i++) {
          packed.take_from(held[i]);
          groups[i] = adjust(packed, packed.unpack(table));
          // The registers do not hold every group's points at once.
          if constexpr (decltype(packed)::has_points) keep_order();
        }
      });
    }
  };

  // with_input_type(use) calls `use` with a value of the input's type.
  template <class Sums, class WithType>
  static DEVICE void write(const Params &p, const Part &part, const Sums &sums, typename Base::Drains &drains,
                           WithType with_input_type) {
    int row = part.row + Base::wave_row(), column = part.column + Base::wave_column();
    drains[wave_index()](sums, [&](int i, int j, Vec<float, 8> values) INLINE {
      if (i >= part.end_row - row) return;
      with_input_type([&]<class T>(T)
                          INLINE { Output<T>(p.epilogue, block_z(), row).write_eight(i, column + j, p.n, values); });
    });
  }
};
