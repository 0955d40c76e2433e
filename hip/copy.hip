// to = from, between any two strided views of one shape, converting the type. A thread moves one element, or eight
// neighbours where both views allow it; the shape and the innermost strides then count in eights.
#include "arch/arch.h"
#include "params/copy.h"

template <class From, class To, int width> struct Copy : Kernel {
  using Params = CopyParams;
  static constexpr int threads = 256;

  static DEVICE void run(const Params &p, Shared &) {
    u32 rest = u32(block_x()) * threads + thread_index();
    if (rest >= p.count) return;
    const From *from = static_cast<const From *>(p.from);
    To *to = static_cast<To *>(p.to);
    UNROLL
    for (int axis = 3; axis >= 0; axis--) {
      if (p.shape[axis] == 1) continue;
      u32 index = rest % p.shape[axis];
      rest /= p.shape[axis];
      from += index * p.from_strides[axis], to += index * p.to_strides[axis];
    }
    if constexpr (same<From, To>)
      store<width>(to, load<width>(from));
    else
      store_floats<width>(to, load_floats<width>(from));
  }
};

#define COPY(From, To)                                                                                                 \
  KERNEL(copy_##From##_##To##_x1, Copy<From, To, 1>)                                                                   \
  KERNEL(copy_##From##_##To##_x8, Copy<From, To, 8>)

// A copy within one type goes by the type's size.
COPY(u8, u8)
COPY(u16, u16)
COPY(u32, u32)
COPY(f32, bf16)
COPY(f32, f16)
COPY(bf16, f32)
COPY(bf16, f16)
COPY(f16, f32)
COPY(f16, bf16)
