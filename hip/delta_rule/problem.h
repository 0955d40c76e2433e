// The gated delta rule's inputs, as its kernels read them. For each value head and token, with q and k of length one
// and q then divided by sqrt(key_dim):
//
//   beta = sigmoid(b),  g = -exp(a_log) softplus(a + dt_bias)
//   S = exp(g) S;  u = beta (v - S'k);  S += k u';  out = S'q
//
// S is stored transposed, so each of its value columns is key_dim consecutive floats.
#pragma once
#include "../arch/arch.h"
#include "../params/recurrent.h"

using Quad = Vec<float, 4>;

DEVICE float sum_of(Quad v) { return (v[0] + v[1]) + (v[2] + v[3]); }

// Calls `body` with a value of the type. Only loads and stores depend on the type, so one kernel with a branch serves
// all three types.
template <class Body> DEVICE void with_type(int type, Body body) {
  if (type == FLOAT_BF16)
    body(bf16{});
  else if (type == FLOAT_F16)
    body(f16{});
  else
    body(f32{});
}

template <class T> DEVICE T *element(TokenRows rows, int token, int column) {
  return static_cast<T *>(rows.start) + token * rows.stride + column;
}

// Where a head starts in a row of `qkv`.
DEVICE int query_column(const DeltaProblem &p, int key_head) { return key_head * p.key_dim; }
DEVICE int key_column(const DeltaProblem &p, int key_head) { return (p.key_heads + key_head) * p.key_dim; }
DEVICE int value_column(const DeltaProblem &p, int head) { return 2 * p.key_heads * p.key_dim + head * p.value_dim; }

DEVICE int heads_per_key(const DeltaProblem &p) { return u32(p.value_heads) / u32(p.key_heads); }
DEVICE int key_head_of(const DeltaProblem &p, int head) { return u32(head) / u32(heads_per_key(p)); }
DEVICE float query_scale(const DeltaProblem &p) { return fast_rsqrt(p.key_dim); }

DEVICE int first_head(const DeltaProblem &p) { return p.first_key_head * heads_per_key(p); }

// A head's place in an array of [rows][slab_heads].
DEVICE i64 slot(const DeltaProblem &p, int row, int head) { return i64(row) * p.slab_heads + (head - first_head(p)); }

// Where one column of a head's state starts.
DEVICE i64 state_offset(const DeltaProblem &p, int state, int head, int column) {
  return (slot(p, state, head) * p.value_dim + column) * p.key_dim;
}

DEVICE float sigmoid(float x) { return fast_rcp(1 + fast_exp(-x)); }

// log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps its precision where the decay is weak.
DEVICE float softplus(float x) {
  float e = fast_exp(-__builtin_fabsf(x)), z = e * fast_rcp(2 + e), series = 0;
  UNROLL
  for (int power = 13; power > 0; power -= 2) series = series * (z * z) + 2.0f / power;
  return max(x, 0.0f) + z * series;
}

// The default is a token that changes nothing, which is what pads a chunk.
struct Gates {
  float b = -infinity, step = 0, rate = 0;

  template <class T> static DEVICE Gates read(const DeltaProblem &p, int token, int head) {
    const T *b = element<T>(p.gates, token, head);
    float a_log = static_cast<const T *>(p.a_log)[head], dt_bias = static_cast<const T *>(p.dt_bias)[head];
    return {float(*b), float(b[p.value_heads]) + dt_bias, fast_exp(a_log)};
  }

  static DEVICE Gates in_chunk(const DeltaProblem &p, TokenChunk chunk, int row, int head) {
    Gates gates;
    if (row < chunk.tokens) with_type(p.type, [&]<class T>(T) INLINE { gates = read<T>(p, chunk.first + row, head); });
    return gates;
  }

  DEVICE float beta() const { return sigmoid(b); }
  DEVICE float log_decay() const { return -rate * softplus(step); }
};

// A vector of key_dim floats, which eight neighbouring lanes hold between them. Past its end it is zero.
struct LaneVector {
  static constexpr int lanes = 8, quads = MAX_DELTA_HEAD / lanes / 4;
  Quad at[quads] = {};

  static DEVICE int place(int quad) { return 4 * (quad * lanes + thread_index() % lanes); }

  // A quad past the end rereads the first, since a branch around each load would make them wait for one another.
  template <class T> static DEVICE LaneVector read(const T *from, int length) {
    LaneVector vector;
    UNROLL
    for (int quad = 0; quad < quads; quad++) {
      bool inside = place(quad) < length;
      Quad values = load_floats<4>(from + (inside ? place(quad) : 0));
      vector.at[quad] = inside ? values : Quad(0);
    }
    return vector;
  }

  template <class T> DEVICE void write(T *to, int length) const {
    UNROLL
    for (int quad = 0; quad < quads; quad++)
      if (place(quad) < length) store_floats<4>(to + place(quad), at[quad]);
  }

  DEVICE void scale(float factor) {
    UNROLL
    for (int quad = 0; quad < quads; quad++) at[quad] *= factor;
  }

  DEVICE void add(float factor, const LaneVector &other) {
    UNROLL
    for (int quad = 0; quad < quads; quad++) at[quad] += factor * other.at[quad];
  }

  // The whole wave must call these two.
  DEVICE float dot(const LaneVector &other) const {
    Quad sums = 0;
    UNROLL
    for (int quad = 0; quad < quads; quad++) sums += at[quad] * other.at[quad];
    return reduce_lanes<1, lanes>(sum_of(sums), Sum{});
  }
  DEVICE float inverse_length() const { return fast_rsqrt(dot(*this) + 1e-6f); }
};

// Takes one column of the state through a token, and returns its output.
DEVICE float step_column(const DeltaProblem &p, LaneVector &state, const LaneVector &query, const LaneVector &key,
                         float value, float decay, float beta) {
  float key_scale = key.inverse_length();
  state.scale(decay);
  state.add(beta * (value - state.dot(key) * key_scale) * key_scale, key);
  return state.dot(query) * query.inverse_length() * query_scale(p);
}
