// What the modelled builtins ask of the scheduler, which runs one block on one thread with a fibre for each lane.
#pragma once

namespace sim {

// The values that lanes exchange in a cross-lane instruction.
union Board {
  unsigned words[64];
  struct {
    // One copy for each half of a wave32: on RDNA 3 both halves hold the whole operand.
    float a[2][16][16], b[2][16][16];
  } matrices;
};

struct Position {
  int thread, block[3];
  // Where to write before the next `meet`.
  Board *board;
};
extern __thread Position here __attribute__((tls_model("initial-exec")));

// Waits until every lane of the wave has written to the board, and returns it.
const Board &meet();
void barrier();
// Ends the launch with an error.
[[noreturn]] void fault(const char *reason);

} // namespace sim
