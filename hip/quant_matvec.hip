// out = input @ weights' + bias + addend, for quantised weights and a few rows of input: a linear layer while decoding.
//
// The input is first rounded to 8 bits, with a scale for each group of 32, so that the products are integer dot
// products. The time goes into reading the weights. A team of 32 lanes takes a few of their rows, a group to a lane,
// with several groups in flight. Both kernels add each sum in the same order, so a row's result does not depend on the
// other rows in the batch.
//
// Several rows are rounded by a kernel of their own, and stay in the cache. For a single row a launch would cost more
// than the work, so each block rounds it into 32 KiB of LDS, and then goes through many rows of the weights. For the
// same reason, the single-row kernel can apply norms first and a gated activation last, with the same bits as their own
// kernels.
#include "activation.h"
#include "quant_dot.h"
#include "quant_input.h"

constexpr int team_lanes = 32;

// Grid x is the row.
struct QuantiseInput : Kernel {
  using Params = QuantiseInputParams;
  static constexpr int threads = 64;
  static constexpr int tile[2] = {1, threads * chunk};

  static DEVICE void run(const Params &p, Shared &) {
    InputChunk own(u32(block_y()) * threads + thread_index(), p.groups_per_row);
    own.round_into(p.out, block_x(), p.groups_per_row, load_from<chunk>(p.input, block_x(), own.column()));
  }
};

struct SeveralRows : Kernel {
  using Params = QuantMatvecParams;
  static constexpr int threads = 128, teams = threads / team_lanes, rows = 4, columns = 4, resident_blocks = 4;
  static constexpr int tile[2] = {rows, teams * columns};

  static DEVICE void run(const Params &params, Shared &) {
    // Blocks that read the same weights are neighbours, so all but the first find them in the cache.
    const QuantProduct &p = params.product;
    u32 down = ceil_div<u32>(p.rows, rows), row = block_x() % down * rows, lane = u32(thread_index()) % team_lanes;
    u32 column = (block_x() / down * teams + u32(thread_index()) / team_lanes) * columns, input_rows[rows];
    UNROLL
    for (int i = 0; i < rows; i++) input_rows[i] = min(row + i, p.rows - 1);
    float sums[rows][columns] = {};
    with_type(p.weights.quant_id, [&]<class Type>(Type) INLINE {
      add_products<Type, team_lanes, 1>(p.weights, column, params.input, input_rows, sums);
    });

    // Each of the team's first lanes writes one element.
    float mine = 0;
    UNROLL
    for (u32 at = 0; at < rows * columns; at++) {
      float sum = reduce_lanes<1, team_lanes>(sums[at / columns][at % columns], Sum{});
      mine = at == lane ? sum : mine;
    }
    row += lane / columns, column += lane % columns;
    if (lane >= rows * columns || row >= p.rows || column >= p.weights.rows) return;
    if (p.bias.start) mine += load_from<1>(p.bias, 0, column)[0];
    if (p.addend.start) mine += load_from<1>(p.addend, row, column)[0];
    store_to<1>(p.out, row, column, mine);
  }
};

// A team takes pairs of the weights' rows, one after another: two neighbours, or a gate and its up.
struct OneRow : Kernel {
  using Params = QuantRowParams;
  // A lane has `depth` groups of each row in flight.
  static constexpr int threads = 512, teams = threads / team_lanes, resident_blocks = 1, depth = 2;
  static constexpr int tile[2] = {teams, teams * team_lanes / 2};

  union Shared {
    RoundedRow<MAX_ROW_IN_LDS / group_size> rounded;
    // This is sized for f32, since the other types take less.
    Norms<float, threads>::Shared for_norms;
  };

  // Where a lane is in the weights.
  struct Cursor {
    u32 pair, group;

    // Past an edge the last row or group is read again.
    DEVICE u32 index(const Params &p, int step, int member) const {
      const QuantWeights &w = p.product.weights;
      u32 row = p.gates ? min(pair, p.gates - 1) + member * p.gates : min(2 * pair + member, w.rows - 1);
      return row * w.groups_per_row + min(group + step * team_lanes, w.groups_per_row - 1);
    }
  };

  static DEVICE u32 lane() { return u32(thread_index()) % team_lanes; }
  static DEVICE u32 pairs(const Params &p) { return ceil_div(p.product.weights.rows, 2u); }
  // The blocks take turns, so that a last round that is not full is spread over all of them.
  static DEVICE u32 pair_in_round(const Params &p, u32 round) {
    return (round * teams + u32(thread_index()) / team_lanes) * p.blocks + block_x();
  }

