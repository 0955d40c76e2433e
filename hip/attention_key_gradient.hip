// The second half of attention's backward pass. With P and dS as in attention_query_gradient.hip, but transposed:
//
//   dValues = P' dOut    dKeys = scale * dS' queries
//
// A block owns some keys of one key head, and sweeps the queries that see them, for each query head of the group in
// turn.
#include "attention/sweep.h"

template <class Unit, int head_size, Pass pass> struct KeyGradient : Kernel {
  using Params = AttentionParams;
  using T = typename Unit::Input;
  using Block = Sweep<Unit, head_size, tiling_of<Unit>(pass, head_size)>;
  using Scores = typename Block::Scores;
  static constexpr int threads = Block::threads, step = Block::step, tile[2] = {Block::rows, step};
  static constexpr bool of_keys = pass != Pass::value_gradient, of_values = pass != Pass::key_gradient;

  // Here a query is a column, so every lane needs many queries' statistics, and they go through LDS.
  struct Shared {
    typename Block::Shared sweep;
    alignas(16) float log_sums[step], deltas[step];
  };

  // A step's place in the sweep.
  struct Cursor {
    int head, query;
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    Block block(shared.sweep);
    Place place(p, p.query_heads / p.group_size);
    int row = place.row_block * Block::rows, wave_row = row + block.wave_row();
    if (row >= place.keys.length) return;
    auto own_rows = [&](const HeadsView &of)
                        INLINE { return place.keys.view<T>(of, place.head, p.head_size).at(row, 0); };
    auto result_rows = [&](const HeadsView &of)
                           INLINE { return place.keys.view<ResultOf<Unit>>(of, place.head, p.head_size).at(row, 0); };
    auto swept = [&](const HeadsView &of, Cursor at)
                     INLINE { return place.queries.view<T>(of, at.head, p.head_size).at(at.query, 0); };
    Band band = Band::of_keys(p, place);
    int first = band.first(row) / step * step, end = band.end(row + Block::rows - 1);
    int steps = first < end ? ceil_div(end - first, step) * p.group_size : 0;

    i64 first_statistic = afresh(place.statistics(p, 0));
    const float *log_sums = p.log_sums + first_statistic, *deltas = p.deltas + first_statistic;
    // A column past the end repeats the last one, and is masked.
    auto fetch_statistics = [&](Cursor at) INLINE {
      i64 start = afresh(i64(at.head) * p.query_count + at.query);
      u32 column = min<u32>(u32(thread_index()) % step, min(end - 1 - at.query, step));
      return Vec<float, 2>{(log_sums + start)[column], (deltas + start)[column]};
    };
    auto publish = [&](Vec<float, 2> statistics) INLINE {
      if (thread_index() >= step) return;
      shared.log_sums[thread_index()] = finite_log_sum(statistics[0]);
      shared.deltas[thread_index()] = statistics[1];
    };

    auto keys = block.template own<0>(own_rows(p.keys));
    auto values = block.template own<1>(own_rows(p.values));
    typename Block::Output key_gradient, value_gradient;
    // Computing the destinations now means that each holds two scalar registers during the sweep, instead of all the
    // values that it is computed from.
    auto key_destination = result_rows(p.key_gradient), value_destination = result_rows(p.value_gradient);
    if (of_keys) key_destination.corner = afresh(key_destination.corner);
    if (of_values) value_destination.corner = afresh(value_destination.corner);
    // gfx90a is a few scalar registers short, so these values are kept in vector registers.
    constexpr bool is_short_of_scalars = has_little_lds && !Unit::chains && pass == Pass::key_gradient;
    float scale = p.scale;
    settle(scale);
    if (Block::parts > 1 || is_short_of_scalars) settle(key_destination.corner);
    Scoring scoring(p);
    if (is_short_of_scalars) {
      settle(key_destination.stride), settle(key_destination.rows), settle(key_destination.columns);
      settle(scoring.factor), settle(scoring.before_tanh);
    }
    Cursor at{place.head * p.group_size, first};
    if (steps) publish(fetch_statistics(at));
    block.begin(block.then_scores(keys, swept(p.queries, at)));
    ROLLED
    for (; steps > 0; steps--) {
      Cursor next = steps == 1              ? at
                    : at.query + step < end ? Cursor{at.head, at.query + step}
                                            : Cursor{at.head + 1, first};
      GlobalView<T> queries = swept(p.queries, at), out_gradient = swept(p.out_gradient, at);

      Scores weights, d_scores;
      if constexpr (of_keys) {
        weights = block.scores(keys, queries, block.then_scores(values, out_gradient));
        if constexpr (of_values)
          d_scores = block.scores(values, out_gradient, block.template then_accumulate_again<0>(out_gradient));
        else
          d_scores = block.scores(values, out_gradient, block.template then_accumulate_again<1>(queries));
      } else {
        weights = block.scores(keys, queries, block.then_accumulate(out_gradient));
      }
      scoring.backward(
          weights, d_scores, [&](int, int j) INLINE { return shared.log_sums[Scores::column(j)]; },
          [&](int, int j) INLINE { return shared.deltas[Scores::column(j)]; },
          [&](Scores &scores) INLINE { band.mask(scores, wave_row, at.query); });

      Vec<float, 2> statistics = fetch_statistics(next);
      auto next_step = block.then_scores(keys, swept(p.queries, next));
      if constexpr (of_keys && of_values)
        block.accumulate(value_gradient, weights, out_gradient, block.template then_accumulate_again<1>(queries));
      if constexpr (of_keys)
        block.accumulate(key_gradient, d_scores, queries, next_step);
      else
        block.accumulate(value_gradient, weights, out_gradient, next_step);
      // The barriers of the stages on either side keep this apart from the reads.
      publish(statistics);
      at = next;
    }
    block.end();
    if (of_keys) block.store(key_gradient, key_destination, scale);
    if (of_values) block.store(value_gradient, value_destination, 1);
  }
};

ATTENTION_KERNELS(attention_key_value_gradient, 64, KeyGradient, Pass::key_value_gradient)
ATTENTION_KERNELS(attention_key_value_gradient, 128, KeyGradient, Pass::key_value_gradient)
ATTENTION_KERNELS(attention_key_gradient, 256, KeyGradient, Pass::key_gradient)
ATTENTION_KERNELS(attention_key_gradient, 512, KeyGradient, Pass::key_gradient)
ATTENTION_KERNELS(attention_value_gradient, 256, KeyGradient, Pass::value_gradient)
ATTENTION_KERNELS(attention_value_gradient, 512, KeyGradient, Pass::value_gradient)
