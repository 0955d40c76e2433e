// Decode attention on the matrix unit: see decode_attention.hip for the maths and the splits.
//
// Each step copies up to 16 KiB of keys and as many of values through registers into LDS, while the step before it is
// multiplied. A wave takes 16 rows. If there are more waves than that needs, those with the same rows divide the
// values' columns among them. They all compute the same scores, which costs less than exchanging them, because with so
// few rows the kernel is bound by memory.
//
// Each softmax weight is multiplied in two parts, its leading bits and the remainder, so that the unit's 16-bit
// operands lose none of its precision.
#include "decode_attention/problem.h"
#include "tiles/register.h"

// Pieces of a cache that holds the unit's own type.
struct PlainPieces {
  using Held = Vec<u32, 4>;

  static DEVICE Held fetch(const CachePlane &plane, Place at) {
    return load_words<4>(static_cast<const Held *>(plane.data) + at.piece);
  }
  static DEVICE Vec<u32, 4> unpack(const CachePlane &, Held held, bool) { return held; }
};

// Pieces of q8_0 or q4_0, which become f16. Eight bytes are one piece or two, and are loaded without a branch on the
// type, since at the end of such a branch the compiler would wait for them.
struct QuantisedPieces {
  struct Held {
    Vec<u32, 2> codes;
    f16 scale;
  };

  static DEVICE Held fetch(const CachePlane &plane, Place at) {
    return {load_words<2>(static_cast<const u64 *>(plane.data) + (at.piece >> (plane.stored_type == STORED_Q4_0))),
            static_cast<const f16 *>(plane.scales)[at.scale]};
  }

  static DEVICE Vec<u32, 4> unpack(const CachePlane &plane, Held held, bool is_odd) {
    bool has_bytes = plane.stored_type == STORED_Q8_0;
    u32 nibbles = is_odd ? held.codes.y : held.codes.x;
    Vec<u32, 2> codes = has_bytes ? held.codes ^ 0x80808080 : Vec<u32, 2>{nibbles, nibbles >> 4} & 0x0f0f0f0f;
    // Putting a code in the low bits of the f16 1024 gives 1024 + code, and subtracting the offset from that is exact.
    auto biased = bits_as<Vec<f16, 8>>(convert<u16>(bits_as<Vec<u8, 8>>(codes)) | 0x6400);
    return bits_as<Vec<u32, 4>>((biased - f16(has_bytes ? 1024 + 128 : 1024 + 8)) * held.scale);
  }
};

