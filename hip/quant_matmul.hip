// out = epilogue(input @ weights'), or input @ weights, for quantised weights that are rounded to the input's type on
// their way into LDS. The rest is the float matmul: a block owns a tile of the output, and walks k.
//
// A thread dequantises whole groups, at about four vector instructions a weight. On RDNA those stall the matrix unit,
// so the taller a tile, the more rows share their cost.
#include "matmul/quantised.h"

template <class Unit, Order order, MatmulTiling tiling>
struct QuantMatmul : QuantMatmulKernel<tiling, order == Order::depth_major> {
  using Base = QuantMatmulKernel<tiling, order == Order::depth_major>;
  using Params = QuantMatmulParams;
  using Part = typename Base::Part;
  using T = typename Unit::Input;
  using Stored = typename Unit::Stored;

  // To transpose, a thread takes the same group of two rows, and stores their weights in pairs.
  static constexpr bool transposes = order == Order::depth_major;
  static constexpr int stored_rows = transposes ? tiling.depth : tiling.columns;
  static constexpr int stored_columns = transposes ? tiling.columns : tiling.depth,
                       row_groups = stored_columns / group_size;
  using ThreadMap = typename Base::template ThreadMap<stored_rows, row_groups, transposes ? 2 : 1>;

  // The weights' tile is cut into panels of up to two groups. Each starts a little further along the banks than the one
  // before, so that the lanes which read one row of the weights store to different banks.
  static constexpr int panel_width = min(stored_columns, 2 * group_size), skew = 128 / row_groups;
  using PanelTile =
      SharedTile<Unit, transposes ? panel_width : tiling.columns, transposes ? tiling.depth : panel_width, order>;
  struct Panel : PanelTile {
    u8 unused[row_groups > 2 ? (128 + skew - sizeof(PanelTile) % 128) % 128 : 0];
  };

  using InputTile = SharedTile<Unit, tiling.rows, tiling.depth>;
  struct Stage {
    InputTile input;
    Panel panels[stored_columns / panel_width];

    DEVICE typename Unit::Right weights(int column, int k) const {
      if constexpr (transposes) {
        // A wave starts a panel, or lies within one.
        u32 first = Base::wave_column();
        return panels[first / panel_width + column / panel_width].right(first % panel_width + column % panel_width, k);
      }
      return panels[k / panel_width].right(Base::wave_column() + column, k % panel_width);
    }
  };
  union Shared {
    Stage ring[tiling.stages];
    typename Base::Drains drains;
  };

  // Makes the codes unsigned, so that a weight is one conversion and one multiply-add. The product with `zero`, a power
  // of two or IQ1's 9, is exact, so the weight is rounded only once.
  template <class Type> static DEVICE Group with_unsigned_codes(Group group) {
    constexpr int zero = Type::has_signed_codes ? 128 : Type::zero;
    if (Type::has_signed_codes) group.codes ^= 0x80 * each_byte;
    if (zero != 0) group.minimums = -zero * group.scales;
    return group;
  }

  static DEVICE float weight(const Group &group, int at) {
    return __builtin_fmaf(byte_as_float(group.codes[at / 4], at % 4), group.scales[at / 16], group.minimums[at / 16]);
  }

  // Two weights as LDS holds them.
  static DEVICE auto pair(float first, float second) {
    if constexpr (same<T, float>)
      return bits_as<Vec<u32, 2>>(Vec<float, 2>{first, second});
    else if constexpr (same<T, Stored>)
      return Vec<u32, 1>(pack_pair<T>(first, second));
    else
      return bits_as<Vec<u32, 2>>(convert<float>(bits_as<Vec<T, 2>>(pack_pair<T>(first, second))));
  }

  static DEVICE void land_along(PanelTile &tile, const Group &group, u32 row) {
    constexpr int pair_words = sizeof(Stored) / 2;
    UNROLL
    for (int first = 0; first < group_size; first += PanelTile::chunk) {
      Vec<u32, 4> words;
      UNROLL
      for (int word = 0; word < 4; word++) {
        int at = first + word / pair_words * 2;
        words[word] = pair(weight(group, at), weight(group, at + 1))[word % pair_words];
      }
      tile.put(PanelTile::offset(0, 0, row, ThreadMap::group() * group_size % panel_width + first), words);
      keep_order();
    }
  }

  static DEVICE void land_across(PanelTile &tile, const Group &upper, const Group &lower, u32 row) {
    int start = PanelTile::offset(0, 0, ThreadMap::group() * group_size % panel_width, row);
    UNROLL
    for (int at = 0; at < group_size; at++) {
      tile.put(start + PanelTile::offset(0, 0, at, 0), pair(weight(upper, at), weight(lower, at)));
      if (at % 4 == 3) keep_order();
    }
  }

  using InputCopy = TileCopy<InputTile, Base::threads>;
  static constexpr bool gathers = !transposes && tiling.rows <= MAX_GATHERING_ROWS;

  struct Copy {
    InputCopy input;
    typename Base::template WeightCopy<ThreadMap> weights;

