// The matmul for bf16 on RDNA 2, which has a dot product for f16 alone.
//
// f16 has more digits than bf16, and spans 30 binary orders. Call a row of `a` or a column of `b` a line. Scaled by a
// power of two, a line converts to f16 exactly, unless its nonzero values span more than those 30 orders. A first
// kernel finds each line's scale. The product applies it on the way into LDS, and takes it out of the sums again. A
// block with a line that does not fit multiplies in f32, as the plain variant does, so no input loses a bit.
#include "matmul/dense.h"
#include "matmul/tiling.h"

using Magnitudes = Vec<u16, 8>;
constexpr int exponent_one = 1 << 7, orders = 30, does_not_fit = 0xffff;

// The bits of the largest magnitude and of the smallest nonzero one, kept separately for each of eight neighbouring
// elements.
struct Extremes {
  Magnitudes largest = 0, smallest_less_one = 0xffff;

  DEVICE void add(Extremes other) {
    largest = __builtin_elementwise_max(largest, other.largest);
    smallest_less_one = __builtin_elementwise_min(smallest_less_one, other.smallest_less_one);
  }

  // Scans the sets of eight at `first`, `first + step` and so on, up to `end`.
  template <class At> static DEVICE Extremes of(int first, int end, int step, At at) {
    Extremes found;
    UNROLL_BY(4)
    for (int index = first; index < end; index += step) {
      Magnitudes magnitudes = bits_as<Magnitudes>(load_words<4>(at(index)) & 0x7fff7fff);
      found.add({magnitudes, magnitudes - u16(1)});
    }
    return found;
  }
};

DEVICE u16 shift_for(int largest, int smallest_less_one) {
  int shift = max(largest / exponent_one - orders, 0) * exponent_one;
  bool fits = largest < 255 * exponent_one && smallest_less_one + 1 >= shift + exponent_one;
  return fits ? shift : does_not_fit;
}

// A wave takes a row. Grid y is the batch.
struct FindRowShifts : Kernel {
  using Params = FindShiftsParams;
  static constexpr int waves = 4, threads = waves * wave_size, tile[2] = {waves, 1};

  static DEVICE void run(const Params &p, Shared &) {
    int row = block_x() * waves + wave_index();
    if (row >= p.rows) return;
    const u16 *start = static_cast<const u16 *>(p.operand) + block_y() * p.batch_stride + i64(row) * p.stride;
    Extremes own =
        Extremes::of(8 * lane_index(), p.columns, 8 * wave_size, [&](u32 column) INLINE { return start + column; });
    int largest = reduce_wave<int>(__builtin_reduce_max(own.largest), Max{});
    int smallest_less_one = -reduce_wave<int>(-__builtin_reduce_min(own.smallest_less_one), Max{});
    if (lane_index() == 0)
      p.shifts.start[block_y() * p.shifts.batch_stride + row] = shift_for(largest, smallest_less_one);
  }
};

// A block takes 64 columns, and its teams of eight lanes take turns at the rows.
struct FindColumnShifts : Kernel {
  using Params = FindShiftsParams;
  static constexpr int threads = 256, columns = 64, teams = threads / (columns / 8), tile[2] = {columns, 1};
  struct Shared {
    alignas(16) u16 largest[teams][columns], smallest_less_one[teams][columns];
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    int team = thread_index() / (columns / 8), column = thread_index() % (columns / 8) * 8, first = block_x() * columns;
    const u16 *start =
        static_cast<const u16 *>(p.operand) + block_y() * p.batch_stride + min(first + column, p.columns - 8);
    Extremes own = Extremes::of(team, p.rows, teams, [&](int row) INLINE { return start + i64(row) * p.stride; });
    store<8>(&shared.largest[team][column], own.largest);
    store<8>(&shared.smallest_less_one[team][column], own.smallest_less_one);
    barrier();
    if (column = thread_index(); column >= columns) return;
    u16 largest = 0, smallest_less_one = 0xffff;
    UNROLL_BY(8)
    for (team = 0; team < teams; team++) {
      largest = max(largest, shared.largest[team][column]);
      smallest_less_one = min(smallest_less_one, shared.smallest_less_one[team][column]);
    }
    p.shifts.start[block_y() * p.shifts.batch_stride + first + column] = shift_for(largest, smallest_less_one);
  }
};

