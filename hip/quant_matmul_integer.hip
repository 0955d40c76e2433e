// out = epilogue(input @ weights') on the tile path, for quantised weights and an input in 8 bits.
//
// Both reach LDS as signed bytes, with a scale for each group of 32. A lane owns up to 8 x 8 sums. For each of them and
// each group, it takes eight integer dot products and two multiply-adds, and one more if the type has minimums.
#include "matmul/quantised.h"
#include "quant_dot.h"

template <MatmulTiling tiling> struct IntegerMatmul : QuantMatmulKernel<tiling, false> {
  using Base = QuantMatmulKernel<tiling, false>;
  using Params = QuantMatmulParams;
  using Part = typename Base::Part;
  using Sums = RegisterTile<VectorUnit<float>, tiling.wave_rows(), tiling.wave_columns()>;
  static constexpr int groups = tiling.depth / group_size;

  // A scale for the product of a row and a column, and a factor of the term that is added to it. `term` is the minimum
  // for the weights, and the sum of the values for the input.
  struct alignas(8) Factors {
    float scale, term;
  };

  template <int lines> struct CodeTile {
    // Padded to an odd number of 16 bytes, as a SharedTile is.
    alignas(16) u32 codes[lines][8 * groups + 4];
    // For each half of a group. Where the halves do not differ, the first stands for the whole.
    Factors factors[groups][2][lines];

    DEVICE void put(u32 line, u32 group, Vec<u32, 8> words, Factors first, Factors second) {
      store_words<8>(&codes[line][8 * group], words);
      factors[group][0][line] = first, factors[group][1][line] = second;
    }
  };

  struct Stage {
    CodeTile<tiling.rows> input;
    CodeTile<tiling.columns> weights;
  };
  union Shared {
    Stage ring[tiling.stages];
    typename Base::Drains drains;
  };

  struct Traits {
    bool halves_differ, has_minimums;
  };

  using InputMap = typename Base::template ThreadMap<tiling.rows, groups>;
  using WeightMap = typename Base::template ThreadMap<tiling.columns, groups>;

  struct InputCopy {
    InputGroup held[InputMap::count];
    int groups_left;

    DEVICE void fetch(const Params &p, const Part &part, int k, const u32 (&rows)[InputMap::count]) {
      u32 row_groups = p.weights.groups_per_row, first = u32(part.first_k + k) / group_size;
      groups_left = row_groups - first;
      UNROLL
      for (int i = 0; i < InputMap::count; i++)
        held[i].fetch(p.rounded, row_groups, rows[i], min(first + InputMap::group(), row_groups - 1));
    }

    DEVICE void land(CodeTile<tiling.rows> &tile, Traits traits) const {
      if (!InputMap::takes_part()) return;
      UNROLL
      for (int i = 0; i < InputMap::count; i++) {
        float scale = int(InputMap::group()) < groups_left ? held[i].scale() : 0;
        int second = held[i].sum(1), first = held[i].sum(0) + (traits.halves_differ ? 0 : second);
        tile.put(InputMap::row(i), InputMap::group(), held[i].all_codes(), {scale, scale * first},
                 {scale, scale * second});
      }
    }
  };

  struct Copy {
    InputCopy input;
    typename Base::template WeightCopy<WeightMap> weights;

    DEVICE void land(Stage &stage, const Params &p, const CodeTable &table, Traits traits) const {
      input.land(stage.input, traits);
      if (!WeightMap::takes_part()) return;
      Group unpacked[WeightMap::count];
      weights.unpack(p, table, unpacked, []<class Type>(Type, Group group) INLINE {
        // Subtracts the zero from each byte, with no borrow from the next.
        if (Type::zero != 0) group.codes = (group.codes + (0x80 - Type::zero) * each_byte) ^ 0x80 * each_byte;
        return group;
      });
      UNROLL
      for (int i = 0; i < WeightMap::count; i++) {
        auto [codes, scales, minimums] = unpacked[i];
        stage.weights.put(WeightMap::row(i), WeightMap::group(), codes, {scales.x, minimums.x}, {scales.y, minimums.y});
      }
    }
  };

  // Adds the products of `words` words of codes, which share their factors: a group, or a half of one.
  template <int words> static DEVICE void add_products(Sums &sums, const Stage &stage, int index, bool has_minimums) {
    constexpr int rows = Sums::lane_rows, columns = Sums::lane_columns;
    // If an integer dot product starts from the bits of this float, its result is the bits of that float plus the sum.
    // So it needs no conversion.
    constexpr float bias = 0x1.8p23f;
    int group = index * words / 8, half = index * words / 4 % 2;
    Vec<u32, words> right[columns];
    Factors of_column[columns];
    UNROLL
    for (int j = 0; j < columns; j++) {
      int column = Base::wave_column() + Sums::column(j);
      right[j] = load_words<words>(&stage.weights.codes[column][index * words]);
      of_column[j] = stage.weights.factors[group][half][column];
    }
    Vec<u32, words> left[rows];
    Factors of_row[rows];
    UNROLL
    for (int loading = 0; loading <= rows; loading++) {
      if (loading < rows) {
        int row = Base::wave_row() + Sums::row(loading);
        left[loading] = load_words<words>(&stage.input.codes[row][index * words]);
        of_row[loading] = stage.input.factors[group][half][row];
      }
      if (int i = loading - 1; i >= 0) {
        int dots[columns];
        UNROLL
        for (int at = 0; at < words * columns; at++) {
          int word = at / columns, j = at % columns;
          dots[j] = dot4(left[i][word], right[j][word], word == 0 ? bits_as<int>(bias) : dots[j]);
        }
        UNROLL
        for (int j = 0; j < columns; j++) {
          // A scale has at most 19 significant bits, so its product with the bias is exact.
          float product = __builtin_fmaf(bits_as<float>(dots[j]), of_column[j].scale, -bias * of_column[j].scale);
          float sum = __builtin_fmaf(product, of_row[i].scale, sums.get(i, j));
          settle(sum);
          sums.set(i, j, sum);
        }
        keep_order();
      }
    }
    if (!has_minimums) return;
    keep_branch();
    sums.update([&](int i, int j, float sum) INLINE { return __builtin_fmaf(of_row[i].term, of_column[j].term, sum); });
  }

  static DEVICE void run(const Params &p, Shared &shared) {
    Part part(p);
    if (part.empty()) return;
    CodeTable table(p.weights);
    Traits traits = {};
    with_type(p.weights.quant_id, [&]<class Type>(Type) INLINE { traits = {Type::halves_differ, Type::has_minimums}; });

    u32 rows[InputMap::count];
    UNROLL
    for (int i = 0; i < InputMap::count; i++) rows[i] = part.input_row(p, InputMap::row(i));

    Sums sums;
    Base::template walk<Copy>(
        part.length, 0, shared.ring,
        [&](Copy &copy, int k) INLINE { copy.input.fetch(p, part, k, rows), copy.weights.fetch(p, part, k); },
        [&](Copy &copy, Stage &stage) INLINE { copy.land(stage, p, table, traits); },
        [&](const Stage &stage, auto meanwhile) INLINE {
          meanwhile();
          ROLLED
          for (int half = 0; half < (traits.halves_differ ? 2 * groups : 0); half++)
            add_products<4>(sums, stage, half, traits.has_minimums);
          ROLLED
          for (int group = 0; group < (traits.halves_differ ? 0 : groups); group++)
            add_products<8>(sums, stage, group, traits.has_minimums);
        });
    Base::write(p, part, sums, shared.drains, [&](auto use) INLINE { with_float_type(p.input.float_id, use); });
  }
};

// A wave takes up to 32 rows. The shorter tiles are bound by memory, so they leave registers for more resident blocks.
template <int rows> constexpr MatmulTiling integer_tiling() {
  return {.rows = rows,
          .columns = rows < 64 ? 64 : 128,
          .waves_down = max(rows / 32, 1),
          .waves_across = 2,
          .depth = 64,
          .stages = 1,
          .resident_blocks = rows < 64 ? 6 : 128 / rows};
}

KERNEL(quant_matmul_tile_16, IntegerMatmul<integer_tiling<16>()>)
KERNEL(quant_matmul_tile_32, IntegerMatmul<integer_tiling<32>()>)
KERNEL(quant_matmul_tile_64, IntegerMatmul<integer_tiling<64>()>)
KERNEL(quant_matmul_tile_128, IntegerMatmul<integer_tiling<128>()>)
