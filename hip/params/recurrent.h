#pragma once

enum RecurrentSizes { CHUNK_TOKENS = 32, MAX_TAPS = 4, MAX_DELTA_HEAD = 128 };

enum FloatType { FLOAT_F32, FLOAT_F16, FLOAT_BF16 };

// A row for each token. The stride is in elements.
struct TokenRows {
  void *start;
  long long stride;
};

// Consecutive tokens of one sequence.
struct Run {
  int first, tokens;
  // `state` is the run's row in the state tensors, or -1. That row receives the state after `kept` tokens. If `resumes`
  // is set, the row also holds the state to start from.
  int state, kept, resumes;
  // Where its chunks start in their table.
  int first_chunk;
};

// Up to CHUNK_TOKENS tokens of a run.
struct TokenChunk {
  int first, tokens, run;
};

struct ConvolutionProblem {
  const struct Run *runs;
  const struct TokenChunk *chunks;
  struct TokenRows x;
  // [channels][width]
  const void *weight;
  int channels, width;
};

struct ConvolutionParams {
  struct ConvolutionProblem problem;
  struct TokenRows out;
  // [states][width - 1][channels]
  float *history;
};

struct ConvolutionBackwardParams {
  struct ConvolutionProblem problem;
  struct TokenRows out_gradient, x_gradient;
  // [chunks][channels][width], or null.
  float *weight_sums;
};

struct DeltaProblem {
  const struct Run *runs;
  const struct TokenChunk *chunks;
  // All queries, all keys and all values; each value head's b, and then each one's a.
  struct TokenRows qkv, gates;
  const void *a_log, *dt_bias;
  int type, key_heads, value_heads, key_dim, value_dim;
  // A launch takes a slab of heads from `first_key_head` on, and scratch memory is sized for `slab_heads` value heads.
  // In the forward pass the slab is all heads.
  int first_key_head, slab_heads;
};

// The terms of one chunk and one value head that do not depend on the state. hip/delta_rule/chunk.h has the maths.
struct ChunkTerms {
  // T and P.
  float inverse[CHUNK_TOKENS][CHUNK_TOKENS], scores[CHUNK_TOKENS][CHUNK_TOKENS];
  float betas[CHUNK_TOKENS], from_start[CHUNK_TOKENS], to_end[CHUNK_TOKENS];
};

// What a scan leaves for the gradients' kernel. The backward scan leaves the gradient of each.
struct ScanTrace {
  // [chunks][slab_heads][value_dim][key_dim]: S at a chunk's start, or its gradient at the end.
  float *states;
  // [tokens][slab_heads][value_dim]: U, or Y.
  float *corrections;
};

// The kernels of the forward pass, and the scan of the backward pass. What one does not use is null.
struct DeltaParams {
  struct DeltaProblem problem;
  // [chunks][slab_heads]
  struct ChunkTerms *terms;
  // [states][value_heads][value_dim][key_dim]
  float *memory;
  // Going backward, `out` is its gradient.
  struct TokenRows out, qkv_gradient;
  struct ScanTrace trace;
};

// The most value heads that may share a key head in delta_net_step.hip.
enum DeltaStepLimit { MAX_STEP_HEADS = 8 };

// Each run is one token. The problem's `qkv` is the convolution's input.
struct DeltaNetStepParams {
  struct DeltaProblem problem;
  struct TokenRows z, out;
  // [channels][width], and [value_dim].
  const void *filter, *norm_weight;
  float *history, *memory;
  int width;
  float eps;
};

struct DeltaGradientParams {
  struct DeltaProblem problem;
  struct ScanTrace forward, backward;
  struct TokenRows out_gradient, qkv_gradient, gates_gradient;
  // [chunks][2][value_heads]: each chunk's part of the gradients of a_log and dt_bias.
  float *weight_sums;
};

struct DeltaWeightParams {
  const float *weight_sums;
  void *a_log_gradient, *dt_bias_gradient;
  int type, chunks, value_heads;
};
