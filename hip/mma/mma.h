// One interface to everything that multiplies 16 x 16 fragments: `MatrixUnit<T>` is the MMA path, `VectorUnit<T>` the
// tile path. A wave computes
//
//   sums[row][column] += sum over k < depth of left[row][k] * right[column][k]
//
// A unit supplies:
//   Input, Stored        the element's type in global memory and in LDS
//   Sums                 a lane's lane_rows x lane_columns part of the f32 result, row by row
//   row(i), column(j)    where that part lies; columns come in aligned runs of `run` neighbours
//   Left, Right          operands, from load_left(at) and load_right(at), where at(row, k) is an address in LDS
//   load_bytes           how much of LDS a lane reads at a time, which decides the padding of a tile
//   loads_transposed     whether those can also read a tile that is stored as [k][row]
//   multiply()
//   reduce_row()         combines the lanes that share a row
//   chains, to_left()    whether, and how, sums become the next product's left operand without leaving registers
//   operand_registers    the size of Left, from which kernels work out what fits
#pragma once
#include "../arch/arch.h"

constexpr int fragment = 16;

#include "vector.h"

#if defined(LANEFUSE_NVIDIA)
#include "nvidia.h"
#elif defined(LANEFUSE_CDNA)
#include "cdna.h"
#elif LANEFUSE_RDNA == 4
#include "rdna4.h"
#elif LANEFUSE_RDNA == 3
#include "rdna3.h"
#endif

// Gives a unit AMD's layout of LDS. It is for kernels whose tiles all pass through registers, which gain nothing from
// NVIDIA's own layout.
template <class Unit> struct RadeonLike : Unit {
  static constexpr bool loads_transposed = false;
};

// MMA_KERNEL declares a kernel on the MMA path, which RDNA 2 lacks. SCALED_KERNEL declares one that takes bf16 as
// scaled f16, which only RDNA 2 needs.
#if LANEFUSE_RDNA == 2 || LANEFUSE_NVIDIA == 2
#define MMA_KERNEL(...)
#define SCALED_KERNEL KERNEL
#else
#define MMA_KERNEL KERNEL
#define SCALED_KERNEL(...)
#endif
