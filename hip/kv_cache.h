// The paged cache's layout, and access to it and to strided heads in any type.
//
// A piece is 8 neighbours in a head: 32 bytes of f32, down to 4 of q4_0. A tile is one head's pieces for one page, and
// tiles lie as [page][head]. A tile of keys is [piece][token] and one of values is [token][piece], so that in attention
// neighbouring lanes read neighbouring pieces. The quantised types' f16 scales lie apart, as [tile][block][token].
#pragma once

#include "arch/arch.h"
#include "params/kv_cache.h"

constexpr int piece_size = PIECE_SIZE, block_pieces = QUANT_BLOCK / piece_size;
using Piece = Vec<float, piece_size>;

// The index of a piece in its plane, counted in pieces, and the index of its scale.
struct Place {
  i64 piece, scale;

  Place() = default;
  DEVICE Place(const CacheView &cache, const CachePlane &plane, u32 slot, int head, int piece_in_head) {
    i64 tile =
        i64(u64(slot / PAGE_TOKENS) * u32(cache.heads * (cache.head / piece_size))) + head * (cache.head / piece_size);
    int token = slot % PAGE_TOKENS;
    piece = tile * PAGE_TOKENS + (token * plane.token_stride + piece_in_head * plane.piece_stride);
    scale = tile * (PAGE_TOKENS / block_pieces) + (u32(piece_in_head) / block_pieces * PAGE_TOKENS + token);
  }
};

// The slot of a sequence's token in its page. A page past the cache's end counts as the last.
DEVICE u32 slot_in(const CacheView &cache, u32 page, u32 token) {
  return min(page, cache.pages - 1) * PAGE_TOKENS + token % PAGE_TOKENS;
}
DEVICE u32 slot_of(const CacheView &cache, const u32 *page_table, u32 token) {
  return slot_in(cache, page_table[token / PAGE_TOKENS], token);
}

// The type is branched on once for all of the pieces, so that their loads are in flight together.
template <int count> DEVICE void load_pieces(const CachePlane &plane, const Place (&at)[count], Piece (&to)[count]) {
  auto floats = [&](const auto *data) INLINE {
    UNROLL
    for (int i = 0; i < count; i++) to[i] = load_floats<piece_size>(data + at[i].piece * piece_size);
  };
  // An unsigned byte becomes a float in one instruction, and taking its offset away again is exact.
  Vec<u32, 2> quants[count];
  float piece_scales[count];
  auto dequantise = [&](float offset) INLINE {
    UNROLL
    for (int i = 0; i < count; i++) {
      settle(quants[i]); // Otherwise the compiler repeats the operations on whole words for each byte.
      UNROLL
      for (int j = 0; j < piece_size; j++)
        to[i][j] = float(quants[i][j / 4] >> j % 4 * 8 & 0xff) * piece_scales[i] - offset * piece_scales[i];
    }
  };
  const f16 *scales = static_cast<const f16 *>(plane.scales);
  const u32 *words = static_cast<const u32 *>(plane.data);
  if (plane.stored_type == STORED_F16) {
    floats(static_cast<const f16 *>(plane.data));
  } else if (plane.stored_type == STORED_BF16) {
    floats(static_cast<const bf16 *>(plane.data));
  } else if (plane.stored_type == STORED_F32) {
    floats(static_cast<const f32 *>(plane.data));
  } else if (plane.stored_type == STORED_Q8_0) {
    UNROLL
    for (int i = 0; i < count; i++) {
      quants[i] = load_words<2>(words + 2 * at[i].piece) ^ 0x80808080;
      piece_scales[i] = scales[at[i].scale];
    }
    dequantise(128);
  } else {
    UNROLL
    for (int i = 0; i < count; i++) {
      // A word's low nibbles are the first four elements, and its high nibbles the rest.
      u32 word = words[at[i].piece];
      quants[i] = Vec<u32, 2>{word, word >> 4} & 0x0f0f0f0f;
      piece_scales[i] = scales[at[i].scale];
    }
    dequantise(8);
  }
}

// Calls `use` with a pointer of the right type to element `index` of float data.
template <class Use> DEVICE void with_floats(void *data, int stored_type, i64 index, Use use) {
  if (stored_type == STORED_F16)
    use(static_cast<f16 *>(data) + index);
  else if (stored_type == STORED_BF16)
    use(static_cast<bf16 *>(data) + index);
  else
    use(static_cast<f32 *>(data) + index);
}

template <class Use> DEVICE void with_element(const FloatHeads &view, u32 token, int head, int column, Use use) {
  with_floats(view.data, view.stored_type, token * view.token_stride + head * view.head_stride + column, use);
}

DEVICE Piece load_piece(const FloatHeads &view, u32 token, int head, int piece) {
  Piece values;
  with_element(view, token, head, piece * piece_size, [&](const auto *from) INLINE {
    if (view.aligned) {
      values = load_floats<piece_size>(from);
    } else {
      UNROLL
      for (int i = 0; i < piece_size; i++) values[i] = from[i];
    }
  });
  return values;
}

DEVICE void store_piece(const FloatHeads &view, u32 token, int head, int piece, Piece values) {
  with_element(view, token, head, piece * piece_size, [&](auto *to) INLINE {
    if (view.aligned) return store_floats<piece_size>(to, values);
    keep_branch();
    UNROLL
    for (int i = 0; i < piece_size; i++) to[i] = values[i];
  });
}
