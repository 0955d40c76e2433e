// Attention for bf16 on RDNA 2, which has a dot product for f16 alone.
//
// attention_scale.hip first copies each input as f16. It scales every row (one head of one token) by a power of two, so
// that its largest element is near 2^14, and stores the exponent after the row's last element. A score is multiplied
// back by the exponents of both of its rows. A softmax weight absorbs the exponent of the row that it multiplies, and
// each row of sums keeps a running exponent, much as the softmax keeps a running maximum. So whatever f16 drops is
// small compared with the largest term of the same sum.
#pragma once
#include "../tiles/register.h"

struct ScaledUnit : VectorUnit<f16> {};
template <class Unit> constexpr bool is_scaled = same<Unit, ScaledUnit>;
// The type of the outputs and the gradients.
template <class Unit> using ResultOf = Choose<is_scaled<Unit>, bf16, typename Unit::Input>;

// A row past the end gets the last row's exponent.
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
  // No scaled weight exceeds 2^15. A new exponent leaves `slack` powers of two to spare, so that it seldom has to
  // d_score again.
  static constexpr int largest_order = 14, slack = 3, lowest = -1024;
  Vec<short, rows> of = lowest;

  // Takes the power of two out of a row's factor, and returns the rest.
  DEVICE float absorb(int row, float factor) {
    int exponent;
    float rest = __builtin_frexpf(factor, &exponent);
    of[row] = factor == 0 ? lowest : max<int>(of[row] + exponent, lowest);
    return rest;
  }

  // Scales the weights so that they can multiply the scaled rows, whose exponents are `swept`. Calls rescale(orders) if
  // the sums so far have to be multiplied by 2^orders[row].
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
    settle(of); // Keeps the exponents packed two to a register.
    weights.update([&](int i, int j, float weight) INLINE { return __builtin_ldexpf(weight, swept.of[j] - of[i]); });
  }
};
