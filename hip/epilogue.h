// What happens to a product's sums on their way out: out = scale * sums + bias + addend.
#pragma once
#include "params/matmul.h"
#include "tiles/global.h"

// Writes one batch from `first_row` on. The bias is a row of `T`, and the output is `T` or f32.
template <class T> class Output {
  const Epilogue &epilogue;
  i64 out_start, addend_start;

  template <class Out, int count> DEVICE void write_as(int row, int column, Vec<float, count> values) const {
    if (epilogue.addend)
      values += load_floats<count>(static_cast<const Out *>(epilogue.addend) + addend_start +
                                   u32(row * epilogue.addend_stride + column));
    Out *to = static_cast<Out *>(epilogue.out) + out_start + u32(row * epilogue.out_stride + column);
    if constexpr (count == 8)
      store_result(to, values);
    else
      store_floats<count>(to, values);
  }

public:
  DEVICE Output(const Epilogue &epilogue, int batch, int first_row)
      : epilogue(epilogue), out_start(batch * epilogue.out_batch_stride + i64(first_row) * epilogue.out_stride),
        addend_start(batch * epilogue.addend_batch_stride + i64(first_row) * epilogue.addend_stride) {}

  template <int count> DEVICE void write(int row, int column, Vec<float, count> sums) const {
    sums *= epilogue.scale;
    if (epilogue.bias) sums += load_floats<count>(static_cast<const T *>(epilogue.bias) + u32(column));
    if (same<T, float> || epilogue.out_is_f32)
      write_as<float>(row, column, sums);
    else
      write_as<T>(row, column, sums);
  }

  // Whether the addend can be loaded ahead of its use, in pieces of 16 bytes, by the next two functions.
  DEVICE bool only_adds_pieces() const {
    return epilogue.addend && epilogue.aligned && !epilogue.out_is_f32 && !epilogue.bias;
  }

  DEVICE Vec<u32, 4> fetch_addend(int row, int column) const {
    return load_words<4>(static_cast<const T *>(epilogue.addend) + addend_start +
                         u32(row * epilogue.addend_stride + column));
  }

  DEVICE void write_onto(Vec<u32, 4> addend, int row, int column, Vec<float, 8> sums) const {
    sums *= epilogue.scale;
    sums += convert<float>(bits_as<Vec<T, 8>>(addend));
    store_result(static_cast<T *>(epilogue.out) + out_start + u32(row * epilogue.out_stride + column), sums);
  }

  // Writes eight consecutive columns, leaving out any from column `end` on.
  DEVICE void write_eight(int row, int column, int end, Vec<float, 8> sums) const {
    if (epilogue.aligned) {
      if (column < end) write(row, column, sums);
      return;
    }
    // The loop rotates the vector, because indexing it with a variable would put it in scratch memory.
    ROLLED
    for (end = min(end, column + 8); column < end; column++, sums = sums.s12345670) write<1>(row, column, sums[0]);
  }
};
