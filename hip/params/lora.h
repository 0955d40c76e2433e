// LoRA with a choice of adapters for each row.
#pragma once
#include "decoder.h"

// A tile has up to LORA_TILE_ROWS rows, and a rank is padded with zeros to a multiple of LORA_RANK_STEP.
enum LoraSizes { LORA_TILE_ROWS = 8, LORA_RANK_STEP = 8 };

// One adapter's part of a tile: some neighbouring rows that made the same choice. A tile's terms follow one another.
struct LoraTerm {
  unsigned first_row, rows, adapter;
  // The number of the tile's terms in its first one, and 0 in the others.
  unsigned count;
  float scale;
};

// One adapter's matrices for one projection: A as [rank][inputs], and behind it B as [rank][columns]. The columns are
// the whole chunks of the output that the projection reaches into. The rank is 0 if the projection is not a target.
struct LoraFactors {
  // In chunks, from the start of all weights.
  unsigned start;
  unsigned rank, first_column, columns;
  float scale;
};

struct LoraParams {
  struct Matrix input, out;
  const void *weights;
  // [adapters][projections]
  const struct LoraFactors *factors;
  const struct LoraTerm *terms;
  // [terms][projections][max_rank][LORA_TILE_ROWS]
  float *low_rank;
  int inputs, outputs, projections, max_rank;
};
