// Draws a token from each row of logits: penalties, top-k, top-p, min-p, temperature. Nothing is sorted.
//
// A token's key is its logit and then its inverted id, so no two are equal. Each filter raises a floor on the keys.
// Top-k, top-p and the draw all ask one question: going down the keys, where does a running sum of weights reach a
// target? Weights are integers, so the order of the additions does not matter. With up to 256 candidates, comparing all
// pairs gives the answer. More candidates are first narrowed down with histograms of 16 bins, one histogram for each
// thread, in 48 KiB of LDS.
//
// Only the first pass, which leaves the highest key of every segment of 32 tokens, is spread over the GPU. One block a
// row does the rest, and skips the segments that lie below the floor: with top-k 40, all but about 40.
#include "arch/arch.h"
#include "params/sample.h"

using Key = u64;
constexpr int block_threads = 256, segment_tokens = 32, chunk_tokens = block_threads * segment_tokens;

// NaN counts as minus infinity, and the two zeros as one. No token's key is 0.
DEVICE Key key_of(float logit, u32 token) {
  u32 bits = bits_as<u32>(logit == logit ? logit + 0.0f : -infinity);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}
DEVICE Key lowest_key_of(float logit) { return key_of(logit, ~0u); }
DEVICE float logit_of(Key key) { return bits_as<float>(u32(key >> 63 ? key >> 32 ^ 1u << 31 : ~key >> 32)); }
DEVICE u32 token_of(Key key) { return ~u32(key); }

// A thread's segment of a chunk is every 256th token, so a wave reads neighbours.
template <class Visit> DEVICE void visit_segment(const SampleParams &p, u32 chunk, Visit visit) {
  constexpr int in_flight = 16;
  const float *logits = p.logits + block_x() * p.row_stride;
  u32 end = min((chunk + 1) * chunk_tokens, p.vocabulary);
  ROLLED
  for (u32 first = chunk * chunk_tokens + thread_index(); first < end; first += in_flight * block_threads) {
    float values[in_flight];
    UNROLL
    for (int i = 0; i < in_flight; i++) values[i] = logits[min(first + i * block_threads, end - 1)];
    UNROLL
    for (int i = 0; i < in_flight; i++)
      if (first + i * block_threads < end) visit(key_of(values[i], first + i * block_threads));
  }
}

DEVICE Key &segment_maximum(const SampleParams &p, u32 chunk) {
  return p.maxima[(i64(block_x()) * p.chunks + chunk) * block_threads + thread_index()];
}

struct Penalise : Kernel {
  using Params = SampleParams;
  static constexpr int threads = 64;

  static DEVICE void run(const Params &p, Shared &) {
    u32 at = u32(block_x()) * threads + thread_index();
    if (at >= p.penalty_count) return;
    SamplePenalty penalty = p.penalties[at];
    float &logit = p.logits[penalty.row * p.row_stride + penalty.token];
    logit = (logit > 0 ? logit / penalty.repeat : logit * penalty.repeat) - penalty.subtract;
  }
};

struct Maxima : Kernel {
  using Params = SampleParams;
  static constexpr int threads = block_threads;
  static constexpr int tile[2] = {1, chunk_tokens};

  static DEVICE void run(const Params &p, Shared &) {
    Key highest = 0;
    visit_segment(p, block_y(), [&](Key key) INLINE { highest = max(highest, key); });
    segment_maximum(p, block_y()) = highest;
  }
};

// A probability relative to the best token's, in units of 2^-31.
struct Likelihood {
  float best, inverse_temperature;

  DEVICE u32 operator()(Key key) const {
    float below = logit_of(key) == best ? 0 : (logit_of(key) - best) * inverse_temperature;
    return u32(fast_exp(below) * 0x1p31f + 0.5f);
  }
  // Every key below this one has no weight.
  DEVICE Key floor() const { return lowest_key_of(best - 23 * fast_rcp(inverse_temperature)); }
};

DEVICE u64 part_of(u64 total, u32 fraction) { return (total >> 32) * fraction + (u64(u32(total)) * fraction >> 32); }

struct Draw : Kernel {
  using Params = SampleParams;
  static constexpr int threads = block_threads, bins = 16, parts = threads / bins;

  struct Shared {
    u64 bin_weights[bins][threads];
    u32 bin_counts[bins][threads];
    Key keys[threads], found;
    u32 weights[threads], count;
  };

  // The tokens that are still in the running. The whole block calls each method together.
  struct Candidates {
    const Params &p;
    Shared &shared;
    Key floor = 1, best = 0;
    // Once they are few enough, a thread holds one candidate, or 0.
    bool held = false;
    Key mine = 0;

    template <class Visit> DEVICE void visit_between(Key low, Key high, Visit visit) const {
      auto filtered = [&](Key key) INLINE {
        if (low <= key && key <= high) visit(key);
      };
      if (held) return filtered(mine);
      for (u32 first = 0; first < p.chunks; first += 32) {
        // Each lane first lists its segments that reach `low`, so that different lanes can work on different chunks at
        // once.
        u32 live = 0;
        UNROLL_BY(8)
        for (u32 i = 0; i < min(32u, p.chunks - first); i++) live |= u32(segment_maximum(p, first + i) >= low) << i;
        for (; live; live &= live - 1) visit_segment(p, first + __builtin_ctz(live), filtered);
      }
    }

