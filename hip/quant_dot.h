// Integer dot products of quantised weights with an input in 8 bits.
#pragma once
#include "quant.h"

struct InputGroup {
  Vec<u32, 4> codes[2];
  Vec<u32, 2> summary;

  DEVICE void fetch(QuantInput input, u32 groups, u32 row, u32 group) {
    UNROLL
    for (int half = 0; half < 2; half++)
      codes[half] = load_words<4>(input.codes + ((2 * row + half) * groups + group) * 4);
    summary = load_words<2>(input.summaries + 2 * (row * groups + group));
  }

  DEVICE float scale() const { return bits_as<float>(summary.x); }
  DEVICE int sum(int half) const { return half ? int(summary.y) >> 16 : short(summary.y); }
  DEVICE Vec<u32, 8> all_codes() const { return __builtin_shufflevector(codes[0], codes[1], 0, 1, 2, 3, 4, 5, 6, 7); }

  // The dot product with a group of weights, not yet multiplied by the input's scale.
  template <class Type> DEVICE float dot(const Group &weights) const {
    constexpr int parts = Type::halves_differ ? 2 : 1, words = 8 / parts;
    float total = 0;
    UNROLL
    for (int part = 0; part < parts; part++) {
      int of_codes = parts == 2 ? sum(part) : sum(0) + sum(1), products = -Type::zero * of_codes;
      UNROLL
      for (int word = part * words; word < (part + 1) * words; word++)
        products = dot4(weights.codes[word], codes[word / 4][word % 4], products);
      total += weights.scales[part] * products;
      if (Type::has_minimums) total += weights.minimums[part] * of_codes;
    }
    return total;
  }
};

// The groups from `first` on, of an input whose rows have `groups`.
struct InputPart {
  QuantInput rounded;
  u32 groups, first = 0;
};

// Adds one lane's part of the products of some rows of input with some rows of weights, over `groups` groups.
// fetch(packed, j, group) loads a group of row j. The lanes of a team take a group each, with `depth` steps in flight.
//
// Past the end, the last group is read again and given a scale of zero. Selecting among the sums instead would become a
// branch, and the compiler would move the loads into it.
template <class Type, int team_lanes, int depth, int rows, int columns, class Fetch>
DEVICE void add_products(u32 groups, const CodeTable &table, InputPart input, const u32 (&input_rows)[rows],
                         float (&sums)[rows][columns], Fetch fetch) {
  ROLLED
  for (u32 first = u32(thread_index()) % team_lanes; first < groups; first += depth * team_lanes) {
    Type packed[depth][columns];
    InputGroup inputs[depth][rows];
    UNROLL
    for (int step = 0; step < depth; step++) {
      u32 group = min(first + step * team_lanes, groups - 1);
      UNROLL
      for (int j = 0; j < columns; j++) fetch(packed[step][j], j, group);
      UNROLL
      for (int i = 0; i < rows; i++)
        inputs[step][i].fetch(input.rounded, input.groups, input_rows[i], input.first + group);
    }
    keep_order();
    UNROLL
    for (int step = 0; step < depth; step++) {
      bool inside = first + step * team_lanes < groups;
      UNROLL
      for (int j = 0; j < columns; j++) {
        Group weights = packed[step][j].unpack(table);
        UNROLL
        for (int i = 0; i < rows; i++)
          sums[i][j] += (inside ? inputs[step][i].scale() : 0) * inputs[step][i].template dot<Type>(weights);
        // Looking up every group's points at once would take more registers, and so cost all types resident waves.
        if constexpr (Type::has_points) keep_order();
      }
    }
  }
}

// The same for whole rows of one matrix, from `column` on. Past its end the last row is read again.
template <class Type, int team_lanes, int depth, int rows, int columns>
DEVICE void add_products(const QuantWeights &matrix, u32 column, QuantInput input, const u32 (&input_rows)[rows],
                         float (&sums)[rows][columns]) {
  u32 groups = matrix.groups_per_row;
  add_products<Type, team_lanes, depth>(groups, CodeTable(matrix), {input, groups}, input_rows, sums,
                                        [&](Type &packed, int j, u32 group) INLINE {
                                          packed.fetch(matrix, min(column + j, matrix.rows - 1) * groups + group);
                                        });
}
