// Runs one block. A wave runs alone from one barrier to the next, and a lane from one cross-lane instruction to the
// next. Both orders are drawn from the seed, so code that lacks a barrier reads poison or stale data.
#include "scheduler.h"

namespace sim {

// `Block` in src/driver/sim/launch.rs has the same layout.
struct Block {
  void (*kernel)(const void *params, void *shared);
  const void *params;
  void *shared;
  char *stacks;
  unsigned long stack_bytes, seed;
  int threads, wave_size, index[3];
};

namespace {

constexpr int max_threads = 1024, max_waves = max_threads / 32;
enum class State : char { ready, meeting, at_barrier, done };

struct Scheduler {
  const Block *block;
  void *stack_pointer, *lane_stack_pointer[max_threads];
  State state[max_threads];
  // A lane may write the next instruction's board while others still read this one's.
  Board boards[2];
  const char *fault;
  unsigned long random;

  unsigned draw(unsigned bound) {
    random = random * 6364136223846793005 + 1442695040888963407;
    return (random >> 33) % bound;
  }
};
__thread Scheduler *scheduler __attribute__((tls_model("initial-exec")));

// The System V ABI's callee-saved registers. The indirect jump keeps the processor's return predictor useful.
__attribute__((naked, noinline)) void switch_stack(void **from, void *to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp;"
      "pop %rax; jmp *%rax");
}

void suspend(State state) {
  scheduler->state[here.thread] = state;
  switch_stack(&scheduler->lane_stack_pointer[here.thread], scheduler->stack_pointer);
}

void lane_main() {
  scheduler->block->kernel(scheduler->block->params, scheduler->block->shared);
  suspend(State::done);
}

// Runs a wave up to its next barrier; false once it has ended.
bool run_wave(Scheduler &s, int wave) {
  int lanes = s.block->wave_size, scramble = s.draw(lanes);
  for (int round = 0;; round++) {
    int count[4] = {};
    here.board = &s.boards[round % 2];
    for (int lane = 0; lane < lanes && !s.fault; lane++) {
      int thread = here.thread = wave * lanes + (lane ^ scramble);
      if (s.state[thread] != State::done) switch_stack(&s.stack_pointer, s.lane_stack_pointer[thread]);
      count[int(s.state[thread])]++;
    }
    int meeting = count[int(State::meeting)];
    if (!s.fault && meeting && meeting < lanes) s.fault = "only part of a wave reached a cross-lane instruction";
    if (s.fault || !meeting) return !s.fault && count[int(State::at_barrier)];
  }
}

} // namespace

__thread Position here;

const Board &meet() {
  const Board &board = *here.board;
  suspend(State::meeting);
  return board;
}

void barrier() { suspend(State::at_barrier); }

void fault(const char *reason) {
  scheduler->fault = reason;
  suspend(State::done);
  __builtin_unreachable();
}

// Returns null, or why the block faulted.
extern "C" const char *lanefuse_sim_run_block(const Block *block) {
  Scheduler s;
  scheduler = &s;
  s.block = block, s.fault = nullptr, s.random = block->seed;
  for (int axis = 0; axis < 3; axis++) here.block[axis] = block->index[axis];
  for (int thread = 0; thread < block->threads; thread++) {
    // Lays out the stack that switch_stack pops: six registers, then the address to jump to, and above that the place
    // of lane_main's return address.
    void **top = reinterpret_cast<void **>(block->stacks + (thread + 1) * block->stack_bytes);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void *>(lane_main);
    s.lane_stack_pointer[thread] = top - 8;
    s.state[thread] = State::ready;
  }
  int waves = block->threads / block->wave_size;
  for (bool waiting = true; waiting && !s.fault;) {
    int order[max_waves] = {};
    for (int wave = 0; wave < waves; wave++) {
      int place = s.draw(wave + 1);
      order[wave] = order[place], order[place] = wave;
    }
    waiting = false;
    for (int turn = 0; turn < waves; turn++) waiting |= run_wave(s, order[turn]);
  }
  return s.fault;
}

} // namespace sim

// Clang calls this to round to bf16 on x86, and libgcc has it only from version 13.
extern "C" __attribute__((weak)) __bf16 __truncsfbf2(float value) {
  unsigned bits = __builtin_bit_cast(unsigned, value);
  unsigned short rounded = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(__bf16, rounded);
}
