// One Adafactor step over many parameters. With running means r of each row's g^2 + epsilon, and c of each column's:
//   u = g sqrt(mean(r) / (r c)),  w = (1 - rate decay) w - size u / max(1, rms(u) / threshold)
// The gradient is read three times and the weight once:
//   columns  a block walks down a strip of 64 columns, and updates c.
//   rows     a block takes a band of 32 rows, and updates r. As c is final, the same pass sums g^2 / (r c).
//   scales   a block for each parameter turns the bands' sums into each batch's mean(r), and rms(u).
//   apply    over the same bands.
// A step whose size is relative to rms(w) reads the weight once more, in a pass over the bands before `scales`.
// Each mean is summed by one block, so there are no partial means to store. A vector is a row with r = 1. 8 KiB of LDS.
#include "optimizer.h"

constexpr int strip_columns = STRIP_COLUMNS, band_rows = BAND_ROWS;

struct AdafactorKernel : Kernel {
  using Params = AdafactorParams;
  static constexpr int threads = 256;
};

// The matrix that a block works on. `part` says which of its strips or bands the block has.
struct Matrix {
  Task task;
  int rows, columns, part;
  i64 first;
  float *column_means, *row_means;

  DEVICE Matrix(const AdafactorParams &p, bool by_bands) : task(find_task(p.schedule)) {
    MatrixEntry shape = p.matrices[task.parameter];
    u32 parts = by_bands ? ceil_div(shape.rows, band_rows) : ceil_div(shape.columns, strip_columns);
    i64 batch = task.block / parts;
    part = task.block % parts;
    first = batch * shape.rows * shape.columns;
    rows = shape.rows, columns = min<i64>(shape.columns, task.entry.count - first);
    column_means = state_of<float>(p.schedule, task.entry, COLUMN_MEANS) + batch * shape.columns;
    row_means = shape.has_row_means ? state_of<float>(p.schedule, task.entry, ROW_MEANS) + batch * rows : nullptr;
  }
};

DEVICE float update_mean(const AdafactorParams &p, float &mean, float squares, int count) {
  return mean = (1 - p.share) * mean + p.share * (squares * fast_rcp(count) + p.epsilon);
}

struct Columns : AdafactorKernel {
  static constexpr int tile[2] = {strip_columns, 1};
  static constexpr int across = strip_columns / run_length, down = threads / across;
  struct Shared {
    alignas(16) float squares[down][strip_columns];
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    float clip = clip_factor(p.step);
    if (is_nan(clip)) return;
    Matrix m(p, false);
    int first_row = u32(thread_index()) / across, in_strip = u32(thread_index()) % across * run_length;
    int first_column = m.part * strip_columns, column = first_column + in_strip;
    Floats squares = 0;
    with_view(p.schedule, m.task.entry, m.first, m.columns, [&](auto view) INLINE {
      if (column >= m.columns) return;
      UNROLL_BY(8)
      for (int row = first_row; row < m.rows; row += down) {
        Floats gradient = clip * view.read(view.gradient + i64(row) * m.columns + column, m.columns - column);
        squares += gradient * gradient;
      }
    });
    store<run_length>(&shared.squares[first_row][in_strip], squares);
    barrier();
    if (thread_index() >= min(strip_columns, m.columns - first_column)) return;
    float sum = 0;
    for (int row = 0; row < min(down, m.rows); row++) sum += shared.squares[row][thread_index()];
    update_mean(p, m.column_means[first_column + thread_index()], sum, m.rows);
  }
};

// A team of 32 lanes walks along 4 rows of a band at once, which share each load of c.
struct Team {
  static constexpr int lanes = 32, rows = band_rows * lanes / AdafactorKernel::threads;
  int lane, first_row, present;

  DEVICE explicit Team(const Matrix &m)
      : lane(u32(thread_index()) % lanes), first_row(m.part * band_rows + u32(thread_index()) / lanes * rows),
        present(m.rows - first_row) {}

  // A row past the matrix's end is clamped to the last row, so that loads need no branch.
  DEVICE int row(int i) const { return first_row + min(i, present - 1); }

  template <class Visit> DEVICE void for_columns(const Matrix &m, Visit visit) const {
    if (present <= 0) return;
    ROLLED
    for (int column = lane * run_length; column < m.columns; column += lanes * run_length)
      visit(column, m.columns - column);
  }
};

struct Rows : AdafactorKernel {
  static constexpr int tile[2] = {band_rows, 1};
  static constexpr int resident_blocks = 3;
  using Shared = BlockReduction<threads>;

  static DEVICE void run(const Params &p, Shared &reduce) {
    float clip = clip_factor(p.step);
    if (is_nan(clip)) return;
    Matrix m(p, true);
    Team team(m);
    float squares[Team::rows] = {}, scaled_squares[Team::rows] = {};
    with_view(p.schedule, m.task.entry, m.first, m.columns, [&](auto view) INLINE {
      team.for_columns(m, [&](int column, int present) INLINE {
        Floats inverse =
            each(view.read(m.column_means + column, present, 1), [](float c) INLINE { return fast_rcp(c); });
        UNROLL
        for (int i = 0; i < Team::rows; i++) {
          Floats gradient = clip * view.read(view.gradient + i64(team.row(i)) * m.columns + column, present);
          Floats square = gradient * gradient;
          squares[i] += total(square), scaled_squares[i] += total(square * inverse);
        }
      });
    });

    // Lane i finishes row i.
    float own_squares = 0, own_scaled = 0;
    UNROLL
    for (int i = 0; i < Team::rows; i++) {
      float sum = reduce_lanes<1, Team::lanes>(squares[i], Sum{});
      float scaled = reduce_lanes<1, Team::lanes>(scaled_squares[i], Sum{});
      if (team.lane == i) own_squares = sum, own_scaled = scaled;
    }
    float mean = 0, update_squares = 0;
    if (team.lane < min(Team::rows, team.present)) {
      mean = m.row_means ? update_mean(p, m.row_means[team.first_row + team.lane], own_squares, m.columns) : 1;
      // Divided by the count first: with 1 / r as large as 1e30, a plain sum could overflow.
      update_squares = own_scaled * fast_rcp(m.task.entry.count) * fast_rcp(mean);
    }
    Vec<float, 2> sums = {reduce(mean, Sum{}), reduce(update_squares, Sum{})};
    if (thread_index() == 0) store<2>(p.band_sums + 2 * block_x(), sums);
  }
};

