// From a token's logits to the weights of its experts.
#pragma once
#include "arch/arch.h"
#include "params/router.h"

// Clamps a logit to the finite range. NaN becomes the least likely, and the difference of two results is never NaN.
DEVICE float finite_logit(const Choices &c, u32 token, u32 expert) {
  return min(max(c.logits[u64(token) * c.logit_count + expert], -__FLT_MAX__), __FLT_MAX__);
}

DEVICE float shared_gate(const Choices &c, u32 token) {
  return fast_rcp(1 + fast_exp(-c.logits[u64(token) * c.logit_count + c.expert_count]));
}

// A whole wave calls this. Each of its first lanes has one of the choices, and the others a logit of minus infinity.
// `scale` multiplies the weight after the softmax.
DEVICE void write_choices(const Choices &c, u32 token, u32 expert, float logit, float scale = 1) {
  u32 lane = lane_index();
  float largest = reduce_wave(logit, Max{}), weight = fast_exp(logit - largest);
  float sum = c.normalise ? weight : 0;
  if (!c.normalise)
    for (u32 other = lane; other < c.expert_count; other += wave_size)
      sum += fast_exp(finite_logit(c, token, other) - largest);
  weight = weight / reduce_wave(sum, Sum{}) * scale;
  if (lane < c.chosen) c.experts[token * c.chosen + lane] = expert, c.weights[token * c.chosen + lane] = weight;
}
