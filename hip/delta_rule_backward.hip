// The gated delta rule's backward pass, in the terms of delta_rule/chunk.h. The forward scan is run again and leaves S
// and U. A scan from the last chunk to the first leaves the gradient of S and Y; then all chunks are independent.
#include "delta_rule/scan.h"

// With dS the gradient of the state at the chunk's end:
//
//   Y = T' (P' dOut + to_end K dS),  dV = beta Y
//   dS = from_start[31] dS + Q' from_start dOut - K' from_start dV
struct DeltaScanBackward : ScanKernel {
  static DEVICE void run(const Params &params, Shared &shared) {
    const DeltaProblem &p = params.problem;
    const UnitHeads &heads = shared.heads;
    const ChunkTerms &terms = shared.terms;
    Place place{params};
    int row = place.row, column = place.column;
    Run run = p.runs[block_x()];
    State state;

    for (int left = ceil_div(run.tokens, chunk_tokens) - 1; left >= 0; left--) {
      TokenChunk chunk = chunk_of(run, left);
      Tokens of_out = place.read_tokens(params.out, place.head * p.value_dim, chunk);
      place.read_chunk(shared, run.first_chunk + left, chunk);
      of_out.write(shared.tokens, row, column);
      state.write(shared.state, place.key, column);
      place.write_state(params.trace.states, run.first_chunk + left, state);
      barrier();

      Tokens of_corrections;
      of_corrections.add_product(heads.keys, row, shared.state, column, p.key_dim);
      of_corrections = place.scaled(of_corrections, terms.to_end);
      of_corrections.add_transposed(terms.scores, row, shared.tokens, column);
      barrier();
      of_corrections.write(shared.spare[0], row, column);
      place.scaled(of_out, terms.from_start).write(shared.tokens, row, column);
      barrier();

      Tokens solved;
      solved.add_transposed(terms.inverse, row, shared.spare[0], column);
      place.trace_corrections(chunk, solved);
      Tokens of_values = place.scaled(solved, terms.betas), of_recalled;
      place.write_tokens(p.type, params.qkv_gradient, value_column(p, place.head), chunk, of_values);
      UNROLL
      for (int i = 0; i < token_rows; i++) of_recalled.at[i] = -terms.from_start[row + i] * of_values.at[i];
      of_recalled.write(shared.spare[1], row, column);
      barrier();

      decay(state, terms);
      if (place.has_state) {
        state.add_transposed(heads.queries, place.key, shared.tokens, column);
        state.add_transposed(heads.keys, place.key, shared.spare[1], column);
      }
      barrier();
    }
  }
};

// With M = D * dOut U' down from the diagonal, and N = -beta D * Y U' below it, summed over a key's value heads:
//
//   dQ = from_start dOut S' + M K
//   dK = -from_start beta Y S' + to_end U dS' + M'Q + (N + N') K
//   db = (1 - beta) diagonal(Y U')
//
// A token's dg is the sum of every term whose decay spans that token. Terms whose decay ends before the token are left
// out, instead of being added and subtracted again, so that dg keeps its precision under the strongest decay.
//
// A block takes a chunk and a key head, and the values pass through LDS 16 columns at a time. 58 KiB.
struct DeltaGradients : Kernel {
  using Params = DeltaGradientParams;
  static constexpr int threads = Pairs::threads, slice = 16, across = MAX_DELTA_HEAD / 4;
  static constexpr int rows = chunk_tokens * across / threads;
  using Heads = Patch<rows>;
  using Square = Padded<chunk_tokens, chunk_tokens>;

  struct Shared {
    UnitHeads heads;
    union alignas(16) {
      struct {
        float state[slice][MAX_DELTA_HEAD], of_state[slice][MAX_DELTA_HEAD];
        Padded<chunk_tokens, slice> of_out, solved, corrections;
      };
      // The terms of dg whose decay runs between two tokens.
      Square between;
      struct {
        Square of_query_dots, of_key_dots;
      };
    };
    alignas(16) float betas[chunk_tokens], log_decays[chunk_tokens], from_start[chunk_tokens], to_end[chunk_tokens];
    // The terms of dg whose decay runs from the chunk's start or to its end, and the diagonal of Y U'.
    float since_start[chunk_tokens], until_end[chunk_tokens], diagonal[chunk_tokens];
    BlockReduction<threads> reduce;
  };

