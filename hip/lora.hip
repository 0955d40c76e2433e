// out[row] += scale * input[row] A' B' for each adapter that the row has chosen, in two launches for all of them.
//
// The host lists the terms, so only adapters in use are read, and no row meets another row's adapter. A tile of one
// row, as in decoding, has code of its own, which keeps more loads in flight and adds in the same order.
#include "params/lora.h"
#include "rowwise.h"

constexpr int tile_rows = LORA_TILE_ROWS;

template <class T> DEVICE const T *matrix_a(const LoraParams &p, const LoraFactors &factors) {
  return static_cast<const T *>(p.weights) + i64(factors.start) * chunk;
}

DEVICE float *low_rank_of(const LoraParams &p, u32 term, int projection) {
  return p.low_rank + (i64(term) * p.projections + projection) * p.max_rank * tile_rows;
}

// low_rank = scale * input A'. The product is small and deep, so a block takes just four ranks of one term and
// projection, and all its threads share the inputs. Their sums meet in at most 1 KiB of LDS.
template <class T> struct LoraShrink : Kernel {
  using Params = LoraParams;
  static constexpr int threads = 256, waves = threads / wave_size, ranks = 4, resident_blocks = 2;
  static constexpr int tile[2] = {tile_rows, ranks};
  static_assert(LORA_RANK_STEP % ranks == 0);
  struct Shared {
    float sums[waves][ranks][tile_rows];
  };

  template <int rows, int steps>
  static DEVICE void multiply(const Params &p, Shared &shared, const LoraTerm &term, const T *a) {
    float sums[ranks][rows] = {};
    ROLLED
    for (int first = thread_index() * chunk; first < p.inputs; first += steps * threads * chunk) {
      // Past an edge the last chunk or row is loaded again.
      Vec<T, chunk> of_a[steps][ranks], of_input[steps][rows];
      UNROLL
      for (int step = 0; step < steps; step++) {
        int column = min(first + step * threads * chunk, p.inputs - chunk);
        UNROLL
        for (int rank = 0; rank < ranks; rank++) of_a[step][rank] = load<chunk>(a + i64(rank) * p.inputs + column);
        UNROLL
        for (u32 row = 0; row < rows; row++)
          of_input[step][row] = load<chunk>(element<T>(p.input, term.first_row + min(row, term.rows - 1), column));
      }
      UNROLL
      for (int step = 0; step < steps; step++) {
        bool inside = first + step * threads * chunk < p.inputs;
        UNROLL
        for (int at = 0; at < ranks * rows; at++) {
          Floats weights = convert<float>(of_a[step][at / rows]), values = convert<float>(of_input[step][at % rows]);
          float &sum = sums[at / rows][at % rows], longer = sum;
          UNROLL
          for (int i = 0; i < chunk; i++) longer += weights[i] * values[i];
          sum = inside ? longer : sum;
        }
      }
    }
    UNROLL
    for (int at = 0; at < ranks * rows; at++) {
      float of_wave = reduce_wave(sums[at / rows][at % rows], Sum{});
      if (lane_index() == 0) shared.sums[wave_index()][at / rows][at % rows] = of_wave;
    }
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    LoraTerm term = p.terms[block_x()];
    LoraFactors factors = p.factors[term.adapter * p.projections + block_z()];
    u32 first_rank = block_y() * ranks;
    if (first_rank >= factors.rank) return;
    const T *a = matrix_a<T>(p, factors) + i64(first_rank) * p.inputs;
    if (term.rows == 1)
      multiply<1, 4>(p, shared, term, a);
    else
      multiply<tile_rows, 1>(p, shared, term, a);
    barrier();

    u32 rank = thread_index() / tile_rows, row = thread_index() % tile_rows;
    if (rank >= ranks) return;
    float sum = 0;
    UNROLL
    for (int wave = 0; wave < waves; wave++) sum += shared.sums[wave][rank][min(row, term.rows - 1)];
    low_rank_of(p, block_x(), block_z())[first_rank * tile_rows + thread_index()] = sum * (term.scale * factors.scale);
  }
};

// out += low_rank B'. A thread takes one chunk of each of a tile's rows through all of the tile's terms. No LDS.
template <class T> struct LoraExpand : Kernel {
  using Params = LoraParams;
  static constexpr int threads = 128, columns = threads * chunk, ranks = LORA_RANK_STEP, resident_blocks = 3;
  static constexpr int tile[2] = {tile_rows, threads * chunk};

  template <int rows>
  static DEVICE void add(const Params &p, const LoraFactors &factors, const float *low_rank, u32 column,
                         Floats (&sums)[rows]) {
    const T *b = matrix_a<T>(p, factors) + i64(factors.rank) * p.inputs + (column - factors.first_column);
    ROLLED
    for (u32 first = 0; first < factors.rank; first += ranks) {
      Vec<T, chunk> of_b[ranks];
      UNROLL
      for (int rank = 0; rank < ranks; rank++) of_b[rank] = load<chunk>(b + i64(first + rank) * factors.columns);
      UNROLL
      for (int rank = 0; rank < ranks; rank++) {
        if (rows > 1) keep_order(); // On AMD these go to scalar registers, which cannot hold all ranks' at once.
        Vec<float, rows> of_rows = load<rows>(low_rank + (first + rank) * tile_rows);
        UNROLL
        for (int row = 0; row < rows; row++) sums[row] += convert<float>(of_b[rank]) * of_rows[row];
      }
    }
  }

  template <int rows> static DEVICE void update(const Params &p, const LoraTerm &first, u32 column) {
    Floats sums[rows];
    UNROLL
    for (u32 row = 0; row < rows; row++)
      sums[row] = load_chunk<T>(p.out, first.first_row + min(row, first.rows - 1), column);
    ROLLED
    for (u32 term = block_x(); term < block_x() + first.count; term++) {
      const LoraFactors *all = p.factors + p.terms[term].adapter * p.projections;
      ROLLED
      for (int projection = 0; projection < p.projections; projection++) {
        LoraFactors factors = all[projection];
        if (column >= factors.first_column && column < factors.first_column + factors.columns)
          add(p, factors, low_rank_of(p, term, projection), column, sums);
      }
    }
    UNROLL
    for (u32 row = 0; row < rows; row++)
      if (row < first.rows) store_chunk<T>(p.out, first.first_row + row, column, sums[row]);
  }

  static DEVICE void run(const Params &p, Shared &) {
    LoraTerm first = p.terms[block_x()];
    int column = (block_y() * threads + thread_index()) * chunk;
    if (first.count == 0 || column >= p.outputs) return;
    if (first.rows == 1)
      update<1>(p, first, column);
    else
      update<tile_rows>(p, first, column);
  }
};

KERNEL_FOR_FLOATS(lora_shrink, LoraShrink)
KERNEL_FOR_FLOATS(lora_expand, LoraExpand)
