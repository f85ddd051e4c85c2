// Runs a block's threads as fibres, each until it has to wait. That is far faster than the system's threads, gives the
// same order every time, and lets one warp run as far ahead of the others as the barriers allow.
//
// This file is never instrumented. It tells ThreadSanitizer that fibres are threads and that only barriers order them.
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "cuda.h"

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fibre, unsigned flags);
[[gnu::weak]] void __tsan_release(void* object);
[[gnu::weak]] void __tsan_acquire(void* object);
long emulated_launches = 0;
bool emulated_kernels_are_stubs = false;  // launches are then only counted
}

dim3 threadIdx, blockIdx, gridDim;

namespace emulation {
namespace {

constexpr int kLanes = 32, kThreads = 128, kHost = kThreads;
constexpr size_t kStackSize = 1 << 17;

// A thread may reach the next meeting before another has left this one, so what they share alternates by round.
struct Meeting {
  int arrived = 0;
  long round = 0;
};

struct Fibre {
  void* resume[5];
  void* sanitizer;
  const Meeting* awaited;
  long round;
  bool is_done;
};

Fibre fibres[kThreads + 1];
int current = kHost;
Meeting barrier, warps[kThreads / kLanes];
char started, finished, barrier_clocks[2];
void (*kernel)(void*);
void* kernel_context;

void release(void* object) { __tsan_release ? __tsan_release(object) : void(); }
void acquire(void* object) { __tsan_acquire ? __tsan_acquire(object) : void(); }

[[gnu::noinline]] void jump(int next) {
  constexpr unsigned kWithoutOrdering = 1;
  threadIdx = current = next;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(fibres[next].sanitizer, kWithoutOrdering);
  __builtin_longjmp(fibres[next].resume, 1);
}

// Not swapcontext, which makes a system call every time.
[[gnu::noinline]] void switch_to(int next) {
  if (!__builtin_setjmp(fibres[current].resume)) jump(next);
}

// To a thread of the same warp if any can run, and to the host once all are done.
void give_way() {
  bool are_all_done = true;
  for (int turn = 1; turn <= kThreads; ++turn) {
    const int next = (current + turn) % kLanes + (current / kLanes + (turn - 1) / kLanes) * kLanes % kThreads;
    const Fibre& fibre = fibres[next];
    if (fibre.is_done) continue;
    if (!fibre.awaited || fibre.awaited->round > fibre.round) return switch_to(next);
    are_all_done = false;
  }
  require(are_all_done, "some threads wait for others that never come");
  switch_to(kHost);
}

void meet(Meeting& meeting, int threads) {
  if (++meeting.arrived == threads) {
    meeting = {0, meeting.round + 1};
    return;
  }
  Fibre& fibre = fibres[current];
  fibre.awaited = &meeting, fibre.round = meeting.round;
  give_way();
  fibre.awaited = nullptr;
}

ucontext_t creator;

void live(int number) {
  if (!__builtin_setjmp(fibres[number].resume)) setcontext(&creator);
  for (;;) {
    acquire(&started);
    kernel(kernel_context);
    release(&finished);
    fibres[current].is_done = true;
    give_way();
  }
}

[[gnu::noinline]] void create_fibre(int number) {
  static volatile bool has_begun;
  static ucontext_t context;
  fibres[number].sanitizer = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
  getcontext(&context);
  context.uc_stack = {.ss_sp = malloc(kStackSize), .ss_size = kStackSize};
  makecontext(&context, (void (*)())live, 1, number);
  has_begun = false;
  getcontext(&creator);
  if (has_begun) return;
  has_begun = true;
  setcontext(&context);
}

float towards_zero(double value) {
  const float nearest = float(value);
  return isfinite(nearest) && fabs(nearest) > fabs(value) ? nextafterf(nearest, 0) : nearest;
}

}  // namespace

void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "CUDA emulation: %s\n", what);
  abort();
}

void run_grid(unsigned blocks, unsigned threads, void (*body)(void*), void* context) {
  require(threads == kThreads, "a block must have 128 threads");
  ++emulated_launches;
  if (emulated_kernels_are_stubs) return;
  if (!kernel)
    for (int number = 0; number < kThreads; ++number) create_fibre(number);
  if (__tsan_get_current_fiber) fibres[kHost].sanitizer = __tsan_get_current_fiber();
  kernel = body, kernel_context = context, gridDim = blocks;
  for (blockIdx = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (Fibre& fibre : fibres) fibre.is_done = false;
    release(&started);
    switch_to(0);
    acquire(&finished);
  }
}

bool block_barrier(bool vote) {
  static bool votes[2];
  const int side = barrier.round % 2;
  votes[side] = vote || (barrier.arrived > 0 && votes[side]);
  release(&barrier_clocks[side]);
  meet(barrier, kThreads);
  acquire(&barrier_clocks[side]);
  return votes[side];
}

const void* exchange(const void* own, size_t size) {
  alignas(8) static char values[kThreads / kLanes][2][kLanes * 8];
  Meeting& warp = warps[current / kLanes];
  char* all = values[current / kLanes][warp.round % 2];
  // By hand, as the sanitizers would see memcpy.
  for (size_t i = 0; i < size; ++i) ((volatile char*)all)[current % kLanes * size + i] = ((const char*)own)[i];
  meet(warp, kLanes);
  return all;
}

void multiply_fragments(float* sums, const float* left, const float* right) {
  static float matrices[kThreads / kLanes][2][2][16 * 16];
  Meeting& warp = warps[current / kLanes];
  auto& [down, across] = matrices[current / kLanes][warp.round % 2];
  const int lane = current % kLanes;
  for (int i = 0; i < 8; ++i) down[place(0, lane, i)] = left[i], across[place(1, lane, i)] = right[i];
  meet(warp, kLanes);
  for (int i = 0; i < 8; ++i) {
    const int row = place(2, lane, i) / 16, column = place(2, lane, i) % 16;
    for (int first = 0; first < 16; first += 4) {  // four roundings in all, each towards zero
      double sum = sums[i];
      for (int k = first; k < first + 4; ++k) sum += double(down[row * 16 + k]) * across[k * 16 + column];
      sums[i] = towards_zero(sum);
    }
  }
}

}  // namespace emulation
