// Quantised weights, as `QuantMatrix` lays them out: every type is a choice of a few parameters.
//
// A group is 32 neighbours in a row, and its weights are scale * (code - zero) + minimum, with a scale and a minimum
// for each half. Groups are numbered consecutively through the matrix. Each part of a group is stored in an array of
// its own, called a plane: the codes' low bits, their high bits, the scales, and the factors that a block of eight
// groups shares. So every load is aligned, neighbouring lanes read neighbouring bytes, and nothing is padding.
#pragma once
#include "arch/integer.h"
#include "params/quant.h"
#include "quant_lattice.h"

constexpr int group_size = GROUP_SIZE;

// These three mirror their namesakes in src/ops/quant/types.rs.
enum class Codes { plain, book, grid, points };
enum class Scales {
  half,
  half_and_minimum,
  exponent,
  byte,
  byte_and_minimum,
  two_bytes,
  nibbles,
  grid_byte,
  nibble,
  eighths
};
struct Format {
  Codes codes = Codes::plain;
  int low_bits, high_bits = 0, zero = 0;
  Scales scales;
  // For codes that are `points`, whose scales are `eighths`.
  Lattice lattice = Lattice::none;
};

struct Group {
  // A signed byte for each weight.
  Vec<u32, 8> codes;
  Vec<float, 2> scales, minimums;
};

// A plane of `bits` a weight has that many words a group. This is the field of weights 4 * word to 4 * word + 3.
template <int bits> DEVICE u32 field(Vec<u32, bits> plane, int word) {
  return plane[word % bits] >> word / bits * bits & ((1u << bits) - 1) * each_byte;
}

template <class T, int count = 1> DEVICE Vec<T, count> entry(const void *plane, u32 index) {
  return load<count>(static_cast<const T *>(plane) + u64(index) * count);
}

template <int count, class T> DEVICE void set_entry(const void *plane, u32 index, Vec<T, count> value) {
  store<count>(static_cast<T *>(const_cast<void *>(plane)) + u64(index) * count, value);
}

// A group's entry in each plane, whatever its type.
struct Entries {
  Vec<u32, 8> low, high;
  u32 scales, block_scales;
};

template <int count> DEVICE Vec<u32, count> first_words(Vec<u32, 8> words) {
  Vec<u32, count> first;
  UNROLL
  for (int word = 0; word < count; word++) first[word] = words[word];
  return first;
}

// A type's grid, or its code book, which is small enough to stay in registers. Every matrix has 16 readable bytes at
// `table`, even if its type has no table.
struct CodeTable {
  const u32 *grid;
  Vec<u32, 4> book;

  DEVICE explicit CodeTable(const QuantWeights &w) : grid(w.table), book(load_words<4>(w.table)) {}
};

// The aligned words of each plane that hold a group of any type, and perhaps some neighbours. They are loaded without a
// branch on the type, since at the end of such a branch the compiler would wait for them.
struct GroupWords {
  Vec<u32, 4> low, high;
  u32 scales, block_scales, index;

  DEVICE void fetch(const QuantWeights &w, u32 group) {
    auto around = [&](const PlaneWords &plane)
                      INLINE { return plane.start + u64(group >> plane.shift) * plane.stride; };
    low = load_words<4>(around(w.words[0])), high = load_words<4>(around(w.words[1]));
    scales = load_words<1>(around(w.words[2])).x, block_scales = load_words<1>(around(w.words[3])).x;
    index = group;
  }

  // Picks the `count` words that belong to this group out of the four that were loaded.
  template <int count> DEVICE Vec<u32, count> own(Vec<u32, 4> words) const {
    if constexpr (count == 4) return words;
    if constexpr (count == 2) return index % 2 ? words.hi : words.lo;
    if constexpr (count == 1) {
      Vec<u32, 2> pair = index & 2 ? words.hi : words.lo;
      return index % 2 ? pair.y : pair.x;
    }
  }

  // The same for a group that has half a word.
  DEVICE u32 own_half(Vec<u32, 4> words) const {
    Vec<u32, 2> pair = index & 4 ? words.hi : words.lo;
    return (index & 2 ? pair.y : pair.x) >> index % 2 * 16 & 0xffff;
  }
};

