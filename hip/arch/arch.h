// What every kernel is written against: types, the KERNEL macro, and one target's primitives.
//
// A target header supplies:
//   wave_size, thread_index(), uniform(), wave_index(), block_x(), block_y(), block_z()
//   barrier(), wave_barrier(), shuffle_xor_bits<mask>(), any_lane()
//   settle(), keep_order(), afresh(): hints on where to compute what, which change no result
//   fast_exp2(), fast_log2(), fast_rcp(), fast_rsqrt(), fast_sqrt(): within 2 ulp, with denormals flushed
//   has_dot2<T>, dot2<T>(), pack_pair<T>(), low_halves(), high_halves()
//   clamped_address(), has_async_copy, copy_async(), commit_copies(), wait_for_copies<pending>()
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;
using f16 = _Float16;
using bf16 = __bf16;
using f32 = float;
template <class T, int count> using Vec = T __attribute__((ext_vector_type(count)));

template <class A, class B> constexpr bool same = __is_same(A, B);
template <bool condition, class Then, class Else> struct Choice {
  using Type = Then;
};
template <class Then, class Else> struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool condition, class Then, class Else> using Choose = typename Choice<condition, Then, Else>::Type;

#define PRAGMA(text) _Pragma(#text)
#define ROLLED PRAGMA(nounroll)

#ifdef LANEFUSE_SIM
#include "host.h"
#else
#define INLINE __attribute__((always_inline))
#define DEVICE __attribute__((device)) INLINE inline
#define UNROLL_BY(count) PRAGMA(clang loop unroll_count(count))
#define UNROLL PRAGMA(unroll)
#endif

template <class To, class From> DEVICE To bits_as(From value) { return __builtin_bit_cast(To, value); }

#ifdef LANEFUSE_NVIDIA
#include "nvptx.h"
#else
#include "amdgcn.h"
#endif

// A kernel is a struct that derives from this one and adds `Params`, `threads` and `run(params, shared)`.
struct Kernel {
  struct Shared {};
  // How much of the problem one block covers, in the op's own units. The host sizes the grid from it.
  static constexpr int tile[2] = {1, 1};
  // On NVIDIA, registers are limited so that this many blocks fit on one multiprocessor.
  static constexpr int resident_blocks = 1;
};

// The build script compiles each file a second time with LANEFUSE_MANIFEST, to read every kernel's geometry.
#ifdef LANEFUSE_MANIFEST
template <class K> constexpr int shared_bytes = __is_empty(typename K::Shared) ? 0 : sizeof(typename K::Shared);
#define ENTRY_POINT(name, K)                                                                                           \
  static_assert(shared_bytes<K> <= 65536, "a workgroup has 64 KiB of LDS");                                            \
  extern "C" MANIFEST const int manifest_##name[] = {K::threads, shared_bytes<K>, sizeof(K::Params), K::tile[0],       \
                                                     K::tile[1]};
#else
#define ENTRY_POINT(name, K) TARGET_ENTRY_POINT(name, K)
#endif

#define KERNEL(name, ...)                                                                                              \
  using name##_kernel = __VA_ARGS__;                                                                                   \
  ENTRY_POINT(name, name##_kernel)

// Instantiates `Template<T>` as name_bf16, name_f16 and name_f32.
#define KERNEL_FOR_FLOATS(name, Template)                                                                              \
  KERNEL(name##_bf16, Template<bf16>)                                                                                  \
  KERNEL(name##_f16, Template<f16>)                                                                                    \
  KERNEL(name##_f32, Template<f32>)

#include "common.h"
