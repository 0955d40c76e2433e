// out = activation(gate) * up, and its backward pass. Experts' biases are added on the way in, which saves a pass.
//
// A thread takes one chunk of gates and the same chunk of ups. No LDS.
#include "activation.h"
#include "rowwise.h"

// This thread's chunk of any of the tensors. It holds those of the gates and the ups.
template <class T> struct HeadChunk {
  u32 token, head;
  int column;
  Floats gates, ups;

  DEVICE HeadChunk(const ActivationParams &p, ChunkKernel::Place place)
      : token(place.row / p.heads), head(place.row % p.heads), column(place.column), gates(read(p.gates)),
        ups(read(p.ups)) {
    if (!p.row_experts) return;
    u32 expert = p.row_experts[place.row];
    gates += load_chunk<T>(p.gate_biases, expert, column), ups += load_chunk<T>(p.up_biases, expert, column);
  }

  DEVICE Floats read(Heads from) const { return load_floats<chunk>(head_start<T>(from, token, head) + column); }
  DEVICE void write(Heads to, Floats values) const {
    store_floats<chunk>(head_start<T>(to, token, head) + column, values);
  }
};

template <class T> struct GatedActivation : ChunkKernel {
  using Params = ActivationParams;

  static DEVICE void run(const Params &p, Shared &) {
    Place place = place_in(p.chunks);
    if (!place.inside) return;
    HeadChunk<T> own(p, place);
    Floats out;
    UNROLL
    for (int i = 0; i < chunk; i++) out[i] = Gated(p.curve, own.gates[i], own.ups[i]).value();
    settle(out); // It is rounded to f32 first, as in quant_matvec.hip.
    own.write(p.out, out);
  }
};

template <class T> struct GatedActivationBackward : ChunkKernel {
  using Params = ActivationParams;

  static DEVICE void run(const Params &p, Shared &) {
    Place place = place_in(p.chunks);
    if (!place.inside) return;
    HeadChunk<T> own(p, place);
    Floats gradient = own.read(p.out), of_gates, of_ups;
    UNROLL
    for (int i = 0; i < chunk; i++) {
      Gated gated(p.curve, own.gates[i], own.ups[i]);
      of_gates[i] = gated.gate_gradient(gradient[i]), of_ups[i] = gated.up_gradient(gradient[i]);
    }
    own.write(p.gates_gradient, of_gates), own.write(p.ups_gradient, of_ups);
  }
};

KERNEL_FOR_FLOATS(gated_activation, GatedActivation)
KERNEL_FOR_FLOATS(gated_activation_backward, GatedActivationBackward)
