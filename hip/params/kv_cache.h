#pragma once
#include "decoder.h"

enum CacheSizes { PAGE_TOKENS = 32, QUANT_BLOCK = 32, PIECE_SIZE = 8, MAX_HEAD = 512 };

enum StoredType { STORED_F32, STORED_F16, STORED_BF16, STORED_Q8_0, STORED_Q4_0 };

// A cache's keys, or its values. hip/kv_cache.h describes the layout.
struct CachePlane {
  void *data, *scales;
  int stored_type;
  // Within a tile, in pieces.
  int token_stride, piece_stride;
};

struct CacheView {
  // The keys, then the values.
  struct CachePlane planes[2];
  unsigned slots, pages;
  int heads, head;
};

// [tokens][heads][head] in one of the float types. Strides are in elements.
struct FloatHeads {
  void *data;
  long long token_stride, head_stride;
  int stored_type;
  // Whether every row starts on a multiple of 16 bytes.
  int aligned;
};

struct CacheTransferParams {
  struct CacheView cache;
  // The keys, then the values.
  struct FloatHeads tensors[2];
  // Each token's slot when writing; the sequence's page table when reading.
  const unsigned *places;
  unsigned first_token, tokens;
};

struct RopeAndWriteParams {
  struct CacheView cache;
  // The queries, keys and values, each with all of its heads counted as queries. Only the first has an `out`.
  struct RopeParams parts[3];
  const unsigned *slots;
};

// What each split leaves for the combination. Both are null with one split.
struct SplitResults {
  // [queries][heads][splits][head]: the weighted sums of values.
  float *sums;
  // [queries][heads][splits][2]: the largest score, and the sum of the weights.
  float *statistics;
  int splits;
};

struct DecodeAttentionParams {
  struct CacheView cache;
  struct FloatHeads queries, out;
  struct SplitResults results;
  // For each sequence: its pages, where its queries start, with one more entry for the end, and its tokens.
  // The starts are optional.
  const unsigned *page_tables, *query_starts, *lengths;
  long long table_stride;
  // Optional: one more score in each softmax of a head, which has no value.
  const float *sinks;
  // Upper bounds on the queries of all sequences together, on the queries of one sequence, and on one sequence's
  // tokens.
  unsigned tokens, most_queries, longest;
  // A row is one head of one query. This many blocks cover the rows of one sequence that share one head of the cache.
  int row_blocks;
  int group, window, tokens_per_split;
  // `soft_cap` is zero for none.
  float scale, soft_cap;
};

struct DecodeCombineParams {
  struct SplitResults results;
  struct FloatHeads out;
  const float *sinks;
  int heads, head;
};
