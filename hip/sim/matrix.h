// The 16 x 16 x 16 matrix instructions, D = A B + C, with the lane layouts that AMD's Matrix Instruction Calculator
// gives. They are written from those tables and not from mma/, so that a mistake there cannot cancel out.
//
// On every family, lane % 16 is A's row and the column of B, C and D. `group` is lane / 16.
#pragma once

#if LANEFUSE_RDNA == 3
constexpr int operand_elements = 16, result_elements = 8;
constexpr int depth_of(int, int element) { return element; }
constexpr int result_row(int group, int element) { return 2 * element + group; }
#elif LANEFUSE_RDNA == 4
constexpr int operand_elements = 8, result_elements = 8;
constexpr int depth_of(int group, int element) { return element / 4 * 8 + 4 * group + element % 4; }
constexpr int result_row(int group, int element) { return 8 * group + element; }
#else
constexpr int operand_elements = 4, result_elements = 4;
constexpr int depth_of(int group, int element) { return 4 * group + element; }
constexpr int result_row(int group, int element) { return 4 * group + element; }
#endif

template <class T> using MatrixOperand = Vec<T, operand_elements>;
using MatrixResult = Vec<float, result_elements>;

// MFMA's last three arguments ask for broadcasts and lane patterns.
template <class T>
__attribute__((noinline)) MatrixResult matrix_product(MatrixOperand<T> a, MatrixOperand<T> b, MatrixResult c,
                                                      int cbsz = 0, int abid = 0, int blgp = 0) {
  if (cbsz || abid || blgp) sim::fault("MFMA's broadcasts are not modelled");
  constexpr bool repeated = operand_elements == 16;
  int index = simulated_lane() % 16, group = simulated_lane() / 16, copy = repeated ? group : 0;
  MatrixOperand<float> wide_a = widened(a), wide_b = widened(b);
  auto &shown = sim::here.board->matrices;
  for (int element = 0; element < operand_elements; element++) {
    shown.a[copy][depth_of(group, element)][index] = wide_a[element];
    shown.b[copy][index][depth_of(group, element)] = wide_b[element];
  }
  auto &all = sim::meet().matrices;
  if (repeated && simulated_lane() == 0 &&
      (__builtin_memcmp(all.a[0], all.a[1], sizeof all.a[0]) || __builtin_memcmp(all.b[0], all.b[1], sizeof all.b[0])))
    sim::fault("lanes 16 to 31 of a WMMA operand do not repeat lanes 0 to 15");
  Vec<float, 16> column = 0;
  for (int k = 0; k < 16; k++) {
    Vec<float, 16> of_a;
    __builtin_memcpy(&of_a, all.a[0][k], sizeof of_a);
    column += of_a * all.b[0][index][k];
  }
  for (int element = 0; element < result_elements; element++) c[element] += column[result_row(group, element)];
  return c;
}

#if LANEFUSE_RDNA == 3
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 matrix_product<f16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 matrix_product<short>
#elif LANEFUSE_RDNA == 4
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 matrix_product<f16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 matrix_product<short>
#else
#define __builtin_amdgcn_mfma_f32_16x16x16f16 matrix_product<f16>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k matrix_product<short>
#endif
