// A whole layer of quantised experts in three launches, for the few tokens of a decoding step:
//
//   router_logits    normed = norm(x), in 8 bits;  logits = normed @ router'
//   expert_gate_up   the likeliest experts;  for each, and for the shared one, the gated activation of its two products
//   expert_down      out = residual + the weighted sum of those @ downs'
//
// A token has a slot for each expert that it chose, and then one for the shared expert. Grid z is the token. No block
// waits for another: each block of the second kernel ranks the logits itself, which takes less time than another
// launch.
//
// Each product may have a bias. The router, the routed experts and the shared one may each have their own norm.
#include "activation.h"
#include "params/experts.h"
#include "quant_dot.h"
#include "quant_input.h"
#include "router.h"

constexpr int team_lanes = 32;

// An element of an optional matrix of any float type. The aligned word that holds it is loaded without a branch on the
// type, so nothing waits for the load until the value is needed.
class PendingFloat {
  u32 word = 0, float_id;
  bool is_high_half;

public:
  DEVICE PendingFloat(const FloatRows &rows, u32 row, u32 column) : float_id(rows.float_id) {
    u64 bytes = u64(row * rows.stride + column) * (float_id == FLOAT_F32 ? 4 : 2);
    u32 misalignment = (u64(rows.start) + bytes) % 4;
    if (rows.start) word = load_words<1>(static_cast<const u8 *>(rows.start) + bytes - misalignment).x;
    is_high_half = misalignment;
  }

  // Zero if there is no matrix.
  DEVICE float value() const {
    u16 half = is_high_half ? word >> 16 : word;
    if (float_id == FLOAT_F16) return bits_as<f16>(half);
    return bits_as<float>(float_id == FLOAT_F32 ? word : u32(half) << 16);
  }
};

// Each thread multiplies its chunks of the row with the same chunks of a few of the router's rows. The grid ends with a
// block for each of the experts' norms, which rounds the row instead.
template <class T> struct RouterLogits : Kernel {
  using Params = RouterLogitsParams;
  static constexpr int threads = 512, waves = threads / wave_size, logits = 8 / sizeof(T), tile[2] = {1, logits};
  using Input = Norms<T, threads>;
  struct Shared {
    typename Input::Shared for_norms;
    float sums[logits][waves];
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    u32 token = block_z(), first = block_x() * logits;
    int norm = block_x() - int(ceil_div<u32>(p.logit_count, logits));
    NormedRow row = p.input;
    if (norm >= 0) row.norm.weight = norm == 0 ? p.expert_norms[0] : p.expert_norms[1];
    Input input(row, token * p.input_stride, p.groups);
    typename Input::Row rows[logits];
    UNROLL
    for (int j = 0; j < logits; j++)
      rows[j].fetch(static_cast<const T *>(p.router) + min(first + j, p.logit_count - 1) * p.router_stride, p.groups);
    // A missing bias is read from the router instead, so that no load is behind a branch.
    T bias = static_cast<const T *>(p.bias ? p.bias : p.router)[min<u32>(first + thread_index(), p.logit_count - 1)];
    keep_loads_in_order();
    input.apply(row, p.groups, shared.for_norms);
    if (norm >= 0) {
      UNROLL
      for (int i = 0; i < Input::count; i++)
        input.x.place(i, p.groups).round_into(p.rounded, token * p.norm_count + norm, p.groups, input.x.get(i));
      return;
    }

    UNROLL
    for (int j = 0; j < logits; j++) {
      float sum = 0;
      UNROLL
      for (int i = 0; i < Input::count; i++)
        if (input.x.place(i, p.groups).inside) sum += sum_of(input.x.get(i) * rows[j].get(i));
      sum = reduce_wave(sum, Sum{});
      if (lane_index() == 0) shared.sums[j][wave_index()] = sum;
    }
    barrier();
    if (u32 j = thread_index(); j < logits && first + j < p.logit_count) {
      float sum = 0;
      UNROLL
      for (float part : shared.sums[j]) sum += part;
      p.logits[token * p.logit_count + first + j] = sum * p.logit_scale + (p.bias ? float(bias) : 0);
    }
  }
};

