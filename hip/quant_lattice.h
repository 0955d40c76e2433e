// The types of one and two bits a weight, in which a group is four points of a lattice, with eight codes each. This
// mirrors src/ops/quant/lattice.rs, which says where each type keeps its bits.
#pragma once
#include "arch/integer.h"

enum class Lattice { none, iq2_xxs, iq2_xs, iq2_s, iq1_s, iq1_m };

constexpr u32 each_byte = 0x01010101;

// Moves each of a nibble's bits to the bottom of a byte of its own.
template <class Words> DEVICE Words spread_bits(Words nibble) { return nibble * 0x204081 & each_byte; }

// Negates each byte that has a one in `negative`. No magnitude is zero, so negating one never carries into the next.
DEVICE u32 with_signs(u32 magnitudes, u32 negative) { return (magnitudes ^ ((negative << 8) - negative)) + negative; }

// Adds the eighth sign to seven. It is whichever makes the number of negative weights even.
DEVICE u32 even_signs(u32 seven) { return seven | (__builtin_popcount(seven) & 1) << 7; }

// A group's entries in the planes.
template <Lattice lattice> struct LatticeGroup {
  using enum Lattice;
  static constexpr bool is_ternary = lattice == iq1_s || lattice == iq1_m;
  static constexpr bool halves_differ = lattice == iq2_xs || lattice == iq2_s || lattice == iq1_m;
  using ScalesEntry = Choose<lattice == iq2_xxs, u32, Choose<lattice == iq2_s || lattice == iq1_s, u16, u8>>;

  Vec<u32, lattice == iq2_xs ? 2 : 1> low;
  u32 high, scales;

  // What the block's factor is multiplied by.
  DEVICE float scale(int half) const {
    u32 step = lattice == iq2_xxs ? scales >> 28
               : lattice == iq1_s ? scales >> 12 & 7
               : lattice == iq1_m ? scales >> 3 * half & 7
                                  : scales >> 4 * half & 15;
    return 0.125f + 0.25f * step;
  }

  DEVICE Vec<u32, 2> codes(const u32 *grid, int point) const {
    Vec<u32, 2> found = load_words<2>(grid + 2 * index(point));
    if constexpr (is_ternary) return found | (is_lowered(point) ? 0 : 2 * each_byte);
    u32 negative = signs(point);
    return {with_signs(found.x, spread_bits(negative & 15)), with_signs(found.y, spread_bits(negative >> 4))};
  }

private:
  DEVICE u32 index(int point) const {
    if constexpr (lattice == iq2_xs) return low[point / 2] >> point % 2 * 16 & 511;
    u32 upper = lattice == iq2_s   ? scales >> (8 + 2 * point) & 3
                : lattice == iq1_s ? scales >> 3 * point & 7
                : lattice == iq1_m ? high >> 4 * point & 7
                                   : 0;
    return (low.x >> 8 * point & 255) | upper << 8;
  }

  DEVICE u32 signs(int point) const {
    if constexpr (lattice == iq2_xxs) return even_signs(scales >> 7 * point & 127);
    if constexpr (lattice == iq2_xs) return even_signs(low[point / 2] >> (9 + point % 2 * 16) & 127);
    return high >> 8 * point & 255;
  }

  DEVICE bool is_lowered(int point) const { return lattice == iq1_s ? scales >> 15 & 1 : high >> (4 * point + 3) & 1; }
};
