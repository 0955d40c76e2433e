// A wave's f32 sums, in registers.
#pragma once
#include "copy.h"

template <class Unit, int rows, int columns> struct RegisterTile {
  static constexpr int down = rows / fragment, across = columns / fragment;
  // A lane sees its part as a small matrix of its own, whose element (i, j) is the tile's (row(i), column(j)).
  static constexpr int lane_rows = down * Unit::lane_rows, lane_columns = across * Unit::lane_columns;

  typename Unit::Sums fragments[down][across] = {};

  static DEVICE int row(int i) { return i / Unit::lane_rows * fragment + Unit::row(i % Unit::lane_rows); }
  static DEVICE int column(int j) { return j / Unit::lane_columns * fragment + Unit::column(j % Unit::lane_columns); }

  DEVICE float get(int i, int j) const { return fragments[i / Unit::lane_rows][j / Unit::lane_columns][element(i, j)]; }
  DEVICE void set(int i, int j, float value) {
    fragments[i / Unit::lane_rows][j / Unit::lane_columns][element(i, j)] = value;
  }

  // Replaces each element with change(i, j, element).
  template <class Change> DEVICE void update(Change change) {
    UNROLL
    for (int i = 0; i < lane_rows; i++) {
      UNROLL
      for (int j = 0; j < lane_columns; j++) set(i, j, change(i, j, get(i, j)));
    }
  }

  // Stores the 16 rows from `first_row` and `width` columns from `first_column` as a matrix of `T` in LDS.
  template <int width, int pitch, class T> DEVICE void store_strip(T *to, int first_row, int first_column) const {
    UNROLL
    for (int i = 0; i < Unit::lane_rows; i++) {
      UNROLL
      for (int j = 0; j < width / fragment * Unit::lane_columns; j += Unit::run) {
        Vec<float, Unit::run> values;
        UNROLL
        for (int next = 0; next < Unit::run; next++)
          values[next] =
              get(first_row / fragment * Unit::lane_rows + i, first_column / fragment * Unit::lane_columns + j + next);
        store_floats<Unit::run>(to + row(i) * pitch + column(j), values);
      }
    }
  }

  // Adds the product over `depth` values of k. left_at(row, k) and right_at(column, k) give the operands' fragments.
  // meanwhile() is called once, as soon as the unit has enough operands to stay busy.
  template <int depth, class LeftAt, class RightAt, class Meanwhile>
  DEVICE void add_product(LeftAt left_at, RightAt right_at, Meanwhile meanwhile) {
    // One step of the tile path is already hundreds of instructions, so its loop stays a loop.
    constexpr int steps = Unit::chains ? depth / Unit::depth : 1, products = steps * across;
    // Operands are loaded this many products early, which is just enough to cover LDS's latency. Left to itself, the
    // compiler would load ahead until the registers run out.
    constexpr int lead = Unit::chains && down == 1 ? 2 : 1;
    if (!Unit::chains) meanwhile();
    ROLLED
    for (int first_k = 0; first_k < depth; first_k += steps * Unit::depth) {
      typename Unit::Left left[steps][down];
      typename Unit::Right right[products];
      UNROLL
      for (int loading = 0; loading < products + lead; loading++) {
        if (loading < products) {
          int step = loading / across, j = loading % across, k = first_k + step * Unit::depth;
          UNROLL
          for (int i = 0; i < down; i++)
            if (j == 0) left[step][i] = left_at(i * fragment, k);
          right[loading] = right_at(j * fragment, k);
          if (Unit::chains && loading == min(2, products - 1)) meanwhile();
        }
        if (int ready = loading - lead; ready >= 0) {
          UNROLL
          for (int i = 0; i < down; i++)
            Unit::multiply(fragments[i][ready % across], left[ready / across][i], right[ready]);
          keep_order();
        }
      }
    }
    UNROLL
    for (int i = 0; i < down * across; i++) settle(fragments[i / across][i % across]);
  }

  // The operands of one product over `Unit::depth` values of k, for a caller that has the registers to load a whole
  // product ahead.
  struct Operands {
    typename Unit::Left left[down] = {};
    typename Unit::Right right[across] = {};
  };

  template <class LeftAt, class RightAt> static DEVICE Operands operands_at(LeftAt left_at, RightAt right_at, int k) {
    Operands operands;
    UNROLL
    for (int i = 0; i < down; i++) operands.left[i] = left_at(i * fragment, k);
    UNROLL
    for (int j = 0; j < across; j++) operands.right[j] = right_at(j * fragment, k);
    return operands;
  }

  DEVICE void add_product(const Operands &operands) {
    UNROLL
    for (int f = 0; f < down * across; f++)
      Unit::multiply(fragments[f / across][f % across], operands.left[f / across], operands.right[f % across]);
  }

private:
  static DEVICE int element(int i, int j) { return i % Unit::lane_rows * Unit::lane_columns + j % Unit::lane_columns; }
};

// A wave's buffer in LDS, through which its sums go from the unit's fragment layout to whole lines of global memory.
template <int width> struct Drain {
  static constexpr int pitch = width + 4, lanes_across = width / 8;
  alignas(16) float strip[fragment * pitch];

  // Calls write(row, column, eight sums) for all of the tile, with neighbouring lanes on neighbouring columns.
  template <class Unit, int rows, int columns, class Write>
  DEVICE void operator()(const RegisterTile<Unit, rows, columns> &sums, Write write) {
    UNROLL
    for (int first_row = 0; first_row < rows; first_row += fragment) {
      UNROLL
      for (int first_column = 0; first_column < columns; first_column += width) {
        sums.template store_strip<width, pitch>(strip, first_row, first_column);
        wave_barrier();
        int column = lane_index() % lanes_across * 8;
        ROLLED
        for (int row = lane_index() / lanes_across; row < fragment; row += wave_size / lanes_across)
          write(first_row + row, first_column + column, load<8>(strip + row * pitch + column));
        wave_barrier();
      }
    }
  }
};
