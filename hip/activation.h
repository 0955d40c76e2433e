// SiLU and GELU's tanh form are both x * sigmoid(a x + b x^3), and an output gate is the sigmoid alone.
#pragma once
#include "arch/arch.h"
#include "params/activation.h"

struct Activated {
  float value, slope;

  DEVICE Activated(float gate, float a, float b, bool times_x) {
    // The sigmoid is 0 or 1 long before this bound, which keeps the cube finite.
    float x = clamp(gate, -1e4f, 1e4f), cubic = b * x * x;
    float sigmoid = fast_rcp(1 + fast_exp(-x * (a + cubic)));
    float steepness = sigmoid * (1 - sigmoid) * (a + 3 * cubic);
    value = times_x ? gate * sigmoid : sigmoid;
    slope = times_x ? sigmoid + x * steepness : steepness;
  }
};

// The two factors of a gated activation. The limits are applied by selection, which lets a NaN through.
struct Gated {
  bool cuts_gate, cuts_up;
  Activated gate;
  float up;

  DEVICE Gated(const Curve &c, float x, float y)
      : cuts_gate(x > c.limit), cuts_up(__builtin_fabsf(y) > c.limit),
        gate(cuts_gate ? c.limit : x, c.linear, c.cubic, c.times_x),
        up((cuts_up ? __builtin_copysignf(c.limit, y) : y) + c.up_offset) {}

  DEVICE float value() const { return gate.value * up; }
  DEVICE float gate_gradient(float gradient) const { return cuts_gate ? 0 : gradient * gate.slope * up; }
  DEVICE float up_gradient(float gradient) const { return cuts_up ? 0 : gradient * gate.value; }
};
