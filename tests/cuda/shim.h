/* What csrc/topk.cu uses of CUDA, for g++. It stands in for csrc/cuda/runtime.cuh; shim.cpp runs the threads. */
#pragma once

#include <stdint.h>
#include <string.h>

#include <functional>

#define __device__
#define __global__
#define __launch_bounds__(threads)

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx;

namespace shim {
enum class Outcome { DONE, BAD_SHAPE, DIVERGED };
Outcome run(unsigned blocks, unsigned threads, size_t dynamic_bytes, const std::function<void()> &kernel);
void *static_shared(size_t bytes);
extern void *dynamic_shared;
bool barrier(bool vote, const char *file, int line);
uint64_t shuffle(unsigned mask, uint64_t value, unsigned source, int line);
} // namespace shim

template <typename Shared> Shared &shared_memory() { return *static_cast<Shared *>(shim::static_shared(sizeof(Shared))); }

inline uint32_t *shared_words() { return static_cast<uint32_t *>(shim::dynamic_shared); }

#define __syncthreads() (void)shim::barrier(false, __FILE__, __LINE__)
#define __syncthreads_or(vote) shim::barrier(vote, __FILE__, __LINE__)

template <typename T> T __shfl_sync(unsigned mask, T value, unsigned source, int line = __builtin_LINE()) {
    return (T)shim::shuffle(mask, value, source % 32, line);
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, unsigned flip, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, threadIdx.x ^ flip, line);
}

template <typename T> T __shfl_up_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step, line);
}

/* One thread runs at a time. These return nothing, since the kernels need nothing. */
inline void atomicAdd(uint32_t *place, uint32_t value) { *place += value; }
inline void atomicOr(uint32_t *place, uint32_t value) { *place |= value; }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs((int)bits); }

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline float __double2float_rn(double value) { return (float)value; }
