// Copies one of attention's inputs from bf16 to scaled f16, as attention/scaled.h describes.
//
// Eight lanes take one head of one token, and read it twice, the second time from the cache. No LDS.
#include "params/attention.h"
#include "mma/mma.h"
#include "tiles/global.h"

struct ScaleHeads : Kernel {
  using Params = ScaleHeadsParams;
  static constexpr int threads = 128, lanes = 8, tile[2] = {threads / lanes, 1};

  static DEVICE void run(const Params &p, Shared &) {
    u32 tokens_apart = ceil_div(p.tokens, tile[0]), line = block_x() / tokens_apart, batch = line / p.heads,
        head = line % p.heads;
    int token = (block_x() - line * tokens_apart) * tile[0] + thread_index() / lanes,
        first = thread_index() % lanes * 8;
    auto start = [&]<class T>(const HeadsView &view, T) INLINE {
      return static_cast<T *>(view.data) + batch * view.batch_stride + head * view.head_stride +
             i64(min(token, p.tokens - 1)) * view.token_stride;
    };
    const bf16 *from = start(p.from, bf16{});
    f16 *to = start(p.to, f16{});

    int largest = 0;
    for (int column = first; column < p.head_size; column += lanes * 8)
      largest =
          max<int>(largest, __builtin_reduce_max(bits_as<Vec<u16, 8>>(load_words<4>(from + column) & 0x7fff7fff)));
    int exponent = (reduce_lanes<1, lanes>(largest, Max{}) >> 7) - (127 + 14);
    if (token >= p.tokens) return;
    for (int column = first; column < p.head_size; column += lanes * 8) {
      Vec<float, 8> values = load_floats<8>(from + column);
      UNROLL
      for (int i = 0; i < 8; i++) values[i] = __builtin_ldexpf(values[i], -exponent);
      store_result(to + column, values);
    }
    if (first == 0) to[p.head_size] = bits_as<f16>(short(exponent));
  }
};

SCALED_KERNEL(attention_scale, ScaleHeads)
