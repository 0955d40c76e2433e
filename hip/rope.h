// The norm and the rotation of one head. A lane holds two chunks that rotate together. So up to 32 neighbouring lanes
// hold a head, read it once, and can write it in place.
#pragma once
#include "rowwise.h"

constexpr int rope_threads = 256;

struct Pair {
  Floats low, high;

  DEVICE Pair operator+(Pair other) const { return {low + other.low, high + other.high}; }
  DEVICE Pair operator*(Pair other) const { return {low * other.low, high * other.high}; }
  DEVICE Pair operator*(float scale) const { return {low * scale, high * scale}; }
};

// One lane's part of one head. Idle lanes hold zeros and touch no memory, but take part in the sums.
template <class T> struct HeadPart {
  const RopeParams &p;
  bool is_query, turns, in_head, active;
  int low, high;
  u32 token, head;

  DEVICE HeadPart(const RopeParams &p, int round, int rounds) : p(p) {
    int lane = thread_index() & ((1 << p.head_lanes_log2) - 1);
    turns = 2 * chunk * lane < p.rotated, in_head = 2 * chunk * lane < p.head_size;
    low = turns ? chunk * lane : 2 * chunk * lane, high = low + (turns ? p.rotated / 2 : chunk);

    is_query = block_x() < p.query_blocks;
    u32 block = block_x() - (is_query ? 0 : p.query_blocks), heads = is_query ? p.query_heads : p.key_heads;
    u32 index = ((block * rounds + round) * rope_threads + thread_index()) >> p.head_lanes_log2;
    token = index / heads, head = index % heads + (is_query ? 0 : p.query_heads);
    active = in_head && token < p.tokens;
  }

  DEVICE T *start_in(Heads heads) const { return head_start<T>(heads, token, head); }

  DEVICE Pair read(const T *from) const {
    if (!active) return {};
    return {load_floats<chunk>(from + low), load_floats<chunk>(from + high)};
  }

  DEVICE void write(T *to, Pair values) const {
    if (!active) return;
    store_floats<chunk>(to + low, values.low);
    store_floats<chunk>(to + high, values.high);
  }

  DEVICE Pair norm_weight() const {
    return read(static_cast<const T *>(is_query ? p.query_norm : p.key_norm)) + Pair{p.norm_offset, p.norm_offset};
  }

  // `direction` is 1, or -1 for the inverse rotation.
  DEVICE Pair turned(Pair x, float direction) const {
    if (!active || !turns) return x;
    u32 position = min(p.positions[token], p.last_position);
    Floats cosines = load_chunk<float>(p.table, position, low);
    Floats sines = load_chunk<float>(p.table, position, high) * direction;
    return {x.low * cosines - x.high * sines, x.high * cosines + x.low * sines};
  }

  template <int level = 0> DEVICE float sum_over_lanes(float value) const {
    if constexpr (level < 5)
      if (level < p.head_lanes_log2) return sum_over_lanes<level + 1>(value + shuffle_xor<1 << level>(value));
    return value;
  }

  DEVICE float mean(Pair values) const {
    return sum_over_lanes(sum_of(values.low + values.high)) * fast_rcp(p.head_size);
  }

  // Zero for idle lanes, whose zeros would turn into NaN if eps is zero.
  DEVICE float inverse_rms(Pair x) const {
    float scale = fast_rsqrt(mean(x * x) + p.eps);
    return active ? scale : 0;
  }

  // The whole forward pass.
  DEVICE Pair result() const {
    Pair x = read(start_in(p.x));
    if (p.query_norm) x = x * inverse_rms(x) * norm_weight();
    return turned(x, 1);
  }
};
