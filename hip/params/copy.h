#pragma once

struct CopyParams {
  const void *from;
  void *to;
  // In elements, outermost first; a lower rank is padded with leading ones.
  long long from_strides[4], to_strides[4];
  unsigned shape[4];
  unsigned count;
};
