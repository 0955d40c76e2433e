// The tiles of each variant of the float matmul.
#pragma once
#include "loop.h"

// A step takes 64 bytes of each line.
template <class Unit> constexpr MatmulTiling tile_tiling(int side) {
  return {.rows = side,
          .columns = side,
          .waves_down = 4,
          .waves_across = 1,
          .depth = 64 / sizeof(typename Unit::Stored),
          .stages = has_little_lds && side > 64 ? 1 : 2,
          .resident_blocks = 2};
}

enum class MmaVariant { small, large, wide, deep };

template <class Unit> constexpr MatmulTiling mma_tiling(MmaVariant variant) {
  using enum MmaVariant;
  // A step reads a whole line of the cache from each row, and is fetched a whole step's products ahead.
  MatmulTiling tiling{.rows = 128,
                      .columns = 128,
                      .waves_down = has_little_lds ? 4 : 2,
                      .waves_across = 2,
                      .depth = 64,
                      .stages = 1,
                      .resident_blocks = 2};
  if (variant == small) tiling.rows = tiling.columns = 64, tiling.waves_down = 2;
  // A quarter less is copied for each product.
  if (variant == wide) tiling.rows = 256, tiling.waves_down = 4, tiling.resident_blocks = 1;
  // A step reads only half of each cache line, but no wave stops multiplying to store it. RDNA 3's operands leave no
  // registers for a second step in flight.
  if (variant == deep) tiling.depth = 32, tiling.stages = 2, tiling.in_flight = Unit::operand_registers > 4 ? 1 : 2;
  // More than two stages are filled asynchronously.
  if (has_async_copy && variant == small) tiling.stages = 3;
  if (has_async_copy && variant == large) tiling.depth = 32, tiling.stages = 4;
  return tiling;
}
