#pragma once

enum CacheSizes { PAGE_TOKENS = 32, QUANT_BLOCK = 32, MAX_HEAD = 512 };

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
struct HeadsView {
  void *data;
  long long token_stride, head_stride;
  int stored_type;
  // Whether every row starts on a multiple of 16 bytes.
  int aligned;
};

struct CacheTransferParams {
  struct CacheView cache;
  // The keys, then the values.
  struct HeadsView tensors[2];
  // Each token's slot when writing; the sequence's page table when reading.
  const unsigned *places;
  unsigned first_token, tokens;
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
  struct HeadsView queries, out;
  struct SplitResults results;
  const unsigned *page_tables, *sequences, *positions;
  long long table_stride;
  unsigned last_sequence, last_position;
  int group, window, tokens_per_split;
  // No cap is 0.
  float scale, soft_cap;
};

struct DecodeCombineParams {
  struct SplitResults results;
  struct HeadsView out;
  int heads, head;
};