  // Calls request_weights() once the loads of the input have been issued.
  template <class T, class Request>
  static DEVICE void round_input(const Params &p, Shared &shared, Request request_weights) {
    u32 groups = p.product.weights.groups_per_row;
    auto round = [&]<int count>(const HeldChunks<T, threads, count> &held, u32 first) INLINE {
      UNROLL
      for (int i = 0; i < count; i++)
        if (first + i * threads + wave_index() * wave_size < groups * group_chunks)
          held.place(i, groups, first).round_into(shared.rounded.view(), 0, groups, held.get(i));
    };
    if (p.input.norm.weight) {
      Norms<T, threads> norms(p.input, 0, groups);
      request_weights();
      norms.apply(p.input, groups, reinterpret_cast<typename Norms<T, threads>::Shared &>(shared.for_norms));
      return round(norms.x, 0);
    }
    constexpr int count = 10 / sizeof(T);
    HeldChunks<T, threads, count> held;
    held.fetch(p.input.x, groups);
    request_weights();
    ROLLED
    for (u32 first = 0;; held.fetch(p.input.x, groups, first)) {
      round(held, first);
      first += count * threads;
      if (first >= groups * group_chunks) break;
    }
  }

  // Lanes 2r and 2r + 1 of a team get the sums of its pair in round r. As soon as a group is unpacked, the next is
  // loaded into its registers, so loads are always in flight, even between pairs.
  template <class Type>
  static DEVICE float multiply(const Params &p, QuantInput input, const GroupWords (&first)[depth][2]) {
    const QuantWeights &weights = p.product.weights;
    u32 groups = weights.groups_per_row;
    CodeTable table(weights);
    Type held[depth][2];
    UNROLL
    for (int at = 0; at < depth * 2; at++) held[at / 2][at % 2].take_from(first[at / 2][at % 2]);

    Vec<float, 2> sums = 0;
    float mine = 0;
    u32 rounds =
        uniform(p.rounds - (pair_in_round(p, p.rounds - 1) - lane_index() / team_lanes * p.blocks >= pairs(p)));
    ROLLED
    for (u32 round = 0, start = 0; round < rounds;) {
      bool ends_pair = start + depth * team_lanes >= groups;
      // After the last pair, the same groups are fetched once more.
      u32 next_start = !ends_pair ? start + depth * team_lanes : round + 1 < rounds ? 0 : start;
      Cursor next{pair_in_round(p, min(round + ends_pair, rounds - 1)), next_start + lane()};
      UNROLL
      for (int step = 0; step < depth; step++) {
        u32 group = start + step * team_lanes + lane();
        InputGroup of_input;
        of_input.fetch(input, groups, 0, min(group, groups - 1));
        UNROLL
        for (int member = 0; member < 2; member++) {
          Group unpacked = held[step][member].unpack(table);
          sums[member] += (group < groups ? of_input.scale() : 0) * of_input.template dot<Type>(unpacked);
        }
        keep_order();
        UNROLL
        for (int member = 0; member < 2; member++) held[step][member].fetch(weights, next.index(p, step, member));
        keep_order();
      }
      if (ends_pair) {
        // Even lanes add up the first sum and odd ones the second, in the order of a whole reduction of each.
        sums = lane() % 2 ? sums.yx : sums;
        float total = reduce_lanes<2, team_lanes>(sums.x + shuffle_xor<1>(sums.y), Sum{});
        mine = round == lane() / 2 ? total : mine, sums = 0, round++;
      }
      start = next_start;
    }
    return mine;
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    const QuantProduct &product = p.product;
    u32 pair = pair_in_round(p, lane() / 2), column = 2 * pair + lane() % 2;
    GroupWords first[depth][2];
    float bias, addend;
    with_float_type(p.float_id, [&]<class T>(T) INLINE {
      // A missing bias or addend is read from the input instead, so that no load is behind a branch.
      auto fetch = [&](FloatRows from) INLINE {
        return static_cast<const T *>(from.start ? from.start
                                                 : p.input.x)[from.start ? min(column, product.weights.rows - 1) : 0];
      };
      T held_bias, held_addend;
      round_input<T>(p, shared, [&]() INLINE {
        keep_loads_in_order();
        UNROLL
        for (int at = 0; at < depth * 2; at++)
          first[at / 2][at % 2].fetch(product.weights, Cursor{pair_in_round(p, 0), lane()}.index(p, at / 2, at % 2));
        held_bias = fetch(product.bias), held_addend = fetch(product.addend);
        keep_loads_in_order();
      });
      bias = product.bias.start ? float(held_bias) : 0, addend = product.addend.start ? float(held_addend) : 0;
    });
    barrier();
    float sum = 0;
    with_type(product.weights.quant_id,
              [&]<class Type>(Type) INLINE { sum = multiply<Type>(p, shared.rounded.view(), first); });

    float up = shuffle_xor<1>(sum);
    if (lane() / 2 >= p.rounds || column >= product.weights.rows) return;
    if (!p.gates) return store_to<1>(product.out, 0, column, sum + bias + addend);
    if (lane() % 2) return;
    with_floats(product.out, [&]<class T>(T *out) INLINE {
      out[pair] = as_stored<T>(Gated(p.curve, as_stored<T>(sum), as_stored<T>(up)).value());
    });
  }
};

KERNEL(quantise_input, QuantiseInput)
KERNEL(quant_matvec1, OneRow)
KERNEL(quant_matvec4, SeveralRows)
