// A mixture of experts' router. A pair is a token and one of its choices; a row is a pair's place once they are sorted
// by expert. All tensors are contiguous, and an optional pointer is null when absent.
#pragma once

// A lane holds each of a token's choices.
enum RouterLimit { MAX_CHOICES = 32 };

struct Choices {
  // [tokens][logit_count]: one for each expert, and then perhaps the shared expert's gate.
  const float *logits;
  // [tokens][chosen], likeliest first: each pair's expert, its weight, and its row.
  unsigned *experts;
  float *weights;
  unsigned *rows;
  unsigned tokens, chosen, expert_count, logit_count;
  int normalise;
};

struct SortPairsParams {
  struct Choices choices;
  // [expert_count + 1]: where each expert's rows start.
  unsigned *offsets;
  unsigned *row_tokens, *row_experts;
};

// An expert's row counts as scale * (row + bias). Both are optional, and have the rows' type.
struct ExpertOutputs {
  // [expert_count] and [expert_count][width]
  const void *scales, *biases;
};

struct CombineParams {
  // Without weights, the plain sum.
  struct Choices choices;
  struct ExpertOutputs outputs;
  const void *rows, *shared, *addend;
  void *out;
  unsigned width;
};

struct CombineBackwardParams {
  struct Choices choices;
  struct ExpertOutputs outputs;
  const void *gradient;
  // Both are overwritten with their gradients.
  void *rows, *shared;
  void *logit_gradient;
  // Optional: what each row adds to the gradient of its expert's scale.
  float *scale_terms;
  unsigned width;
};

struct ScaleGradientParams {
  const unsigned *offsets;
  const float *scale_terms;
  // It is added to.
  void *gradient;
  unsigned expert_count;
};