// A group as it is stored. Loading is apart from unpacking, so that a kernel can have several groups in flight.
template <Format format> class Packed {
  static constexpr Codes codes = format.codes;
  static constexpr Scales kind = format.scales;
  static constexpr int low_bits = format.low_bits, high_bits = format.high_bits;
  using Points = LatticeGroup<format.lattice>;
  // Its high plane has half a bit for each weight.
  static constexpr bool has_half_word = format.lattice == Lattice::iq1_m;

public:
  static constexpr int zero = format.zero;
  static constexpr bool has_points = codes == Codes::points;
  static constexpr bool has_signed_codes = (codes != Codes::plain && !Points::is_ternary) || low_bits == 8;
  static constexpr bool halves_differ = kind == Scales::two_bytes || kind == Scales::nibbles || Points::halves_differ;
  static constexpr bool has_minimums =
      kind == Scales::half_and_minimum || kind == Scales::byte_and_minimum || kind == Scales::nibbles;
  static constexpr int block_groups =
      kind == Scales::half || kind == Scales::half_and_minimum || kind == Scales::exponent ? 1 : 8;

  DEVICE void fetch(const QuantWeights &w, u32 index) {
    using enum Scales;
    low = entry<u32, low_bits>(w.low, index);
    if constexpr (high_bits > 0) high = entry<u32, high_bits>(w.high, index);
    if constexpr (has_half_word) high = entry<u16>(w.high, index).x;
    scales = kind == nibble ? entry<u8>(w.scales, index / 2).x >> index % 2 * 4 : entry<Entry>(w.scales, index).x;
    if constexpr (block_groups > 1) block_scales = entry<BlockEntry>(w.block_scales, index / 8).x;
  }

  DEVICE void take_from(const GroupWords &words) {
    if constexpr (low_bits == 8)
      low.lo = words.low, low.hi = words.high;
    else
      low = words.own<low_bits>(words.low);
    if constexpr (high_bits > 0) high = words.own<high_bits>(words.high);
    if constexpr (has_half_word) high = words.own_half(words.high);
    constexpr u32 scale_bits = kind == Scales::nibble ? 4 : 8 * sizeof(Entry);
    scales = words.scales >> words.index * scale_bits % 32 & ~0u >> (32 - scale_bits);
    if constexpr (block_groups > 1)
      block_scales = BlockEntry(words.block_scales >> words.index / 8 * 8 * sizeof(BlockEntry) % 32);
  }

  // Where groups share an entry, the first writes it.
  static DEVICE void put(const QuantWeights &w, u32 index, const Entries &entries) {
    set_entry<low_bits, u32>(w.low, index, first_words<low_bits>(entries.low));
    if constexpr (high_bits > 0) set_entry<high_bits, u32>(w.high, index, first_words<high_bits>(entries.high));
    if constexpr (has_half_word) set_entry<1, u16>(w.high, index, u16(entries.high[0]));
    if constexpr (kind != Scales::nibble)
      set_entry<1, Entry>(w.scales, index, Entry(entries.scales));
    else if (index % 2 == 0)
      set_entry<1, u8>(w.scales, index / 2, u8(entries.scales));
    if (block_groups > 1 && index % 8 == 0)
      set_entry<1, BlockEntry>(w.block_scales, index / 8, BlockEntry(entries.block_scales));
  }

  DEVICE Group unpack(const CodeTable &table) const {
    Group group = {unpack_codes(table), 0, 0};
    unpack_scales(group);
    return group;
  }

private:
  using Entry = Choose<
      kind == Scales::eighths, typename Points::ScalesEntry,
      Choose<kind == Scales::half_and_minimum, u32, Choose<kind == Scales::exponent || kind == Scales::byte, u8, u16>>>;
  using BlockEntry = Choose<has_minimums, u32, u16>;

  Vec<u32, low_bits> low;
  Vec<u32, high_bits ? high_bits : 1> high;
  u32 scales, block_scales = 0;

  DEVICE Points points() const { return {low, high.x, scales}; }

  DEVICE Vec<u32, 8> unpack_codes(const CodeTable &table) const {
    Vec<u32, 8> out;
    UNROLL
    for (int word = 0; word < 8; word++) {
      if constexpr (codes == Codes::book) {
        out[word] = look_up_nibbles(low[word % 4], table.book)[word / 4];
      } else if constexpr (codes == Codes::grid) {
        u32 point = (low[word / 4] >> word % 4 * 8 & 0xff) | (scales >> word & 0x100);
        out[word] = with_signs(table.grid[point], field<1>(high, word));
      } else if constexpr (codes == Codes::points) {
        out[word] = points().codes(table.grid, word / 2)[word % 2];
      } else {
        out[word] = field<low_bits>(low, word);
        if constexpr (high_bits > 0) out[word] |= field<high_bits>(high, word) << low_bits;
      }
    }
    return out;
  }

  DEVICE void unpack_scales(Group &out) const {
    using enum Scales;
    auto halves = convert<float>(bits_as<Vec<f16, 2>>(scales)),
         block = convert<float>(bits_as<Vec<f16, 2>>(block_scales));
    auto bytes = convert<u32>(bits_as<Vec<u8, 4>>(scales).lo);
    auto signed_bytes = convert<float>(bits_as<Vec<i8, 4>>(scales).lo);
    switch (kind) {
    case half:
      out.scales = halves.x;
      break;
    case half_and_minimum:
      out.scales = halves.x, out.minimums = halves.y;
      break;
    case exponent:
      out.scales = bits_as<float>(scales < 2 ? 0x200000u << scales : (scales - 1) << 23);
      break;
    case byte:
    case grid_byte:
      out.scales = block.x * signed_bytes.x;
      break;
    case byte_and_minimum:
      out.scales = block.x * bytes.x, out.minimums = -block.y * bytes.y;
      break;
    case two_bytes:
      out.scales = block.x * signed_bytes;
      break;
    case nibbles:
      out.scales = block.x * convert<float>(bytes & 15), out.minimums = -block.y * convert<float>(bytes >> 4);
      break;
    case nibble:
      out.scales = block.x * (0.25f + 0.5f * (scales & 15));
      break;
    case eighths:
      if constexpr (kind == eighths) out.scales = block.x * Vec<float, 2>{points().scale(0), points().scale(1)};
      break;
    }
  }
};

