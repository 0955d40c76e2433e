// out = softmax(cap(scale * q . K)) V for a few queries of each sequence over the paged cache, with the keys split
// among blocks. This is the tile path, and the combination of the splits; decode_attention_mma.hip has the other path.
//
// A block takes up to 16 rows, as decode_attention/problem.h describes, and one split of the keys, 128 a step:
//   1. a thread scores one key against every row, whose queries it reads from LDS;
//   2. a few lanes take each row's online softmax, and turn its scores into weights;
//   3. a thread adds up one piece of every few values, for every row.
// The cache is read straight into registers, and its types and head size are run-time values. With 16 rows that takes
// 41 KiB of LDS and 128 registers of sums.
#include "decode_attention/problem.h"

constexpr int step_tokens = 128, max_splits = 128;

template <int rows> struct DecodeAttention : Kernel {
  using Params = DecodeAttentionParams;
  static constexpr int threads = step_tokens, softmax_lanes = min(threads / rows, 32);
  // How many pieces a thread loads at once. With the sums of 16 rows, there are registers for only two.
  static constexpr int in_flight = rows < 16 ? 4 : 2;
  static constexpr int tile[2] = {rows, step_tokens};

  using Block = DecodeBlock<rows, step_tokens>;

  struct Shared {
    union alignas(16) {
      float queries[MAX_HEAD / piece_size][rows][piece_size];
      // After the last use of the queries, this holds every thread's sums, for half of the rows at a time.
      float sums[rows / 2][threads * piece_size];
    };
    alignas(16) float weights[step_tokens][rows];
    float rescale[rows], total[rows];
    u32 slots[step_tokens];
  };

  static DEVICE void score(const Params &p, const Block &block, Shared &shared, u32 slot) {
    int pieces = p.cache.head / piece_size;
    float dots[rows] = {};
    ROLLED
    for (int first = 0; first < pieces; first += in_flight) {
      Place places[in_flight];
      Piece keys[in_flight];
      UNROLL
      for (int i = 0; i < in_flight; i++)
        places[i] = Place(p.cache, p.cache.planes[0], slot, block_y(), min(first + i, pieces - 1));
      load_pieces(p.cache.planes[0], places, keys);
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        if (first + i >= pieces) continue;
        UNROLL
        for (int row = 0; row < rows; row++) {
          Piece query = load<piece_size>(shared.queries[first + i][row]);
          UNROLL
          for (int j = 0; j < piece_size; j++) dots[row] += query[j] * keys[i][j];
          // Without this, the compiler loads all of the rows' queries first, and spills.
          if (row % 2) settle(dots[row - 1]), settle(dots[row]), keep_order();
        }
      }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
      float score = dots[row] * p.scale;
      shared.weights[thread_index()][row] = p.soft_cap == 0 ? score : block.capped(score);
    }
  }

  // One row's running maximum, and this lane's share of the sum of its weights.
  struct Softmax {
    int row = thread_index() / softmax_lanes, lane = thread_index() % softmax_lanes;
    float largest = -__FLT_MAX__, total = 0;

    DEVICE void step(const Block &block, Shared &shared, int first, int position) {
      float before = largest, scores[step_tokens / softmax_lanes];
      UNROLL
      for (int i = 0; i < step_tokens / softmax_lanes; i++) {
        int key = i * softmax_lanes + lane;
        scores[i] = block.sees(position, first + key) ? shared.weights[key][row] : -infinity;
        largest = max(largest, scores[i]);
      }
      largest = reduce_lanes<1, softmax_lanes>(largest, Max{});
      float rescale = fast_exp(before - largest);
      total *= rescale;
      UNROLL
      for (int i = 0; i < step_tokens / softmax_lanes; i++)
        total += shared.weights[i * softmax_lanes + lane][row] = fast_exp(scores[i] - largest);
      if (lane == 0) shared.rescale[row] = rescale;
    }
  };

  static DEVICE void add_values(const Params &p, Shared &shared, int tokens, Piece (&sums)[rows]) {
    u32 pieces = p.cache.head / piece_size;
    int teams = threads / pieces, team = thread_index() / pieces, piece = thread_index() % pieces;
    if (team >= teams) return;
    UNROLL
    for (int row = 0; row < rows; row++) sums[row] *= shared.rescale[row];
    ROLLED
    for (int first = team; first < tokens; first += in_flight * teams) {
      Place places[in_flight];
      Piece values[in_flight];
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        u32 slot = shared.slots[min(first + i * teams, tokens - 1)];
        places[i] = Place(p.cache, p.cache.planes[1], slot, block_y(), piece);
      }
      load_pieces(p.cache.planes[1], places, values);
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        if (first + i * teams >= tokens) continue;
        Vec<float, rows> weights = load<rows>(shared.weights[first + i * teams]);
        UNROLL
        for (int row = 0; row < rows; row++) sums[row] += weights[row] * values[i];
      }
    }
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    Block block(p);
    if (block.live_rows <= 0) return;
    int pieces = p.cache.head / piece_size;
    for (int at = thread_index(); at < pieces * rows; at += threads) {
      Piece values = load_piece(p.queries, block.token(at % rows), block.head(at % rows), at / rows);
      store<piece_size>(shared.queries[at / rows][at % rows], values);
    }

    Softmax softmax;
    int position = block.position(softmax.row);
    Piece sums[rows] = {};
    ROLLED
    for (int first = block.first_step; first < block.end; first += step_tokens) {
      u32 slot = slot_of(p.cache, block.page_table, block.loadable(first + thread_index()));
      barrier();
      shared.slots[thread_index()] = slot;
      score(p, block, shared, slot);
      barrier();
      if (softmax.row < rows) softmax.step(block, shared, first, position);
      barrier();
      add_values(p, shared, min(step_tokens, block.end - first), sums);
    }

    float total = reduce_lanes<1, softmax_lanes>(softmax.total, Sum{});
    if (softmax.lane == 0 && softmax.row < block.live_rows) {
      shared.total[softmax.row] = total + sink_weight(p.sinks, block.head(softmax.row), softmax.largest);
      block.write_statistics(softmax.row, softmax.largest, total);
    }
    UNROLL
    for (int half = 0; half < rows; half += rows / 2) {
      barrier();
      UNROLL
      for (int i = 0; i < rows / 2; i++)
        store<piece_size>(&shared.sums[i][thread_index() * piece_size], sums[half + i]);
      barrier();
      ROLLED
      for (int at = thread_index(); at < min(rows / 2, block.live_rows - half) * pieces; at += threads) {
        int row = half + at / pieces, piece = at % pieces;
        Piece sum = 0;
        for (int team = 0; team < threads / pieces; team++)
          sum += load<piece_size>(&shared.sums[row - half][(team * pieces + piece) * piece_size]);
        block.write_sums(row, piece, p.results.sums ? sum : sum * fast_rcp(shared.total[row]));
      }
    }
  }
};

// Combines the splits of one head: each thread computes one split's weight, and the sums are added in the splits'
// order.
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
    float largest = shared.reduce(mine.x, Max{}), weight = fast_exp(mine.x - largest);
    shared.weights[thread_index()] = weight;
    u32 query = u32(block_x()) / p.heads, head = u32(block_x()) % p.heads;
    float inverse = fast_rcp(shared.reduce(weight * mine.y, Sum{}) + sink_weight(p.sinks, head, largest));

    for (int column = thread_index(); column < p.head; column += threads) {
      const float *sums = p.results.sums + first_result * p.head + column;
      float sum = 0;
      UNROLL_BY(16)
      for (int split = 0; split < splits; split++) sum += shared.weights[split] * sums[split * p.head];
      with_element(p.out, query, head, column, [&](auto *to) INLINE { *to = sum * inverse; });
    }
  }
};

KERNEL(decode_attention_tile_x2, DecodeAttention<2>)
KERNEL(decode_attention_tile_x4, DecodeAttention<4>)
KERNEL(decode_attention_tile_x8, DecodeAttention<8>)
KERNEL(decode_attention_tile_x16, DecodeAttention<16>)
KERNEL(decode_attention_combine, DecodeCombine)
