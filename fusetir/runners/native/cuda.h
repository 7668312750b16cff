// As much of CUDA as TVM's generator uses, for g++.
#pragma once
#include "arrays.h"
#include "float8.h"
#include "functions.h"
#include "matrix.h"

// These choose the branches of TVM's preamble.
#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

inline void __syncthreads(int line = __builtin_LINE()) { runner::barrier(line); }
inline unsigned __activemask(int line = __builtin_LINE()) { return runner::active_lanes(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  runner::exchange(mask, 0, runner::lane(), line);
}

namespace runner {
// Reads the lane at `position` in the caller's group of `width` lanes, if there is such a lane.
template <class T> T shuffle(unsigned mask, T value, int position, int width, int line) {
  int source = 0 <= position && position < width ? lane() / width * width + position : lane();
  return bit_cast<T>(exchange(mask, bit_cast<unsigned long long>(value), source, line));
}
template <class T> Register<T> shuffle(unsigned mask, Register<T> x, int at, int width, int line) {
  return shuffle<Float<T>>(mask, x, at, width, line);
}
}  // namespace runner

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  return runner::shuffle(mask, value, lane & (width - 1), width, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32, int line = __builtin_LINE()) {
  return runner::shuffle(mask, value, runner::lane() % width - (delta & 31), width, line);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32, int line = __builtin_LINE()) {
  return runner::shuffle(mask, value, runner::lane() % width + (delta & 31), width, line);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, int line = __builtin_LINE()) {
  // An earlier group may be read, a later one may not.
  int lane = runner::lane(), source = lane ^ (bits & 31);
  return runner::shuffle(mask, value, source / width > lane / width ? lane : source, 32, line);
}

// Only one thread runs at a time, so every access is atomic and ordered.
inline void __threadfence() {}
inline void __threadfence_block() {}
template <class T, class U> T atomicAdd(T* at, U value) {
  T old = *at;
  *at = old + (T)value;
  return old;
}

// TVM's preamble for 8-bit floats names it, and the runner has no headers.
namespace std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
}  // namespace std