// Calls `body` with a blank group of the type. The branch is the same for the whole grid.
template <class Body> DEVICE void with_type(u32 quant_id, Body body) {
  using enum Codes;
  using enum Lattice;
  using enum Scales;
  switch (quant_id) {
  case QUANT_Q4_0:
    return body(Packed<Format{.low_bits = 4, .zero = 8, .scales = half}>{});
  case QUANT_Q4_1:
    return body(Packed<Format{.low_bits = 4, .scales = half_and_minimum}>{});
  case QUANT_Q5_0:
    return body(Packed<Format{.low_bits = 4, .high_bits = 1, .zero = 16, .scales = half}>{});
  case QUANT_Q5_1:
    return body(Packed<Format{.low_bits = 4, .high_bits = 1, .scales = half_and_minimum}>{});
  case QUANT_Q8_0:
    return body(Packed<Format{.low_bits = 8, .scales = half}>{});
  case QUANT_Q2_K:
    return body(Packed<Format{.low_bits = 2, .scales = nibbles}>{});
  case QUANT_Q3_K:
    return body(Packed<Format{.low_bits = 2, .high_bits = 1, .zero = 4, .scales = two_bytes}>{});
  case QUANT_Q4_K:
    return body(Packed<Format{.low_bits = 4, .scales = byte_and_minimum}>{});
  case QUANT_Q5_K:
    return body(Packed<Format{.low_bits = 4, .high_bits = 1, .scales = byte_and_minimum}>{});
  case QUANT_Q6_K:
    return body(Packed<Format{.low_bits = 4, .high_bits = 2, .zero = 32, .scales = two_bytes}>{});
  case QUANT_IQ3_XXS:
    return body(Packed<Format{.codes = grid, .low_bits = 2, .high_bits = 1, .scales = nibble}>{});
  case QUANT_IQ3_S:
    return body(Packed<Format{.codes = grid, .low_bits = 2, .high_bits = 1, .scales = grid_byte}>{});
  case QUANT_IQ4_NL:
    return body(Packed<Format{.codes = book, .low_bits = 4, .scales = half}>{});
  case QUANT_IQ4_XS:
    return body(Packed<Format{.codes = book, .low_bits = 4, .scales = byte}>{});
  case QUANT_MXFP4:
    return body(Packed<Format{.codes = book, .low_bits = 4, .scales = exponent}>{});
  case QUANT_IQ2_XXS:
    return body(Packed<Format{.codes = points, .low_bits = 1, .scales = eighths, .lattice = iq2_xxs}>{});
  case QUANT_IQ2_XS:
    return body(Packed<Format{.codes = points, .low_bits = 2, .scales = eighths, .lattice = iq2_xs}>{});
  case QUANT_IQ2_S:
    return body(Packed<Format{.codes = points, .low_bits = 1, .high_bits = 1, .scales = eighths, .lattice = iq2_s}>{});
  case QUANT_IQ1_S:
    return body(Packed<Format{.codes = points, .low_bits = 1, .zero = 9, .scales = eighths, .lattice = iq1_s}>{});
  case QUANT_IQ1_M:
    return body(Packed<Format{.codes = points, .low_bits = 1, .zero = 9, .scales = eighths, .lattice = iq1_m}>{});
  }
}

// Calls `use` with a value of the type.
template <class Use> DEVICE auto with_float_type(u32 float_id, Use use) {
  if (float_id == FLOAT_BF16) return use(bf16{});
  if (float_id == FLOAT_F16) return use(f16{});
  return use(float{});
}

// Calls `use` with a pointer of the right type to the first row.
template <class Use> DEVICE auto with_floats(FloatRows rows, Use use) {
  return with_float_type(rows.float_id, [&]<class T>(T) INLINE { return use(static_cast<T *>(rows.start)); });
}

template <int count> DEVICE Vec<float, count> load_from(FloatRows rows, u32 row, u32 column) {
  i64 at = row * rows.stride + column;
  return with_floats(rows, [&](auto *start) INLINE { return load_floats<count>(start + at); });
}

template <int count> DEVICE void store_to(FloatRows rows, u32 row, u32 column, Vec<float, count> values) {
  i64 at = row * rows.stride + column;
  with_floats(rows, [&](auto *start) INLINE { store_floats<count>(start + at, values); });
}
