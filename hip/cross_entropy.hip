// loss = log(sum(exp(z))) - z[target], where z is the logits or cap * tanh(logits / cap). The logits are overwritten
// with the gradient, loss_gradient * (softmax(z) - onehot(target)) * dz / dlogits.
//
// A block takes a row: one pass with a running maximum for the loss, and one for the gradient. A row may start
// anywhere, so the few logits before and after its aligned chunks go one to a thread. LDS holds one float for each
// wave.
#include "rowwise.h"

template <class T> struct CrossEntropy : Kernel {
  using Params = CrossEntropyParams;
  static constexpr int threads = 512, resident_blocks = 2;
  using Shared = BlockReduction<threads>;
  template <int count> using Logits = Vec<float, count>;

  // Calls `visit(logits, column)` for this thread's part of the row, which is the same in both passes.
  template <class Visit> static DEVICE void for_my_logits(const T *row, int vocabulary, Visit visit) {
    int begin = min<int>(vocabulary, -u64(row) % 16 / sizeof(T)), end = vocabulary - (vocabulary - begin) % chunk;
    constexpr int step = threads * chunk, in_flight = 64 / sizeof(Vec<T, chunk>);
    for (int first = begin + thread_index() * chunk; first < end; first += in_flight * step) {
      // All loads are issued before the first is used. Past the end, the first chunk is read again and dropped.
      Vec<T, chunk> loaded[in_flight];
      UNROLL
      for (int i = 0; i < in_flight; i++)
        loaded[i] = load<chunk>(row + (first + i * step < end ? first + i * step : first));
      UNROLL
      for (int i = 0; i < in_flight; i++) settle(loaded[i]);
      UNROLL
      for (int i = 0; i < in_flight; i++)
        if (first + i * step < end) visit(convert<float>(loaded[i]), first + i * step);
    }
    int column = thread_index() < begin ? thread_index() : end + thread_index() - begin;
    if (column < vocabulary) visit(load_floats<1>(row + column), column);
  }

  template <int count> static DEVICE Logits<count> capped(Logits<count> logits, float cap) {
    if (cap == 0) return logits;
    UNROLL
    for (int i = 0; i < count; i++) logits[i] = cap * fast_tanh(logits[i] * fast_rcp(cap));
    return logits;
  }

  static DEVICE void run(const Params &p, Shared &reduce) {
    T *row = element<T>(p.logits, block_x());
    u32 target = p.targets[block_x()];
    if (target >= u32(p.vocabulary)) {
      if (thread_index() == 0) p.losses[block_x()] = 0;
      if (p.loss_gradients)
        for_my_logits(row, p.vocabulary,
                      [&]<int count>(Logits<count>, int column) INLINE { store_floats<count>(row + column, 0); });
      return;
    }

    // `fault` stays zero unless a logit is not finite, which the cap or the exponential could hide.
    float highest = -__FLT_MAX__, sum = 0, fault = 0;
    for_my_logits(row, p.vocabulary, [&]<int count>(Logits<count> logits, int) INLINE {
      Logits<count> z = capped<count>(logits, p.soft_cap);
      float before = highest;
      UNROLL
      for (int i = 0; i < count; i++) highest = max(highest, z[i]), fault += 0 * logits[i];
      sum *= fast_exp(before - highest);
      UNROLL
      for (int i = 0; i < count; i++) sum += fast_exp(z[i] - highest);
    });
    // The target's logit goes through a reduction, whose barrier ensures that it is read before another thread
    // overwrites it.
    float of_target = reduce(thread_index() == 0 ? capped<1>(load_floats<1>(row + target), p.soft_cap)[0] : 0, Sum{});
    float peak = reduce(highest, Max{}), total = reduce(sum * fast_exp(highest - peak) + fault, Sum{});
    if (thread_index() == 0) p.losses[block_x()] = peak - of_target + fast_log(total);
    if (!p.loss_gradients) return;

    float loss_gradient = p.loss_gradients[block_x()];
    float share = fast_rcp(total), inverse_cap = p.soft_cap == 0 ? 0 : fast_rcp(p.soft_cap);
    for_my_logits(row, p.vocabulary, [&]<int count>(Logits<count> logits, int column) INLINE {
      Logits<count> z = capped<count>(logits, p.soft_cap), tanh = z * inverse_cap, error;
      UNROLL
      for (int i = 0; i < count; i++) error[i] = fast_exp(z[i] - peak) * share - (u32(column + i) == target);
      store_floats<count>(row + column, error * (1 - tanh * tanh) * loss_gradient);
    });
  }
};

KERNEL_FOR_FLOATS(cross_entropy, CrossEntropy)
