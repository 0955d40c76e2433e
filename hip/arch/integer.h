// Arithmetic on words of four bytes, for quantised weights:
//   dot4(a, b, sum): adds the four products of signed bytes
//   byte_as_float(word, byte): one unsigned byte's value
//   look_up_nibbles(word, table): a table's bytes, as picked by each byte's low nibble and then by each high one
#pragma once
#include "arch.h"

#ifdef LANEFUSE_NVIDIA

DEVICE int dot4(u32 a, u32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// A conversion runs at an eighth of an addition's rate. This avoids it by putting the byte in the low bits of the float
// 2^23, and then subtracting 2^23.
DEVICE float byte_as_float(u32 word, int byte) {
  return bits_as<float>(__nvvm_prmt(word, 0x4b000000, 0x7440 + byte)) - 0x1p23f;
}

// prmt selects four of eight bytes, and takes its four selectors from the nibbles of half a word.
DEVICE Vec<u32, 2> look_up_nibbles(u32 word, Vec<u32, 4> table) {
  u32 within = word & 0x77777777, which = (word >> 1 & 0x44444444) | 0x32103210, halves[2];
  UNROLL
  for (int half = 0; half < 2; half++)
    halves[half] = __nvvm_prmt(__nvvm_prmt(table[0], table[1], within >> 16 * half),
                               __nvvm_prmt(table[2], table[3], within >> 16 * half), which >> 16 * half);
  return {u32(__nvvm_prmt(halves[0], halves[1], 0x6420)), u32(__nvvm_prmt(halves[0], halves[1], 0x7531))};
}

#else

#ifdef LANEFUSE_SIM
#include "../sim/integer.h"
#endif

DEVICE int dot4(u32 a, u32 b, int sum) {
// RDNA 2's primitives are also built for gfx1100, which lacks sdot4.
#if LANEFUSE_RDNA >= 3 || defined(__GFX11__)
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}

DEVICE float byte_as_float(u32 word, int byte) { return word >> 8 * byte & 0xff; }

// v_perm selects four of eight bytes, and takes its four selectors from the bytes of a word.
DEVICE Vec<u32, 2> look_up_nibbles(u32 word, Vec<u32, 4> table) {
  Vec<u32, 2> found;
  UNROLL
  for (int half = 0; half < 2; half++, word >>= 4) {
    u32 within = word & 0x07070707, which = (word >> 1 & 0x04040404) | 0x03020100;
    found[half] = __builtin_amdgcn_perm(__builtin_amdgcn_perm(table[3], table[2], within),
                                        __builtin_amdgcn_perm(table[1], table[0], within), which);
  }
  return found;
}

#endif
