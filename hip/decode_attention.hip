// out = softmax(cap(scale * q . K)) V for single queries over the paged cache, with the keys split among blocks.
//
// A block takes one token's query heads that share a cache head, up to 16, and one split of its keys, 128 a step:
//   1. a thread scores one key against every head, whose queries it reads from LDS;
//   2. a few lanes take each head's online softmax, and turn its scores into weights;
//   3. a thread adds up one piece of every few values, for every head.
// The cache is read once, straight into registers, and its types and head size are run-time values. With 16 heads that
// takes 41 KiB of LDS and 128 registers of sums. Only tokens that the query sees are ever loaded.
#include "kv_cache.h"

constexpr int step_tokens = 128, max_splits = 128;

template <int heads> struct DecodeAttention : Kernel {
  using Params = DecodeAttentionParams;
  static constexpr int threads = step_tokens, softmax_lanes = min(threads / heads, 32);
  // The pieces that a thread loads at once. The sums of 16 heads leave room for only two.
  static constexpr int in_flight = heads < 16 ? 4 : 2;
  static constexpr int tile[2] = {heads, step_tokens};

  struct Shared {
    union alignas(16) {
      float queries[MAX_HEAD / piece_size][heads][piece_size];
      // Once the queries are done with: every thread's sums, for half of the heads at a time.
      float sums[heads / 2][threads * piece_size];
    };
    alignas(16) float weights[step_tokens][heads];
    float rescale[heads], total[heads];
    u32 slots[step_tokens];
  };

  static DEVICE void score(const Params &p, Shared &shared, u32 slot, int cache_head, bool seen) {
    int pieces = p.cache.head / piece_size;
    float dots[heads] = {};
    ROLLED
    for (int first = 0; first < pieces; first += in_flight) {
      Place places[in_flight];
      Piece keys[in_flight];
      UNROLL
      for (int i = 0; i < in_flight; i++)
        places[i] = Place(p.cache, p.cache.planes[0], slot, cache_head, min(first + i, pieces - 1));
      load_pieces(p.cache.planes[0], places, keys);
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        if (first + i >= pieces) continue;
        UNROLL
        for (int head = 0; head < heads; head++) {
          Piece query = load<piece_size>(shared.queries[first + i][head]);
          UNROLL
          for (int j = 0; j < piece_size; j++) dots[head] += query[j] * keys[i][j];
          // Or all of the heads' queries are loaded first, and spill.
          if (head % 2) settle(dots[head - 1]), settle(dots[head]), keep_order();
        }
      }
    }
    UNROLL
    for (int head = 0; head < heads; head++) {
      float score = dots[head] * p.scale;
      if (p.soft_cap != 0) score = p.soft_cap * fast_tanh(score * fast_rcp(p.soft_cap));
      shared.weights[thread_index()][head] = seen ? score : -infinity;
    }
  }

  // One head's running maximum, and this lane's share of the sum of its weights.
  struct Softmax {
    int head = thread_index() / softmax_lanes, lane = thread_index() % softmax_lanes;
    float largest = -infinity, total = 0;

    DEVICE void step(Shared &shared) {
      float before = largest;
      UNROLL
      for (int i = 0; i < step_tokens; i += softmax_lanes) largest = max(largest, shared.weights[i + lane][head]);
      largest = reduce_lanes<1, softmax_lanes>(largest, Max{});
      float rescale = fast_exp(before - largest);
      total *= rescale;
      UNROLL
      for (int i = 0; i < step_tokens; i += softmax_lanes) {
        float &weight = shared.weights[i + lane][head];
        total += weight = fast_exp(weight - largest);
      }
      if (lane == 0) shared.rescale[head] = rescale;
    }
  };

  static DEVICE void add_values(const Params &p, Shared &shared, int cache_head, int tokens, Piece (&sums)[heads]) {
    u32 pieces = p.cache.head / piece_size;
    int rows = threads / pieces, row = thread_index() / pieces, piece = thread_index() % pieces;
    if (row >= rows) return;
    UNROLL
    for (int head = 0; head < heads; head++) sums[head] *= shared.rescale[head];
    ROLLED
    for (int first = row; first < tokens; first += in_flight * rows) {
      Place places[in_flight];
      Piece values[in_flight];
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        u32 slot = shared.slots[min(first + i * rows, tokens - 1)];
        places[i] = Place(p.cache, p.cache.planes[1], slot, cache_head, piece);
      }
      load_pieces(p.cache.planes[1], places, values);
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        if (first + i * rows >= tokens) continue;
        Vec<float, heads> weights = load<heads>(shared.weights[first + i * rows]);
        UNROLL
        for (int head = 0; head < heads; head++) sums[head] += weights[head] * values[i];
      }
    }
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    // The blocks of a group of more than 16 heads are neighbours, and so meet in the GPU's cache.
    u32 parts = ceil_div(p.group, heads), query = u32(block_x()) / parts;
    int cache_head = block_y(), split = block_z(), part = u32(block_x()) % parts;
    int first_head = cache_head * p.group + part * heads, live_heads = min(heads, p.group - part * heads);
    int pieces = p.cache.head / piece_size;

    const u32 *page_table = p.page_tables + min(p.sequences[query], p.last_sequence) * p.table_stride;
    int length = min(p.positions[query], p.last_position) + 1;
    int begin = max(length - p.window, 0) + split * p.tokens_per_split, end = min(begin + p.tokens_per_split, length);

    for (int at = thread_index(); at < pieces * heads; at += threads) {
      Piece values = load_piece(p.queries, query, first_head + min(at % heads, live_heads - 1), at / heads);
      store<piece_size>(shared.queries[at / heads][at % heads], values);
    }

    Softmax softmax;
    Piece sums[heads] = {};
    ROLLED
    for (int start = begin; start < end; start += step_tokens) {
      int tokens = min(step_tokens, end - start);
      u32 slot = slot_of(p.cache, page_table, start + min(thread_index(), tokens - 1));
      barrier();
      shared.slots[thread_index()] = slot;
      score(p, shared, slot, cache_head, thread_index() < tokens);
      barrier();
      if (softmax.head < heads) softmax.step(shared);
      barrier();
      add_values(p, shared, cache_head, tokens, sums);
    }

    // A split past the query's position leaves zeros, with a largest score that gives them no weight.
    i64 first_result = (i64(query) * p.cache.heads * p.group + first_head) * p.results.splits + split;
    float total = reduce_lanes<1, softmax_lanes>(softmax.total, Sum{});
    if (softmax.lane == 0 && softmax.head < live_heads) {
      shared.total[softmax.head] = total;
      if (p.results.statistics)
        store<2>(p.results.statistics + 2 * (first_result + softmax.head * p.results.splits),
                 Vec<float, 2>{softmax.largest, total});
    }
    UNROLL
    for (int half = 0; half < heads; half += heads / 2) {
      barrier();
      UNROLL
      for (int i = 0; i < heads / 2; i++)
        store<piece_size>(&shared.sums[i][thread_index() * piece_size], sums[half + i]);
      barrier();
      ROLLED
      for (int at = thread_index(); at < min(heads / 2, live_heads - half) * pieces; at += threads) {
        int head = half + at / pieces, piece = at % pieces;
        Piece sum = 0;
        for (int row = 0; row < threads / pieces; row++)
          sum += load<piece_size>(&shared.sums[head - half][(row * pieces + piece) * piece_size]);
        i64 result = first_result + head * p.results.splits;
        if (p.results.sums)
          store<piece_size>(p.results.sums + result * p.cache.head + piece * piece_size, sum);
        else
          store_piece(p.out, query, first_head + head, piece, sum * fast_rcp(shared.total[head]));
      }
    }
  }
};