  // The sums over one head's columns of values.
  struct Products {
    Heads out_by_state, solved_by_state, corrections_by_gradient;
    Pairs out_by_corrections, solved_by_corrections;
    Quad state_by_gradient = 0;
  };

  // Keeps the compiler from hoisting masks that depend only on the thread out of the loop over heads, where they would
  // fill the scalar registers.
  static DEVICE int unhoisted(int index) {
    settle(index);
    return index;
  }

  static DEVICE int first_row() { return thread_index() / across * rows; }
  static DEVICE int first_column() { return thread_index() % across * 4; }

  static DEVICE void read_slice(const Params &params, Shared &shared, TokenChunk chunk, int head, int first,
                                Quad &overlap) {
    const DeltaProblem &p = params.problem;
    constexpr int passes = slice * across / threads;
    int key = first_column(), row = thread_index() / (slice / 4), column = thread_index() % (slice / 4) * 4;
    auto state_row = [](int pass) INLINE { return thread_index() / across * passes + pass; };
    Quad state[passes] = {}, of_state[passes] = {}, of_out = 0, solved = 0, corrections = 0;
    if (key < p.key_dim) {
      UNROLL
      for (int pass = 0; pass < passes; pass++) {
        i64 offset = state_offset(p, block_x(), head, first + state_row(pass)) + key;
        state[pass] = load<4>(params.forward.states + offset);
        of_state[pass] = load<4>(params.backward.states + offset);
      }
    }
    if (row < chunk.tokens) {
      i64 offset = slot(p, chunk.first + row, head) * p.value_dim + first + column;
      solved = load<4>(params.backward.corrections + offset);
      corrections = load<4>(params.forward.corrections + offset);
      with_type(p.type, [&]<class T>(T) INLINE {
        of_out =
            load_floats<4>(element<T>(params.out_gradient, chunk.first + row, head * p.value_dim + first + column));
      });
    }
    barrier();
    UNROLL
    for (int pass = 0; pass < passes; pass++) {
      overlap += state[pass] * of_state[pass];
      store<4>(&shared.state[state_row(pass)][key], state[pass]);
      store<4>(&shared.of_state[state_row(pass)][key], of_state[pass]);
    }
    if (row < chunk_tokens) {
      store<4>(&shared.of_out[row][column], of_out);
      store<4>(&shared.solved[row][column], solved);
      store<4>(&shared.corrections[row][column], corrections);
    }
    barrier();
  }

  static DEVICE Products multiply(const Params &params, Shared &shared, TokenChunk chunk, int head) {
    Products products;
    int row = first_row(), column = first_column();
    ROLLED
    for (int first = 0; first < params.problem.value_dim; first += slice) {
      read_slice(params, shared, chunk, head, first, products.state_by_gradient);
      if (column < params.problem.key_dim) {
        products.out_by_state.add_product(shared.of_out, row, shared.state, column, slice);
        products.solved_by_state.add_product(shared.solved, row, shared.state, column, slice);
        products.corrections_by_gradient.add_product(shared.corrections, row, shared.of_state, column, slice);
      }
      products.out_by_corrections.add_dots(shared.of_out, shared.corrections, slice);
      products.solved_by_corrections.add_dots(shared.solved, shared.corrections, slice);
    }
    return products;
  }

