// out = activation(gate) * up, and its backward pass. SiLU and GELU's tanh form are both x * sigmoid(a x + b x^3).
//
// A thread takes one chunk of gates and the same chunk of ups. No LDS.
#include "rowwise.h"

struct Activated {
  Floats value, slope;
};

DEVICE Activated activate(const ActivationParams &p, Floats gates) {
  Activated result;
  UNROLL
  for (int i = 0; i < chunk; i++) {
    // The sigmoid is 0 or 1 long before this bound, which keeps the cube finite.
    float x = clamp(gates[i], -1e4f, 1e4f), cubic = p.cubic * x * x;
    float sigmoid = fast_rcp(1 + fast_exp(-x * (p.linear + cubic)));
    result.value[i] = gates[i] * sigmoid;
    result.slope[i] = sigmoid + sigmoid * (1 - sigmoid) * x * (p.linear + 3 * cubic);
  }
  return result;
}

template <class T> struct GatedActivation : ChunkKernel {
  using Params = ActivationParams;

  static DEVICE void run(const Params &p, Shared &) {
    auto [row, column, inside] = place_in(p.chunks);
    if (!inside) return;
    int up_column = column + p.chunks.per_row * chunk;
    Floats gates = load_chunk<T>(p.gate_up, row, column), ups = load_chunk<T>(p.gate_up, row, up_column);
    store_chunk<T>(p.out, row, column, activate(p, gates).value * ups);
  }
};

template <class T> struct GatedActivationBackward : ChunkKernel {
  using Params = ActivationParams;

  static DEVICE void run(const Params &p, Shared &) {
    auto [row, column, inside] = place_in(p.chunks);
    if (!inside) return;
    int up_column = column + p.chunks.per_row * chunk;
    Floats gates = load_chunk<T>(p.gate_up, row, column), ups = load_chunk<T>(p.gate_up, row, up_column);
    Floats gradient = load_chunk<T>(p.out, row, column);
    auto [value, slope] = activate(p, gates);
    store_chunk<T>(p.gate_up_gradient, row, column, gradient * slope * ups);
    store_chunk<T>(p.gate_up_gradient, row, up_column, gradient * value);
  }
};

KERNEL_FOR_FLOATS(gated_activation, GatedActivation)
KERNEL_FOR_FLOATS(gated_activation_backward, GatedActivationBackward)