// A token's likeliest experts, in LDS. An expert's rank is the number of those before it: first within its set of 32,
// and then among the best of every set.
template <int threads> struct Ranking {
  static constexpr int set = 32;
  alignas(16) u64 keys[MAX_RANKED_EXPERTS], finalists[MAX_RANKED_EXPERTS];
  u32 experts[MAX_CHOICES];

  // A larger key means a larger logit or, among equal logits, a lower expert. Adding zero turns -0 into +0.
  static DEVICE u64 key_of(const Choices &c, u32 token, u32 expert) {
    u32 bits = bits_as<u32>(finite_logit(c, token, min(expert, c.expert_count - 1)) + 0.0f);
    return u64(expert >= c.expert_count ? 0 : int(bits) < 0 ? ~bits : bits | 1u << 31) << 32 | ~expert;
  }

  static DEVICE u32 rank_among(const u64 *others, u32 count, u64 key) {
    u32 rank = 0;
    UNROLL_BY(8)
    for (u32 other = 0; other < count; other++) rank += others[other] > key;
    return rank;
  }

  DEVICE void rank(const Choices &c, u32 token) {
    u32 sets = ceil_div<u32>(c.expert_count, set);
    for (u32 at = thread_index(); at < sets * set; at += threads) keys[at] = key_of(c, token, at);
    barrier();
    for (u32 at = thread_index(); at < sets * set; at += threads)
      if (u32 rank = rank_among(keys + at / set * set, set, keys[at]); rank < c.chosen)
        finalists[at / set * c.chosen + rank] = keys[at];
    barrier();
    for (u32 at = thread_index(); at < sets * c.chosen; at += threads)
      if (u32 rank = rank_among(finalists, sets * c.chosen, finalists[at]); rank < c.chosen)
        experts[rank] = ~finalists[at];
    barrier();
  }
};

// Grid y is the slot. A team takes two gates and their ups.
struct ExpertGateUp : Kernel {
  using Params = ExpertGateUpParams;
  static constexpr int threads = 256, teams = threads / team_lanes, pairs = 2, resident_blocks = 3;
  static constexpr int tile[2] = {1, teams * pairs};
  using Shared = Ranking<threads>;

  static DEVICE void run(const Params &p, Shared &ranking) {
    const Choices &c = p.choices;
    u32 token = block_z(), slot = block_y(), expert = 0, lane = u32(thread_index()) % team_lanes;
    bool is_shared = slot == c.chosen;
    const GatedExperts &of = p.experts[is_shared];
    if (u32(block_x()) * tile[1] >= of.width) return;
    if (!is_shared) {
      ranking.rank(c, token);
      expert = uniform(ranking.experts[slot]);
    }
    if (block_x() == 0 && slot == 0 && wave_index() == 0) {
      u32 own = ranking.experts[min<u32>(lane_index(), c.chosen - 1)];
      float scale = p.scales.start ? PendingFloat(p.scales, 0, own).value() : 1;
      write_choices(c, token, own, lane_index() < c.chosen ? finite_logit(c, token, own) : -infinity, scale);
    }

    u32 column = (block_x() * teams + u32(thread_index()) / team_lanes) * pairs, groups = of.gates.groups_per_row;
    u32 input_row = token * p.norm_count + (is_shared ? p.norm_count - 1 : 0);
    // The first lanes each finish one pair.
    u32 own_column = min(column + lane % pairs, of.width - 1);
    PendingFloat gate_bias(of.gate_biases, expert, own_column), up_bias(of.up_biases, expert, own_column);
    float sums[1][2 * pairs] = {};
    with_type(of.gates.quant_id, [&]<class Type>(Type) INLINE {
      add_products<Type, team_lanes, 1>(groups, CodeTable(of.gates), {p.input, groups}, {input_row}, sums,
                                        [&](Type &packed, int j, u32 group) INLINE {
                                          u32 row = expert * of.expert_rows + min(column + j / 2, of.width - 1) +
                                                    j % 2 * of.first_up;
                                          packed.fetch(j % 2 ? of.ups : of.gates, row * groups + group);
                                        });
    });
    UNROLL
    for (float &sum : sums[0]) sum = reduce_lanes<1, team_lanes>(sum, Sum{});
    if (lane >= pairs || column + lane >= of.width) return;
    float gate = lane == 0 ? sums[0][0] : sums[0][2], up = lane == 0 ? sums[0][1] : sums[0][3];
    p.activations[token * p.all_widths + slot * p.experts[0].width + own_column] =
        Gated(p.curve, gate + gate_bias.value(), up + up_bias.value()).value();
  }
};