  // The parts of dQ and dK that pass through the state.
  static DEVICE void add_through_state(Shared &shared, const Products &products, Heads &of_queries, Heads &of_keys) {
    UNROLL
    for (int i = 0; i < rows; i++) {
      int row = first_row() + i;
      Quad query = load<4>(&shared.heads.queries[row][first_column()]);
      Quad key = load<4>(&shared.heads.keys[row][first_column()]);
      Quad asking = shared.from_start[row] * products.out_by_state.at[i];
      Quad recalling = -shared.from_start[row] * shared.betas[row] * products.solved_by_state.at[i];
      Quad writing = shared.to_end[row] * products.corrections_by_gradient.at[i];
      of_queries.at[i] += asking;
      of_keys.at[i] += recalling + writing;
      float since_start = reduce_lanes<1, across>(sum_of(query * asking + key * recalling), Sum{});
      float until_end = reduce_lanes<1, across>(sum_of(key * writing), Sum{});
      if (first_column() == 0) shared.since_start[row] = since_start, shared.until_end[row] = until_end;
    }
  }

  // Eight lanes take each token. `whole_chunk` is the term of dg that spans them all.
  static DEVICE void write_gates(const Params &params, Shared &shared, TokenChunk chunk, int head, float whole_chunk) {
    const DeltaProblem &p = params.problem;
    int token = unhoisted(thread_index() / LaneVector::lanes), lane = unhoisted(thread_index() % LaneVector::lanes);
    float sum = 0;
    ROLLED
    for (int row = lane; row < chunk_tokens; row += LaneVector::lanes) {
      sum += row < token ? shared.until_end[row] : shared.since_start[row];
      sum += sum_between(shared.between[row], 0, row < token ? 0 : token);
    }
    float of_log_decay = reduce_lanes<1, LaneVector::lanes>(sum, Sum{}) + whole_chunk, of_a = 0, of_a_log = 0;
    if (lane == 0 && token < chunk.tokens) {
      Gates gates = Gates::in_chunk(p, chunk, token, head);
      of_a = of_log_decay * -gates.rate * sigmoid(gates.step);
      of_a_log = of_log_decay * shared.log_decays[token];
      with_type(p.type, [&]<class T>(T) INLINE {
        T *of_b = element<T>(params.gates_gradient, chunk.first + token, head);
        of_b[0] = sigmoid(-gates.b) * shared.diagonal[token];
        of_b[p.value_heads] = of_a;
      });
    }
    of_a_log = shared.reduce(of_a_log, Sum{}), of_a = shared.reduce(of_a, Sum{});
    float *sums = params.weight_sums + i64(block_x()) * 2 * p.value_heads + head;
    if (thread_index() == 0) sums[0] = of_a_log, sums[p.value_heads] = of_a;
  }

  // Turns the gradient of `scale` times a normalised head into the gradient of the head before it was normalised.
  static DEVICE void write_head(const Params &params, TokenChunk chunk, const float *of_unit, int column, float scale) {
    const DeltaProblem &p = params.problem;
    int row = thread_index() / LaneVector::lanes, token = chunk.first + min(row, chunk.tokens - 1);
    LaneVector head, gradient = LaneVector::read(of_unit, MAX_DELTA_HEAD);
    with_type(p.type, [&]<class T>(T) INLINE { head = LaneVector::read(element<T>(p.qkv, token, column), p.key_dim); });
    float inverse_length = head.inverse_length();
    head.scale(inverse_length);
    gradient.add(-gradient.dot(head), head);
    gradient.scale(inverse_length * scale);
    if (row < chunk.tokens)
      with_type(p.type,
                [&]<class T>(T) INLINE { gradient.write(element<T>(params.qkv_gradient, token, column), p.key_dim); });
  }

