// An operand's tile in LDS.
#pragma once
#include "../mma/mma.h"

// Which way an operand lies in global memory: as [line][k], or as [k][line]. A line is a row of `left` or of `right`.
enum class Order { line_major, depth_major };

template <class Unit, int lines, int depth, Order order = Order::line_major> struct SharedTile {
  using Input = typename Unit::Input;
  using Stored = typename Unit::Stored;
  static constexpr int source_rows = order == Order::line_major ? lines : depth;
  static constexpr int source_columns = lines * depth / source_rows;
  // A depth-major source is transposed by the unit's loads if they can do it, and otherwise by the copy.
  static constexpr bool transposed_by_load = order == Order::depth_major && Unit::loads_transposed;
  static constexpr bool transposed_by_copy = order == Order::depth_major && !Unit::loads_transposed;
  static constexpr int stored_rows = transposed_by_load ? depth : lines, stored_columns = lines * depth / stored_rows;
  static constexpr int chunk = 16 / sizeof(Stored);

  // The banks serve 128 bytes at a time, so the loads of `lanes_served` lanes must spread over all of them. Padding a
  // row to an odd number of loads does that. It also keeps every address at a constant offset from the lane's first,
  // which on RDNA saves instructions that would stall the matrix unit.
  static constexpr int padding = Unit::load_bytes / sizeof(Stored), lanes_served = 128 / Unit::load_bytes;
  // An asynchronous copy into padded rows fetches sectors twice, so there the chunks of a row are permuted instead.
  static constexpr bool swizzled = has_async_copy && Unit::loads_transposed;
  static constexpr int pitch = stored_columns + (swizzled ? 0 : padding);
  // A transposing copy writes every fourth or eighth row at once. A gap after each set of rows that are read together
  // spreads those writes over the banks too.
  static constexpr int gap = transposed_by_copy ? padding : 0;

  alignas(swizzled ? 128 : 16) Stored data[stored_rows * pitch + stored_rows / lanes_served * gap];

  // The element at (row, column) from a corner that starts a set of rows. The corner is usually a constant.
  static DEVICE int offset(int corner_row, int corner_column, u32 row, u32 column) {
    if constexpr (swizzled) {
      constexpr u32 span = min(stored_columns, 8 * chunk);
      u32 permuted = (corner_column % span) ^ column ^ (row % 8 * span / (8 * chunk) * chunk);
      return (corner_row + row) * pitch + corner_column / span * span + permuted;
    }
    auto start = [](u32 row) INLINE { return row * pitch + row / lanes_served * gap; };
    return start(corner_row) + start(row) + corner_column + column;
  }

  // Stores neighbours in a row, in pieces no wider than the rows' alignment.
  template <int count> DEVICE void put(int offset, Vec<u32, count> words) {
    if constexpr (4 * count > Unit::load_bytes) {
      put<count / 2>(offset, words.lo);
      put<count / 2>(offset + 2 * count / sizeof(Stored), words.hi);
    } else {
      store_words<count>(data + offset, words);
    }
  }

  DEVICE typename Unit::Left left(int line, int k) const {
    if constexpr (transposed_by_load)
      return Unit::template load_left<true>(from(k, line));
    else
      return Unit::load_left(from(line, k));
  }
  DEVICE typename Unit::Right right(int line, int k) const {
    if constexpr (transposed_by_load)
      return Unit::template load_right<true>(from(k, line));
    else
      return Unit::load_right(from(line, k));
  }

private:
  DEVICE auto from(int corner_row, int corner_column) const {
    return [=, this](int row, int column) INLINE { return data + offset(corner_row, corner_column, row, column); };
  }
};