struct Weights : AdafactorKernel {
  using Shared = BlockReduction<threads>;

  static DEVICE void run(const Params &p, Shared &reduce) {
    Matrix m(p, true);
    Team team(m);
    float squares = 0;
    with_view(p.schedule, m.task.entry, m.first, m.columns, [&](auto view) INLINE {
      team.for_columns(m, [&](int column, int present) INLINE {
        UNROLL
        for (int i = 0; i < Team::rows; i++) {
          Floats weight = view.read(view.weight + i64(team.row(i)) * m.columns + column, present);
          squares += i < team.present ? total(weight * weight) : 0;
        }
      });
    });
    squares = reduce(squares, Sum{});
    if (thread_index() == 0) p.weight_squares[block_x()] = squares * fast_rcp(m.task.entry.count);
  }
};

// Overwrites the sums of each batch's first band with that batch's sqrt(mean(r)).
struct Scales : AdafactorKernel {
  static constexpr int lanes_per_batch = 8;
  using Shared = BlockReduction<threads>;

  static DEVICE void run(const Params &p, Shared &reduce) {
    if (is_nan(clip_factor(p.step))) return;
    MatrixEntry shape = p.matrices[block_x()];
    int bands = ceil_div(shape.rows, band_rows), lane = u32(thread_index()) % lanes_per_batch;
    float mean_square = 0;
    for (int start = 0; start < shape.batches; start += threads / lanes_per_batch) {
      int batch = start + u32(thread_index()) / lanes_per_batch;
      bool present = batch < shape.batches;
      float *of_batch = p.band_sums + 2 * (p.schedule.first_blocks[block_x()] + (present ? batch * bands : 0));
      Vec<float, 2> sums = 0;
      UNROLL_BY(4)
      for (int band = lane; band < (present ? bands : 0); band += lanes_per_batch) sums += load<2>(of_batch + 2 * band);
      float mean = reduce_lanes<1, lanes_per_batch>(float(sums[0]), Sum{}) * fast_rcp(shape.rows);
      mean_square += mean * sums[1];
      if (present && lane == 0) *of_batch = fast_sqrt(mean);
    }
    mean_square = reduce(mean_square, Sum{});
    float limit = p.clip_threshold, scale = mean_square <= limit * limit ? 1 : limit * fast_rsqrt(mean_square);
    if (p.weight_squares) {
      const float *of_bands = p.weight_squares + p.schedule.first_blocks[block_x()];
      float weight_square = 0;
      for (int band = thread_index(); band < shape.batches * bands; band += threads) weight_square += of_bands[band];
      scale *= max(fast_sqrt(reduce(weight_square, Sum{})), p.least_weight_rms);
    }
    if (thread_index() == 0) p.update_scales[block_x()] = scale;
  }
};

struct Apply : AdafactorKernel {
  static constexpr int resident_blocks = 2;

  static DEVICE void run(const Params &p, Shared &) {
    float clip = clip_factor(p.step);
    if (is_nan(clip)) return;
    Matrix m(p, true);
    Team team(m);
    if (team.present <= 0) return;
    float kept = 1 - p.step.learning_rate * m.task.entry.weight_decay;
    float scale = p.step_size * p.update_scales[m.task.parameter] * p.band_sums[2 * (block_x() - m.part)];
    float row_scales[Team::rows];
    UNROLL
    for (int i = 0; i < Team::rows; i++) row_scales[i] = scale * fast_rsqrt(m.row_means ? m.row_means[team.row(i)] : 1);

    with_view(p.schedule, m.task.entry, m.first, m.columns, [&](auto view) INLINE {
      team.for_columns(m, [&](int column, int present) INLINE {
        Floats column_scales = view.read(m.column_means + column, present, 1), weights[Team::rows];
        column_scales = each(column_scales, [&](float c) INLINE { return clip * fast_rsqrt(c); });
        UNROLL
        for (int i = 0; i < Team::rows; i++) {
          i64 at = i64(team.row(i)) * m.columns + column;
          Floats update = view.read(view.gradient + at, present) * column_scales * row_scales[i];
          weights[i] = kept * view.read(view.weight + at, present) - update;
        }
        UNROLL
        for (int i = 0; i < Team::rows; i++) {
          if (i >= team.present) continue;
          i64 at = i64(team.row(i)) * m.columns + column;
          Words noise = draw_noise(p.step.seed, m.task.entry.first_counter + m.first + at);
          view.write(view.weight + at, present, weights[i], weight_noise(noise));
        }
      });
    });
  }
};

KERNEL(adafactor_columns, Columns)
KERNEL(adafactor_rows, Rows)
KERNEL(adafactor_weights, Weights)
KERNEL(adafactor_scales, Scales)
KERNEL(adafactor_apply, Apply)