  static DEVICE void run(const Params &params, Shared &shared) {
    const DeltaProblem &p = params.problem;
    UnitHeads &heads = shared.heads;
    TokenChunk chunk = p.chunks[block_x()];
    int key_head = p.first_key_head + block_y(), thread = thread_index();
    heads.read<threads>(p, chunk, key_head);
    barrier();
    Pairs query_dots, key_dots, of_query_dots, of_key_dots;
    query_dots.add_dots(heads.queries, heads.keys, p.key_dim);
    key_dots.add_dots(heads.keys, heads.keys, p.key_dim);

    Heads of_queries, of_keys;
    ROLLED
    for (int head = key_head * heads_per_key(p); head < (key_head + 1) * heads_per_key(p); head++) {
      chunk = {afresh(chunk.first), afresh(chunk.tokens)};
      if (thread < chunk_tokens) {
        Gates gates = Gates::in_chunk(p, chunk, thread, head);
        shared.betas[thread] = gates.beta();
        shared.log_decays[thread] = gates.log_decay();
      }
      Products products = multiply(params, shared, chunk, head);
      if (thread < chunk_tokens) {
        shared.from_start[thread] = decay_between(shared.log_decays, -1, unhoisted(thread));
        shared.to_end[thread] = decay_between(shared.log_decays, unhoisted(thread), chunk_tokens - 1);
      }
      // Its barriers also publish the decays, and free the slice's memory.
      float overlap = shared.reduce(sum_of(products.state_by_gradient), Sum{});

      add_through_state(shared, products, of_queries, of_keys);
      UNROLL
      for (int pair = 0; pair < Pairs::count; pair++) {
        int row = unhoisted(Pairs::row(pair)), column = Pairs::column(pair);
        float decay = decay_between(shared.log_decays, column, row), solved = products.solved_by_corrections.at[pair];
        float of_query_dot = row >= column ? decay * products.out_by_corrections.at[pair] : 0;
        float of_key_dot = row > column ? -shared.betas[row] * decay * solved : 0;
        of_query_dots.at[pair] += of_query_dot;
        of_key_dots.at[pair] += of_key_dot;
        shared.between[row][column] = of_query_dot * query_dots.at[pair] + of_key_dot * key_dots.at[pair];
        if (row == column) shared.diagonal[row] = solved;
      }
      barrier();
      write_gates(params, shared, chunk, head, shared.from_start[chunk_tokens - 1] * overlap);
    }

    int row = first_row(), column = first_column();
    of_query_dots.write(shared.of_query_dots);
    of_key_dots.write(shared.of_key_dots);
    barrier();
    if (column < p.key_dim) {
      of_queries.add_product(shared.of_query_dots, row, heads.keys, column, chunk_tokens);
      of_keys.add_transposed(shared.of_query_dots, row, heads.queries, column);
      of_keys.add_product(shared.of_key_dots, row, heads.keys, column, chunk_tokens);
      of_keys.add_transposed(shared.of_key_dots, row, heads.keys, column);
    }
    barrier();
    of_queries.write(heads.queries, row, column);
    of_keys.write(heads.keys, row, column);
    barrier();
    write_head(params, chunk, heads.queries[thread / LaneVector::lanes], query_column(p, key_head), query_scale(p));
    write_head(params, chunk, heads.keys[thread / LaneVector::lanes], key_column(p, key_head), 1);
  }
};

// Adds the chunks' parts to the gradients of a_log and dt_bias, in order. A thread takes one element.
struct DeltaWeightGradients : Kernel {
  using Params = DeltaWeightParams;
  static constexpr int threads = 64;

  static DEVICE void run(const Params &p, Shared &) {
    int head = block_x() * threads + thread_index(), which = block_y();
    if (head >= p.value_heads) return;
    float sum = 0;
    UNROLL_BY(8)
    for (int chunk = 0; chunk < p.chunks; chunk++)
      sum += p.weight_sums[(i64(chunk) * 2 + which) * p.value_heads + head];
    with_type(p.type, [&]<class T>(T) INLINE {
      T &gradient = static_cast<T *>(which ? p.dt_bias_gradient : p.a_log_gradient)[head];
      gradient = float(gradient) + sum;
    });
  }
};

KERNEL(delta_rule_scan_backward, DeltaScanBackward)
KERNEL(delta_rule_gradients, DeltaGradients)
KERNEL(delta_rule_weight_gradients, DeltaWeightGradients)
