// Quantised weights, as `QuantMatrix` lays them out: every type is a choice of a few parameters.
//
// A group is 32 neighbours in a row, and its weights are scale * (code - zero) + minimum, with a scale and a minimum
// for each half. Groups are numbered through the matrix, and each part of them has an array of its own, a plane: the
// codes' low bits, their high bits, the scales, and the factors that a block of eight groups shares. So every load is
// aligned, neighbouring lanes read neighbouring bytes, and nothing is padding.
#pragma once
#include "arch/integer.h"
#include "params/quant.h"

constexpr int group_size = 32;
constexpr u32 each_byte = 0x01010101;

// Both mirror their namesakes in src/ops/quant/types.rs.
enum class Codes { plain, book, grid };
enum class Scales { half, half_and_minimum, exponent, byte, byte_and_minimum, two_bytes, nibbles, grid_byte, nibble };

struct Group {
  // A signed byte for each weight.
  Vec<u32, 8> codes;
  Vec<float, 2> scales, minimums;
};

// A plane of `bits` a weight has that many words a group. This is the field of weights 4 * word to 4 * word + 3.
template <int bits> DEVICE u32 field(Vec<u32, bits> plane, int word) {
  return plane[word % bits] >> word / bits * bits & ((1u << bits) - 1) * each_byte;
}

template <Codes codes, int low_bits, int high_bits, int zero_code, Scales scales> struct Format {
  static constexpr int zero = zero_code;
  static constexpr bool halves_differ = scales == Scales::two_bytes || scales == Scales::nibbles;
  static constexpr bool has_minimums =
      scales == Scales::half_and_minimum || scales == Scales::byte_and_minimum || scales == Scales::nibbles;

  template <class T, int count = 1> static DEVICE Vec<T, count> entry(const void *plane, u32 index) {
    return load<count>(static_cast<const T *>(plane) + u64(index) * count);
  }

  static DEVICE void read_codes(const QuantWeights &w, u32 index, Vec<u32, 8> &out) {
    auto low = entry<u32, low_bits>(w.low, index);
    if constexpr (codes == Codes::book) {
      UNROLL
      for (int word = 0; word < 4; word++) {
        Vec<u32, 2> found = look_up_nibbles(low[word], load_words<4>(w.table));
        out[word] = found[0], out[word + 4] = found[1];
      }
    } else if constexpr (codes == Codes::grid) {
      auto signs = entry<u32>(w.high, index);
      u32 ninth_bits = scales == Scales::grid_byte ? entry<u16>(w.scales, index)[0] >> 8 : 0;
      UNROLL
      for (int word = 0; word < 8; word++) {
        u32 point = (low[word / 4] >> word % 4 * 8 & 0xff) | (ninth_bits >> word & 1) << 8;
        // No magnitude is zero, so negating one never carries into the next.
        u32 negative = field<1>(signs, word);
        out[word] = (w.table[point] ^ ((negative << 8) - negative)) + negative;
      }
    } else {
      UNROLL
      for (int word = 0; word < 8; word++) {
        out[word] = field<low_bits>(low, word);
        if constexpr (high_bits > 0)
          out[word] |= field<high_bits>(entry<u32, high_bits>(w.high, index), word) << low_bits;
      }
    }
  }

  static DEVICE void read_scales(const QuantWeights &w, u32 index, Group &out) {
    constexpr int factors = has_minimums ? 2 : 1;
    auto of_group = [&] INLINE { return convert<float>(entry<f16, factors>(w.scales, index)); };
    auto of_block = [&] INLINE { return convert<float>(entry<f16, factors>(w.block_scales, index / 8)); };
    if constexpr (scales == Scales::half) {
      out.scales = of_group()[0];
    } else if constexpr (scales == Scales::half_and_minimum) {
      out.scales = of_group()[0], out.minimums = of_group()[1];
    } else if constexpr (scales == Scales::exponent) {
      u32 exponent = entry<u8>(w.scales, index)[0];
      out.scales = bits_as<float>(exponent < 2 ? 0x200000u << exponent : (exponent - 1) << 23);
    } else if constexpr (scales == Scales::byte) {
      out.scales = of_block()[0] * entry<i8>(w.scales, index)[0];
    } else if constexpr (scales == Scales::byte_and_minimum) {
      Vec<float, 2> both = of_block() * convert<float>(entry<u8, 2>(w.scales, index));
      out.scales = both[0], out.minimums = -both[1];
    } else if constexpr (scales == Scales::two_bytes) {
      out.scales = of_block()[0] * convert<float>(entry<i8, 2>(w.scales, index));
    } else if constexpr (scales == Scales::nibbles) {
      auto pairs = convert<u32>(entry<u8, 2>(w.scales, index));
      out.scales = of_block()[0] * convert<float>(pairs & 15),
      out.minimums = -of_block()[1] * convert<float>(pairs >> 4);
    } else if constexpr (scales == Scales::grid_byte) {
      out.scales = of_block()[0] * (entry<u16>(w.scales, index)[0] & 0xff);
    } else {
      out.scales = of_block()[0] * (0.25f + 0.5f * (entry<u8>(w.scales, index / 2)[0] >> index % 2 * 4 & 15));
    }
  }

  static DEVICE Group read(const QuantWeights &w, u32 index) {
    Group group = {};
    read_codes(w, index, group.codes);
    read_scales(w, index, group);
    return group;
  }
};

