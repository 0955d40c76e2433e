// Random bits that are a function of a seed and a counter, so that any thread can draw any of them.
// src/runtime/counter_random.rs gives the same bits on the CPU.
#pragma once
#include "arch/arch.h"

// Spreads neighbouring seeds, such as step numbers, far apart: one step of SplitMix64. With a uniform seed this is
// scalar work, done once.
DEVICE u64 random_key(u64 seed) {
  u64 key = seed + 0x9e3779b97f4a7c15;
  key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
  key = (key ^ key >> 27) * 0x94d049bb133111eb;
  return key ^ key >> 31;
}

// Three 32-bit multiplies, with the constants of Wellons's triple32. The key enters before and after the first, so that
// two seeds do not give one sequence in another order. Both halves of the result are fit to use.
DEVICE u32 random_bits(u64 seed, u64 counter) {
  u64 keyed = counter ^ random_key(seed);
  u32 bits = u32(keyed);
  bits = (bits ^ bits >> 17) * 0xed5ad4bb + u32(keyed >> 32);
  bits = (bits ^ bits >> 11) * 0xac4c1b51;
  bits = (bits ^ bits >> 15) * 0x31848bab;
  return bits ^ bits >> 14;
}
