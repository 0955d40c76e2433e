// A mixture of experts' router: each token's likeliest experts, the pairs' order by expert, the weighted sum of the
// experts' rows, and its backward pass down to the logits.
//
// A wave takes one token or one expert, and in the sum a thread takes one chunk. No LDS.
#include "router.h"
#include "rowwise.h"

template <class T> DEVICE u64 start_of_row(const T &p, u32 row) { return u64(row) * p.width; }

DEVICE u32 row_of(const Choices &c, u32 pair) { return min(c.rows[pair], c.tokens * c.chosen - 1); }

DEVICE u32 expert_of(const Choices &c, u32 pair) { return min(c.experts[pair], c.expert_count - 1); }

template <class T> DEVICE float scale_of(const ExpertOutputs &outputs, u32 expert) {
  return outputs.scales ? float(static_cast<const T *>(outputs.scales)[expert]) : 1;
}

struct WaveKernel : Kernel {
  static constexpr int waves = 2, threads = waves * wave_size;
  static constexpr int tile[2] = {waves, 1};

  static DEVICE u32 item() { return u32(block_x()) * waves + wave_index(); }
};

struct ChooseExperts : WaveKernel {
  using Params = Choices;

  struct Candidate {
    float logit;
    u32 expert;
  };

  // The likeliest of those that rank below `last`. Of equals, the lower expert ranks higher.
  static DEVICE Candidate next_after(const Params &p, u32 token, Candidate last) {
    Candidate best = {-infinity, 0};
    UNROLL_BY(4)
    for (u32 expert = lane_index(); expert < p.expert_count; expert += wave_size) {
      float logit = finite_logit(p, token, expert);
      bool below = logit < last.logit || (logit == last.logit && expert > last.expert);
      if (below && logit > best.logit) best = {logit, expert};
    }
    float logit = reduce_wave(best.logit, Max{});
    return {logit, ~reduce_wave(best.logit == logit ? ~best.expert : 0u, Max{})};
  }

  static DEVICE void run(const Params &p, Shared &) {
    u32 token = item(), lane = lane_index();
    if (token >= p.tokens) return;
    Candidate last = {infinity, 0}, mine = {-infinity, 0};
    ROLLED
    for (u32 choice = 0; choice < p.chosen; choice++) {
      last = next_after(p, token, last);
      if (choice == lane) mine = last;
    }
    write_choices(p, token, mine.expert, mine.logit);
  }
};

// The sum over the lanes before this one. `total` is the sum over the aligned `width` lanes around it.
template <int width = 1> DEVICE u32 sum_before(u32 total) {
  if constexpr (width < wave_size) {
    u32 other = shuffle_xor<width>(total);
    return (lane_index() & width ? other : 0) + sum_before<2 * width>(total + other);
  }
  return 0;
}

// A counting sort, and so a stable one. A wave goes through all pairs twice, with a few neighbours to a lane: it counts
// those of lower experts, and then places its own expert's.
struct SortPairs : WaveKernel {
  using Params = SortPairsParams;
  static constexpr u32 lane_pairs = 16, step = lane_pairs * wave_size;

  // A bit for each of the pairs from `first` on whose expert passes the test.
  template <class Test> static DEVICE u32 find(const Choices &c, u32 first, Test test) {
    u32 pairs = c.tokens * c.chosen, found = 0;
    UNROLL
    for (u32 i = 0; i < lane_pairs; i++)
      found |= (test(c.experts[min(first + i, pairs - 1)]) & (first + i < pairs)) << i;
    return found;
  }

  static DEVICE void run(const Params &p, Shared &) {
    const Choices &c = p.choices;
    u32 expert = item(), pairs = c.tokens * c.chosen, own_first = lane_index() * lane_pairs, lower = 0;
    if (expert > c.expert_count) return;
    ROLLED
    for (u32 start = 0; start < pairs; start += step)
      lower += __builtin_popcount(find(c, start + own_first, [&](u32 other) INLINE { return other < expert; }));
    u32 offset = reduce_wave(lower, Sum{});
    if (lane_index() == 0) p.offsets[expert] = offset;
    ROLLED
    for (u32 start = 0; start < pairs; start += step) {
      u32 own = find(c, start + own_first, [&](u32 other) INLINE { return other == expert; });
      u32 count = __builtin_popcount(own), row = offset + sum_before(count);
      offset += reduce_wave(count, Sum{});
      ROLLED
      for (; own; own &= own - 1, row++) {
        u32 pair = start + own_first + __builtin_ctz(own);
        c.rows[pair] = row, p.row_tokens[row] = pair / c.chosen, p.row_experts[row] = expert;
      }
    }
  }
};

