// A matrix in global memory, as seen from one tile's corner.
#pragma once
#include "../arch/arch.h"

// The host guarantees that every row starts on a multiple of 16 bytes and is a whole number of 16 bytes long, and that
// an offset within a tile fits in 32 bits. A view is the same for the whole block, so all of it lives in scalar
// registers.
template <class T> struct GlobalView {
  const T *corner = nullptr;
  int stride;
  // How much of the matrix lies below and to the right of the corner; may be negative.
  int rows, columns;
  // The corner of the view that this one descends from.
  const T *origin = corner;

  DEVICE bool empty() const { return rows <= 0 || columns <= 0; }

  // A copy through registers loads 16 bytes even from an empty view, so it needs a valid address. If all copies go
  // through registers, at() does not move the corner of an empty view. If most are asynchronous, at() always moves it,
  // and only the copies through registers pay for selecting `origin` here.
  DEVICE const T *readable_corner() const { return has_async_copy && empty() ? origin : corner; }

  DEVICE GlobalView at(int row, int column) const {
    GlobalView view{corner, stride, rows - row, columns - column, origin};
    if (has_async_copy || !view.empty()) view.corner += i64(row) * stride + column;
    return view;
  }
};

// Packs eight values into 16 bits each. In a tiled kernel, rounding takes time from the matrix unit, so this uses
// pack_pair's cheaper rounding.
template <class T> DEVICE Vec<u32, 4> packed(Vec<float, 8> v) {
  return {pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7])};
}

template <class T> DEVICE void store_result(T *to, Vec<float, 8> values) {
  if constexpr (same<T, float>)
    store<8>(to, values);
  else
    store_words<4>(to, packed<T>(values));
}