// A token's activations form one long row, and each slot's routing weight is folded into that row's scales. A team
// takes two outputs.
struct ExpertDown : Kernel {
  using Params = ExpertDownParams;
  static constexpr int threads = 256, teams = threads / team_lanes, columns = 2, resident_blocks = 2;
  static constexpr int tile[2] = {1, teams * columns};
  struct Shared {
    RoundedRow<MAX_ROW_IN_LDS / group_size> rounded;
    u32 experts[MAX_CHOICES];
  };

  static DEVICE void round_activations(const Params &p, u32 token, Shared &shared) {
    constexpr int count = 3;
    const Choices &c = p.choices;
    u32 groups = p.all_widths / group_size;
    float gate = c.logit_count > c.expert_count ? shared_gate(c, token) : 1;
    ROLLED
    for (u32 first = 0; first < groups * group_chunks; first += count * threads) {
      HeldChunks<float, threads, count> held;
      held.fetch(p.activations + token * p.all_widths, groups, first);
      float weights[count];
      UNROLL
      for (int i = 0; i < count; i++) {
        u32 slot = held.place(i, groups, first).group / p.routed.groups_per_row;
        float weight = c.weights[token * c.chosen + min(slot, c.chosen - 1)];
        weights[i] = slot < c.chosen ? weight : gate;
      }
      UNROLL
      for (int i = 0; i < count; i++)
        held.place(i, groups, first).round_into(shared.rounded.view(), 0, groups, held.get(i), weights[i]);
    }
  }

  // Adds up the team's sums, of which the first lanes write one each.
  static DEVICE void write(const Params &p, FloatRows out, FloatRows residual, u32 column,
                           const float (&sums)[columns]) {
    u32 token = block_z(), lane = u32(thread_index()) % team_lanes;
    float first = reduce_lanes<1, team_lanes>(sums[0], Sum{}), second = reduce_lanes<1, team_lanes>(sums[1], Sum{});
    if (lane >= columns || column + lane >= p.outputs) return;
    float sum = lane == 0 ? first : second;
    if (residual.start) sum += load_from<1>(residual, token, column + lane)[0];
    store_to<1>(out, token, column + lane, sum);
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    const Choices &c = p.choices;
    u32 token = block_z(), lane = u32(thread_index()) % team_lanes, pair = token * c.chosen + min(lane, c.chosen - 1);
    u32 expert = c.experts[pair];
    float weight = c.weights[pair];
    round_activations(p, token, shared);
    expert = min(expert, c.expert_count - 1);
    if (thread_index() < MAX_CHOICES) shared.experts[lane] = expert;
    barrier();

    u32 column = (block_x() * teams + u32(thread_index()) / team_lanes) * columns;
    // A lane adds the biases of one slot.
    PendingFloat biases[columns] = {{p.biases, expert, min(column, p.outputs - 1)},
                                    {p.biases, expert, min(column + 1, p.outputs - 1)}};
    float of_routed[columns] = {};
    float sums[1][columns] = {};
    ROLLED
    for (u32 is_shared = 0, first = 0; is_shared <= (p.shared.rows > 0); is_shared++) {
      const QuantWeights &downs = is_shared ? p.shared : p.routed;
      u32 groups = downs.groups_per_row * (is_shared ? 1 : c.chosen);
      InputPart input{shared.rounded.view(), p.all_widths / group_size, first};
      with_type(downs.quant_id, [&]<class Type>(Type) INLINE {
        add_products<Type, team_lanes, 2>(
            groups, CodeTable(downs), input, {0}, sums, [&](Type &packed, int j, u32 group) INLINE {
              u32 slot = group / downs.groups_per_row, row = is_shared ? 0 : shared.experts[slot] * p.outputs;
              packed.fetch(downs, (row + min(column + j, p.outputs - 1) - slot) * downs.groups_per_row + group);
            });
      });
      first += groups;
      if (is_shared) break;
      UNROLL
      for (int j = 0; j < columns; j++)
        of_routed[j] = sums[0][j] + (lane < c.chosen ? weight * biases[j].value() : 0), sums[0][j] = 0;
    }
    if (p.shared_out.start)
      write(p, p.shared_out, {}, column, sums[0]);
    else
      of_routed[0] += sums[0][0], of_routed[1] += sums[0][1];
    write(p, p.out, p.residual, column, of_routed);
  }
};

KERNEL_FOR_FLOATS(router_logits, RouterLogits)
KERNEL(expert_gate_up, ExpertGateUp)
KERNEL(expert_down, ExpertDown)
