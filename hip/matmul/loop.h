// The walk along k that every tiled matrix product shares, and the order of its blocks.
#pragma once
#include "../params/matmul.h"
#include "../tiles/register.h"

struct MatmulTiling {
  int rows, columns, waves_down, waves_across;
  // How much of k a step takes.
  int depth;
  // With two stages of LDS, a step is stored while the one before it is multiplied. With one stage, a step can be twice
  // as deep, and other blocks have to hide the wait.
  int stages;
  // How many steps are on their way through the registers at a time.
  int in_flight = 1;
  int resident_blocks = 1;

  constexpr int waves() const { return waves_down * waves_across; }
  constexpr int wave_rows() const { return rows / waves_down; }
  constexpr int wave_columns() const { return columns / waves_across; }
};

template <MatmulTiling tiling> struct MatmulKernel : Kernel {
  static constexpr int waves = tiling.waves(), threads = waves * wave_size;
  static constexpr int tile[2] = {tiling.rows, tiling.columns}, resident_blocks = tiling.resident_blocks;
  using Drains = Drain<min(tiling.wave_columns(), 64)>[waves];

  // The corner of this wave's part of the block's tile.
  static DEVICE int wave_row() { return wave_index() / tiling.waves_across * tiling.wave_rows(); }
  static DEVICE int wave_column() { return wave_index() % tiling.waves_across * tiling.wave_columns(); }

  // Consecutive blocks go down a band of tiles before they go across, so those that run together share both
  // operands in the cache.
  static DEVICE void place_tile(u32 block, int m, int n, int &row, int &column) {
    constexpr u32 band = BAND_TILES;
    u32 down = ceil_div(m, tiling.rows), across = ceil_div(n, tiling.columns);
    u32 first = block / (band * across) * band, within = block - first * across;
    u32 height = min(band, down - first);
    row = (first + within % height) * tiling.rows, column = within / height * tiling.columns;
  }

  // Loops over `length` of k, copying each step through registers into `ring`. It goes from `first_k` to the end, and
  // then wraps around to the start. The steps are rounded up to a multiple of `in_flight`, and the copies make zeros of
  // what lies past the end.
  //
  // fetch(copy, k) starts a step's loads, land(copy, stage) stores them, and multiply(stage, meanwhile) takes the
  // product.
  template <class Copy, class Stage, class Fetch, class Land, class Multiply>
  static DEVICE void walk(int length, int first_k, Stage *ring, Fetch fetch, Land land, Multiply multiply) {
    constexpr int in_flight = tiling.in_flight, round = in_flight * tiling.depth;
    int end = ceil_div(length, round) * round, k = first_k < end ? first_k : 0;
    // The last fetches wrap around to steps that nobody multiplies. That costs less than a branch in every step.
    auto fetch_next = [&](Copy &copy) INLINE {
      fetch(copy, k);
      k = k + tiling.depth < end ? k + tiling.depth : 0;
    };
    Copy copies[in_flight] = {};
    if constexpr (tiling.stages == 2) fetch_next(copies[in_flight - 1]), land(copies[in_flight - 1], ring[0]);
    UNROLL
    for (Copy &copy : copies) fetch_next(copy);

    ROLLED
    for (int left = end, stage = 0; left > 0; left -= round) {
      UNROLL
      for (int turn = 0; turn < in_flight; turn++) {
        Copy &copy = copies[turn];
        barrier();
        if constexpr (tiling.stages == 1) {
          land(copy, ring[0]);
          fetch_next(copy);
          barrier();
          multiply(ring[0], []() INLINE {});
        } else {
          if (in_flight == 2) stage = turn;
          multiply(ring[stage], [&]() INLINE { land(copy, ring[stage ^ 1]), fetch_next(copy); });
          stage ^= 1;
        }
      }
    }
    barrier();
  }
};
