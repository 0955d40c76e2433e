// Two small steps of attention's backward pass, on the statistics that it keeps for each query.
#include "arch/arch.h"
#include "params/attention.h"

// Turns natural log sums into the base-2 ones that the other kernels take, with a thread for each. No LDS.
struct LogSumsToBase2 : Kernel {
  using Params = LogSumsParams;
  static constexpr int threads = 256, tile[2] = {threads, 1};

  static DEVICE void run(const Params &p, Shared &) {
    i64 at = i64(block_x()) * threads + thread_index();
    if (at < p.count) p.base_2[at] = p.natural[at] * log2_e;
  }
};

// A sink is a key whose value is zero. So with its softmax weight P for each query, dSink = -sum(P delta).
// A block takes one head, and sums in a fixed order.
struct SinkGradient : Kernel {
  using Params = SinkGradientParams;
  static constexpr int threads = 256;
  using Shared = BlockReduction<threads>;

  static DEVICE void run(const Params &p, Shared &reduce) {
    float sink = max(p.sinks[block_x()] * log2_e, -__FLT_MAX__), sum = 0;
    for (i64 batch = 0; batch < p.batches; batch++) {
      i64 first = (batch * p.heads + block_x()) * p.queries;
      UNROLL_BY(4)
      for (int query = thread_index(); query < p.queries; query += threads)
        sum -= fast_exp2(min(sink - p.log_sums[first + query], 0.0f)) * p.deltas[first + query];
    }
    sum = reduce(sum, Sum{});
    if (thread_index() == 0) p.gradient[block_x()] = sum;
  }
};

KERNEL(attention_log_sums_to_base_2, LogSumsToBase2)
KERNEL(attention_sink_gradient, SinkGradient)
