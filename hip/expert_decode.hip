// A whole layer of quantised experts in three launches, for the few tokens of a decoding step:
//
//   router_logits    normed = norm(x), in 8 bits;  logits = normed @ router'
//   expert_gate_up   the likeliest experts;  for each, and for the shared one, silu(normed @ gates') * (normed @ ups')
//   expert_down      out = residual + the weighted sum of those @ downs'
//
// A token has a slot for each expert that it chose, and then one for the shared expert. Grid z is the token. No block
// waits for another: each block of the second kernel ranks the logits itself, which takes less time than another
// launch.
#include "activation.h"
#include "quant_dot.h"
#include "quant_input.h"
#include "router.h"

constexpr int team_lanes = 32;

// Each thread multiplies its chunks of the row with the same chunks of a few of the router's rows.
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
    Input input(p.input, token * p.input_stride, p.groups);
    typename Input::Row rows[logits];
    UNROLL
    for (int j = 0; j < logits; j++)
      rows[j].fetch(static_cast<const T *>(p.router) + min(first + j, p.logit_count - 1) * p.router_stride, p.groups);
    keep_loads_in_order();
    input.apply(p.input, p.groups, shared.for_norms);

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
      p.logits[token * p.logit_count + first + j] = sum;
    }
    if (block_x() != 0) return;
    UNROLL
    for (int i = 0; i < Input::count; i++)
      input.x.place(i, p.groups).round_into(p.rounded, token, p.groups, input.x.get(i));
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
    if (!is_shared) {
      ranking.rank(c, token);
      expert = uniform(ranking.experts[slot]);
    }
    if (block_x() == 0 && slot == 0 && wave_index() == 0) {
      u32 own = ranking.experts[min<u32>(lane_index(), c.chosen - 1)];
      write_choices(c, token, own, lane_index() < c.chosen ? finite_logit(c, token, own) : -infinity);
    }

    const GatedExperts &of = p.experts[is_shared];
    u32 column = (block_x() * teams + u32(thread_index()) / team_lanes) * pairs, groups = of.gates.groups_per_row;
    float sums[1][2 * pairs] = {};
    with_type(of.gates.quant_id, [&]<class Type>(Type) INLINE {
      add_products<Type, team_lanes, 1>(
          groups, CodeTable(of.gates), {p.input, groups}, {token}, sums, [&](Type &packed, int j, u32 group) INLINE {
            u32 row = expert * of.expert_rows + min(column + j / 2, of.width - 1) + j % 2 * of.first_up;
            packed.fetch(j % 2 ? of.ups : of.gates, row * groups + group);
          });
    });
    UNROLL
    for (int j = 0; j < pairs; j++) {
      float gate = reduce_lanes<1, team_lanes>(sums[0][2 * j], Sum{}),
            up = reduce_lanes<1, team_lanes>(sums[0][2 * j + 1], Sum{});
      if (lane == 0 && column + j < of.width)
        p.activations[token * p.all_widths + slot * p.experts[0].width + column + j] =
            Activated(gate, 1, 0, true).value * up;
    }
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
    float gate = p.shared.rows ? shared_gate(c, token) : 0;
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

  static DEVICE void run(const Params &p, Shared &shared) {
    const Choices &c = p.choices;
    u32 token = block_z(), lane = u32(thread_index()) % team_lanes;
    u32 expert = c.experts[token * c.chosen + min(lane, c.chosen - 1)];
    round_activations(p, token, shared);
    if (thread_index() < MAX_CHOICES) shared.experts[lane] = min(expert, c.expert_count - 1);
    barrier();

    u32 column = (block_x() * teams + u32(thread_index()) / team_lanes) * columns;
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
    }
    float first = reduce_lanes<1, team_lanes>(sums[0][0], Sum{}),
          second = reduce_lanes<1, team_lanes>(sums[0][1], Sum{});
    if (lane >= columns || column + lane >= p.outputs) return;
    float sum = lane == 0 ? first : second;
    if (p.residual.start) sum += load_from<1>(p.residual, token, column + lane)[0];
    store_to<1>(p.out, token, column + lane, sum);
  }
};

KERNEL_FOR_FLOATS(router_logits, RouterLogits)
KERNEL(expert_gate_up, ExpertGateUp)
KERNEL(expert_down, ExpertDown)
