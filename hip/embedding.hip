// The embedding, out[t] = table[indices[t]], and its backward pass, table[indices[t]] += rows[t].
//
// The backward pass sorts the rows by index, so that one thread can sum a chunk of all rows with one index and round
// once. A frequent index would make that a long serial walk, so segments of 64 sorted rows that share an index are
// summed first, in parallel. No LDS.
#include "rowwise.h"

// Moves bits, whatever the type: the host describes the matrices in 16-bit elements.
struct Gather : ChunkKernel {
  using Params = GatherParams;

  static DEVICE void run(const Params &p, Shared &) {
    auto [row, column, inside] = place_in(p.chunks);
    if (!inside) return;
    u32 index = p.indices[row];
    Vec<u32, 4> words = 0;
    if (index < p.table_rows) words = load_words<4>(element<u16>(p.table, index, column));
    store_words<4>(element<u16>(p.out, row, column), words);
  }
};

// A stable sort in one launch: a row's place is the number of rows that come before it. That takes quadratic time. But
// each loaded index serves the 16 rows of a wave, and for one batch of tokens the cost is small compared with moving
// their rows.
struct SortIndices : Kernel {
  using Params = SortIndicesParams;
  static constexpr int waves = 4, threads = waves * wave_size, wave_rows = 16;
  static constexpr int tile[2] = {waves * wave_rows, 1};

  static DEVICE u64 key_of(const Params &p, int row) { return u64(p.indices[row]) << 32 | u32(row); }

  static DEVICE void run(const Params &p, Shared &) {
    int first = (block_x() * waves + wave_index()) * wave_rows;
    if (first >= p.count) return;
    u64 keys[wave_rows];
    int before[wave_rows] = {};
    UNROLL
    for (int i = 0; i < wave_rows; i++) keys[i] = key_of(p, min(first + i, p.count - 1));
    UNROLL_BY(4)
    for (int other = lane_index(); other < p.count; other += wave_size) {
      u64 key = key_of(p, other);
      UNROLL
      for (int i = 0; i < wave_rows; i++) before[i] += key < keys[i];
    }

    int place = 0, row = first + lane_index();
    UNROLL
    for (int i = 0; i < wave_rows; i++) {
      int total = reduce_wave(before[i], Sum{});
      place = i == lane_index() ? total : place;
    }
    if (lane_index() < wave_rows && row < p.count) p.sorted[place] = {u32(row), p.indices[row]};
  }
};

template <class T> struct ScatterAdd : ChunkKernel {
  using Params = ScatterParams;
  static constexpr int segment = SCATTER_SEGMENT;

  static DEVICE Floats add_rows(const Params &p, int begin, int end, int column, Floats sum) {
    UNROLL_BY(4)
    for (int at = begin; at < end; at++) sum += load_chunk<T>(p.rows, p.sorted[at].row, column);
    return sum;
  }

  // Where the run of equal indices ends. The steps double and then halve, since most runs are short.
  static DEVICE int end_of_run(const Params &p, int last, u32 index) {
    auto continues_for = [&](int step) INLINE { return last + step < p.count && p.sorted[last + step].index == index; };
    int step = 1;
    for (; continues_for(step); step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2) last += continues_for(step) ? step : 0;
    return last + 1;
  }

  static DEVICE void run(const Params &p, Shared &) {
    auto [row, column, inside] = place_in(p.chunks);
    if (!inside) return;
    int begin = p.sums_segments ? row * segment : row;
    u32 index = p.sorted[begin].index;
    if (index >= p.table_rows) return;
    if (p.sums_segments) {
      if (p.sorted[begin + segment - 1].index == index)
        store_chunk<float>(p.segment_sums, row, column, add_rows(p, begin, begin + segment, column, 0));
      return;
    }

    if (begin > 0 && p.sorted[begin - 1].index == index) return;
    int end = end_of_run(p, begin, index), at = min(end, ceil_div(begin, segment) * segment);
    Floats sum = add_rows(p, begin, at, column, 0);
    UNROLL_BY(4)
    for (; at + segment <= end; at += segment) sum += load_chunk<float>(p.segment_sums, at / segment, column);
    sum = add_rows(p, at, end, column, sum);
    store_chunk<T>(p.table, index, column, load_chunk<T>(p.table, index, column) + sum);
  }
};

KERNEL(gather_rows, Gather)
KERNEL(sort_indices, SortIndices)
KERNEL_FOR_FLOATS(scatter_add_rows, ScatterAdd)
