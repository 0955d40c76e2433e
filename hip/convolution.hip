// out[t] = silu(sum over w of weight[w] * x[t - (width - 1) + w]) in each channel, and its backward pass. Before a
// sequence's first token lie its history, or zeros.
//
// A thread slides a window along one chunk of 32 tokens, for 8 channels. A narrow filter gets leading taps of zero.
// Only a run's first chunk reads the history, so that chunk also writes it. No LDS.
#include "arch/arch.h"
#include "params/recurrent.h"

constexpr int channels_per_thread = 8, reach = MAX_TAPS - 1;
using Channels = Vec<float, channels_per_thread>;

// The last few values, oldest first.
struct Window {
  Channels at[MAX_TAPS] = {};

  DEVICE void push(Channels newest) {
    UNROLL
    for (int tap = 0; tap < reach; tap++) at[tap] = at[tap + 1];
    at[reach] = newest;
  }
};

DEVICE Channels sigmoid(Channels x) {
  UNROLL
  for (int i = 0; i < channels_per_thread; i++) x[i] = fast_rcp(1 + fast_exp(-x[i]));
  return x;
}

// One thread's share of the problem.
template <class T> struct Filter {
  const ConvolutionProblem &p;
  int channel, unused_taps;
  TokenChunk chunk;
  Run run;
  Channels taps[MAX_TAPS];

  DEVICE Filter(const ConvolutionProblem &p, int channel)
      : p(p), channel(channel), unused_taps(MAX_TAPS - p.width), chunk(p.chunks[block_x()]), run(p.runs[chunk.run]) {
    const T *weight = static_cast<const T *>(p.weight) + channel * p.width;
    UNROLL
    for (int tap = 0; tap < MAX_TAPS; tap++) {
      UNROLL
      for (int i = 0; i < channels_per_thread; i++) taps[tap][i] = weight[i * p.width + max(tap - unused_taps, 0)];
      if (tap < unused_taps) taps[tap] = 0;
    }
  }

  DEVICE T *row(TokenRows rows, int token) const {
    return static_cast<T *>(rows.start) + token * rows.stride + channel;
  }
  DEVICE Channels read(TokenRows rows, int token) const { return load_floats<channels_per_thread>(row(rows, token)); }

  // The window just before `token` is pushed. `history` points to the end of the run's rows of history, or is null.
  DEVICE Window before(int token, const float *history) const {
    Window window;
    UNROLL
    for (int back = 1; back <= reach; back++) {
      int position = token - back - run.first;
      if (back >= p.width) continue;
      if (position >= 0)
        window.at[MAX_TAPS - back] = read(p.x, token - back);
      else if (history)
        window.at[MAX_TAPS - back] = load<channels_per_thread>(history + position * p.channels);
    }
    return window;
  }

  DEVICE Channels apply(const Window &window) const {
    Channels sum = 0;
    UNROLL
    for (int tap = 0; tap < MAX_TAPS; tap++) sum += taps[tap] * window.at[tap];
    return sum;
  }
};

struct FilterKernel : Kernel {
  static constexpr int threads = 64, tile[2] = {CHUNK_TOKENS, threads * channels_per_thread};
  static DEVICE int first_channel() { return (block_y() * threads + thread_index()) * channels_per_thread; }
};

template <class T> struct Convolution : FilterKernel {
  using Params = ConvolutionParams;

  static DEVICE void run(const Params &p, Shared &) {
    int channel = first_channel(), channels = p.problem.channels, width = p.problem.width;
    if (channel >= channels) return;
    Filter<T> filter(p.problem, channel);
    auto [first, tokens, _] = filter.chunk;
    Run run = filter.run;

    bool has_history = run.state >= 0 && first == run.first;
    float *history = has_history ? p.history + i64(run.state + 1) * (width - 1) * channels + channel : nullptr;
    Window window = filter.before(first, run.resumes ? history : nullptr);
    if (has_history) {
      Window kept = filter.before(first + run.kept, run.resumes ? history : nullptr);
      UNROLL
      for (int back = 1; back <= reach; back++)
        if (back < width) store<channels_per_thread>(history - back * channels, kept.at[MAX_TAPS - back]);
    }

    // Loading a batch of tokens first keeps those loads in flight together. With stores between them, each would wait.
    constexpr int batch = 4;
    for (int token = first, end = first + tokens; token < end; token += batch) {
      Channels inputs[batch];
      UNROLL
      for (int i = 0; i < batch; i++) inputs[i] = filter.read(p.problem.x, min(token + i, end - 1));
      UNROLL
      for (int i = 0; i < batch; i++) {
        window.push(inputs[i]);
        Channels sum = filter.apply(window);
        if (token + i < end) store_floats<channels_per_thread>(filter.row(p.out, token + i), sum * sigmoid(sum));
      }
    }
  }
};

// An input also contributes to the next three sums, so the window continues for three tokens past the chunk.
template <class T> struct ConvolutionBackward : FilterKernel {
  using Params = ConvolutionBackwardParams;

  static DEVICE void run(const Params &p, Shared &) {
    int channel = first_channel(), channels = p.problem.channels;
    if (channel >= channels) return;
    Filter<T> filter(p.problem, channel);
    int first = filter.chunk.first, end = first + filter.chunk.tokens, run_end = filter.run.first + filter.run.tokens;

    Window inputs = filter.before(first, nullptr), sum_gradients;
    Channels tap_gradients[MAX_TAPS] = {};
    for (int token = first; token < end + reach; token++) {
      Channels of_sum = 0;
      if (token < run_end) {
        inputs.push(filter.read(p.problem.x, token));
        Channels sum = filter.apply(inputs), gate = sigmoid(sum);
        of_sum = filter.read(p.out_gradient, token) * (gate + gate * (1 - gate) * sum);
      }
      sum_gradients.push(of_sum);
      Channels of_input = 0;
      UNROLL
      for (int tap = 0; tap < MAX_TAPS; tap++) {
        if (token < end) tap_gradients[tap] += of_sum * inputs.at[tap];
        of_input += filter.taps[tap] * sum_gradients.at[reach - tap];
      }
      if (token - reach >= first) store_floats<channels_per_thread>(filter.row(p.x_gradient, token - reach), of_input);
    }

    if (!p.weight_sums) return;
    float *sums = p.weight_sums + (i64(block_x()) * channels + channel) * p.problem.width;
    UNROLL
    for (int tap = 0; tap < MAX_TAPS; tap++) {
      if (tap < filter.unused_taps) continue;
      UNROLL
      for (int i = 0; i < channels_per_thread; i++)
        sums[i * p.problem.width + tap - filter.unused_taps] = tap_gradients[tap][i];
    }
  }
};

KERNEL_FOR_FLOATS(convolution, Convolution)
KERNEL_FOR_FLOATS(convolution_backward, ConvolutionBackward)