// Weighs one head's splits, a thread each, and adds them in their order.
struct DecodeCombine : Kernel {
  using Params = DecodeCombineParams;
  static constexpr int threads = max_splits;
  static constexpr int tile[2] = {1, max_splits};

  struct Shared {
    BlockReduction<threads> reduce;
    float weights[max_splits];
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    int splits = p.results.splits;
    i64 first_result = i64(u32(block_x())) * splits;
    Vec<float, 2> mine = {-infinity, 0};
    if (thread_index() < splits) mine = load<2>(p.results.statistics + 2 * (first_result + thread_index()));
    float weight = fast_exp(mine.x - shared.reduce(mine.x, Max{}));
    shared.weights[thread_index()] = weight;
    float inverse = fast_rcp(shared.reduce(weight * mine.y, Sum{}));

    for (int column = thread_index(); column < p.head; column += threads) {
      const float *sums = p.results.sums + first_result * p.head + column;
      float sum = 0;
      UNROLL_BY(16)
      for (int split = 0; split < splits; split++) sum += shared.weights[split] * sums[split * p.head];
      u32 query = u32(block_x()) / p.heads, head = u32(block_x()) % p.heads;
      with_element(p.out, query, head, column, [&](auto *to) INLINE { *to = sum * inverse; });
    }
  }
};

KERNEL(decode_attention_x2, DecodeAttention<2>)
KERNEL(decode_attention_x4, DecodeAttention<4>)
KERNEL(decode_attention_x8, DecodeAttention<8>)
KERNEL(decode_attention_x16, DecodeAttention<16>)
KERNEL(decode_attention_combine, DecodeCombine)
