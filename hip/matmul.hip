// out[m][n] = epilogue(sum over k of a[m][k] * b[k][n]), batched, grouped or split along k.
//
// matmul/dense.h is the kernel, and matmul/tiling.h has each variant's tiles.
#include "matmul/dense.h"
#include "matmul/tiling.h"

#define TILE_VARIANTS(T)                                                                                               \
  LAYOUTS(KERNEL, matmul_tile_large_##T, Matmul, VectorUnit<T>, tile_tiling<VectorUnit<T>>(128))                       \
  LAYOUTS(KERNEL, matmul_tile_small_##T, Matmul, VectorUnit<T>, tile_tiling<VectorUnit<T>>(64))
#define MMA_VARIANT(name, T)                                                                                           \
  LAYOUTS(MMA_KERNEL, matmul_mma_##name##_##T, Matmul, MatrixUnit<T>, mma_tiling<MatrixUnit<T>>(MmaVariant::name))
#define MMA_VARIANTS(T) MMA_VARIANT(small, T) MMA_VARIANT(large, T) MMA_VARIANT(wide, T) MMA_VARIANT(deep, T)

TILE_VARIANTS(bf16)
TILE_VARIANTS(f16)
TILE_VARIANTS(f32)
MMA_VARIANTS(bf16)
MMA_VARIANTS(f16)
