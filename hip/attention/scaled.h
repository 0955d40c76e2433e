// Attention for bf16 on RDNA 2, which has a dot product for f16 alone.
//
// attention_scale.hip first copies each input as f16, with every head of every token scaled by a power of two to a
// largest element near 2^14. The exponent follows the row's last element. Scores take both rows' exponents back.
// Weights take those of the rows that they multiply, and each row of sums then has a running exponent of its own, much
// as the softmax has a running maximum. So what f16 drops is always small beside the largest term of the same sum.
#pragma once
#include "../tiles/register.h"

struct ScaledUnit : VectorUnit<f16> {};
template <class Unit> constexpr bool is_scaled = same<Unit, ScaledUnit>;
// The type of the outputs and the gradients.
template <class Unit> using ResultOf = Choose<is_scaled<Unit>, bf16, typename Unit::Input>;

// A row past the end has the last one's.
DEVICE int exponent_of(GlobalView<f16> view, int row) {
  return bits_as<short>(view.corner[u32(min(row, view.rows - 1) * view.stride + view.columns)]);
}

// The exponents of a lane's rows or columns. place(i) says which row of the view each is.
template <int count> struct Exponents {
  int of[count];

  template <class Place> DEVICE Exponents(GlobalView<f16> view, Place place) {
    view.rows = afresh(view.rows);
    UNROLL
    for (int i = 0; i < count; i++) of[i] = exponent_of(view, place(i));
  }
};

// A row of sums stands for itself times 2^exponent.
template <int rows> struct RunningExponents {
  // No weight of a row passes 2^15. A new exponent leaves so many orders free, so that it seldom has to change again.
  static constexpr int largest_order = 14, slack = 3, lowest = -1024;
  Vec<short, rows> of = lowest;

  // Takes the power of two out of a row's factor, and returns the rest.
  DEVICE float absorb(int row, float factor) {
    int exponent;
    float rest = __builtin_frexpf(factor, &exponent);
    of[row] = factor == 0 ? lowest : max<int>(of[row] + exponent, lowest);
    return rest;
  }

  // Turns weights into what multiplies the scaled rows, whose exponents are `swept`. Calls rescale(orders) if the sums
  // so far have to be multiplied by 2^orders[row].
  template <class Weights, int columns, class Rescale>
  DEVICE void scale(Weights &weights, const Exponents<columns> &swept, Rescale rescale) {
    int needed[rows];
    bool outgrown = false;
    UNROLL
    for (int i = 0; i < rows; i++) {
      needed[i] = lowest;
      UNROLL
      for (int j = 0; j < columns; j++) {
        int order = (bits_as<int>(weights.get(i, j)) >> 23 & 0xff) - 127;
        needed[i] = weights.get(i, j) == 0 ? needed[i] : max(needed[i], order + swept.of[j] - largest_order);
      }
      outgrown |= needed[i] > of[i];
    }
    if (any_lane(outgrown)) {
      Vec<short, rows> orders;
      UNROLL
      for (int i = 0; i < rows; i++) {
        int least = ScaledUnit::reduce_row(needed[i], Max{}), next = least > of[i] ? least + slack : of[i];
        orders[i] = of[i] - next, of[i] = next;
      }
      rescale(orders);
    }
    settle(of); // Two to a register.
    weights.update([&](int i, int j, float weight) INLINE { return __builtin_ldexpf(weight, swept.of[j] - of[i]); });
  }
};
