// Moves tokens into and out of the paged cache. Grid y is the head, and z picks keys or values. No LDS.
//
// Quantisation is ggml's, to the bit. For a block of 32 whose element of largest magnitude is m:
//   q8_0: d = |m| / 127, q = round(x * (1 / d)),                   x' = f16(d) * q
//   q4_0: d = m / -8,    q = min(15, floor(x * (1 / d) + 8.5)),    x' = f16(d) * (q - 8)
#include "kv_cache.h"

// A thread takes one block of 32.
struct CacheWrite : Kernel {
  using Params = CacheTransferParams;
  static constexpr int threads = 64;

  static DEVICE void store_quants(const CachePlane &plane, i64 piece, Piece scaled) {
    u32 *words = static_cast<u32 *>(plane.data);
    if (plane.stored_type == STORED_Q8_0) {
      Vec<i8, piece_size> quants;
      UNROLL
      for (int i = 0; i < piece_size; i++) quants[i] = int(clamp(__builtin_roundf(scaled[i]), -127.0f, 127.0f));
      store_words<2>(words + 2 * piece, bits_as<Vec<u32, 2>>(quants));
    } else {
      u32 word = 0;
      UNROLL
      for (int i = 0; i < piece_size; i++) word |= u32(clamp(scaled[i] + 8.5f, 0.0f, 15.0f)) << (i % 4 * 8 + i / 4 * 4);
      words[piece] = word;
    }
  }

  static DEVICE void run(const Params &p, Shared &) {
    const CachePlane &plane = p.cache.planes[block_z()];
    int pieces = p.cache.head / piece_size, head = block_y();
    u32 blocks = ceil_div(pieces, block_pieces), at = u32(block_x()) * threads + thread_index(), token = at / blocks;
    if (token >= p.tokens) return;
    u32 slot = p.places[token];
    if (slot >= p.cache.slots) return;

    // A head of floats may end in half a block, whose last piece is then moved more than once.
    Piece values[block_pieces];
    Place places[block_pieces];
    float extreme = 0;
    UNROLL
    for (int i = 0; i < block_pieces; i++) {
      int piece = min<int>(at % blocks * block_pieces + i, pieces - 1);
      values[i] = load_piece(p.tensors[block_z()], token, head, piece);
      places[i] = Place(p.cache, plane, slot, head, piece);
      UNROLL
      for (int j = 0; j < piece_size; j++)
        extreme = __builtin_fabsf(values[i][j]) > __builtin_fabsf(extreme) ? values[i][j] : extreme;
    }

    if (!plane.scales) {
      with_floats(plane.data, plane.stored_type, 0, [&](auto *data) INLINE {
        UNROLL
        for (int i = 0; i < block_pieces; i++) store_floats<piece_size>(data + places[i].piece * piece_size, values[i]);
      });
      return;
    }
    float scale = plane.stored_type == STORED_Q8_0 ? __builtin_fabsf(extreme) / 127 : extreme / -8;
    float inverse = scale == 0 ? 0 : 1 / scale;
    static_cast<f16 *>(plane.scales)[places[0].scale] = scale;
    UNROLL
    for (int i = 0; i < block_pieces; i++) store_quants(plane, places[i].piece, values[i] * inverse);
  }
};

// A thread takes one piece.
struct CacheRead : Kernel {
  using Params = CacheTransferParams;
  static constexpr int threads = 256;

  static DEVICE void run(const Params &p, Shared &) {
    const CachePlane &plane = p.cache.planes[block_z()];
    u32 pieces = p.cache.head / piece_size, at = u32(block_x()) * threads + thread_index(), token = at / pieces;
    if (token >= p.tokens) return;
    u32 slot = slot_of(p.cache, p.places, p.first_token + token);
    Place place[1] = {Place(p.cache, plane, slot, block_y(), at % pieces)};
    Piece values[1];
    load_pieces(plane, place, values);
    store_piece(p.tensors[block_z()], token, block_y(), at % pieces, values[0]);
  }
};

KERNEL(kv_cache_write, CacheWrite)
KERNEL(kv_cache_read, CacheRead)
