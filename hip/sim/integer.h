// The AMD builtins for dot products of bytes, modelled on the host. A family has only the one that its hardware has.
#pragma once

inline int dot_of_bytes(bool a_is_signed, u32 a, bool b_is_signed, u32 b, int sum, bool saturates) {
  if (saturates) sim::fault("a saturating dot product is not modelled");
  for (int byte = 0; byte < 4; byte++, a >>= 8, b >>= 8)
    sum += (a_is_signed ? i8(a) : u8(a)) * (b_is_signed ? i8(b) : u8(b));
  return sum;
}

#if LANEFUSE_RDNA >= 3
inline int __builtin_amdgcn_sudot4(bool a_is_signed, int a, bool b_is_signed, int b, int sum, bool saturates) {
  return dot_of_bytes(a_is_signed, a, b_is_signed, b, sum, saturates);
}
#else
inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool saturates) {
  return dot_of_bytes(true, a, true, b, sum, saturates);
}
#endif
