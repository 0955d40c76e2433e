// The gated delta rule's forward pass: token by token (delta_rule/problem.h), or in chunks (delta_rule/chunk.h).
#include "delta_rule/scan.h"

// Eight lanes keep one column of the state in registers through a whole run. No LDS.
struct DeltaStep : Kernel {
  using Params = DeltaParams;
  static constexpr int threads = 128, columns = threads / LaneVector::lanes, tile[2] = {1, columns};

  static DEVICE void run(const Params &params, Shared &) {
    const DeltaProblem &p = params.problem;
    Run run = p.runs[block_x()];
    int head = block_z(), key_head = key_head_of(p, head),
        column = block_y() * columns + thread_index() / LaneVector::lanes;
    float *memory = params.memory + state_offset(p, run.state, head, column);
    LaneVector state;
    if (run.resumes)
      state = LaneVector::read(memory, p.key_dim);
    else if (run.kept == 0)
      state.write(memory, p.key_dim);

    for (int done = 0; done < run.tokens; done++) {
      int token = run.first + done;
      LaneVector query, key;
      Gates gates;
      float value;
      with_type(p.type, [&]<class T>(T) INLINE {
        query = LaneVector::read(element<T>(p.qkv, token, query_column(p, key_head)), p.key_dim);
        key = LaneVector::read(element<T>(p.qkv, token, key_column(p, key_head)), p.key_dim);
        value = *element<T>(p.qkv, token, value_column(p, head) + column);
        gates = Gates::read<T>(p, token, head);
      });
      float out = step_column(p, state, query, key, value, fast_exp(gates.log_decay()), gates.beta());
      if (done + 1 == run.kept) state.write(memory, p.key_dim);
      if (thread_index() % LaneVector::lanes == 0)
        with_type(p.type,
                  [&]<class T>(T) INLINE { *element<T>(params.out, token, head * p.value_dim + column) = out; });
    }
  }
};

// The terms that need no state, for all chunks at once. A block takes a chunk and a key head; then 32 threads take each
// of its value heads, and a thread one column of T and P. 43 KiB of LDS.
struct DeltaPrepare : Kernel {
  using Params = DeltaParams;
  static constexpr int threads = Pairs::threads, groups = threads / chunk_tokens, tile[2] = {chunk_tokens, groups};
  struct Shared {
    UnitHeads heads;
    alignas(16) float query_dots[chunk_tokens][chunk_tokens], key_dots[chunk_tokens][chunk_tokens];
    alignas(16) float betas[groups][chunk_tokens], log_decays[groups][chunk_tokens];
  };

  // T is the elementwise product of D and the inverse without any decay. Forward substitution finds that inverse.
  static DEVICE void write_column(const Shared &shared, int group, int column, ChunkTerms &terms) {
    const float *betas = shared.betas[group], *log_decays = shared.log_decays[group];
    float undecayed[chunk_tokens], log_decay = 0, decay;
    UNROLL
    for (int row = 0; row < chunk_tokens; row++) {
      float sum = 0;
      UNROLL
      for (int earlier = 0; earlier < row; earlier++) sum += shared.key_dots[row][earlier] * undecayed[earlier];
      float beta = betas[row], own_log_decay = log_decays[row], query_dot = shared.query_dots[row][column];
      undecayed[row] = row > column ? -beta * sum : row == column;
      log_decay += row > column ? own_log_decay : 0;
      decay = fast_exp(log_decay);
      terms.inverse[row][column] = decay * undecayed[row];
      terms.scores[row][column] = row >= column ? decay * query_dot : 0;
      keep_order();
    }
    terms.betas[column] = betas[column];
    terms.from_start[column] = decay_between(log_decays, -1, column);
    terms.to_end[column] = decay;
  }

  static DEVICE void run(const Params &params, Shared &shared) {
    const DeltaProblem &p = params.problem;
    TokenChunk chunk = p.chunks[block_x()];
    int key_head = p.first_key_head + block_y();
    shared.heads.read<threads>(p, chunk, key_head);
    barrier();
    Pairs query_dots, key_dots;
    query_dots.add_dots(shared.heads.queries, shared.heads.keys, p.key_dim);
    key_dots.add_dots(shared.heads.keys, shared.heads.keys, p.key_dim);
    query_dots.write(shared.query_dots);
    key_dots.write(shared.key_dots);

    int group = thread_index() / chunk_tokens, column = thread_index() % chunk_tokens;
    int member = block_z() * groups + group, head = key_head * heads_per_key(p) + member;
    bool present = member < heads_per_key(p);
    if (present) {
      Gates gates = Gates::in_chunk(p, chunk, column, head);
      shared.betas[group][column] = gates.beta();
      shared.log_decays[group][column] = gates.log_decay();
    }
    barrier();
    if (present) write_column(shared, group, column, params.terms[slot(p, block_x(), head)]);
  }
};

// Carries the state through a run's chunks. It gives the output, or the trace that the backward pass needs. 62 KiB of
// LDS.
struct DeltaScan : ScanKernel {
  static DEVICE void run(const Params &params, Shared &shared) {
    const DeltaProblem &p = params.problem;
    const UnitHeads &heads = shared.heads;
    const ChunkTerms &terms = shared.terms;
    Place place{params};
    int row = place.row, column = place.column;
    Run run = p.runs[block_x()];
    State state;
    if (run.resumes) state = place.read_state(run.state);

    for (int done = 0; done * chunk_tokens < run.tokens; done++) {
      TokenChunk chunk = chunk_of(run, done);
      Tokens errors = place.read_tokens(p.qkv, value_column(p, place.head), chunk);
      place.read_chunk(shared, run.first_chunk + done, chunk);
      state.write(shared.state, place.key, column);
      if (params.trace.states) place.write_state(params.trace.states, run.first_chunk + done, state);
      barrier();

      // K S and Q S are computed as one stacked product, so that they share their reads of S.
      Patch<2 * token_rows> recalled;
      auto key_or_query = [&](int i)
                              INLINE { return (i < token_rows ? heads.keys : heads.queries)[row + i % token_rows]; };
      recalled.add_product(key_or_query, shared.state, column, p.key_dim);
      Tokens out;
      UNROLL
      for (int i = 0; i < token_rows; i++) {
        errors.at[i] -= terms.from_start[row + i] * recalled.at[i];
        out.at[i] = terms.from_start[row + i] * recalled.at[token_rows + i];
      }
      place.scaled(errors, terms.betas).write(shared.tokens, row, column);
      barrier();

      Tokens corrections;
      corrections.add_product(terms.inverse, row, shared.tokens, column, chunk_tokens);
      corrections.write(shared.spare[0], row, column);
      place.scaled(corrections, terms.to_end).write(shared.spare[1], row, column);
      barrier();

      if (params.trace.states) {
        place.trace_corrections(chunk, corrections);
      } else {
        out.add_product(terms.scores, row, shared.spare[0], column, chunk_tokens);
        place.write_tokens(p.type, params.out, place.head * p.value_dim, chunk, out);
      }
      decay(state, terms);
      if (place.has_state) state.add_transposed(heads.keys, place.key, shared.spare[1], column);
      barrier();
    }
    if (run.state >= 0) place.write_state(params.memory, run.state, state);
  }
};

KERNEL(delta_rule_step, DeltaStep)
KERNEL(delta_rule_prepare, DeltaPrepare)
KERNEL(delta_rule_scan, DeltaScan)
