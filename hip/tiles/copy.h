// The copy that fills a tile in LDS from global memory.
#pragma once
#include "global.h"
#include "shared.h"

// One column of a patch of 16-bit elements.
template <int rows, int words> DEVICE Vec<u32, rows / 2> column_of(const Vec<u32, words> (&patch)[rows], int column) {
  Vec<u32, rows / 2> line;
  UNROLL
  for (int i = 0; i < rows / 2; i++) {
    u32 upper = patch[2 * i][column / 2], lower = patch[2 * i + 1][column / 2];
    line[i] = column % 2 ? high_halves(upper, lower) : low_halves(upper, lower);
  }
  return line;
}

// A tile on its way to LDS, with zeros past the matrix's edge. `fetch` it, `send` it and `land` it, with work in
// between to hide the latency.
//
// A copy through registers loads in `fetch` and stores in `land`, and nobody may read the tile from then until a
// barrier. An asynchronous copy does everything in `send`. Call that after the work's first reads of LDS, which would
// otherwise queue up behind it. Its tile can be read after commit_copies(), wait_for_copies() and a barrier.
template <class Tile, int threads, bool may_be_asynchronous = false> class TileCopy {
  using Input = typename Tile::Input;
  using Stored = typename Tile::Stored;
  static constexpr bool transposes = Tile::transposed_by_copy, widens = sizeof(Input) < sizeof(Stored);
  static constexpr bool asynchronous = may_be_asynchronous && has_async_copy && !transposes && !widens;

public:
  // Each thread moves patches: 16 bytes of a row, or a block that it transposes in registers.
  static constexpr int per_thread = Tile::source_rows * Tile::source_columns / threads;
  static constexpr int patch_rows = !transposes ? 1 : sizeof(Stored) == 2 && per_thread >= 32 ? 8 : 4;
  static constexpr int patch_columns = !transposes                               ? 16 / sizeof(Input)
                                       : sizeof(Stored) == 2 && per_thread >= 64 ? 8
                                                                                 : 4;
  static constexpr int words = patch_columns * sizeof(Input) / 4;
  static constexpr int patches_across = Tile::source_columns / patch_columns;
  static constexpr int patches = Tile::source_rows / patch_rows * patches_across;
  static constexpr int passes = ceil_div(patches, threads);
  static_assert(threads % patches_across == 0 && (patches < threads || patches % threads == 0));
  static constexpr int rows_per_pass = min(threads, patches) / patches_across * patch_rows;

  // Neighbouring lanes read neighbouring patches, so that a load takes whole lines of the cache. The rest of their
  // order keeps their stores on different banks.
  static DEVICE u32 first_row(u32 thread = thread_index()) {
    u32 row = thread / patches_across;
    // Two rows of 64 bytes fill the banks if they are four padded rows apart.
    if (!transposes && !Tile::swizzled && Tile::source_columns * sizeof(Stored) == 64)
      return row / 8 * 8 + row % 2 * 4 + row % 8 / 2;
    return (row / lanes_down * lanes_down + thread / lanes_across % lanes_down) * patch_rows;
  }
  static DEVICE u32 first_column(u32 thread = thread_index()) {
    return (thread / (lanes_across * lanes_down) * lanes_across + thread % lanes_across) % patches_across *
           patch_columns;
  }

  TileCopy() = default;
  DEVICE explicit TileCopy(GlobalView<Input> view) { fetch(view); }

  // No load is behind a branch, where the compiler would wait for one before it starts the next. Past the edge a lane
  // reads the last patch again, and `land` discards it.
  DEVICE void fetch(GlobalView<Input> view) {
    source = view;
    offset = (first_row() * source.stride + first_column()) * sizeof(Input);
    row_bytes = afresh(source.stride) * sizeof(Input);
    source.rows = afresh(source.rows), source.columns = afresh(source.columns);
    if (asynchronous) return;
    u32 last = 0;
    if (!source.empty())
      last = (min(source.rows, Tile::source_rows) - 1) * row_bytes +
             (min(source.columns, Tile::source_columns) - patch_columns) * sizeof(Input);
    const char *corner = reinterpret_cast<const char *>(source.readable_corner());
    UNROLL
    for (int pass = 0; pass < passes; pass++) {
      UNROLL
      for (int i = 0; i < patch_rows; i++)
        held[pass][i] =
            load_words<words>(clamped_address(corner, (pass * rows_per_pass + i) * row_bytes, offset, last));
    }
    keep_order();
  }

  // The same for gathered rows. Each pass's row starts `row_starts[pass]` bytes from the view's corner.
  DEVICE void fetch(GlobalView<Input> view, const u32 (&row_starts)[passes]) {
    static_assert(!transposes && !asynchronous);
    source = view, source.rows = Tile::source_rows;
    u32 column = max(min<int>(first_column(), view.columns - patch_columns), 0) * sizeof(Input);
    UNROLL
    for (int pass = 0; pass < passes; pass++)
      held[pass][0] =
          load_words<words>(reinterpret_cast<const char *>(view.readable_corner()) + (row_starts[pass] + column));
    keep_order();
  }

  DEVICE void send(Tile &tile) const {
    if constexpr (asynchronous) {
      const char *corner = reinterpret_cast<const char *>(source.corner);
      UNROLL
      for (int pass = 0; pass < passes; pass++) {
        int row = pass * rows_per_pass;
        if (takes_part())
          copy_async(tile.data + untransposed(pass), corner + offset + row * row_bytes,
                     row < rows_present(thread_index()));
      }
    }
  }

  // Replaces the words of each row of each patch with change(pass, row, words), on their way through the registers.
  template <class Change> DEVICE void update(Change change) {
    UNROLL
    for (int pass = 0; pass < passes; pass++) {
      UNROLL
      for (int i = 0; i < patch_rows; i++) held[pass][i] = change(pass, i, held[pass][i]);
    }
  }

  DEVICE void land(Tile &tile) {
    if (asynchronous || !takes_part()) return;
    if (source.rows < Tile::source_rows || source.columns < Tile::source_columns) {
      keep_branch();
      u32 thread = thread_index();
      settle(thread); // Otherwise the values derived from it hold registers throughout the loop.
      int present = rows_present(thread);
      update([&](int pass, int i, auto row) INLINE { return pass * rows_per_pass + i < present ? row : 0; });
    }
    UNROLL
    for (int pass = 0; pass < passes; pass++) {
      if constexpr (transposes) {
        UNROLL
        for (int column = 0; column < patch_columns; column++) land_column(tile, pass, column);
      } else if constexpr (widens) {
        tile.put(untransposed(pass), bits_as<Vec<u32, patch_columns>>(floats(pass, 0)));
      } else {
        tile.put(untransposed(pass), held[pass][0]);
      }
    }
  }

private:
  // If a patch's column is only half of what a lane reads from LDS at once, two patches that lie one below the other
  // fill that read.
  static constexpr int lanes_down = transposes ? clamp(Tile::padding / patch_rows, 1, rows_per_pass / patch_rows) : 1;
  static constexpr int lanes_across = min(Tile::lanes_served, patches_across);

  GlobalView<Input> source;
  // In bytes: from the corner to this thread's first patch, and from one row to the next.
  u32 offset, row_bytes;
  Vec<u32, words> held[passes][patch_rows];

  static DEVICE bool takes_part() { return patches >= threads || thread_index() < patches; }
  static DEVICE int untransposed(int pass) {
    return Tile::offset(pass * rows_per_pass / 8 * 8, 0, first_row() + pass * rows_per_pass % 8, first_column());
  }

  // How many of the source's rows this thread has, counting from its first.
  DEVICE int rows_present(u32 thread) const {
    return int(first_column(thread)) < source.columns ? source.rows - int(first_row(thread)) : 0;
  }

  DEVICE Vec<float, patch_columns> floats(int pass, int i) const {
    return convert<float>(bits_as<Vec<Input, patch_columns>>(held[pass][i]));
  }

  DEVICE void land_column(Tile &tile, int pass, int column) const {
    Vec<u32, patch_rows * sizeof(Stored) / 4> line;
    if constexpr (sizeof(Stored) == 2) {
      line = column_of(held[pass], column);
    } else {
      UNROLL
      for (int i = 0; i < patch_rows; i++) line[i] = bits_as<u32>(float(floats(pass, i)[column]));
    }
    tile.put(Tile::offset(0, pass * rows_per_pass, first_column(), first_row()) + column * Tile::pitch, line);
  }
};

// A copy that knows its tile, and has been fetched.
template <class Tile, int threads> struct BoundCopy {
  Tile &tile;
  TileCopy<Tile, threads, true> copy;

  DEVICE BoundCopy(Tile &tile, GlobalView<typename Tile::Input> view) : tile(tile), copy(view) {}
  DEVICE void send() const { copy.send(tile); }
  DEVICE void land() { copy.land(tile); }
};

// Two bound copies that are sent and landed together.
template <class First, class Second> struct CopyPair {
  First first;
  Second second;
  DEVICE void send() const { first.send(), second.send(); }
  DEVICE void land() { first.land(), second.land(); }
};

// For a copy that has no work to hide behind.
template <class Copy> DEVICE void send_and_land(Copy copy) { copy.send(), copy.land(); }