    // Lists the candidates in `shared.keys`, in any order. A count above `threads` means that they did not fit.
    DEVICE u32 gather(Key low, Key high) const {
      barrier();
      if (thread_index() == 0) shared.count = 0;
      barrier();
      u32 place = 0;
      visit_between(low, high, [&](Key key) INLINE {
        if (place < threads) place = __atomic_fetch_add(&shared.count, 1, __ATOMIC_RELAXED);
        if (place < threads) shared.keys[place] = key;
      });
      barrier();
      return shared.count;
    }

    // The highest of the listed keys at which the running sum reaches `target_of(the sum of all)`.
    template <class Weigh, class Target> DEVICE Key cross_listed(u32 count, Weigh weigh, Target target_of) const {
      bool listed = u32(thread_index()) < count;
      Key key = listed ? shared.keys[thread_index()] : 0;
      u32 weight = listed ? weigh(key) : 0;
      shared.weights[thread_index()] = weight;
      barrier();
      u64 above = 0, total = 0;
      UNROLL_BY(8)
      for (u32 i = 0; i < count; i++) total += shared.weights[i], above += shared.keys[i] > key ? shared.weights[i] : 0;
      u64 target = target_of(total);
      if (above < target && target <= above + weight) shared.found = key;
      barrier();
      return shared.found;
    }

    // Leaves each bin's sums in the first column.
    template <class Weigh> DEVICE void histogram(Key low, Key high, int shift, Weigh weigh) const {
      barrier();
      for (int bin = 0; bin < bins; bin++)
        shared.bin_weights[bin][thread_index()] = 0, shared.bin_counts[bin][thread_index()] = 0;
      visit_between(low, high, [&](Key key) INLINE {
        int bin = (key - low) >> shift;
        shared.bin_weights[bin][thread_index()] += weigh(key), shared.bin_counts[bin][thread_index()]++;
      });
      int bin = thread_index() / parts, part = thread_index() % parts;
      ROLLED
      for (int columns = parts; columns > 0; columns /= parts) {
        barrier();
        if (part >= columns) continue;
        for (int i = 1; i < parts; i++) {
          shared.bin_weights[bin][part] += shared.bin_weights[bin][part + i * columns];
          shared.bin_counts[bin][part] += shared.bin_counts[bin][part + i * columns];
        }
      }
      barrier();
    }

    // Drops the candidates below `new_floor`, and does as `cross_listed` with the rest, however many they are.
    template <class Weigh, class Target> DEVICE Key cross(Key new_floor, Weigh weigh, Target target_of) {
      floor = clamp(new_floor, floor, best);
      Key low = floor, high = best;
      u32 count = gather(low, high);
      if (count <= threads) {
        held = true, mine = u32(thread_index()) < count ? shared.keys[thread_index()] : 0;
        return cross_listed(count, weigh, target_of);
      }
      u64 target = 0;
      while (count > threads) {
        int shift = 60 - __builtin_clzll(high - low), bin = bins - 1;
        histogram(low, high, shift, weigh);
        if (target == 0) {
          for (int each = 0; each < bins; each++) target += shared.bin_weights[each][0];
          target = target_of(target);
        }
        for (; bin > 0 && target > shared.bin_weights[bin][0]; bin--) target -= shared.bin_weights[bin][0];
        count = shared.bin_counts[bin][0];
        low += u64(bin) << shift;
        high = low + min(high - low, (u64(1) << shift) - 1);
      }
      return cross_listed(gather(low, high), weigh, [&](u64) INLINE { return target; });
    }
  };

  static DEVICE Key choose(const Params &p, Shared &shared) {
    SampleRow row = p.inline_rows[u32(block_x()) % MAX_INLINE_ROWS];
    if (p.rows) row = p.rows[block_x()];
    Candidates candidates{p, shared};
    auto one = [](Key) INLINE { return 1u; };
    auto kth = [&](u64) INLINE { return u64(row.top_k); };

    Key highest = 0;
    UNROLL_BY(8)
    for (u32 chunk = 0; chunk < p.chunks; chunk++) highest = max(highest, segment_maximum(p, chunk));
    shared.keys[thread_index()] = highest;
    u32 busy_threads = min<u32>(threads, p.vocabulary);
    Key best = candidates.best = candidates.cross_listed(busy_threads, one, [](u64) INLINE { return u64(1); });
    if (row.inverse_temperature == 0) return best;

    if (row.top_k > 0) {
      // The kth highest of the threads' maxima is a lower bound on the kth highest key, and few other keys reach it.
      Key bound = row.top_k <= threads ? candidates.cross_listed(busy_threads, one, kth) : 0;
      candidates.floor = candidates.cross(bound, one, kth);
    }
    if (row.top_p_fraction != ~0u) {
      Likelihood plain{logit_of(best), 1};
      auto target = [&](u64 total) INLINE { return max<u64>(part_of(total, row.top_p_fraction), 1); };
      candidates.floor = candidates.cross(plain.floor(), plain, target);
    }
    Likelihood tempered{logit_of(best), row.inverse_temperature};
    Key floor = max(tempered.floor(), lowest_key_of(logit_of(best) + row.log_min_p));
    return candidates.cross(floor, tempered, [&](u64 total) INLINE { return part_of(total, row.draw_fraction) + 1; });
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    u32 token = token_of(choose(p, shared));
    if (thread_index() == 0) p.tokens[block_x()] = token;
  }
};

KERNEL(sample_penalise, Penalise)
KERNEL(sample_maxima, Maxima)
KERNEL(sample_draw, Draw)
