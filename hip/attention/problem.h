// Which part of the problem a block has, which keys each query sees, and how a dot product becomes a score.
#pragma once
#include "../params/attention.h"
#include "../tiles/register.h"

// One sequence's queries, or its keys.
struct Span {
  int batch, start, length;

  template <class T> DEVICE GlobalView<T> view(const HeadsView &tensor, int head, int head_size) const {
    const T *corner = static_cast<const T *>(tensor.data) + batch * tensor.batch_stride + head * tensor.head_stride;
    return GlobalView<T>{corner, tensor.token_stride, start + length, head_size}.at(start, 0);
  }
};

// The head varies fastest with the block index, so that the query heads of one group run together and find their shared
// keys in the cache.
struct Place {
  int head, row_block;
  Span queries, keys;

  DEVICE Place(const AttentionParams &p, u32 heads) {
    u32 block = p.first_block + block_x(), sequence = block / heads / p.row_blocks;
    head = block % heads, row_block = block / heads - sequence * p.row_blocks;
    if (p.starts) {
      const int *starts = p.starts + 2 * sequence;
      queries = {0, starts[0], starts[2] - starts[0]}, keys = {0, starts[1], starts[3] - starts[1]};
    } else {
      queries = {int(sequence), 0, p.query_count}, keys = {int(sequence), 0, p.key_count};
    }
  }

  // The index of a head's first query in `log_sums` and `deltas`.
  DEVICE i64 statistics(const AttentionParams &p, int query_head) const {
    return (i64(queries.batch) * p.query_heads + query_head) * p.query_count + queries.start;
  }
};

// The band of the score matrix that is not masked, whichever of queries and keys are its rows.
struct Band {
  int from_diagonal, to_diagonal, columns;

  static DEVICE Band of_queries(const AttentionParams &p, const Place &place) {
    int shift = place.keys.length - place.queries.length;
    return {shift - p.reach_back, shift + p.reach_forward, place.keys.length};
  }
  static DEVICE Band of_keys(const AttentionParams &p, const Place &place) {
    Band band = of_queries(p, place);
    return {-band.to_diagonal, -band.from_diagonal, place.queries.length};
  }

  DEVICE int first(int row) const { return max(row + from_diagonal, 0); }
  DEVICE int end(int row) const { return min(row + to_diagonal + 1, columns); }

  // Sets the masked scores of a tile whose corner is at (row, column) to -inf. Most tiles have no masked score, and
  // cost only two comparisons.
  template <class Tile> DEVICE void mask(Tile &scores, int row, int column) const {
    if (column >= first(row + Tile::down * fragment - 1) && column + Tile::across * fragment <= end(row)) return;
    row = afresh(row);
    scores.update([&](int i, int j, float score) INLINE {
      int from = first(row + Tile::row(i)), count = max(end(row + Tile::row(i)) - from, 0);
      return u32(column + Tile::column(j) - from) < u32(count) ? score : -infinity;
    });
  }
};

// Turns products into scores, which are kept in units of log2 because that is what the hardware's exponential takes.
//
// A score is rounded before anything is subtracted from it. A fused multiply-add would keep the product's low bits, so
// with scores in the billions, the largest score minus the rounded maximum would be thousands and not zero.
struct Scoring {
  bool capped;
  float before_tanh, factor;

  DEVICE explicit Scoring(const AttentionParams &p)
      : capped(p.soft_cap != 0), before_tanh(uniform_float(p.scale * fast_rcp(p.soft_cap))),
        factor(uniform_float((capped ? p.soft_cap : p.scale) * log2_e)) {}

  // Under a soft cap, calls on_slope(i, j, the cap's derivative) too.
  template <class Tile, class OnSlope> DEVICE void operator()(Tile &products, OnSlope on_slope) const {
    if (capped) {
      keep_branch();
      products.update([&](int i, int j, float product) INLINE {
        float tanh = fast_tanh(product * before_tanh);
        on_slope(i, j, 1 - tanh * tanh);
        return tanh;
      });
    }
    products.update([&](int, int, float value) INLINE { return value * factor; });
  }

  template <class Tile> DEVICE void operator()(Tile &products) const {
    (*this)(products, [](int, int, float) INLINE {});
  }

  // The backward pass's step: from products to softmax weights, and from the weights' gradients to those of the scaled
  // products. log_sum(i, j) and delta(i, j) give the statistics of an element's query, and mask(scores) masks.
  template <class Tile, class LogSum, class Delta, class Mask>
  DEVICE void backward(Tile &weights, Tile &d_scores, LogSum log_sum, Delta delta, Mask mask) const {
    d_scores.update([&](int i, int j, float d_score) INLINE { return d_score - delta(i, j); });
    (*this)(weights, [&](int i, int j, float slope) INLINE { d_scores.set(i, j, d_scores.get(i, j) * slope); });
    mask(weights);
    // No weight is above 1, whatever rounding does to a huge score.
    weights.update([&](int i, int j, float score) INLINE { return fast_exp2(min(score - log_sum(i, j), 0.0f)); });
    d_scores.update([&](int i, int j, float d_score) INLINE { return d_score * weights.get(i, j); });
  }
};

// The log sum of a query that sees no key is -inf. Subtracting that from a masked score would give NaN.
DEVICE float finite_log_sum(float saved) { return max(saved, -__FLT_MAX__); }
