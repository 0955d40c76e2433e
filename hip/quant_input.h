// Rounds a product's input to 8 bits, with a scale for each group of 32, after the norms that decoding fuses into it.
#pragma once
#include "quant.h"
#include "rms_norm.h"

constexpr int group_chunks = group_size / chunk;

// Four neighbouring lanes hold a group. The whole wave must take part, so lanes past the end repeat the last group.
struct InputChunk {
  u32 group, part;
  bool inside;

  DEVICE InputChunk(u32 index, u32 groups)
      : group(min(index / group_chunks, groups - 1)), part(index % group_chunks),
        inside(index / group_chunks < groups) {}

  DEVICE u32 column() const { return group * group_size + part * chunk; }

  // `factor` multiplies the scale.
  DEVICE void round_into(QuantInput out, u32 row, u32 groups, Floats values, float factor = 1) const {
    // Compared as integers, a NaN is the largest, and so reaches the output through the scale.
    u32 bits = __builtin_reduce_max(bits_as<Vec<u32, chunk>>(values) & 0x7fffffff);
    float largest = bits_as<float>(reduce_lanes<1, group_chunks>(bits, Max{}));
    values *= largest > 0x1p-100f ? 127 / largest : 0;
    // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that integer in the low bits.
    auto codes = bits_as<Vec<u32, 2>>(convert<u8>(bits_as<Vec<u32, chunk>>(values + 0x1.8p23f)));
    u32 sum = reduce_lanes<1, 2>(dot4(codes[0], each_byte, dot4(codes[1], each_byte, 0)), Sum{});
    Vec<u32, 2> summary = {bits_as<u32>(largest * (factor / 127)), low_halves(sum, shuffle_xor<2>(sum))};

    if (!inside) return;
    store_words<2>(out.codes + ((2 * row + part / 2) * groups + group) * 4 + part % 2 * 2, codes);
    if (part == 0) store_words<2>(out.summaries + 2 * (row * groups + group), summary);
  }
};

// A row of `most_groups` in LDS, as the products read it.
template <int most_groups> struct RoundedRow {
  alignas(16) u32 codes[most_groups * 8], summaries[most_groups * 2];

  DEVICE QuantInput view() { return {codes, summaries}; }
};

// A row that is spread over a block's threads. Each holds `count` chunks, still in the row's own type.
template <class T, int threads, int count> struct HeldChunks {
  Vec<u32, chunk * sizeof(T) / 4> words[count];

  static DEVICE InputChunk place(int i, u32 groups, u32 first = 0) {
    return {first + i * threads + thread_index(), groups};
  }

  DEVICE void fetch(const void *row, u32 groups, u32 first = 0) {
    UNROLL
    for (int i = 0; i < count; i++)
      words[i] = load_words<chunk * sizeof(T) / 4>(static_cast<const T *>(row) + place(i, groups, first).column());
  }

  DEVICE Floats get(int i) const { return convert<float>(bits_as<Vec<T, chunk>>(words[i])); }
  DEVICE void set(int i, Floats values) {
    settle(values); // Otherwise the conversion is fused into the last product, and rounds unlike a store.
    words[i] = bits_as<Vec<u32, chunk * sizeof(T) / 4>>(convert<T>(values));
  }

  DEVICE void write(void *row, u32 groups) const {
    UNROLL
    for (int i = 0; i < count; i++)
      if (place(i, groups).inside)
        store_words<chunk * sizeof(T) / 4>(static_cast<T *>(row) + place(i, groups).column(), words[i]);
  }
};

// Applies the norms of a `NormedRow` to one row, with the same bits as rms_norm.hip.
//
// Loads return in order. So the constructor issues every load that the norms need, the caller then issues the loads of
// its weights, and the norms are computed while the weights arrive.
template <class T, int threads> struct Norms {
  static constexpr int count = MAX_NORMED_ROW / (threads * chunk);
  using Row = HeldChunks<T, threads, count>;
  struct Shared {
    alignas(16) T row[MAX_NORMED_ROW];
    BlockReduction<threads> reduce;
  };

  Row x, weight, residual, post_weight;

  // Without a post norm, `residual` and the post norm's weight point to `x` and the norm's weight, so that no load is
  // behind a branch.
  DEVICE Norms(const NormedRow &p, i64 start, u32 groups) {
    x.fetch(static_cast<const T *>(p.x) + start, groups), weight.fetch(p.norm.weight, groups);
    residual.fetch(static_cast<const T *>(p.residual) + start, groups), post_weight.fetch(p.post_norm.weight, groups);
  }

  // Leaves the result in `x`. The first block writes the residual stream.
  DEVICE void apply(const NormedRow &p, u32 groups, Shared &shared) {
    if (p.stream) {
      float scale = inverse_rms_of_x(p.post_norm, groups, shared);
      UNROLL
      for (int i = 0; i < count; i++) {
        Floats sum = normalised(x.get(i), scale, post_weight.get(i), p.post_norm.offset);
        sum += residual.get(i);
        x.set(i, sum * p.stream_scale);
      }
      if (block_x() == 0) x.write(p.stream, groups);
    }
    float scale = inverse_rms_of_x(p.norm, groups, shared);
    UNROLL
    for (int i = 0; i < count; i++) x.set(i, normalised(x.get(i), scale, weight.get(i), p.norm.offset));
  }

private:
  DEVICE float inverse_rms_of_x(const FusedNorm &norm, u32 groups, Shared &shared) const {
    x.write(shared.row, groups);
    barrier();
    return inverse_rms(shared.row, groups * group_size, norm.eps, shared.reduce);
  }
};
