// Plays a grid of threadgroups on one thread. Each GPU thread is a fibre, which runs until it
// shuffles, meets a barrier or ends.

#include <setjmp.h>
#include <ucontext.h>

#include "threads.h"

namespace shim {

uint3 group, groups;
unsigned thread_number;

namespace {

enum Pause { SHUFFLE, BARRIER, END };

struct Fibre {
  jmp_buf resume;  // Unlike swapcontext, a jump makes no system call.
  Pause pause;
  float given, taken;
  int source;
  alignas(16) char stack[1 << 16];
} fibres[1024];

jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;

void pause(Pause why) {
  fibres[thread_number].pause = why;
  if (!_setjmp(fibres[thread_number].resume)) _longjmp(scheduler, 1);
}

void live() {
  for (;;) {
    pause(END);
    kernel(arguments);
  }
}

__attribute__((noinline)) void create(unsigned number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibres[number].stack, 0, sizeof fibres[number].stack};
  makecontext(&context, live, 0);
  thread_number = number;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void advance(unsigned number) {
  thread_number = number;
  if (!_setjmp(scheduler)) _longjmp(fibres[number].resume, 1);
}

// Up to a barrier or the end. False if its lanes part ways at a shuffle or a barrier.
bool play_warp(unsigned first) {
  Fibre* lanes = fibres + first;
  for (;;) {
    for (int lane = 0; lane < 32; lane++) {
      advance(first + lane);
      if (lanes[lane].pause != lanes[0].pause) return false;
    }
    if (lanes[0].pause != SHUFFLE) return true;
    for (int lane = 0; lane < 32; lane++) {
      if (lanes[lane].source < 0 || lanes[lane].source >= 32) return false;
      lanes[lane].taken = lanes[lanes[lane].source].given;
    }
  }
}

// A warp runs as far ahead of the others as it may, so a missing barrier gives a wrong result.
bool play_group(unsigned threads, bool backwards) {
  do {
    for (unsigned first = 0; first < threads; first += 32) {
      if (!play_warp(backwards ? threads - 32 - first : first)) return false;
    }
    for (unsigned first = 0; first < threads; first += 32) {
      if (fibres[first].pause != fibres[0].pause) return false;
    }
  } while (fibres[0].pause == BARRIER);
  return true;
}

}  // namespace

float shuffle(float value, int lane) {
  fibres[thread_number].given = value;
  fibres[thread_number].source = lane;
  pause(SHUFFLE);
  return fibres[thread_number].taken;
}

void barrier() { pause(BARRIER); }

extern "C" bool play(void (*entry)(void**), void** buffers, const uint3* grid, unsigned threads) {
  kernel = entry, arguments = buffers, groups = *grid;
  for (unsigned number = 0; number < threads; number++) create(number);
  for (group.z = 0; group.z < groups.z; group.z++) {
    for (group.y = 0; group.y < groups.y; group.y++) {
      for (group.x = 0; group.x < groups.x; group.x++) {
        if (!play_group(threads, (group.x + group.y + group.z) % 2)) return false;
      }
    }
  }
  return true;
}

}  // namespace shim
