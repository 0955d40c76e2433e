// The code shared by the kernels that walk along rows. They take eight columns at a time, which is called a chunk.
#pragma once
#include "arch/arch.h"
#include "params/decoder.h"

constexpr int chunk = CHUNK_COLUMNS;
using Floats = Vec<float, chunk>;

template <class T> DEVICE T *element(Matrix matrix, i64 row, int column = 0) {
  return static_cast<T *>(matrix.start) + row * matrix.stride + column;
}

template <class T> DEVICE T *head_start(Heads heads, u32 token, u32 head) {
  return static_cast<T *>(heads.start) + token * heads.token_stride + head * heads.head_stride;
}

template <class T> DEVICE Floats load_chunk(Matrix matrix, i64 row, int column) {
  return load_floats<chunk>(element<T>(matrix, row, column));
}

template <class T> DEVICE void store_chunk(Matrix matrix, i64 row, int column, Floats values) {
  store_floats<chunk>(element<T>(matrix, row, column), values);
}

DEVICE float sum_of(Floats v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

// A kernel with one thread for each chunk. Chunks are numbered across rows, so no width leaves lanes idle.
struct ChunkKernel : Kernel {
  static constexpr int threads = 256;

  struct Place {
    u32 row;
    int column;
    bool inside;
  };

  static DEVICE Place place_in(Chunks chunks) {
    u32 index = u32(block_x()) * threads + thread_index();
    return {index / chunks.per_row, int(index % chunks.per_row) * chunk, index < chunks.count};
  }
};
