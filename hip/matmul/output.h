// A wave's sums on their way from the registers to the output, where they are added to an addend.
#pragma once
#include "../epilogue.h"
#include "../tiles/register.h"

// Writes the sums as a `Drain` does, but first loads all of the wave's addend. If each piece were loaded where it is
// used, it would cost a round trip to memory, and those round trips take most of the time of a shallow product such as
// LoRA's.
//
// The output has `rows_left` rows from the wave's first, and ends before `end_column`. finish(row, column, eight sums)
// may change the sums. Returns false, and does nothing, if the addend cannot be loaded so.
template <class T, int width, class Unit, int rows, int columns, class Finish>
DEVICE bool drain_onto_addend(Drain<width> &drain, const RegisterTile<Unit, rows, columns> &sums,
                              const Output<T> &output, int rows_left, int first_column, int end_column, Finish finish) {
  if constexpr (sizeof(T) == 2) {
    if (!output.only_adds_pieces()) return false;
    if (rows_left <= 0) return true;
    constexpr int lanes_across = width / 8, rows_a_turn = wave_size / lanes_across;
    constexpr int turns = ceil_div(fragment, rows_a_turn), across = columns / width, strips = rows / fragment * across;
    int lane_row = lane_index() / lanes_across, lane_column = lane_index() % lanes_across * 8;
    auto row_of = [&](int strip, int turn) INLINE { return strip / across * fragment + turn * rows_a_turn + lane_row; };
    auto column_of = [&](int strip) INLINE { return first_column + strip % across * width + lane_column; };

    // Past an edge the last piece is loaded again.
    Vec<u32, 4> addends[strips][turns];
    UNROLL
    for (int at = 0; at < strips * turns; at++)
      addends[at / turns][at % turns] = output.fetch_addend(min(row_of(at / turns, at % turns), rows_left - 1),
                                                            min(column_of(at / turns), end_column - 8));
    UNROLL
    for (int strip = 0; strip < strips; strip++) {
      sums.template store_strip<width, Drain<width>::pitch>(drain.strip, strip / across * fragment,
                                                            strip % across * width);
      wave_barrier();
      UNROLL
      for (int turn = 0; turn < turns; turn++) {
        int row = row_of(strip, turn), column = column_of(strip), in_strip = turn * rows_a_turn + lane_row;
        if (in_strip < fragment && row < rows_left && column < end_column)
          output.write_onto(addends[strip][turn], row, column,
                            finish(row, column, load<8>(drain.strip + in_strip * Drain<width>::pitch + lane_column)));
      }
      wave_barrier();
    }
    return true;
  }
  return false;
}
