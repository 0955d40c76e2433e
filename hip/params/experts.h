// Quantised experts with a row or two each. An optional pointer is null when absent.
#pragma once
#include "activation.h"
#include "quant.h"
#include "router.h"

struct ExpertMatvecParams {
  // The weights hold `experts` experts from `first_expert` on, one below the other, with `outputs` rows each.
  struct QuantWeights weights;
  struct QuantInput input;
  struct FloatRows out;
  // See router.h. Without `row_tokens`, the input has a row for each row of the output.
  const unsigned *row_tokens, *row_experts;
  unsigned first_expert, experts, outputs, input_rows;
};

struct RouterLogitsParams {
  // Its norm is the router's.
  struct NormedRow input;
  // The weights of the routed experts' norm, and of the shared expert's.
  const void *expert_norms[2];
  // [logit_count] rows of the input's type, and an optional bias for each.
  const void *router, *bias;
  long long input_stride, router_stride;
  float *logits;
  // Each token has a row for each of the first `norm_count` of the experts' norms.
  struct QuantInput rounded;
  unsigned groups, logit_count, norm_count;
  float logit_scale;
};

// Expert e has `width` gates from row e * expert_rows of `gates`, and its ups start `first_up` rows later in `ups`.
// Both are of one type.
struct GatedExperts {
  struct QuantWeights gates, ups;
  unsigned width, expert_rows, first_up;
  // Optional, with a row for each expert.
  struct FloatRows gate_biases, up_biases;
};

struct ExpertGateUpParams {
  // The routed experts, and the shared one.
  struct GatedExperts experts[2];
  struct Choices choices;
  // Optional: one row, with a factor for each expert's weight.
  struct FloatRows scales;
  // As `rounded` above.
  struct QuantInput input;
  // [tokens][all_widths]: the slots side by side.
  float *activations;
  unsigned all_widths, norm_count;
  struct Curve curve;
};

struct ExpertDownParams {
  // Without a shared expert, `shared` has no rows.
  struct QuantWeights routed, shared;
  struct Choices choices;
  const float *activations;
  struct FloatRows residual, out;
  // Optional: a row for each routed expert, and where a shared expert without a gate leaves its output.
  struct FloatRows biases, shared_out;
  unsigned all_widths, outputs;
};