// Calls `body` with the type's format. The branch is the same for the whole grid, and lies outside every loop.
template <class Body> DEVICE void with_format(u32 quant_id, Body body) {
  using enum Codes;
  using enum Scales;
  switch (quant_id) {
  case QUANT_Q4_0:
    return body(Format<plain, 4, 0, 8, half>{});
  case QUANT_Q4_1:
    return body(Format<plain, 4, 0, 0, half_and_minimum>{});
  case QUANT_Q5_0:
    return body(Format<plain, 4, 1, 16, half>{});
  case QUANT_Q5_1:
    return body(Format<plain, 4, 1, 0, half_and_minimum>{});
  case QUANT_Q8_0:
    return body(Format<plain, 8, 0, 0, half>{});
  case QUANT_Q2_K:
    return body(Format<plain, 2, 0, 0, nibbles>{});
  case QUANT_Q3_K:
    return body(Format<plain, 2, 1, 4, two_bytes>{});
  case QUANT_Q4_K:
    return body(Format<plain, 4, 0, 0, byte_and_minimum>{});
  case QUANT_Q5_K:
    return body(Format<plain, 4, 1, 0, byte_and_minimum>{});
  case QUANT_Q6_K:
    return body(Format<plain, 4, 2, 32, two_bytes>{});
  case QUANT_IQ3_XXS:
    return body(Format<grid, 2, 1, 0, nibble>{});
  case QUANT_IQ3_S:
    return body(Format<grid, 2, 1, 0, grid_byte>{});
  case QUANT_IQ4_NL:
    return body(Format<book, 4, 0, 0, half>{});
  case QUANT_IQ4_XS:
    return body(Format<book, 4, 0, 0, byte>{});
  case QUANT_MXFP4:
    return body(Format<book, 4, 0, 0, exponent>{});
  }
}

template <int count> DEVICE Vec<float, count> load_from(FloatRows rows, u32 row, u32 column) {
  i64 at = row * rows.stride + column;
  if (rows.float_id == FLOAT_BF16) return load_floats<count>(static_cast<const bf16 *>(rows.start) + at);
  if (rows.float_id == FLOAT_F16) return load_floats<count>(static_cast<const f16 *>(rows.start) + at);
  return load<count>(static_cast<const float *>(rows.start) + at);
}

template <int count> DEVICE void store_to(FloatRows rows, u32 row, u32 column, Vec<float, count> values) {
  i64 at = row * rows.stride + column;
  if (rows.float_id == FLOAT_BF16) return store_floats<count>(static_cast<bf16 *>(rows.start) + at, values);
  if (rows.float_id == FLOAT_F16) return store_floats<count>(static_cast<f16 *>(rows.start) + at, values);
  store<count>(static_cast<float *>(rows.start) + at, values);
}
