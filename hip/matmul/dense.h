// A block's product of two float operands. It owns one tile of the output, and walks k as loop.h describes.
#pragma once
#include "loop.h"
#include "output.h"

template <class Unit, Order a_order, Order b_order, MatmulTiling tiling> struct Matmul : MatmulKernel<tiling> {
  using Base = MatmulKernel<tiling>;
  using Base::threads, Base::wave_row, Base::wave_column;
  using Params = MatmulParams;
  using T = typename Unit::Input;
  static constexpr int depth = tiling.depth;

  using TileA = SharedTile<Unit, tiling.rows, depth, a_order>;
  using TileB = SharedTile<Unit, tiling.columns, depth, b_order>;
  using Sums = RegisterTile<Unit, tiling.wave_rows(), tiling.wave_columns()>;
  struct Stage {
    TileA a;
    TileB b;
  };
  union Shared {
    Stage ring[tiling.stages];
    typename Base::Drains drains;
  };

  // An operand in either order, addressed by line (a row of `a` or a column of `b`) and by k.
  template <Order order> struct Operand {
    GlobalView<T> view;

    DEVICE Operand at(int line, int k) const {
      return {order == Order::line_major ? view.at(line, k) : view.at(k, line)};
    }
    // A group can only end at a row, because a copy takes 16 bytes of a row or none. So groups always run along rows.
    DEVICE void end_rows_at(int end) { view.rows = min(view.rows, end); }
  };

  // This block's part of the problem. Grid y is the batch or the group, and z the split of k.
  struct Part {
    // Both views start at the tile's corner and at the split's first k.
    Operand<a_order> a;
    Operand<b_order> b;
    int row, end_row, column, length, staggered_k;

    DEVICE explicit Part(const Params &p)
        : a{{static_cast<const T *>(p.a) + block_y() * p.a_batch_stride, p.a_stride, p.a_rows, p.a_columns}},
          b{{static_cast<const T *>(p.b) + block_y() * p.b_batch_stride, p.b_stride, p.b_rows, p.b_columns}},
          end_row(p.m) {
      Base::place_tile(p.first_block + block_x(), p.m, p.n, row, column);
      int first_k = block_z() * p.depth_per_split, end_k = min(p.k, first_k + p.depth_per_split);
      if (p.grouping != GROUP_NONE) {
        u32 limit = p.grouping == GROUP_ROWS ? p.m : p.k;
        int first = min(p.offsets[block_y()], limit), end = min(p.offsets[block_y() + 1], limit);
        a.end_rows_at(end);
        if (p.grouping == GROUP_ROWS)
          row += first, end_row = end;
        else
          first_k = first, end_k = end, b.end_rows_at(end);
      }
      a = a.at(row, first_k), b = b.at(column, first_k), length = end_k - first_k;
      // Neighbouring columns of tiles start 256 bytes apart, or all of their loads would go to one channel of memory.
      staggered_k = p.staggered ? u32(column / tiling.columns) % 8 * (256 / sizeof(T)) : 0;
    }

    DEVICE bool empty() const { return row >= end_row; }
  };

  struct Copy {
    TileCopy<TileA, threads> a;
    TileCopy<TileB, threads> b;
  };

  static DEVICE auto left_of(const Stage &stage) {
    return [&](int i, int k) INLINE { return stage.a.left(wave_row() + i, k); };
  }
  static DEVICE auto right_of(const Stage &stage) {
    return [&](int j, int k) INLINE { return stage.b.right(wave_column() + j, k); };
  }

  // change(copy) may alter a step before it is stored.
  template <class Change> static DEVICE Sums through_registers(const Part &part, Stage *ring, Change change) {
    Sums sums;
    Base::template walk<Copy>(
        part.length, part.staggered_k, ring,
        [&](Copy &copy, int k) INLINE { copy.a.fetch(part.a.at(0, k).view), copy.b.fetch(part.b.at(0, k).view); },
        [&](Copy &copy, Stage &stage) INLINE { change(copy), copy.a.land(stage.a), copy.b.land(stage.b); },
        [&](const Stage &stage, auto meanwhile)
            INLINE { sums.template add_product<depth>(left_of(stage), right_of(stage), meanwhile); });
    return sums;
  }

  // NVIDIA's own loop. Its copies need neither padding nor registers, so it can afford more stages and a second set of
  // operands.
  static DEVICE Sums asynchronously(const Part &part, Stage *ring) {
    auto start_copy = [&](int stage, int k) INLINE {
      return CopyPair{BoundCopy<TileA, threads>(ring[stage].a, part.a.at(0, k).view),
                      BoundCopy<TileB, threads>(ring[stage].b, part.b.at(0, k).view)};
    };
    constexpr int lead = tiling.stages - 1;
    ROLLED
    for (int stage = 0; stage < lead; stage++) {
      start_copy(stage, stage * depth).send();
      commit_copies();
    }
    // Copies run past the end into a stage that nobody reads. That costs less than a branch in every step.
    Sums sums;
    typename Sums::Operands waiting;
    ROLLED
    for (int k = 0, stage = 0, vacant = lead; k < part.length; k += depth) {
      wait_for_copies<lead - 1>();
      barrier();
      auto copy = start_copy(vacant, k + lead * depth);
      // Each product uses the operands of the iteration before. So a step's last product hides the latency of LDS after
      // the next barrier.
      UNROLL
      for (int at = 0; at < depth; at += Unit::depth) {
        auto loaded = Sums::operands_at(left_of(ring[stage]), right_of(ring[stage]), at);
        if (at == Unit::depth) copy.send();
        sums.add_product(waiting);
        waiting = loaded;
      }
      commit_copies();
      vacant = stage, stage = stage == lead ? 0 : stage + 1;
    }
    sums.add_product(waiting);
    wait_for_copies<0>();
    barrier();
    return sums;
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    Part part(p);
    if (part.empty()) return;
    Sums sums;
    if constexpr (tiling.stages > 2)
      sums = asynchronously(part, shared.ring);
    else
      sums = through_registers(part, shared.ring, [](Copy &) INLINE {});
    write<T>(p, part, sums, shared, [](int, int, Vec<float, 8> values) INLINE { return values; });
  }

  // Writes finish(row, column, eight sums), with a bias and a result of type `Out`.
  template <class Out, class Finish>
  static DEVICE void write(const Params &p, const Part &part, const Sums &sums, Shared &shared, Finish finish) {
    int row = part.row + wave_row(), column = part.column + wave_column();
    Output<Out> output(p.epilogue, block_y() * p.splits + block_z(), row);
    auto &drain = shared.drains[wave_index()];
    if (drain_onto_addend(drain, sums, output, part.end_row - row, column, p.n,
                          [&](int i, int j, Vec<float, 8> values) INLINE { return finish(row + i, j, values); }))
      return;
    drain(sums, [&](int i, int j, Vec<float, 8> values) INLINE {
      if (i < part.end_row - row) output.write_eight(i, column + j, p.n, finish(row + i, column + j, values));
    });
  }
};

// The layouts carry BLAS's names: nt is a linear layer, nn its input's gradient, tn its weight's.
#define LAYOUTS(KERNEL, name, Template, Unit, tiling)                                                                  \
  KERNEL(name##_nt, Template<Unit, Order::line_major, Order::line_major, tiling>)                                      \
  KERNEL(name##_nn, Template<Unit, Order::line_major, Order::depth_major, tiling>)                                     \
  KERNEL(name##_tn, Template<Unit, Order::depth_major, Order::depth_major, tiling>)
