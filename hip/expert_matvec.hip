// out[row] = input[row's token] @ weights[row's expert]', for quantised experts with a row or two each, and an input in
// 8 bits.
//
// A block serves one row of the output, and the time goes into reading the weights. A team of 8 lanes takes two of the
// expert's rows, with one group for each lane, because experts are too narrow to occupy a whole wave. No LDS.
#include "params/experts.h"
#include "quant_dot.h"

struct ExpertMatvec : Kernel {
  using Params = ExpertMatvecParams;
  static constexpr int threads = 128, team_lanes = 8, teams = threads / team_lanes, columns = 2;
  static constexpr int tile[2] = {1, teams * columns}, resident_blocks = 6;

  // Blocks that read the same weights are neighbours, so all but the first find them in the cache.
  static DEVICE void run(const Params &p, Shared &) {
    u32 row = block_x(), expert = p.row_experts[row] - p.first_expert;
    if (expert >= p.experts) return;
    u32 column = (block_y() * teams + u32(thread_index()) / team_lanes) * columns;
    u32 input_row = min(p.row_tokens ? p.row_tokens[row] : row, p.input_rows - 1);
    float sums[1][columns] = {};
    with_type(p.weights.quant_id, [&]<class Type>(Type) INLINE {
      add_products<Type, team_lanes, 2>(p.weights, expert * p.outputs + column, p.input, {input_row}, sums);
    });
    UNROLL
    for (int j = 0; j < columns; j++) {
      float total = reduce_lanes<1, team_lanes>(sums[0][j], Sum{});
      if (thread_index() % team_lanes == 0 && column + j < p.outputs) store_to<1>(p.out, row, column + j, total);
    }
  }
};

KERNEL(expert_matvec, ExpertMatvec)
