// All that a gated delta net does between its two products, for sequences that each decode one token:
//
//   q, k, v = convolution(x);  mixed = delta rule(q, k, v);  out = silu(z) * norm(mixed)
//
// A block takes one token and one key head with all of its value heads, so no other block reads the history that it
// overwrites. Most of the time goes into reading and writing the state. It rounds at the same points as the four
// separate kernels.
#include "activation.h"
#include "delta_rule/problem.h"
#include "rms_norm.h"

template <class T> struct DeltaNetStep : Kernel {
  using Params = DeltaNetStepParams;
  static constexpr int threads = 512, columns = threads / LaneVector::lanes, in_flight = 4;

  struct Shared {
    // The query, the key, and each head's value.
    alignas(16) T filtered[(2 + MAX_STEP_HEADS) * MAX_DELTA_HEAD], mixed[int(MAX_STEP_HEADS) * MAX_DELTA_HEAD];
    float decays[MAX_STEP_HEADS], betas[MAX_STEP_HEADS];
    BlockReduction<threads> reduce;
  };

  // Moves one channel's history on by the token, and returns the filter's output.
  static DEVICE float convolve(const Params &p, Run run, int channel) {
    int channels = value_column(p.problem, p.problem.value_heads), unused_taps = MAX_TAPS - p.width;
    float *history = p.history + i64(run.state) * (p.width - 1) * channels + channel;
    const T *filter = static_cast<const T *>(p.filter) + channel * p.width;
    float window[MAX_TAPS] = {}, taps[MAX_TAPS], sum = 0;
    window[MAX_TAPS - 1] = *element<T>(p.problem.qkv, run.first, channel);
    UNROLL
    for (int tap = 0; tap < MAX_TAPS; tap++) {
      taps[tap] = filter[max(tap - unused_taps, 0)];
      if (run.resumes && tap >= unused_taps && tap < MAX_TAPS - 1)
        window[tap] = history[(tap - unused_taps) * channels];
    }
    UNROLL
    for (int tap = 0; tap < MAX_TAPS; tap++) {
      sum += (tap < unused_taps ? 0 : taps[tap]) * window[tap];
      if (tap > unused_taps) history[(tap - 1 - unused_taps) * channels] = window[tap];
    }
    return sum * sigmoid(sum);
  }

  static DEVICE void run(const Params &params, Shared &shared) {
    const DeltaProblem &p = params.problem;
    Run run = p.runs[block_x()];
    int key_head = block_y(), heads = heads_per_key(p), first_head = key_head * heads, values = heads * p.value_dim;

    // At the end a thread takes one chunk of the output. Its addresses are kept in vector registers, which are less
    // scarce than scalar ones.
    int own = min(thread_index() * chunk, values - chunk), own_column = first_head * p.value_dim + own;
    const T *own_z = element<T>(params.z, run.first, own_column);
    const T *own_weight = static_cast<const T *>(params.norm_weight) + own % p.value_dim;
    T *own_out = element<T>(params.out, run.first, own_column);
    settle(own_z), settle(own_weight), settle(own_out);

    // The block's heads are adjacent in memory, so their columns are numbered as one range.
    float *memory = params.memory + state_offset(p, run.state, first_head, 0);
    LaneVector states[in_flight];
    auto column_of = [](int first, int i) INLINE { return first + i * columns + thread_index() / LaneVector::lanes; };
    auto fetch_states = [&](int first) INLINE {
      UNROLL
      for (int i = 0; i < in_flight; i++)
        states[i] =
            LaneVector::read(memory + min(column_of(first, i), values - 1) * p.key_dim, run.resumes ? p.key_dim : 0);
    };
    fetch_states(0);

    for (int at = thread_index(); at < 2 * p.key_dim + values; at += threads) {
      int channel = at < p.key_dim       ? query_column(p, key_head) + at
                    : at < 2 * p.key_dim ? key_column(p, key_head) + at - p.key_dim
                                         : value_column(p, first_head) + at - 2 * p.key_dim;
      shared.filtered[at] = as_stored<T>(convolve(params, run, channel));
    }
    if (int head = threads - 1 - thread_index(); head < heads) {
      Gates gates = Gates::read<T>(p, run.first, first_head + head);
      shared.decays[head] = fast_exp(gates.log_decay()), shared.betas[head] = gates.beta();
    }
    barrier();

    LaneVector query = LaneVector::read(shared.filtered, p.key_dim),
               key = LaneVector::read(shared.filtered + p.key_dim, p.key_dim);
    ROLLED
    for (int first = 0;; fetch_states(first)) {
      UNROLL
      for (int i = 0; i < in_flight; i++) {
        u32 column = min(column_of(first, i), values - 1), head = column / p.value_dim;
        float out = step_column(p, states[i], query, key, shared.filtered[2 * p.key_dim + column], shared.decays[head],
                                shared.betas[head]);
        if (column_of(first, i) >= values) continue;
        states[i].write(memory + column * p.key_dim, p.key_dim);
        if (thread_index() % LaneVector::lanes == 0) shared.mixed[column] = as_stored<T>(out);
      }
      first += in_flight * columns;
      if (first >= values) break;
    }

    Floats z = load_floats<chunk>(own_z), weight = load_floats<chunk>(own_weight);
    barrier();
    float scale = 0;
    ROLLED
    for (int head = 0; head < heads; head++) {
      float of_head = inverse_rms(shared.mixed + head * p.value_dim, p.value_dim, params.eps, shared.reduce);
      scale = own >= head * p.value_dim ? of_head : scale;
    }
    if (thread_index() * chunk >= values) return;
    Floats out = as_stored<T>(normalised(load_floats<chunk>(shared.mixed + own), scale, weight, 0));
    UNROLL
    for (int i = 0; i < chunk; i++) out[i] *= Activated(z[i], 1, 0, true).value;
    store_floats<chunk>(own_out, as_stored<T>(out));
  }
};

KERNEL_FOR_FLOATS(delta_net_step, DeltaNetStep)
