// How each attention kernel spends its 256 registers and 64 KiB of LDS. What fits follows from the unit's traits alone.
#pragma once
#include "scaled.h"

// Where a block keeps its own rows of an operand while it sweeps.
enum class Storage {
  none,
  registers,
  lds,
  // It fits in neither, so a slice of it is copied again with every slice of the swept operand.
  streamed,
};

struct Tiling {
  int waves_down, wave_rows = 16;
  // How many waves share the same rows, each with a part of the head, when one cannot hold all of their sums.
  int parts = 1;
  // The swept rows in one step.
  int step = 32;
  // How much of the head one stage takes, in each kind of product. The default is all of it.
  int score_width = 0, output_width = 0;
  // A pass with one operand of its own ignores the second.
  Storage storage[2];
  // If the registers are not quite enough, each lane keeps this many fragments of the first operand in LDS.
  int overflow = 0;

  constexpr int count(Storage kind) const { return (storage[0] == kind) + (storage[1] == kind); }
  constexpr bool keeps(Storage kind) const { return count(kind) > 0; }
};

// A lane can hold the sums of two gradients of up to 128 columns. For larger heads, the keys' and the values' gradients
// each get a pass of their own.
enum class Pass { forward, query_gradient, key_value_gradient, key_gradient, value_gradient };

// The value gradient's pass has only one operand of its own, so it is tiled like the forward pass.
constexpr bool has_one_operand(Pass pass) { return pass == Pass::forward || pass == Pass::value_gradient; }

// The tile path reads its left operand from LDS in any case. Its slices are 128 and 256 bytes wide.
template <class Unit> constexpr Tiling tile_path_tiling(Pass pass, int head) {
  int parts = head == 512 ? 2 : 1, width = (has_little_lds && parts == 1 ? 64 : 128) / sizeof(typename Unit::Stored);
  int sums = pass == Pass::key_value_gradient ? 2 * head : head;
  // A lane that holds 128 sums, two sets of scores and the scaled operands' exponents has registers only for narrower
  // copies.
  bool is_tight = is_scaled<Unit> && sums == 256 && !has_one_operand(pass);
  return {.waves_down = 4,
          .parts = parts,
          .step = head < 256 && sums == head && !has_little_lds ? 64 : 32,
          .score_width = is_tight ? width / 2 : width,
          .output_width = min(head, 2 * width),
          .storage = {Storage::streamed, Storage::streamed}};
}

// Eight waves of 16 rows. That reads the most from LDS, but takes few registers and little LDS for each wave.
constexpr Tiling narrow_tiling() {
  return {.waves_down = 8, .step = 64, .storage = {Storage::registers, Storage::registers}};
}

// At head size 512, two waves share each row, and a block's two operands fit in neither registers nor LDS.
constexpr Tiling streamed_tiling_of_512() {
  return {.waves_down = 4,
          .parts = 2,
          .score_width = 128,
          .output_width = 256,
          .storage = {Storage::streamed, Storage::streamed}};
}

// The tilings of RDNA 4 and CDNA. Of those that do not spill, each is the fastest on RDNA 4's pipeline.
constexpr Tiling mma_tiling(Pass pass, int head) {
  using enum Storage;
  bool one = has_one_operand(pass), both = pass == Pass::key_value_gradient;
  // A wave of 32 rows reads each swept fragment once for two products. CDNA's lanes hold half as much of it.
  if (has_little_lds && (head == 64 || (head == 128 && one)))
    return {.waves_down = 8, .wave_rows = 32, .step = both ? 32 : 64, .storage = {registers, registers}};
  if (head == 64)
    return {.waves_down = 4, .wave_rows = 32, .step = both ? 32 : 64, .storage = {one ? registers : lds, lds}};
  if (head == 128 && one) return {.waves_down = 4, .wave_rows = 32, .storage = {lds}};
  if (head == 128 && both) return {.waves_down = 8, .storage = {registers, registers}, .overflow = 6};
  if (head == 128) return narrow_tiling();
  if (head == 256 && one) return {.waves_down = 8, .storage = {registers}, .overflow = 3};
  if (head == 256)
    return {.waves_down = 8, .step = 64, .score_width = 64, .output_width = 128, .storage = {streamed, streamed}};
  if (one)
    return {
        .waves_down = 4, .parts = 2, .score_width = 256, .output_width = 256, .storage = {registers}, .overflow = 1};
  return streamed_tiling_of_512();
}