template <class Unit, Order a_order, Order b_order, MatmulTiling tiling> struct ScaledMatmul : MatmulKernel<tiling> {
  using Params = ScaledMatmulParams;
  using Scaled = Matmul<Unit, a_order, b_order, tiling>;
  using Widened = Matmul<VectorUnit<bf16>, a_order, b_order, tile_tiling<VectorUnit<bf16>>(tiling.rows)>;
  static_assert(Scaled::threads == Widened::threads);
  union Shared {
    typename Scaled::Shared scaled;
    typename Widened::Shared widened;
  };

  // The shifts of a tile's lines. Past the end, the last line's stands in.
  struct Lines {
    const u16 *shifts;
    int first, end;

    DEVICE u16 operator[](int line) const { return shifts[u32(min(first + line, end - 1))]; }

    DEVICE bool all_fit(int count) const {
      bool fit = true;
      UNROLL
      for (int line = 0; line < count; line += wave_size) fit &= (*this)[line + lane_index()] != does_not_fit;
      return !any_lane(!fit);
    }
  };

  // Turns a thread's part of a copy into f16, at four instructions a pair.
  template <class Copy, Order order> struct Scaler {
    using Pair = Vec<u16, 2>;
    static constexpr bool by_rows = order == Order::line_major;
    Pair shifts[by_rows ? Copy::passes : Copy::words];

    DEVICE explicit Scaler(Lines lines) {
      UNROLL
      for (u32 i = 0; i < sizeof shifts / sizeof(Pair); i++) {
        int line = by_rows ? Copy::first_row() + i * Copy::rows_per_pass : Copy::first_column() + 2 * i;
        shifts[i] = {lines[line], lines[line + !by_rows]};
      }
    }

    DEVICE void operator()(Copy &copy) const {
      copy.update([&](int pass, int, Vec<u32, Copy::words> words) INLINE {
        UNROLL
        for (int i = 0; i < Copy::words; i++) {
          // Only a zero lies below the shift, and it stays zero.
          Pair shift = shifts[by_rows ? pass : i], magnitudes = bits_as<Pair>(words[i] & 0x7fff7fff);
          words[i] = (words[i] & 0x80008000) |
                     (bits_as<u32>(__builtin_elementwise_max(magnitudes, shift)) - bits_as<u32>(shift)) << 3;
        }
        return words;
      });
    }
  };

  static DEVICE void run(const Params &params, Shared &shared) {
    const MatmulParams &p = params.product;
    typename Scaled::Part part(p);
    if (part.empty()) return;
    Lines rows{params.a_shifts.start + block_y() * params.a_shifts.batch_stride, part.row, part.end_row};
    Lines columns{params.b_shifts.start + block_y() * params.b_shifts.batch_stride, part.column, p.n};
    if (!rows.all_fit(tiling.rows) || !columns.all_fit(tiling.columns)) return Widened::run(p, shared.widened);

    using Copy = typename Scaled::Copy;
    Scaler<decltype(Copy::a), a_order> scale_a(rows);
    Scaler<decltype(Copy::b), b_order> scale_b(columns);
    auto sums = Scaled::through_registers(part, shared.scaled.ring,
                                          [&](Copy &copy) INLINE { scale_a(copy.a), scale_b(copy.b); });
    Scaled::template write<bf16>(p, part, sums, shared.scaled, [&](u32 row, u32 column, Vec<float, 8> values) INLINE {
      // The two types' exponents are biased by 127 and by 15.
      Vec<int, 8> exponents =
          (convert<int>(load<8>(columns.shifts + column)) + rows.shifts[row]) / exponent_one - 2 * (127 - 15);
      UNROLL
      for (int i = 0; i < 8; i++) values[i] = __builtin_ldexpf(values[i], exponents[i]);
      return values;
    });
  }
};

SCALED_KERNEL(find_row_shifts, FindRowShifts)
SCALED_KERNEL(find_column_shifts, FindColumnShifts)
LAYOUTS(SCALED_KERNEL, matmul_tile_scaled_bf16, ScaledMatmul, VectorUnit<f16>, tile_tiling<VectorUnit<f16>>(128))
