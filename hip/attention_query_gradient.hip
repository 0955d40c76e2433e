// The first half of attention's backward pass. With weights P recomputed from the saved log sums:
//
//   delta = out . dOut    dS = P * (dOut . values - delta) * slope    dQueries = scale * dS keys
//
// A block owns some queries of one head, as in the forward pass. The keys' kernel computes P and dS again: that costs
// two products more than adding to dQueries from there, but needs no atomics, so every run gives the same bits.
#include "attention/sweep.h"

template <class Unit, int head> struct QueryGradient : Kernel {
  using Params = AttentionParams;
  using T = typename Unit::Input;
  using Block = Sweep<Unit, head, tiling_of<Unit>(Pass::query_gradient, head)>;
  using Shared = typename Block::Shared;
  using Scores = typename Block::Scores;
  static constexpr int threads = Block::threads, tile[2] = {Block::rows, Block::step}, lane_rows = Scores::lane_rows;

  // The lanes that share a row of the scores share out its dot product, eight columns at a time.
  static DEVICE float delta_of(GlobalView<ResultOf<Unit>> out, GlobalView<T> out_gradient, int row) {
    constexpr int lanes = fragment / Unit::lane_columns;
    float sum = 0;
    UNROLL_BY(2)
    for (int column = Unit::column(0) / Unit::run * 8; column < out.columns; column += 8 * lanes) {
      Vec<float, 8> a = load_floats<8>(out.corner + u32(row * out.stride + column));
      Vec<float, 8> b = load_floats<8>(out_gradient.corner + u32(row * out_gradient.stride + column));
      UNROLL
      for (int i = 0; i < 8; i++) {
        if constexpr (is_scaled<Unit>) b[i] = __builtin_ldexpf(b[i], exponent_of(out_gradient, row));
        sum += a[i] * b[i];
      }
    }
    return Unit::reduce_row(sum, Sum{});
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    Block block(shared);
    Place place(p, p.query_heads);
    int row = (p.row_blocks - 1 - place.row_block) * Block::rows, wave_row = row + block.wave_row();
    if (row >= place.queries.length) return;
    auto own_rows = [&](const HeadsView &of)
                        INLINE { return place.queries.view<T>(of, place.head, p.head_size).at(row, 0); };
    auto result_rows = [&](const HeadsView &of) INLINE {
      return place.queries.view<ResultOf<Unit>>(of, place.head, p.head_size).at(row, 0);
    };
    GlobalView<T> keys = place.keys.view<T>(p.keys, place.head / p.group_size, p.head_size);
    GlobalView<T> values = place.keys.view<T>(p.values, place.head / p.group_size, p.head_size);
    Band band = Band::of_queries(p, place);
    int first = band.first(row) / Block::step * Block::step, end = band.end(row + Block::rows - 1);

    float log_sums[lane_rows], deltas[lane_rows];
    UNROLL
    for (int i = 0; i < lane_rows; i++) {
      // A row past the end repeats the last one, and is never stored.
      int query = min(wave_row + Scores::row(i), place.queries.length - 1);
      i64 at = place.statistics(p, place.head) + query;
      log_sums[i] = finite_log_sum(p.log_sums[at]);
      deltas[i] = delta_of(result_rows(p.out), own_rows(p.out_gradient), query - row);
      if (query == wave_row + Scores::row(i) && block.part() == 0 && Scores::column(0) == 0) p.deltas[at] = deltas[i];
    }

    auto queries = block.template own<0>(own_rows(p.queries));
    auto out_gradient = block.template own<1>(own_rows(p.out_gradient));
    typename Block::Output gradient;
    Scoring scoring(p);
    block.begin(block.then_scores(queries, keys.at(first, 0)));
    ROLLED
    for (int key = first; key < end; key += Block::step) {
      Scores weights = block.scores(queries, keys.at(key, 0), block.then_scores(out_gradient, values.at(key, 0)));
      Scores d_scores =
          block.scores(out_gradient, values.at(key, 0), block.template then_accumulate_again<1>(keys.at(key, 0)));
      scoring.backward(
          weights, d_scores, [&](int i, int) INLINE { return log_sums[i]; },
          [&](int i, int) INLINE { return deltas[i]; },
          [&](Scores &scores) INLINE { band.mask(scores, wave_row, key); });
      block.accumulate(gradient, d_scores, keys.at(key, 0), block.then_scores(queries, keys.at(key + Block::step, 0)));
    }
    block.end();
    block.store(gradient, result_rows(p.query_gradient), p.scale);
  }
};

ATTENTION_KERNELS(attention_query_gradient, 64, QueryGradient)
ATTENTION_KERNELS(attention_query_gradient, 128, QueryGradient)
ATTENTION_KERNELS(attention_query_gradient, 256, QueryGradient)
ATTENTION_KERNELS(attention_query_gradient, 512, QueryGradient)
