// The code shared by the two kernels that carry a state from chunk to chunk, one forward and one backward.
//
// The state's value columns are independent, so a block takes 32 columns of one head for one run. The state stays in
// registers, 8 keys by 4 columns for each thread, and is written to LDS once for each chunk. In matrices that have a
// row for each token, a thread has 2 rows by 4 columns.
#pragma once
#include "chunk.h"

struct ScanKernel : Kernel {
  using Params = DeltaParams;
  static constexpr int threads = 128, columns = 32, across = columns / 4, tile[2] = {chunk_tokens, columns};
  static constexpr int token_rows = chunk_tokens * across / threads, key_rows = MAX_DELTA_HEAD * across / threads;
  using Tokens = Patch<token_rows>;
  using State = Patch<key_rows>;

  struct Shared {
    UnitHeads heads;
    alignas(16) ChunkTerms terms;
    alignas(16) float tokens[chunk_tokens][columns];
    union alignas(16) {
      float state[MAX_DELTA_HEAD][columns];
      float spare[2][chunk_tokens][columns];
    };
  };

  // A thread's place in the problem.
  struct Place {
    const Params &p;
    int head = first_head(p.problem) + block_z();
    int column = thread_index() % across * 4, column_in_head = block_y() * columns + column;
    int row = thread_index() / across * token_rows, key = thread_index() / across * key_rows;
    bool has_columns = column_in_head < p.problem.value_dim, has_state = has_columns && key < p.problem.key_dim;

    DEVICE void read_chunk(Shared &shared, int index, TokenChunk chunk) const {
      constexpr int quads = sizeof(ChunkTerms) / sizeof(Quad), passes = ceil_div(quads, threads);
      auto from = reinterpret_cast<const float *>(&p.terms[slot(p.problem, index, head)]);
      auto place = [](int pass) INLINE { return 4 * min(pass * threads + thread_index(), quads - 1); };
      Quad terms[passes];
      UNROLL
      for (int pass = 0; pass < passes; pass++) terms[pass] = load<4>(from + place(pass));
      shared.heads.read<threads>(p.problem, chunk, key_head_of(p.problem, head));
      UNROLL
      for (int pass = 0; pass < passes; pass++)
        if (pass * threads + thread_index() < quads)
          store<4>(reinterpret_cast<float *>(&shared.terms) + place(pass), terms[pass]);
    }

    // `first` is the column of `rows` at which the head starts.
    DEVICE Tokens read_tokens(TokenRows rows, int first, TokenChunk chunk) const {
      Tokens tokens;
      with_type(p.problem.type, [&]<class T>(T) INLINE {
        UNROLL
        for (int i = 0; i < token_rows; i++)
          if (has_columns && row + i < chunk.tokens)
            tokens.at[i] = load_floats<4>(element<T>(rows, chunk.first + row + i, first + column_in_head));
      });
      return tokens;
    }

    DEVICE void write_tokens(int type, TokenRows rows, int first, TokenChunk chunk, const Tokens &tokens) const {
      with_type(type, [&]<class T>(T) INLINE {
        UNROLL
        for (int i = 0; i < token_rows; i++)
          if (has_columns && row + i < chunk.tokens)
            store_floats<4>(element<T>(rows, chunk.first + row + i, first + column_in_head), tokens.at[i]);
      });
    }

    DEVICE State read_state(int index) const {
      State state;
      UNROLL
      for (int i = 0; i < 4 && has_state; i++) {
        auto keys = load<key_rows>(p.memory + state_offset(p.problem, index, head, column_in_head + i) + key);
        UNROLL
        for (int k = 0; k < key_rows; k++) state.at[k][i] = keys[k];
      }
      return state;
    }

    DEVICE void write_state(float *states, int index, const State &state) const {
      if (!has_state) return;
      float *to = states + state_offset(p.problem, index, head, column_in_head) + key;
      UNROLL
      for (int i = 0; i < 4; i++) {
        Vec<float, key_rows> keys;
        UNROLL
        for (int k = 0; k < key_rows; k++) keys[k] = state.at[k][i];
        store<key_rows>(to + i * p.problem.key_dim, keys);
      }
    }

    DEVICE void trace_corrections(TokenChunk chunk, const Tokens &corrections) const {
      TokenRows rows = {p.trace.corrections, p.problem.slab_heads * p.problem.value_dim};
      write_tokens(FLOAT_F32, rows, block_z() * p.problem.value_dim, chunk, corrections);
    }

    // Each row times its token's factor.
    DEVICE Tokens scaled(Tokens tokens, const float *factors) const {
      UNROLL
      for (int i = 0; i < token_rows; i++) tokens.at[i] *= factors[row + i];
      return tokens;
    }
  };

  static DEVICE TokenChunk chunk_of(Run run, int chunk) {
    return {run.first + chunk * chunk_tokens, min(run.tokens - chunk * chunk_tokens, chunk_tokens)};
  }

  static DEVICE void decay(State &state, const ChunkTerms &terms) {
    UNROLL
    for (int k = 0; k < key_rows; k++) state.at[k] *= terms.from_start[chunk_tokens - 1];
  }
};
