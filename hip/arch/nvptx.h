// The primitives of NVIDIA's sm_80 and later, which run the same kernels on real hardware.
#pragma once

// This is 0 for NVIDIA's own pipeline. Otherwise the build imitates this generation of RDNA: it does without the
// features that the generation lacks, and so uses the same copies, layout of LDS and tilings.
constexpr int stands_in_for_rdna = LANEFUSE_NVIDIA;

// More than 48 KiB has to be dynamic shared memory; the driver takes its size from the manifest.
extern __attribute__((shared, aligned(128))) u8 dynamic_shared[];

#define MANIFEST __attribute__((device))
#define TARGET_ENTRY_POINT(name, K)                                                                                    \
  extern "C" __attribute__((global, launch_bounds(K::threads, K::resident_blocks))) void name(                         \
      __attribute__((grid_constant)) const K::Params p) {                                                              \
    K::run(p, *reinterpret_cast<K::Shared *>(dynamic_shared));                                                         \
  }

constexpr int wave_size = 32;
constexpr u32 all_lanes = ~0u;

DEVICE int thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE int uniform(int value) { return value; }
DEVICE int wave_index() { return u32(thread_index()) / wave_size; }
DEVICE int block_x() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE int block_y() { return __nvvm_read_ptx_sreg_ctaid_y(); }
DEVICE int block_z() { return __nvvm_read_ptx_sreg_ctaid_z(); }

// ptxas schedules well without hints. Only afresh() is needed, because ptxas spills a value that clang has hoisted out
// of a loop instead of moving it back in.
template <class T> DEVICE void settle(T &) {}
DEVICE void keep_order() {}
template <class T> DEVICE T afresh(T value) {
  if constexpr (sizeof(T) == 4) asm volatile("" : "+r"(value));
  return value;
}

DEVICE void barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __nvvm_bar_warp_sync(all_lanes); }

template <int mask> DEVICE u32 shuffle_xor_bits(u32 bits) {
  return __nvvm_shfl_sync_bfly_i32(all_lanes, bits, mask, wave_size - 1);
}
DEVICE bool any_lane(bool condition) { return __nvvm_vote_any_sync(all_lanes, condition); }

DEVICE float fast_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
DEVICE float fast_log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }
DEVICE float fast_rcp(float x) { return __nvvm_rcp_approx_ftz_f(x); }
DEVICE float fast_rsqrt(float x) { return __nvvm_rsqrt_approx_ftz_f(x); }
DEVICE float fast_sqrt(float x) { return __nvvm_sqrt_approx_ftz_f(x); }

DEVICE u32 low_halves(u32 first, u32 second) { return __nvvm_prmt(first, second, 0x5410); }
DEVICE u32 high_halves(u32 first, u32 second) { return __nvvm_prmt(first, second, 0x7632); }

template <class T> DEVICE u32 pack_pair(float first, float second) {
  if constexpr (same<T, f16>) return bits_as<u32>(__nvvm_ff2f16x2_rn(second, first));
  return bits_as<u32>(__nvvm_ff2bf16x2_rn(second, first));
}

// NVIDIA has no dot2 instruction. Two multiply-adds take its place, so that RDNA 2's kernels can be checked on a GPU.
template <class T> constexpr bool has_dot2 = stands_in_for_rdna == 2 && same<T, f16>;
template <class T> DEVICE float dot2(u32 a, u32 b, float sum) {
  Vec<T, 2> left = bits_as<Vec<T, 2>>(a), right = bits_as<Vec<T, 2>>(b);
  return __builtin_fmaf(float(left.y), float(right.y), __builtin_fmaf(float(left.x), float(right.x), sum));
}

// Here scalar instructions are no cheaper than others, and an addition with a minimum is one instruction.
DEVICE const char *clamped_address(const char *start, u32 offset, u32 lane_offset, u32 last) {
  return start + (lane_offset + offset < last ? lane_offset + offset : last);
}

DEVICE u32 shared_address(const void *pointer) {
  return u32(u64((const __attribute__((address_space(3))) void *)pointer));
}

// Copies 16 bytes, or writes zeros and reads nothing.
constexpr bool has_async_copy = !stands_in_for_rdna;
template <class T> DEVICE void copy_async(T *shared, const void *global, bool present) {
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(u32(present))
               : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}