template <class Unit, class Pieces, int head, int rows> struct DecodeAttentionMma : Kernel {
  using Params = DecodeAttentionParams;
  using T = typename Unit::Input;
  static constexpr int waves = has_little_lds && head > 64 ? 8 : 4, threads = waves * wave_size, resident_blocks = 2;
  static constexpr int step = min(64, 8192 / head), pieces = head / piece_size, tile[2] = {rows, step};
  static constexpr int parts = waves / (rows / fragment), columns = head / parts, per_thread = step * pieces / threads;
  // Keeps the smallest weights that matter above the subnormals of f16.
  static constexpr float weight_scale = 0x1p14f;

  using Block = DecodeBlock<rows, step>;
  using Scores = RegisterTile<Unit, fragment, step>;
  using KeyTile = SharedTile<Unit, step, head>;
  using ValueTile = SharedTile<Unit, head, step, Order::depth_major>;
  using QueryTile = SharedTile<Unit, rows, head>;
  struct Shared {
    union {
      struct {
        QueryTile queries;
        KeyTile keys;
        ValueTile values;
      };
      Drain<min(columns, 64)> drains[waves];
    };
    float query_scales[rows];
  };

  // A thread takes several pieces of one key, and one piece of several neighbouring values, so neighbouring lanes read
  // neighbouring memory. Past the end of a smaller head it reads the last piece again, which the queries multiply by
  // zeros.
  struct Copy {
    typename Pieces::Held keys[per_thread], values[per_thread];
    // Looked up a step ahead of the loads that need them.
    u32 key_page, value_page;
    bool key_is_odd;

    static DEVICE int key_token() { return u32(thread_index()) % step; }
    static DEVICE int key_piece(int i) { return u32(thread_index()) / step + i * (threads / step); }
    static DEVICE int value_token(int i) { return u32(thread_index()) / pieces * per_thread + i; }
    static DEVICE int value_piece() { return u32(thread_index()) % pieces; }

    DEVICE void look_up(const Block &block, int first) {
      key_page = block.page_table[u32(block.loadable(first + key_token())) / PAGE_TOKENS];
      value_page = block.page_table[u32(block.loadable(first + value_token(0))) / PAGE_TOKENS];
    }

    DEVICE void fetch(const CacheView &cache, const Block &block, int first) {
      auto piece_of = [&](const CachePlane &plane, u32 page, int token, int piece) INLINE {
        u32 slot = slot_in(cache, page, block.loadable(first + token));
        return Pieces::fetch(plane,
                             Place(cache, plane, slot, block_y(), min(piece, afresh(cache.head) / piece_size - 1)));
      };
      UNROLL
      for (int i = 0; i < per_thread; i++) keys[i] = piece_of(cache.planes[0], key_page, key_token(), key_piece(i));
      UNROLL
      for (int i = 0; i < per_thread; i++)
        values[i] = piece_of(cache.planes[1], value_page, value_token(i), value_piece());
      key_is_odd = block.loadable(first + key_token()) % 2;
      look_up(block, first + step);
      keep_order();
    }

    DEVICE void land(const CacheView &cache, Shared &shared) const {
      UNROLL
      for (int i = 0; i < per_thread; i++)
        shared.keys.put(KeyTile::offset(0, 0, key_token(), key_piece(i) * piece_size),
                        Pieces::unpack(cache.planes[0], keys[i], key_is_odd));
      Vec<u32, 4> words[per_thread];
      UNROLL
      for (int i = 0; i < per_thread; i++) words[i] = Pieces::unpack(cache.planes[1], values[i], value_piece() % 2);
      int start = ValueTile::offset(0, 0, value_piece() * piece_size, value_token(0));
      UNROLL
      for (int column = 0; column < piece_size; column++)
        shared.values.put(start + column * ValueTile::pitch, column_of(words, column));
    }
  };

  // Up to 16 lanes take a row. Scaled by a power of two to a largest element near 2^14, a row of bf16 fits f16.
  static DEVICE void load_queries(const Params &p, const Block &block, Shared &shared) {
    constexpr int lanes = min(16, pieces), count = pieces / lanes;
    ROLLED
    for (int row = thread_index() / lanes; row < rows; row += threads / lanes) {
      auto piece = [](int i) INLINE { return i * lanes + thread_index() % lanes; };
      Piece values[count];
      float largest = 0x1p-100f;
      UNROLL
      for (int i = 0; i < count; i++) {
        values[i] = 0;
        if (piece(i) * piece_size < p.cache.head)
          values[i] = load_piece(p.queries, block.token(row), block.head(row), piece(i));
        largest = max(largest, __builtin_reduce_max(__builtin_elementwise_abs(values[i])));
      }
      int exponent = same<T, f16> ? (bits_as<int>(reduce_lanes<1, lanes>(largest, Max{})) >> 23) - (127 + 14) : 0;
      UNROLL
      for (int i = 0; i < count; i++)
        shared.queries.put(QueryTile::offset(0, 0, row, piece(i) * piece_size),
                           packed<T>(values[i] * __builtin_ldexpf(1, -exponent)));
      if (thread_index() % lanes == 0) shared.query_scales[row] = __builtin_ldexpf(1, exponent);
    }
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    Block block(p);
    if (block.live_rows <= 0) return;
    Copy copy = {};
    if (block.begin < block.end) {
      copy.look_up(block, block.first_step);
      copy.fetch(p.cache, block, block.first_step);
    }
    load_queries(p, block, shared);
    barrier();

    constexpr int lane_rows = Scores::lane_rows;
    int wave_row = wave_index() / parts * fragment, wave_column = wave_index() % parts * columns, positions[lane_rows];
    float query_scales[lane_rows], largest[lane_rows], totals[lane_rows] = {};
    UNROLL
    for (int i = 0; i < lane_rows; i++) {
      positions[i] = block.position(wave_row + Scores::row(i)), largest[i] = -__FLT_MAX__;
      query_scales[i] = shared.query_scales[wave_row + Scores::row(i)];
    }
    RegisterTile<Unit, fragment, columns> out;
    ROLLED
    for (int first = block.first_step; first < block.end; first += step) {
      copy.land(p.cache, shared);
      copy.fetch(p.cache, block, first + step);
      barrier();
      Scores weights;
      weights.template add_product<head>([&](int, int k) INLINE { return shared.queries.left(wave_row, k); },
                                         [&](int j, int k) INLINE { return shared.keys.right(j, k); }, []() INLINE {});
      weights.update([&](int i, int, float product) INLINE { return product * query_scales[i] * p.scale; });
      if (p.soft_cap != 0) {
        keep_branch();
        weights.update([&](int, int, float score) INLINE { return block.capped(score); });
      }
      weights.update([&](int i, int j, float score)
                         INLINE { return block.sees(positions[i], first + Scores::column(j)) ? score : -infinity; });

      float factors[lane_rows];
      UNROLL
      for (int i = 0; i < lane_rows; i++) {
        float before = largest[i];
        UNROLL
        for (int j = 0; j < Scores::lane_columns; j++) largest[i] = max(largest[i], weights.get(i, j));
        largest[i] = Unit::reduce_row(largest[i], Max{});
        factors[i] = fast_exp(before - largest[i]), totals[i] *= factors[i];
      }
      out.update([&](int i, int, float sum) INLINE { return sum * factors[i]; });
      weights.update([&](int i, int, float score) INLINE {
        float weight = fast_exp(score - largest[i]) * weight_scale;
        totals[i] += weight;
        return weight;
      });
      UNROLL
      for (int k = 0; k < Scores::across; k++) {
        using Sums = typename Unit::Sums;
        Sums whole = weights.fragments[0][k];
        Sums cut = bits_as<Sums>(bits_as<Vec<u32, sizeof(Sums) / 4>>(whole) & (same<T, f16> ? 0xffffe000 : 0xffff0000));
        auto leading = Unit::to_left(cut), remainder = Unit::to_left(whole - cut);
        UNROLL
        for (int j = 0; j < columns / fragment; j++) {
          auto values = shared.values.right(wave_column + j * fragment, k * fragment);
          Unit::multiply(out.fragments[0][j], leading, values), Unit::multiply(out.fragments[0][j], remainder, values);
          if (j % 2) keep_order();
        }
      }
      barrier();
    }

    UNROLL
    for (int i = 0; i < lane_rows; i++) {
      int row = wave_row + Scores::row(i);
      totals[i] = Unit::reduce_row(totals[i], Sum{});
      if (row < block.live_rows && wave_column == 0 && Scores::column(0) == 0)
        block.write_statistics(row, largest[i], totals[i] / weight_scale);
      totals[i] += sink_weight(p.sinks, block.head(row), largest[i]) * weight_scale;
    }
    out.update([&](int i, int, float sum)
                   INLINE { return sum * (p.results.sums ? 1 / weight_scale : fast_rcp(totals[i])); });
    shared.drains[wave_index()](out, [&](int row, int column, Piece sums) INLINE {
      if (wave_row + row < block.live_rows && wave_column + column < p.cache.head)
        block.write_sums(wave_row + row, (wave_column + column) / piece_size, sums);
    });
  }
};

#define VARIANTS(head, rows)                                                                                           \
  MMA_KERNEL(decode_attention_mma_bf16_##head##_x##rows,                                                               \
             DecodeAttentionMma<RadeonLike<MatrixUnit<bf16>>, PlainPieces, head, rows>)                                \
  MMA_KERNEL(decode_attention_mma_f16_##head##_x##rows,                                                                \
             DecodeAttentionMma<RadeonLike<MatrixUnit<f16>>, PlainPieces, head, rows>)                                 \
  MMA_KERNEL(decode_attention_mma_quantised_##head##_x##rows,                                                          \
             DecodeAttentionMma<RadeonLike<MatrixUnit<f16>>, QuantisedPieces, head, rows>)

VARIANTS(64, 16)
VARIANTS(128, 16)
VARIANTS(128, 64)
VARIANTS(256, 16)
VARIANTS(256, 32)
VARIANTS(512, 16)
