// The AMD builtins that the kernels use, modelled on the host. A family has only those that its hardware has.
#pragma once

#ifdef LANEFUSE_CDNA
constexpr int simulated_lanes = 64;
#else
constexpr int simulated_lanes = 32;
#endif

inline int simulated_lane() { return u32(sim::here.thread) % simulated_lanes; }

inline u32 read_lane(u32 mine, int source) {
  sim::here.board->words[simulated_lane()] = mine;
  return sim::meet().words[source];
}

inline u32 __builtin_amdgcn_workitem_id_x() { return sim::here.thread; }
inline u32 __builtin_amdgcn_workgroup_id_x() { return sim::here.block[0]; }
inline u32 __builtin_amdgcn_workgroup_id_y() { return sim::here.block[1]; }
inline u32 __builtin_amdgcn_workgroup_id_z() { return sim::here.block[2]; }
// Only uniform() uses it, on a value that the whole wave shares.
inline u32 __builtin_amdgcn_readfirstlane(u32 value) { return value; }

inline void __builtin_amdgcn_fence(int, const char *, const char *) {}
inline void __builtin_amdgcn_s_barrier() { sim::barrier(); }
inline void __builtin_amdgcn_wave_barrier() { sim::meet(); }

inline u64 ballot(bool condition) {
  sim::here.board->words[simulated_lane()] = condition;
  const sim::Board &board = sim::meet();
  u64 mask = 0;
  for (int lane = 0; lane < simulated_lanes; lane++) mask |= u64(board.words[lane]) << lane;
  return mask;
}

#ifdef LANEFUSE_CDNA
inline u64 __builtin_amdgcn_ballot_w64(bool condition) { return ballot(condition); }
inline u32 __builtin_amdgcn_ds_bpermute(int address, u32 value) { return read_lane(value, address / 4 % 64); }
// The bit-mask mode: and, or and xor, five bits each, within each half of the wave.
inline u32 __builtin_amdgcn_ds_swizzle(u32 value, int pattern) {
  int lane = simulated_lane();
  return read_lane(value, (lane & 32) | ((((lane & pattern) | pattern >> 5) ^ pattern >> 10) & 31));
}
#else
inline u32 __builtin_amdgcn_ballot_w32(bool condition) { return ballot(condition); }
inline u32 __builtin_amdgcn_update_dpp(u32, u32 value, int control, int, int, bool) {
  if (control >> 4 != 0x16) sim::fault("of DPP's controls, only row_xmask is modelled");
  return read_lane(value, simulated_lane() ^ (control & 15));
}
inline u32 __builtin_amdgcn_permlanex16(u32, u32 value, u32 low, u32 high, bool, bool) {
  int lane = simulated_lane();
  return read_lane(value, (~lane & 16) | ((u64(high) << 32 | low) >> 4 * (lane % 16) & 15));
}
#endif

inline u32 __builtin_amdgcn_perm(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
  for (int byte = 0; byte < 4; byte++)
    result |= ((u64(high) << 32 | low) >> 8 * (selectors >> 8 * byte & 7) & 0xff) << 8 * byte;
  return result;
}

// The transcendental unit flushes denormals, coming and going.
inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
inline float __builtin_amdgcn_exp2f(float x) { return flushed(__builtin_exp2f(x)); }
inline float __builtin_amdgcn_logf(float x) { return __builtin_log2f(flushed(x)); }
inline float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }
inline float __builtin_amdgcn_rsqf(float x) { return 1 / __builtin_sqrtf(flushed(x)); }
inline float __builtin_amdgcn_sqrtf(float x) { return __builtin_sqrtf(flushed(x)); }

// The builtins take bf16 as shorts.
template <int count> Vec<float, count> widened(Vec<f16, count> x) {
  return __builtin_convertvector(x, Vec<float, count>);
}
template <int count> Vec<float, count> widened(Vec<short, count> x) {
  return __builtin_bit_cast(Vec<float, count>, __builtin_convertvector(x, Vec<u32, count>) << 16);
}

template <class T> float dot_of_pairs(Vec<T, 2> a, Vec<T, 2> b, float sum) {
  Vec<float, 2> products = widened(a) * widened(b);
  return sum + (products.x + products.y);
}
inline float __builtin_amdgcn_fdot2(Vec<f16, 2> a, Vec<f16, 2> b, float sum, bool) { return dot_of_pairs(a, b, sum); }
#if LANEFUSE_RDNA >= 3
inline float __builtin_amdgcn_fdot2_f32_bf16(Vec<short, 2> a, Vec<short, 2> b, float sum, bool) {
  return dot_of_pairs(a, b, sum);
}
#endif

#if LANEFUSE_RDNA != 2
#include "matrix.h"
#endif
