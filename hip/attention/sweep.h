// The main loop of every attention kernel. A block owns some rows of one side, the queries or the keys, and loops over
// ("sweeps") the other side a step at a time. In each step it takes products of two kinds:
//
//   scores(own, swept)            [own rows] x [step], summed over the head
//   accumulate(weights, swept)    [own rows] x [head], summed over the step
//
// The swept tiles are double-buffered in two slots of LDS, one slice of the head at a time. While a stage multiplies
// from one slot, the next stage's tile is copied into the other. That is why each product takes an argument `next`,
// which starts that copy.
#pragma once
#include "problem.h"
#include "scaled.h"
#include "tiling.h"

template <class Unit, int head, Tiling tiling> class Sweep {
public:
  using T = typename Unit::Input;
  static constexpr int parts = tiling.parts, waves = tiling.waves_down * parts, threads = waves * wave_size;
  static constexpr int wave_rows = tiling.wave_rows, rows = tiling.waves_down * wave_rows, step = tiling.step;

private:
  // A wave takes its part of every slice.
  static constexpr int score_width = tiling.score_width, score_slices = head / score_width;
  static constexpr int output_width = tiling.output_width, output_slices = head / output_width;
  static constexpr int score_part = score_width / parts, output_part = output_width / parts;
  // If both kinds of product can read the same tile, accumulate() reuses the tile that scores() copied.
  static constexpr bool rereads = Unit::loads_transposed && parts == 1 && score_width == head && output_width == head;
  // An operand that is kept in registers is loaded through the ring's LDS, this many columns at a time. Each such piece
  // holds columns for every part.
  static constexpr int passing_width = parts == 1 ? 64 : score_width;

  template <class Type> struct Without {};
  template <bool needed, class Type> using Optional = Choose<needed, Type, Without<Type>>;
  using OwnSlice = SharedTile<Unit, rows, score_width>;
  using ScoreSlice = SharedTile<Unit, step, score_width>;
  using OutputSlice = SharedTile<Unit, output_width, step, Order::depth_major>;
  using WeightTile = SharedTile<Unit, wave_rows, step>;
  using PartialScores = typename Unit::Sums[waves][wave_rows / fragment * step / fragment][wave_size];
  struct ScoreOperands {
    ScoreSlice swept;
    [[no_unique_address]] Optional<tiling.keeps(Storage::streamed), OwnSlice> own;
  };
  // If wide slices leave no LDS for the partial scores, they borrow a slot of the ring, which costs a barrier.
  static constexpr bool borrows = parts > 1 && 2 * sizeof(ScoreOperands) + sizeof(PartialScores) >= 65536;

  union Slot {
    ScoreOperands scores;
    OutputSlice output;
    Choose<borrows, PartialScores, u8> partial_scores;
  };

  // Stands in for the copy of a tile that is in the ring already.
  template <int stages_ago> struct InRing {
    DEVICE void send() const {}
    DEVICE void land() {}
  };

public:
  using Scores = RegisterTile<Unit, wave_rows, step>;

  struct Output {
    RegisterTile<Unit, wave_rows, output_part> slices[output_slices];
    [[no_unique_address]] Optional<is_scaled<Unit>, RunningExponents<Scores::lane_rows>> exponents;

    DEVICE void scale_rows(float (&factors)[Scores::lane_rows]) {
      if constexpr (is_scaled<Unit>) {
        UNROLL
        for (int i = 0; i < Scores::lane_rows; i++) factors[i] = exponents.absorb(i, factors[i]);
      }
      UNROLL
      for (auto &slice : slices) slice.update([&](int i, int, float sum) INLINE { return sum * factors[i]; });
    }

    DEVICE void scale_rows_by_orders(Vec<short, Scores::lane_rows> orders) {
      UNROLL
      for (auto &slice : slices)
        slice.update([&](int i, int, float sum) INLINE { return __builtin_ldexpf(sum, orders[i]); });
    }
  };

  union Shared {
    struct {
      union {
        struct {
          Slot ring[2];
          [[no_unique_address]] Optional<(parts > 1 && !borrows), PartialScores> partial_scores;
          [[no_unique_address]] Optional<!Unit::chains, WeightTile[waves]> weights;
        };
        Optional<tiling.keeps(Storage::registers), SharedTile<Unit, rows, passing_width>> bound_for_registers;
      };
      [[no_unique_address]] Optional<tiling.keeps(Storage::lds),
                                     OwnSlice[max(tiling.count(Storage::lds), 1)][score_slices]> kept;
      [[no_unique_address]] Optional<(tiling.overflow > 0), typename Unit::Left[max(tiling.overflow, 1)][threads]>
          overflow;
    };
    // These are used only after the sweep.
    Drain<min(output_part, 64)> drains[waves];
  };

  // The block's rows of its first or second operand.
  template <int index> struct Own {
    static constexpr Storage storage = tiling.storage[index];
    static constexpr int kept_index = index == 1 && tiling.storage[0] == Storage::lds;
    GlobalView<T> view;
    Optional<storage == Storage::registers, typename Unit::Left[Scores::down][head / parts / fragment]> fragments;
  };

  DEVICE explicit Sweep(Shared &shared) : shared(shared) {}

  // The first of the block's rows that this wave has. Waves with the same rows differ in their part.
  DEVICE int wave_row() const { return wave / parts * wave_rows; }
  DEVICE int part() const { return wave % parts; }

  // Loads one of the block's own operands into its storage. Every call of this must come before `begin`.
  template <int index> DEVICE Own<index> own(GlobalView<T> view) {
    Own<index> own{view};
    if constexpr (own.storage == Storage::lds) {
      ROLLED
      for (int slice = 0; slice < score_slices; slice++)
        send_and_land(copy_of(shared.kept[own.kept_index][slice], view.at(0, slice * score_width)));
    } else if constexpr (own.storage == Storage::registers) {
      UNROLL
      for (int first = 0; first < head; first += passing_width) {
        send_and_land(copy_of(shared.bound_for_registers, view.at(0, first)));
        commit_copies();
        meet();
        UNROLL
        for (int i = 0; i < Scores::down; i++) {
          UNROLL
          for (int k = 0; k < passing_width / parts; k += fragment)
            own.fragments[i][(first / parts + k) / fragment] =
                shared.bound_for_registers.left(wave_row() + i * fragment, part() * score_part + k);
        }
        barrier();
      }
      if constexpr (index == 0 && tiling.overflow > 0) {
        UNROLL
        for (int f = 0; f < tiling.overflow; f++) shared.overflow[f][thread_index()] = own.fragments[0][f];
      }
    }
    return own;
  }

  // The values for `next`. Each is a function that starts the copies of the next stage into a slot.
  template <int index> static DEVICE auto then_scores(const Own<index> &own, GlobalView<T> swept, int slice = 0) {
    return [own_slice = own.view.at(0, slice * score_width), swept_slice = swept.at(0, slice * score_width)](Slot &slot)
               INLINE {
                 if constexpr (Own<index>::storage == Storage::streamed)
                   return CopyPair{copy_of(slot.scores.swept, swept_slice), copy_of(slot.scores.own, own_slice)};
                 else
                   return (void)own_slice, copy_of(slot.scores.swept, swept_slice);
               };
  }
  static DEVICE auto then_accumulate(GlobalView<T> swept, int slice = 0) {
    return [=](Slot &slot) INLINE { return copy_of(slot.output, swept.at(0, slice * output_width)); };
  }
  // The same, for the tile that scores() has in the current slot (0 stages ago) or left in the other (1).
  template <int stages_ago> static DEVICE auto then_accumulate_again(GlobalView<T> swept) {
    if constexpr (rereads)
      return [](Slot &) INLINE { return InRing<stages_ago>{}; };
    else
      return then_accumulate(swept);
  }

  template <class Next> DEVICE void begin(Next next) {
    send_and_land(next(shared.ring[current]));
    commit_copies();
  }

  template <int index, class Next> DEVICE Scores scores(const Own<index> &own, GlobalView<T> swept, Next next) {
    constexpr Storage storage = Own<index>::storage;
    Scores scores;
    auto multiply = [&](const Slot &slot, int slice, auto send) INLINE {
      int first = part() * score_part;
      auto left = [&](int i, int k) INLINE {
        if constexpr (storage == Storage::registers) {
          int f = (slice * score_part + k) / fragment;
          if constexpr (index == 0 && tiling.overflow > 0)
            if (i == 0 && f < tiling.overflow) return shared.overflow[f][thread_index()];
          return own.fragments[i / fragment][f];
        }
        if constexpr (storage == Storage::lds)
          return shared.kept[own.kept_index][slice].left(wave_row() + i, first + k);
        if constexpr (storage == Storage::streamed) return slot.scores.own.left(wave_row() + i, first + k);
      };
      auto right = [&](int j, int k) INLINE { return slot.scores.swept.right(j, first + k); };
      scores.template add_product<score_part>(left, right, send);
    };
    UNROLL_BY(storage == Storage::registers ? score_slices : 1)
    for (int slice = 0; slice < score_slices - 1; slice++)
      stage(then_scores(own, swept, slice + 1),
            [&](const Slot &slot, auto send) INLINE { multiply(slot, slice, send); });
    stage(next, [&](const Slot &slot, auto send) INLINE { multiply(slot, score_slices - 1, send); });
    if constexpr (parts > 1) add_other_part(scores);
    if constexpr (is_scaled<Unit>) {
      Exponents<Scores::lane_rows> of_rows(own.view, [&](int i) INLINE { return wave_row() + Scores::row(i); });
      SweptExponents of_columns(swept, Scores::column);
      scores.update([&](int i, int j, float sum)
                        INLINE { return __builtin_ldexpf(sum, of_rows.of[i] + of_columns.of[j]); });
    }
    return scores;
  }

  template <class Next> DEVICE void accumulate(Output &output, Scores weights, GlobalView<T> swept, Next next) {
    if constexpr (is_scaled<Unit>)
      output.exponents.scale(weights, SweptExponents(swept, Scores::column),
                             [&](const auto &orders) INLINE { output.scale_rows_by_orders(orders); });
    auto left = as_left(weights);
    UNROLL
    for (int slice = 0; slice < output_slices; slice++) {
      auto multiply = [&](const Slot &slot, auto send) INLINE {
        auto right = [&](int j, int k) INLINE { return slot.output.right(part() * output_part + j, k); };
        output.slices[slice].template add_product<step>(left, right, send);
      };
      if (slice < output_slices - 1)
        stage(then_accumulate(swept, slice + 1), multiply);
      else
        stage(next, multiply);
    }
  }

  // Waits for the unused copy that the last stage started, because it writes to the LDS that `store` needs.
  DEVICE void end() { meet(); }

  DEVICE void store(Output &output, GlobalView<ResultOf<Unit>> to, float scale) {
    if constexpr (is_scaled<Unit>) output.scale_rows_by_orders(output.exponents.of);
    to = to.at(wave_row(), 0);
    UNROLL
    for (int slice = 0; slice < output_slices; slice++) {
      shared.drains[wave](output.slices[slice], [&](int row, int column, Vec<float, 8> values) INLINE {
        column += slice * output_width + part() * output_part;
        if (row < to.rows && column < to.columns)
          store_result(const_cast<ResultOf<Unit> *>(to.corner) + u32(row * to.stride + column), values * scale);
      });
    }
  }

private:
  Shared &shared;
  const u32 wave = wave_index();
  int current = 0;

  template <class Tile> static DEVICE BoundCopy<Tile, threads> copy_of(Tile &tile, GlobalView<T> view) {
    return {tile, view};
  }

  using SweptExponents = Exponents<Scores::lane_columns>;

  static DEVICE void meet() {
    wait_for_copies<0>();
    barrier();
  }

  // One barrier ensures both that this slot has been filled and that every wave has finished with the other.
  template <class Next, class Work> DEVICE void stage(Next next, Work work) {
    // Loads into registers need not wait for the barrier, and no compiler moves them past it.
    auto copy = next(shared.ring[current ^ 1]);
    meet();
    // A block of eight waves has its compute unit to itself, so nothing would fill the wait for a copy sent late.
    constexpr bool early = waves > 4;
    if (early) copy.send();
    work(shared.ring[current], [&]() INLINE {
      if (!early) copy.send();
    });
    copy.land();
    commit_copies();
    if (!same<decltype(copy), InRing<0>>) current ^= 1;
  }

  DEVICE PartialScores &partial_scores_buffer() {
    if constexpr (borrows) {
      barrier(); // Other waves may still be multiplying from the last stage's slot.
      return shared.ring[current ^ 1].partial_scores;
    } else {
      return shared.partial_scores;
    }
  }

  // Each of two waves has summed over half of the head. Addition commutes, so both end up with the same bits.
  DEVICE void add_other_part(Scores &scores) {
    static_assert(parts == 2);
    constexpr int across = Scores::across;
    PartialScores &partial_scores = partial_scores_buffer();
    UNROLL
    for (int f = 0; f < Scores::down * across; f++)
      partial_scores[wave][f][lane_index()] = scores.fragments[f / across][f % across];
    barrier();
    UNROLL
    for (int f = 0; f < Scores::down * across; f++) {
      scores.fragments[f / across][f % across] += partial_scores[wave ^ 1][f][lane_index()];
      settle(scores.fragments[f / across][f % across]);
    }
  }

  // A matrix unit takes the weights from registers. On the tile path each lane needs whole rows, so the weights go
  // through a tile of LDS that belongs to the wave. A stage's barrier comes between this write and the first read.
  DEVICE auto as_left(const Scores &weights) {
    if constexpr (Unit::chains) {
      struct {
        typename Unit::Left fragments[Scores::down][Scores::across];
        DEVICE auto operator()(int i, int k) const { return fragments[i / fragment][k / fragment]; }
      } left;
      UNROLL
      for (int f = 0; f < Scores::down * Scores::across; f++)
        left.fragments[f / Scores::across][f % Scores::across] =
            Unit::to_left(weights.fragments[f / Scores::across][f % Scores::across]);
      return left;
    } else {
      WeightTile &tile = shared.weights[wave];
      wave_barrier(); // Other lanes may still be reading the last weights.
      UNROLL
      for (int i = 0; i < wave_rows; i += fragment)
        weights.template store_strip<step, WeightTile::pitch>(tile.data + i * WeightTile::pitch, i, 0);
      return [&tile](int i, int k) INLINE { return tile.left(i, k); };
    }
  }
};
