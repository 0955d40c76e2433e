// norm = sqrt(the sum of every gradient's squares), clip = min(1, max_norm / (norm + 1e-6)), or NaN if the norm is not
// finite. A block sums one chunk of one gradient; a single block then adds those sums in a fixed order.
#include "optimizer.h"

struct NormKernel : Kernel {
  using Params = GradientNormParams;
  static constexpr int threads = 256;
  using Shared = BlockReduction<threads>;
};

struct SumSquares : NormKernel {
  static constexpr int tile[2] = {chunk_length, 1};

  static DEVICE void run(const Params &p, Shared &reduce) {
    Task task = find_task(p.schedule);
    Chunk chunk(task);
    Floats squares = 0;
    with_view(p.schedule, task.entry, chunk.first, chunk.count, [&](auto view) INLINE {
      UNROLL_BY(4)
      for (int at = thread_index() * run_length; at < chunk.count; at += threads * run_length) {
        Floats gradient = view.read(view.gradient + at, chunk.count - at);
        squares += gradient * gradient;
      }
    });
    float sum = reduce(total(squares), Sum{});
    if (thread_index() == 0) p.sums[block_x()] = sum;
  }
};

struct FinishNorm : NormKernel {
  static DEVICE void run(const Params &p, Shared &reduce) {
    Vec<float, 4> sums = 0;
    UNROLL_BY(8)
    for (int quad = thread_index(); quad < int(p.quads); quad += threads) sums += load<4>(p.sums + 4 * quad);
    float sum = reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum{});
    if (thread_index() != 0) return;
    float norm = fast_sqrt(sum), limit = norm + 1e-6f;
    float clip = limit <= p.max_norm ? 1 : p.max_norm * fast_rcp(limit);
    store<2>(p.norm_and_clip, Vec<float, 2>{norm, norm < infinity ? clip : __builtin_nanf("")});
  }
};

KERNEL(gradient_norm_squares, SumSquares)
KERNEL(gradient_norm_finish, FinishNorm)
