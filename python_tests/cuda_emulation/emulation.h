// Just enough CUDA to run the kernels on the host. Blocks run one after another, and each thread is a fiber.
//
// A warp runs ahead of the others until it meets a barrier, and successive launches take warps and lanes in opposite
// orders, so a missing barrier gives wrong answers. Lanes that disagree about a collective call are an error.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

inline struct Index {
  unsigned x;
} threadIdx, blockIdx, blockDim;

namespace emulation {

constexpr unsigned kLanes = 32, kMaxThreads = 1024, kStackBytes = 64 << 10;
constexpr int kStepsPerTurn = 50;  // after which a warp that spins lets the others run

enum class Waiting { kForNothing, kForWarp, kForBlock, kForever };

struct Fiber {
  ucontext_t context;
  Waiting waiting;
  unsigned offered;
  char stack[kStackBytes];
};

inline Fiber fibers[kMaxThreads];
inline ucontext_t scheduler;
inline std::function<void()> kernel_body;
inline unsigned lane_values[kLanes], barrier_count, launches;

inline void pause(Waiting waiting, unsigned value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.waiting = waiting;
  fiber.offered = value;
  swapcontext(&fiber.context, &scheduler);
}

inline unsigned read_lane(unsigned value, unsigned source) {
  pause(Waiting::kForWarp, value);
  return lane_values[source % kLanes];
}

inline void run_warp(unsigned first, bool backwards) {
  for (int step = 0; step < kStepsPerTurn && fibers[first].waiting <= Waiting::kForWarp; ++step) {
    for (unsigned lane = 0; lane < kLanes; ++lane) lane_values[lane] = fibers[first + lane].offered;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first + (backwards ? kLanes - 1 - lane : lane);
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (fibers[first + lane].waiting != fibers[first].waiting) throw std::runtime_error("a warp diverged");
    }
  }
}

inline void run_block(unsigned threads, bool backwards) {
  for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
    getcontext(&fiber->context);
    fiber->context.uc_stack = {.ss_sp = fiber->stack, .ss_flags = 0, .ss_size = kStackBytes};
    fiber->waiting = Waiting::kForNothing;
    makecontext(&fiber->context, [] { kernel_body(), pause(Waiting::kForever, 0); }, 0);
  }
  const auto all = [=](Waiting waiting) {
    return std::all_of(fibers, fibers + threads, [=](const Fiber& fiber) { return fiber.waiting == waiting; });
  };
  while (!all(Waiting::kForever)) {
    if (all(Waiting::kForBlock)) {
      barrier_count = 0;
      for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
        barrier_count += fiber->offered;
        fiber->waiting = Waiting::kForNothing;
      }
    }
    if (std::all_of(fibers, fibers + threads, [](const Fiber& fiber) { return fiber.waiting > Waiting::kForWarp; })) {
      throw std::runtime_error("only part of a block reached a barrier");
    }
    for (unsigned first = 0; first < threads; first += kLanes) {
      run_warp(backwards ? threads - kLanes - first : first, backwards);
    }
  }
}

}  // namespace emulation

inline unsigned __shfl_sync(unsigned, unsigned value, int source) { return emulation::read_lane(value, source); }
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int bits) {
  return emulation::read_lane(value, threadIdx.x ^ bits);
}
inline unsigned __shfl_up_sync(unsigned, unsigned value, unsigned distance) {
  return emulation::read_lane(value, threadIdx.x - (threadIdx.x % emulation::kLanes < distance ? 0 : distance));
}
inline unsigned __ballot_sync(unsigned, bool yes) {
  emulation::pause(emulation::Waiting::kForWarp, yes);
  unsigned mask = 0;
  for (unsigned lane = 0; lane < emulation::kLanes; ++lane) mask |= emulation::lane_values[lane] << lane;
  return mask;
}
inline void __syncwarp() { emulation::pause(emulation::Waiting::kForWarp, 0); }
inline int __syncthreads_count(bool yes) {
  emulation::pause(emulation::Waiting::kForBlock, yes);
  return emulation::barrier_count;
}
inline int __syncthreads_or(bool yes) { return __syncthreads_count(yes) != 0; }
inline void __syncthreads() { __syncthreads_count(false); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int atomicAdd(int* target, int value) { return (*target += value) - value; }
inline void atomicMin(int* target, int value) { *target = std::min(*target, value); }
template <class Integer>
Integer atomicMax(Integer* target, Integer value) {
  return std::exchange(*target, std::max(*target, value));
}
inline void atomicOr(unsigned long long* target, unsigned long long bits) { *target |= bits; }
