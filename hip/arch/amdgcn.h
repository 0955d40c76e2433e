// The primitives of RDNA (wave32) and CDNA (wave64). The simulator compiles this file too.
#pragma once

#ifndef LANEFUSE_SIM
#define MANIFEST __attribute__((device))
#define TARGET_ENTRY_POINT(name, K)                                                                                    \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(K::threads, K::threads))) void name(K::Params p) {     \
    __attribute__((shared)) K::Shared shared;                                                                          \
    K::run(p, shared);                                                                                                 \
  }

// Two hints, which emit no instruction. settle() makes the compiler have a value in vector registers at this point, and
// keep_order() stops it from scheduling instructions across this point. Without them it moves matrix instructions past
// branches and away from their operands' loads, which spills, and it moves prefetches down to their first use, which
// exposes their latency.
template <class T> DEVICE void settle(T &value) { asm volatile("" : "+v"(value)); }
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Returns a wave-uniform value unchanged, but hides its origin from the compiler. Whatever is derived from it is then
// computed here, and is not hoisted out of the loop, where it would hold a register throughout. Scalar instructions
// cost almost nothing, while registers are scarce.
template <class T> DEVICE T afresh(T value) {
  asm volatile("" : "+s"(value));
  return value;
}

// The same for a pointer to global memory. The compiler still knows where it points, and so does not fall back on the
// slower `flat` instructions, which also serve LDS.
template <class T> DEVICE T *afresh(T *pointer) {
  auto global = (__attribute__((address_space(1))) T *)pointer;
  asm volatile("" : "+s"(global));
  return (T *)global;
}
#endif

#ifdef LANEFUSE_CDNA
constexpr int wave_size = 64;
#else
constexpr int wave_size = 32;
#endif

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
// Puts a value that the whole wave shares in a scalar register, along with every address and branch derived from it.
DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE int wave_index() { return uniform(u32(thread_index()) / wave_size); }
DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE int block_z() { return __builtin_amdgcn_workgroup_id_z(); }

// Orders LDS only, so global loads stay in flight across it. Threads of a block never talk through global memory.
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront", "local");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront", "local");
}

#ifdef LANEFUSE_CDNA
template <int mask> DEVICE u32 shuffle_xor_bits(u32 bits) {
  if constexpr (mask < 32) return __builtin_amdgcn_ds_swizzle(bits, mask << 10 | 0x1f);
  return __builtin_amdgcn_ds_bpermute((thread_index() % wave_size ^ mask) * 4, bits);
}
DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }
#else
template <int mask> DEVICE u32 shuffle_xor_bits(u32 bits) {
  constexpr int row_xmask = 0x160;
  if constexpr (mask < 16) return __builtin_amdgcn_update_dpp(0u, bits, row_xmask | mask, 0xf, 0xf, true);
  return __builtin_amdgcn_permlanex16(0u, bits, 0x76543210, 0xfedcba98, false, true);
}
DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w32(condition) != 0; }
#endif

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_rcp(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }

DEVICE u32 low_halves(u32 first, u32 second) { return __builtin_amdgcn_perm(second, first, 0x05040100); }
DEVICE u32 high_halves(u32 first, u32 second) { return __builtin_amdgcn_perm(second, first, 0x07060302); }

// Rounds to the nearest. bf16 has no conversion instruction, so its ties go away from zero: that takes 3 instructions
// for a pair, where ties to even would take 11.
template <class T> DEVICE u32 pack_pair(float first, float second) {
  if constexpr (same<T, f16>) return bits_as<u32>(Vec<f16, 2>{f16(first), f16(second)});
  return high_halves(bits_as<u32>(first) + 0x8000, bits_as<u32>(second) + 0x8000);
}

#if LANEFUSE_RDNA >= 3
template <class T> constexpr bool has_dot2 = same<T, f16> || same<T, bf16>;
#else
template <class T> constexpr bool has_dot2 = same<T, f16>;
#endif

template <class T> DEVICE float dot2(u32 a, u32 b, float sum) {
#if LANEFUSE_RDNA >= 3
  if constexpr (same<T, bf16>)
    return __builtin_amdgcn_fdot2_f32_bf16(bits_as<Vec<short, 2>>(a), bits_as<Vec<short, 2>>(b), sum, false);
#endif
  return __builtin_amdgcn_fdot2(bits_as<Vec<f16, 2>>(a), bits_as<Vec<f16, 2>>(b), sum, false);
}

// `start + min(lane_offset + offset, last)`, where only `lane_offset` differs among the lanes. A scalar base plus a
// lane's 32-bit offset is an addressing mode, so this costs one vector instruction.
DEVICE const char *clamped_address(const char *start, u32 offset, u32 lane_offset, u32 last) {
  offset = offset < last ? offset : last;
  return start + offset + (lane_offset < last - offset ? lane_offset : last - offset);
}

// Tiles reach LDS through registers.
constexpr bool has_async_copy = false;
template <class T> DEVICE void copy_async(T *shared, const void *global, bool present) = delete;
DEVICE void commit_copies() {}
template <int pending> DEVICE void wait_for_copies() {}
