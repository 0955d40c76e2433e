// Moves tokens into and out of the paged cache.
//
// Quantisation is ggml's, to the bit. For a block of 32 whose element of largest magnitude is m:
//   q8_0: d = |m| / 127, q = round(x * (1 / d)),                   x' = f16(d) * q
//   q4_0: d = m / -8,    q = min(15, floor(x * (1 / d) + 8.5)),    x' = f16(d) * (q - 8)
#include "kv_cache.h"
#include "rope.h"

DEVICE void store_quants(const CachePlane &plane, i64 piece, Piece scaled) {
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

DEVICE u32 blocks_in_head(const CacheView &cache) { return ceil_div<u32>(cache.head, QUANT_BLOCK); }

// Stores one block of 32 of a head, whose pieces come from piece_at(piece).
template <class PieceAt>
DEVICE void write_block(const CacheView &cache, const CachePlane &plane, u32 slot, int head, int block,
                        PieceAt piece_at) {
  if (slot >= cache.slots) return;
  // A head of floats may end in half a block, whose last piece is then moved more than once.
  Piece values[block_pieces];
  Place places[block_pieces];
  float extreme = 0;
  UNROLL
  for (int i = 0; i < block_pieces; i++) {
    int piece = min(block * block_pieces + i, cache.head / piece_size - 1);
    values[i] = piece_at(piece);
    places[i] = Place(cache, plane, slot, head, piece);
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

// A thread takes one block of 32. Grid y is the head, and z picks keys or values.
struct CacheWrite : Kernel {
  using Params = CacheTransferParams;
  static constexpr int threads = 64;

  static DEVICE void run(const Params &p, Shared &) {
    u32 blocks = blocks_in_head(p.cache), at = u32(block_x()) * threads + thread_index(), token = at / blocks;
    if (token >= p.tokens) return;
    write_block(p.cache, p.cache.planes[block_z()], p.places[token], block_y(), at % blocks,
                [&](int piece) INLINE { return load_piece(p.tensors[block_z()], token, block_y(), piece); });
  }
};

// RoPE and the write in one launch. Grid y picks queries, keys or values. Keys and values pass through LDS, from the
// lanes that rotate them to the threads that each store a block of 32.
template <class T> struct RopeAndWrite : Kernel {
  using Params = RopeAndWriteParams;
  static constexpr int threads = rope_threads, tile[2] = {threads, 1};
  struct Shared {
    alignas(16) T heads[threads * 2 * chunk];
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    const RopeParams &rope = p.parts[block_y()];
    if (block_x() >= rope.query_blocks) return;
    HeadPart<T> part(rope, 0, 1);
    if (block_y() == 0) return part.write(part.start_in(rope.out), part.result());

    u32 slot = p.slots[min(part.token, rope.tokens - 1)], lane = thread_index() & ((1 << rope.head_lanes_log2) - 1);
    T *head = shared.heads + (thread_index() >> rope.head_lanes_log2) * rope.head_size;
    part.write(head, part.result());
    wave_barrier();
    if (part.token < rope.tokens && lane < blocks_in_head(p.cache))
      write_block(p.cache, p.cache.planes[block_y() - 1], slot, part.head, lane,
                  [&](int piece) INLINE { return load_floats<piece_size>(head + piece * piece_size); });
  }
};

// A thread takes one piece, on a grid like that of CacheWrite.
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
KERNEL_FOR_FLOATS(rope_and_cache_write, RopeAndWrite)
KERNEL(kv_cache_read, CacheRead)