// RDNA 3's operands take twice the registers.
constexpr Tiling rdna3_tiling(Pass pass, int head) {
  using enum Storage;
  bool one = has_one_operand(pass), both = pass == Pass::key_value_gradient;
  if (head == 64) return both ? Tiling{.waves_down = 8, .storage = {registers, lds}} : narrow_tiling();
  if (head == 128 && one) return {.waves_down = 4, .wave_rows = 32, .storage = {lds}};
  if (head == 128)
    return both ? Tiling{.waves_down = 4, .storage = {lds, lds}} : Tiling{.waves_down = 8, .storage = {registers, lds}};
  if (head == 256)
    return {.waves_down = 8,
            .step = one ? 64 : 32,
            .score_width = 64,
            .output_width = 128,
            .storage = {streamed, streamed}};
  return streamed_tiling_of_512();
}

// The tilings of NVIDIA's own pipeline. Asynchronous copies need neither registers nor padding, so tiles can be larger.
constexpr Tiling asynchronous_tiling(Pass pass, int head) {
  using enum Storage;
  bool one = has_one_operand(pass), both = pass == Pass::key_value_gradient;
  if (head == 64 || (head == 128 && one)) return mma_tiling(pass, head);
  if (head == 128)
    return both ? Tiling{.waves_down = 4, .storage = {lds, lds}}
                : Tiling{.waves_down = 4, .step = 64, .storage = {registers, registers}};
  if (pass == Pass::forward) return {.waves_down = 4, .parts = head / 256, .storage = {head == 256 ? lds : registers}};
  // The keys' kernels need a little LDS for their statistics, which leaves them narrower slices than the others.
  if (one)
    return {.waves_down = 2048 / head,
            .parts = head / 256,
            .score_width = 256,
            .output_width = 256,
            .storage = {registers}};
  if (head == 512) return streamed_tiling_of_512();
  int width = pass == Pass::query_gradient ? 256 : 128;
  return {.waves_down = 4, .score_width = width, .output_width = width, .storage = {registers, lds}};
}

template <class Unit> constexpr Tiling tiling_of(Pass pass, int head, bool narrow = false) {
  Tiling tiling = !Unit::chains                 ? tile_path_tiling<Unit>(pass, head)
                  : narrow                      ? narrow_tiling()
                  : Unit::operand_registers > 4 ? rdna3_tiling(pass, head)
                  : has_async_copy              ? asynchronous_tiling(pass, head)
                                                : mma_tiling(pass, head);
  if (tiling.score_width == 0) tiling.score_width = tiling.output_width = head;
  if (has_one_operand(pass)) tiling.storage[1] = Storage::none;
  return tiling;
}

// Instantiates `Template<Unit, head, ...>` for every path and type. A smaller head runs on the next size up.
#define ATTENTION_KERNELS(name, head, Template, ...)                                                                   \
  MMA_KERNEL(name##_mma_bf16_##head, Template<MatrixUnit<bf16>, head __VA_OPT__(, ) __VA_ARGS__>)                      \
  MMA_KERNEL(name##_mma_f16_##head, Template<MatrixUnit<f16>, head __VA_OPT__(, ) __VA_ARGS__>)                        \
  KERNEL(name##_tile_bf16_##head, Template<VectorUnit<bf16>, head __VA_OPT__(, ) __VA_ARGS__>)                         \
  SCALED_KERNEL(name##_tile_scaled_bf16_##head, Template<ScaledUnit, head __VA_OPT__(, ) __VA_ARGS__>)                 \
  KERNEL(name##_tile_f16_##head, Template<VectorUnit<f16>, head __VA_OPT__(, ) __VA_ARGS__>)                           \
  KERNEL(name##_tile_f32_##head, Template<VectorUnit<f32>, head __VA_OPT__(, ) __VA_ARGS__>)
