// Flash attention: out = softmax(score(queries . keys)) values, without the score matrix ever reaching memory.
//
// A block owns some queries of one head and sweeps the keys that they see. Each row keeps a reference score, and sums
// its weights and weighted values relative to that. attention/tiling.h has the budgets.
#include "attention/sweep.h"

template <class Unit, int head, bool narrow = false> struct AttentionForward : Kernel {
  using Params = AttentionParams;
  using T = typename Unit::Input;
  using Block = Sweep<Unit, head, tiling_of<Unit>(Pass::forward, head, narrow)>;
  using Shared = typename Block::Shared;
  using Scores = typename Block::Scores;
  static constexpr int threads = Block::threads, tile[2] = {Block::rows, Block::step}, lane_rows = Scores::lane_rows;

  struct Softmax {
    // The reference is raised to the maximum only when the maximum exceeds it by more than this. Weights then stay
    // below 2^8, which f16 holds, and after the first steps the sums are hardly ever rescaled.
    static constexpr float slack = 8;
    // The reference is finite from the start, so that a masked score gives exp2(-inf), and never inf - inf.
    // Each lane's sum covers its own columns only, until the end.
    float reference[lane_rows], sum[lane_rows] = {};

    DEVICE Softmax() {
      UNROLL
      for (float &value : reference) value = -__FLT_MAX__;
    }

    DEVICE void turn_into_weights(Scores &scores, typename Block::Output &out) {
      float top[lane_rows];
      bool outgrown = false;
      UNROLL
      for (int i = 0; i < lane_rows; i++) {
        top[i] = reference[i];
        UNROLL
        for (int j = 0; j < Scores::lane_columns; j++) top[i] = max(top[i], scores.get(i, j));
        outgrown |= top[i] - reference[i] > slack;
      }
      if (any_lane(outgrown)) {
        float factors[lane_rows];
        UNROLL
        for (int i = 0; i < lane_rows; i++) {
          top[i] = Unit::reduce_row(top[i], Max{});
          factors[i] = fast_exp2(reference[i] - top[i]);
          reference[i] = top[i], sum[i] *= factors[i];
        }
        out.scale_rows(factors);
      }
      scores.update([&](int i, int, float score) INLINE {
        float weight = fast_exp2(score - reference[i]);
        sum[i] += weight;
        return weight;
      });
    }
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    Block block(shared);
    Place place(p, p.query_heads);
    // Under a causal mask the last queries take longest, so they start first.
    int row = (p.row_blocks - 1 - place.row_block) * Block::rows, wave_row = row + block.wave_row();
    if (row >= place.queries.length) return;
    GlobalView<T> keys = place.keys.view<T>(p.keys, place.head / p.group_size, p.head_size);
    GlobalView<T> values = place.keys.view<T>(p.values, place.head / p.group_size, p.head_size);
    Band band = Band::of_queries(p, place);
    int first = band.first(row) / Block::step * Block::step, end = band.end(row + Block::rows - 1);

    auto queries = block.template own<0>(place.queries.view<T>(p.queries, place.head, p.head_size).at(row, 0));
    // Computing these now means that each holds two scalar registers during the sweep, instead of all the values that
    // it is computed from. gfx90a has none to spare.
    i64 first_statistic = afresh(place.statistics(p, place.head));
    auto destination = place.queries.view<ResultOf<Unit>>(p.out, place.head, p.head_size).at(row, 0);
    destination.corner = afresh(destination.corner);
    typename Block::Output out;
    Scoring scoring(p);
    Softmax softmax;
    block.begin(block.then_scores(queries, keys.at(first, 0)));
    ROLLED
    for (int key = first; key < end; key += Block::step) {
      Scores scores = block.scores(queries, keys.at(key, 0), block.then_accumulate(values.at(key, 0)));
      scoring(scores);
      band.mask(scores, wave_row, key);
      softmax.turn_into_weights(scores, out);
      block.accumulate(out, scores, values.at(key, 0), block.then_scores(queries, keys.at(key + Block::step, 0)));
    }
    block.end();

    float factors[lane_rows];
    UNROLL
    for (int i = 0; i < lane_rows; i++) {
      float sum = Unit::reduce_row(softmax.sum[i], Sum{}), reference = softmax.reference[i], rescale = 1;
      if (p.sinks) {
        // The sink takes its share of the softmax, and has no value to add.
        float sink = p.sinks[place.head] * log2_e, top = max(reference, sink);
        rescale = fast_exp2(reference - top), sum = sum * rescale + fast_exp2(sink - top), reference = top;
      }
      // A query that sees no key gives zeros.
      factors[i] = sum == 0 ? 0 : rescale * fast_rcp(sum);
      int query = wave_row + Scores::row(i);
      if (p.log_sums && query < place.queries.length && block.part() == 0 && Scores::column(0) == 0)
        p.log_sums[first_statistic + query] = (reference + fast_log2(sum)) * p.log_sum_unit;
    }
    out.scale_rows(factors);
    block.store(out, destination, 1);
  }
};

ATTENTION_KERNELS(attention_forward, 64, AttentionForward)
ATTENTION_KERNELS(attention_forward, 128, AttentionForward)
ATTENTION_KERNELS(attention_forward, 256, AttentionForward)
ATTENTION_KERNELS(attention_forward, 512, AttentionForward)

// The narrow variant puts three times as many waves on a SIMD, but reads more from LDS. Only timing on a card can tell
// which is faster.
MMA_KERNEL(attention_forward_mma_narrow_bf16_128, AttentionForward<MatrixUnit<bf16>, 128, true>)
MMA_KERNEL(attention_forward_mma_narrow_f16_128, AttentionForward<MatrixUnit<f16>, 128, true>)
