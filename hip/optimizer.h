// What the optimisers' kernels share: finding a block's parameter, reaching its elements, and stochastic rounding.
// src/ops/optimizer/rounding.rs rounds in the same way on the CPU.
#pragma once
#include "arch/arch.h"
#include "params/optimizer.h"
#include "random.h"

// A thread works on this many consecutive elements at once, which is called a run.
constexpr int run_length = 8;
using Floats = Vec<float, run_length>;
using Words = Vec<u32, run_length>;

// The elements of one block, for the kernels that see a parameter as one long row.
constexpr int chunk_length = CHUNK_LENGTH;

// A block's parameter, and which of that parameter's blocks it is.
struct Task {
  u32 parameter, block;
  ParameterEntry entry;
};

DEVICE Task find_task(const Schedule &schedule) {
  u32 low = 0, high = schedule.parameters;
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    (schedule.first_blocks[middle] <= u32(block_x()) ? low : high) = middle;
  }
  return {low, block_x() - schedule.first_blocks[low], schedule.entries[low]};
}

template <class T> DEVICE T *state_of(const Schedule &schedule, const ParameterEntry &entry, StatePart part) {
  return reinterpret_cast<T *>((u8 *)schedule.entries + entry.state[part]);
}

DEVICE float clip_factor(const StepParams &step) { return step.clip ? *step.clip : 1; }
DEVICE bool is_nan(float value) { return value != value; }

DEVICE float total(Floats x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

template <class Function> DEVICE Floats each(Floats values, Function function) {
  UNROLL
  for (int i = 0; i < run_length; i++) values[i] = function(values[i]);
  return values;
}

// One random word for each element. The weight is rounded with its high half, the second moment with its low half, and
// the first moment with its two middle bytes. So the three have different most significant bits.
DEVICE Words draw_noise(u64 seed, u64 counter) {
  Words noise;
  UNROLL
  for (int i = 0; i < run_length; i++) noise[i] = random_bits(seed, counter + i);
  return noise;
}
DEVICE Words weight_noise(Words noise) { return noise >> 16; }
DEVICE Words first_noise(Words noise) { return noise >> 8 & 0xffff; }
DEVICE Words second_noise(Words noise) { return noise & 0xffff; }

// Rounds away from zero with a probability equal to the fraction that is lost, so that small updates add up.
template <class T> DEVICE Vec<T, run_length> round_randomly(Floats values, Words noise) {
  if constexpr (same<T, f32>) {
    return values;
  } else {
    Words bits = bits_as<Words>(values) + noise;
    // A NaN could carry into the sign, and come out as zero.
    UNROLL
    for (int i = 0; i < run_length; i++) bits[i] = is_nan(values[i]) ? 0x7fc00000 : bits[i];
    Vec<u32, run_length / 2> pairs;
    UNROLL
    for (int i = 0; i < run_length / 2; i++) pairs[i] = high_halves(bits[2 * i], bits[2 * i + 1]);
    return bits_as<Vec<T, run_length>>(pairs);
  }
}

// A parameter, starting at some element. In each run the first `present` elements exist, and `present` is at least one.
// If `wide`, every run is whole and aligned.
template <class T, bool wide> struct View {
  using Element = T;
  T *weight;
  const T *gradient;

  // A short run is shifted through the vector, since a variable index would put that in scratch memory.
  template <class U> static DEVICE Floats read(const U *from, int present, float absent = 0) {
    if constexpr (wide) return load_floats<run_length>(from);
    Floats values = absent;
    if (present >= run_length) {
      UNROLL
      for (int i = 0; i < run_length; i++) values[i] = from[i];
    } else {
      ROLLED
      for (int i = present - 1; i >= 0; i--) values = values.s00123456, values[0] = from[i];
    }
    return values;
  }

  static DEVICE void write(T *to, int present, Floats values, Words noise) {
    Vec<T, run_length> rounded = round_randomly<T>(values, noise);
    if constexpr (wide) return store<run_length>(to, rounded);
    ROLLED
    for (int i = 0; i < min(present, run_length); i++) to[i] = rounded[0], rounded = rounded.s12345677;
  }
};

// Calls `work` with the view that starts at element `first`. Runs will start at multiples of 8 within rows of `width`.
template <class Work>
DEVICE void with_view(const Schedule &schedule, const ParameterEntry &entry, i64 first, int width, Work work) {
  u8 *origin = (u8 *)schedule.entries;
  bool wide = entry.is_aligned && (first | width) % run_length == 0;
  auto as = [&]<class T>(T *weight) INLINE {
    const T *gradient = reinterpret_cast<const T *>(origin + entry.gradient);
    if (wide)
      work(View<T, true>{weight + first, gradient + first});
    else
      work(View<T, false>{weight + first, gradient + first});
  };
  if (entry.is_bf16)
    as(reinterpret_cast<bf16 *>(origin + entry.weight));
  else
    as(reinterpret_cast<f32 *>(origin + entry.weight));
}

// A block's part of a parameter that is seen as one long row.
struct Chunk {
  i64 first;
  int count;

  DEVICE explicit Chunk(const Task &task)
      : first(i64(task.block) * chunk_length), count(min<i64>(chunk_length, task.entry.count - first)) {}
};