template <class T> struct CombineExperts : ChunkKernel {
  using Params = CombineParams;

  static DEVICE void run(const Params &p, Shared &) {
    const Choices &c = p.choices;
    auto [token, column, inside] = place_in({c.tokens * (p.width / chunk), p.width / chunk});
    if (!inside) return;
    auto chunk_of = [&, column = column](const void *matrix, u32 row) INLINE {
      return load_floats<chunk>(static_cast<const T *>(matrix) + start_of_row(p, row) + column);
    };
    Floats sum = 0;
    auto add_rows = [&, token = token](auto output_of) INLINE {
      UNROLL_BY(4)
      for (u32 pair = token * c.chosen; pair < (token + 1) * c.chosen; pair++)
        sum += (c.weights ? c.weights[pair] : 1) * output_of(pair, chunk_of(p.rows, row_of(c, pair)));
    };
    // The branch is outside the loop, so that several rows are in flight at once.
    if (p.outputs.biases)
      add_rows([&](u32 pair, Floats row) INLINE {
        return scale_of<T>(p.outputs, expert_of(c, pair)) * (row + chunk_of(p.outputs.biases, expert_of(c, pair)));
      });
    else if (p.outputs.scales)
      add_rows([&](u32 pair, Floats row) INLINE { return scale_of<T>(p.outputs, expert_of(c, pair)) * row; });
    else
      add_rows([](u32, Floats row) INLINE { return row; });
    if (p.shared) sum += shared_gate(c, token) * chunk_of(p.shared, token);
    if (p.addend) sum += chunk_of(p.addend, token);
    store_floats<chunk>(static_cast<T *>(p.out) + start_of_row(p, token) + column, sum);
  }
};

// Let d be the gradient of a weight w, and s the sum of w d over the choices. A chosen logit's gradient is w (d - s).
// The gradient of any other logit is -s times its probability, or zero if the weights were normalised.
template <class T> struct CombineExpertsBackward : WaveKernel {
  using Params = CombineBackwardParams;

  // Overwrites a row with its gradient, and returns the gradient of its weight. The bias may be null.
  static DEVICE float back_through(const Params &p, u32 token, void *matrix, u32 row, float weight,
                                   const T *bias = nullptr) {
    const T *gradient = static_cast<const T *>(p.gradient) + start_of_row(p, token);
    T *values = static_cast<T *>(matrix) + start_of_row(p, row);
    float sum = 0;
    for (u32 column = lane_index() * chunk; column < p.width; column += wave_size * chunk) {
      Floats incoming = load_floats<chunk>(gradient + column), output = load_floats<chunk>(values + column);
      if (bias) output += load_floats<chunk>(bias + column);
      sum += sum_of(incoming * output);
      store_floats<chunk>(values + column, weight * incoming);
    }
    return reduce_wave(sum, Sum{});
  }

  static DEVICE void run(const Params &p, Shared &) {
    const Choices &c = p.choices;
    u32 token = item(), lane = lane_index(), first = token * c.chosen;
    if (token >= c.tokens) return;
    auto write = [&](u32 logit, float value) INLINE {
      store_floats<1>(static_cast<T *>(p.logit_gradient) + u64(token) * c.logit_count + logit, value);
    };

    float mine = 0, mean = 0;
    ROLLED
    for (u32 choice = 0; choice < c.chosen; choice++) {
      u32 expert = expert_of(c, first + choice), row = row_of(c, first + choice);
      float weight = c.weights[first + choice], scale = scale_of<T>(p.outputs, expert);
      const T *bias = p.outputs.biases ? static_cast<const T *>(p.outputs.biases) + start_of_row(p, expert) : nullptr;
      float unscaled = back_through(p, token, p.rows, row, weight * scale, bias), slope = scale * unscaled;
      if (p.scale_terms && lane == 0) p.scale_terms[row] = weight * unscaled;
      mine = choice == lane ? slope : mine, mean += weight * slope;
    }
    if (p.shared) {
      float gate = shared_gate(c, token), slope = back_through(p, token, p.shared, token, gate);
      if (lane == 0) write(c.expert_count, slope * gate * (1 - gate));
    }
    if (lane < c.chosen) write(expert_of(c, first + lane), c.weights[first + lane] * (mine - mean));

    // Any probability follows from the likeliest expert's.
    float largest = finite_logit(c, token, expert_of(c, first)), factor = c.normalise ? 0 : -mean * c.weights[first];
    ROLLED
    for (u32 expert = lane; expert < c.expert_count; expert += wave_size) {
      bool chosen = false;
      for (u32 choice = 0; choice < c.chosen; choice++) chosen |= expert_of(c, first + choice) == expert;
      if (!chosen) write(expert, factor * fast_exp(finite_logit(c, token, expert) - largest));
    }
  }
};

template <class T> struct ScaleGradient : WaveKernel {
  using Params = ScaleGradientParams;

  static DEVICE void run(const Params &p, Shared &) {
    u32 expert = item();
    if (expert >= p.expert_count) return;
    float sum = 0;
    for (u32 row = p.offsets[expert] + lane_index(); row < p.offsets[expert + 1]; row += wave_size)
      sum += p.scale_terms[row];
    sum = reduce_wave(sum, Sum{});
    T *gradient = static_cast<T *>(p.gradient) + expert;
    if (lane_index() == 0) *gradient = T(float(*gradient) + sum);
  }
};

KERNEL(choose_experts, ChooseExperts)
KERNEL(sort_pairs, SortPairs)
KERNEL_FOR_FLOATS(combine_experts, CombineExperts)
KERNEL_FOR_FLOATS(combine_experts_backward, CombineExpertsBackward)
KERNEL_FOR_FLOATS(expert_scale_gradient, ScaleGradient)
