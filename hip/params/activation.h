#pragma once

// A gate's activation is sigmoid(linear * x + cubic * x^3), or x times that, and it multiplies its up plus `up_offset`.
// Before that, the gate is cut off at `limit` and the up at plus and minus `limit`, which may be infinite.
struct Curve {
  float linear, cubic, limit, up_offset;
  int times_x;
};
