// Turns a file's blocks into planes on the device, for weights that only pass through it. It mirrors `read_group` in
// src/ops/quant/repack.rs.
//
// A thread takes one group. A block may start on any byte, but its neighbours' reads share its lines of the cache. No
// LDS.
#include "quant.h"

using Words = Vec<u32, 8>;

// Packs 32 fields, given as one byte each, into a plane's words.
template <int bits> DEVICE Words plane(Words fields) {
  Words plane = 0;
  UNROLL
  for (int word = 0; word < 8; word++) plane[word % bits] |= fields[word] << word / bits * bits;
  return plane;
}

// The plane of a word whose bit j is weight j's.
DEVICE Words bit_plane(u32 bits) {
  return plane<1>(spread_bits(Words(bits) >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15));
}

DEVICE u32 less_32(u32 low, u32 high) { return (((low & 15) | (high & 3) << 4) - 32) & 0xff; }

struct Block {
  const u8 *start;

  DEVICE u32 byte(u32 at) const { return start[at]; }
  DEVICE u32 half(u32 at) const { return byte(at) | byte(at + 1) << 8; }
  DEVICE u32 word(u32 at) const { return half(at) | half(at + 2) << 16; }

  template <int count> DEVICE Words words(u32 at) const {
    Words words = 0;
    UNROLL
    for (int index = 0; index < count; index++) words[index] = word(at + 4 * index);
    return words;
  }

  // Group i's plane, where several groups share a run of 32 bytes and each has `bits` of every byte.
  template <int bits> DEVICE Words striped(u32 at, u32 i) const {
    return plane<bits>(words<8>(at + i * bits / 8 * group_size) >> i * bits % 8 & ((1u << bits) - 1) * each_byte);
  }

  // Six bits each. The last four groups keep their top bits in the first four's bytes.
  DEVICE u32 scale_and_minimum(u32 i) const {
    if (i < 4) return (byte(4 + i) & 63) | (byte(8 + i) & 63) << 8;
    return (byte(8 + i) & 15) | byte(i) >> 6 << 4 | (byte(8 + i) >> 4 | byte(4 + i) >> 6 << 4) << 8;
  }

  DEVICE Entries group(u32 quant_id, u32 i) const {
    switch (quant_id) {
    case QUANT_Q4_0:
    case QUANT_IQ4_NL:
      return {words<4>(2), 0, half(0), 0};
    case QUANT_Q4_1:
      return {words<4>(4), 0, word(0), 0};
    case QUANT_Q5_0:
      return {words<4>(6), bit_plane(word(2)), half(0), 0};
    case QUANT_Q5_1:
      return {words<4>(8), bit_plane(word(4)), word(0), 0};
    case QUANT_Q8_0:
      return {words<8>(2), 0, half(0), 0};
    case QUANT_MXFP4:
      return {words<4>(1), 0, byte(0), 0};
    case QUANT_Q2_K:
      return {striped<2>(16, i), 0, half(2 * i), word(80)};
    case QUANT_Q3_K: {
      auto scale = [&](u32 j) INLINE { return less_32(byte(96 + j % 8) >> j / 8 * 4, byte(104 + j % 4) >> j / 4 * 2); };
      return {striped<2>(32, i), striped<1>(0, i), scale(2 * i) | scale(2 * i + 1) << 8, half(108)};
    }
    case QUANT_Q4_K:
      return {striped<4>(16, i), 0, scale_and_minimum(i), word(0)};
    case QUANT_Q5_K:
      return {striped<4>(48, i), striped<1>(16, i), scale_and_minimum(i), word(0)};
    case QUANT_Q6_K:
      // Of each four groups, the first shares its bytes with the third.
      return {striped<4>(0, (i & 4) | (i & 1) << 1 | (i & 2) >> 1), striped<2>(128, i), half(192 + 2 * i), half(208)};
    case QUANT_IQ4_XS:
      return {words<4>(8 + 16 * i), 0, less_32(word(4) >> 4 * i, half(2) >> 2 * i), half(0)};
    case QUANT_IQ3_S: {
      u32 scales = (1 + 2 * (word(106) >> 4 * i & 15)) | byte(66 + i) << 8;
      return {words<2>(2 + 8 * i), bit_plane(word(74 + 4 * i)), scales, half(0)};
    }
    case QUANT_IQ3_XXS: {
      u32 rest = word(66 + 4 * i), signs = 0;
      UNROLL
      for (int set = 0; set < 4; set++) signs |= even_signs(rest >> 7 * set & 127) << 8 * set;
      // Two groups' scales share a byte of the plane.
      return {words<2>(2 + 8 * i), bit_plane(signs), rest >> 28 | (byte(69 + 4 * (i | 1)) & 0xf0), half(0)};
    }
    case QUANT_IQ2_XXS:
      return {words<1>(2 + 8 * i), 0, word(6 + 8 * i), half(0)};
    case QUANT_IQ2_XS:
      return {words<2>(2 + 8 * i), 0, byte(66 + i), half(0)};
    case QUANT_IQ2_S:
      return {words<1>(2 + 4 * i), words<1>(34 + 4 * i), byte(74 + i) | byte(66 + i) << 8, half(0)};
    case QUANT_IQ1_S:
      return {words<1>(2 + 4 * i), 0, half(34 + 2 * i), half(0)};
    case QUANT_IQ1_M: {
      // The factor is in the top nibbles of the four half words that hold the steps.
      u32 factor = byte(49) >> 4 | (byte(51) & 0xf0) | byte(53) >> 4 << 8 | byte(55) >> 4 << 12;
      return {words<1>(4 * i), half(32 + 2 * i), half(48 + i / 2 * 2) >> i % 2 * 6 & 63, factor};
    }
    }
    return {};
  }
};

struct Repack : Kernel {
  using Params = RepackParams;
  static constexpr int threads = 256;
  static constexpr int tile[2] = {threads, 1};

  static DEVICE void run(const Params &p, Shared &) {
    u32 index = u32(block_x()) * threads + thread_index(), quant_id = p.planes.quant_id, block_groups = 1;
    if (index >= p.groups) return;
    with_type(quant_id, [&]<class Type>(Type) INLINE { block_groups = Type::block_groups; });
    Entries entries = Block{p.blocks + u64(index / block_groups) * p.block_bytes}.group(quant_id, index % block_groups);
    with_type(quant_id, [&]<class Type>(Type) INLINE { Type::put(p.planes, index, entries); });
  }
};

KERNEL(repack, Repack)
