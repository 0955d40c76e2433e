// Rotary position embedding of queries and keys, after an optional RMSNorm of each head. Elements i and i + rotated / 2
// of a head are rotated as a pair, by the angle that the table gives; elements from `rotated` on pass through.
//
// A block has only queries or only keys. Backward, it takes four rounds of heads, and sums their part of the norm's
// gradient through 16 KiB of LDS; column_sum.hip adds up the blocks.
#include "rope.h"

template <class T> struct Rope : Kernel {
  using Params = RopeParams;
  static constexpr int threads = rope_threads;
  static constexpr int tile[2] = {threads, 1};

  static DEVICE void run(const Params &p, Shared &) {
    HeadPart<T> part(p, 0, 1);
    part.write(part.start_in(p.out), part.result());
  }
};

template <class T> struct RopeBackward : Kernel {
  using Params = RopeParams;
  static constexpr int threads = rope_threads, rounds = 4;
  static constexpr int tile[2] = {rounds * threads, 1};
  struct Shared {
    // [heads of a round][head size]
    alignas(16) float sums[threads * 2 * chunk];
  };

  static DEVICE void write_block_sums(const Params &p, Shared &shared, Pair sums) {
    HeadPart<T> part(p, 0, rounds);
    float *of_head = shared.sums + (thread_index() >> p.head_lanes_log2) * p.head_size;
    if (part.in_head) store<chunk>(of_head + part.low, sums.low), store<chunk>(of_head + part.high, sums.high);
    barrier();
    for (int column = thread_index(); column < p.head_size; column += threads) {
      float sum = 0;
      for (int head = 0; head < threads >> p.head_lanes_log2; head++) sum += shared.sums[head * p.head_size + column];
      p.block_sums[i64(block_x()) * p.head_size + column] = sum;
    }
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    Pair norm_gradient = {};
    ROLLED
    for (int round = 0; round < rounds; round++) {
      HeadPart<T> part(p, round, rounds);
      Pair gradient = part.turned(part.read(p.query_norm ? part.start_in(p.out) : part.start_in(p.x)), -1);
      if (p.query_norm) {
        Pair x = part.read(part.start_in(p.x));
        float scale = part.inverse_rms(x);
        Pair normalised = x * scale, weighted = gradient * part.norm_weight();
        norm_gradient = norm_gradient + gradient * normalised;
        gradient = (weighted + normalised * -part.mean(weighted * normalised)) * scale;
      }
      part.write(part.start_in(p.out), gradient);
    }
    if (p.block_sums) write_block_sums(p, shared, norm_gradient);
  }
};

KERNEL_FOR_FLOATS(rope, Rope)
KERNEL_FOR_FLOATS(rope_backward, RopeBackward)