    DEVICE void land(Stage &stage, const Params &p, const CodeTable &table) {
      input.land(stage.input);
      if (!ThreadMap::takes_part()) return;
      PanelTile &panel = stage.panels[ThreadMap::group() * group_size / panel_width];
      Group groups[ThreadMap::count];
      weights.unpack(p, table, groups,
                     []<class Type>(Type, Group group) INLINE { return with_unsigned_codes<Type>(group); });
      UNROLL
      for (int i = 0; i < ThreadMap::count; i += transposes ? 2 : 1) {
        if constexpr (transposes)
          land_across(panel, groups[i], groups[i + 1], ThreadMap::row(i));
        else
          land_along(panel, groups[i], ThreadMap::row(i));
      }
    }
  };

  static DEVICE void run(const Params &p, Shared &shared) {
    Part part(p);
    if (part.empty()) return;
    CodeTable table(p.weights);
    GlobalView<T> input{static_cast<const T *>(p.input.start), int(p.input.stride), part.end_row, p.input_columns};
    u32 first_row = p.row_tokens ? 0 : part.row, row_starts[InputCopy::passes];
    input = input.at(first_row, part.first_k);
    if constexpr (gathers) {
      UNROLL
      for (int pass = 0; pass < InputCopy::passes; pass++) {
        u32 row = part.input_row(p, InputCopy::first_row() + pass * InputCopy::rows_per_pass);
        row_starts[pass] = (row - first_row) * input.stride * sizeof(T);
      }
    }

    RegisterTile<Unit, tiling.wave_rows(), tiling.wave_columns()> sums;
    Base::template walk<Copy>(
        part.length, 0, shared.ring,
        [&](Copy &copy, int k) INLINE {
          copy.weights.fetch(p, part, k);
          if constexpr (gathers)
            copy.input.fetch(input.at(0, k), row_starts);
          else
            copy.input.fetch(input.at(0, k));
        },
        [&](Copy &copy, Stage &stage) INLINE { copy.land(stage, p, table); },
        [&](const Stage &stage, auto meanwhile) INLINE {
          meanwhile();
          sums.template add_product<tiling.depth>(
              [&](int i, int k) INLINE { return stage.input.left(Base::wave_row() + i, k); },
              [&](int j, int k) INLINE { return stage.weights(j, k); }, []() INLINE {});
        });
    Base::write(p, part, sums, shared.drains, [](auto use) INLINE { use(T{}); });
  }
};

template <class Unit, int rows, Order order> constexpr MatmulTiling mma_tiling() {
  if (rows > 64)
    return {.rows = rows,
            .columns = 128,
            .waves_down = rows > 128 || has_little_lds || Unit::operand_registers > 4 ? 4 : 2,
            .waves_across = 2,
            .depth = 64,
            .stages = 1,
            .resident_blocks = rows > 128 || Unit::operand_registers > 4 ? 1 : 2};
  // A short tile is bound by reading the weights. Each wave takes all of the tile's rows, and if LDS and the registers
  // allow, a step reads 64 bytes of each row's codes.
  bool fits_deep_step = order == Order::line_major && !has_little_lds && rows * Unit::operand_registers <= 256;
  return {.rows = rows,
          .columns = 128,
          .waves_down = 1,
          .waves_across = 4,
          .depth = fits_deep_step ? 128 : 64,
          .stages = 1,
          .resident_blocks = rows == 16 ? 3 : 2};
}

template <int rows> constexpr MatmulTiling tile_tiling() {
  return {.rows = rows,
          .columns = 128,
          .waves_down = rows > 32 ? 4 : 1,
          .waves_across = rows > 32 ? 2 : 4,
          .depth = 32,
          .stages = 1};
}

#define MMA_VARIANT(rows, T, layout, order)                                                                            \
  MMA_KERNEL(quant_matmul_mma_##rows##_##T##_##layout,                                                                 \
             QuantMatmul<RadeonLike<MatrixUnit<T>>, Order::order, mma_tiling<MatrixUnit<T>, rows, Order::order>()>)
#define MMA_VARIANTS(T)                                                                                                \
  MMA_VARIANT(16, T, nt, line_major)                                                                                   \
  MMA_VARIANT(32, T, nt, line_major)                                                                                   \
  MMA_VARIANT(64, T, nt, line_major)                                                                                   \
  MMA_VARIANT(128, T, nt, line_major)                                                                                  \
  MMA_VARIANT(256, T, nt, line_major)                                                                                  \
  MMA_VARIANT(32, T, nn, depth_major)                                                                                  \
  MMA_VARIANT(128, T, nn, depth_major)
// The plain product on the tile path is in quant_matmul_integer.hip.
#define TILE_VARIANTS(T)                                                                                               \
  KERNEL(quant_matmul_tile_32_##T##_nn, QuantMatmul<VectorUnit<T>, Order::depth_major, tile_tiling<32>()>)             \
  KERNEL(quant_matmul_tile_128_##T##_nn, QuantMatmul<VectorUnit<T>, Order::depth_major, tile_tiling<128>()>)

MMA_VARIANTS(bf16)
MMA_VARIANTS(f16)
TILE_VARIANTS(bf16)
TILE_VARIANTS(f16)
TILE_VARIANTS(f32)
