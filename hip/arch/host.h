// Builds a kernel for the simulator: amdgcn.h stays as it is, on top of modelled builtins.
#pragma once

// Nothing is forced inline or unrolled, which keeps four families' builds quick.
#define INLINE
#define DEVICE inline
#define UNROLL_BY(count)
#define UNROLL

template <class T> void settle(T &) {}
inline void keep_order() {}
template <class T> T afresh(T value) { return value; }

#define MANIFEST
#define SIM_SYMBOL_(target, name) lanefuse_sim_##target##_##name
#define SIM_SYMBOL(target, name) SIM_SYMBOL_(target, name)
#define TARGET_ENTRY_POINT(name, K)                                                                                    \
  extern "C" void SIM_SYMBOL(LANEFUSE_SIM, name)(const void *params, void *shared) {                                   \
    K::run(*static_cast<const K::Params *>(params), *static_cast<K::Shared *>(shared));                                \
  }

#include "../sim/builtins.h"
